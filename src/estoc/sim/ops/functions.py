"""The model of `estoc.device.reciprocal`, and functions that only a user's epilogue is likely to call."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.language.extra import libdevice

from estoc.device.reciprocal import reciprocal
from estoc.sim.formats import FP32
from estoc.sim.ops import tiles
from estoc.sim.tensor import Tensor, convert
from estoc.sim.translate import models


@models(reciprocal)
def approximate_reciprocal(values: Tensor) -> Tensor:
    result = 1 / values.array
    return Tensor.of(np.where(abs(result) < np.finfo(np.float32).tiny, result * 0, result), FP32)


@models(tl.clamp)
def clamp(x: Any, min: Any, max: Any, propagate_nan: Any = tl.PropagateNan.NONE) -> Tensor:
    return tiles.minimum(tiles.maximum(x, min, propagate_nan), max, propagate_nan)


def _in_float32(function: Callable[..., Any], *values: Any) -> Tensor:
    return Tensor.of(function(*(convert(each, FP32).array for each in values)), FP32)


for _operation, _function in (
    (tl.sin, np.sin),
    (tl.cos, np.cos),
    (tl.sqrt_rn, np.sqrt),
    (libdevice.tanh, np.tanh),
    (libdevice.log1p, np.log1p),
    (libdevice.expm1, np.expm1),
    (libdevice.pow, np.power),
):
    models(_operation)(functools.partial(_in_float32, _function))
