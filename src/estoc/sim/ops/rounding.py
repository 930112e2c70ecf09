"""The model of `estoc.device.rounding`."""

from estoc.device import rounding
from estoc.sim.formats import BF16, FP32
from estoc.sim.tensor import Tensor, convert
from estoc.sim.translate import models


@models(rounding.round_off)
def round_off(values: Tensor) -> tuple[Tensor, Tensor]:
    piece = convert(values, BF16)
    return piece, values - convert(piece, FP32)
