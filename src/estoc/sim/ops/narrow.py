"""Floats of 8 bits and fewer: conversions to them, and `tl.dot_scaled`."""

from typing import Any

import numpy as np
import torch
import triton.language as tl

from estoc.device import narrow
from estoc.formats.catalog import E8M0, FORMATS
from estoc.sim.formats import FP32, UINT32
from estoc.sim.ops.mma import multiply
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models

_ELEMENTS = {format.element.name: format.element for format in FORMATS}


@models(narrow.round_four)
def round_four(values: tuple[Tensor, ...], exponent_bits: int, mantissa_bits: int) -> Tensor:
    element = _ELEMENTS[f"e{exponent_bits}m{mantissa_bits}"]
    current_role().require("fp8" if element.bits == 8 else "block_scale")
    word: Any = 0
    for index, value in enumerate(values):
        codes = element.encode(torch.tensor(value.array)).numpy().astype(np.uint32)
        codes = np.where(np.isnan(value.array), np.uint32((1 << element.bits - 1) - 1), codes)
        word |= codes * 0x10001 << 4 * index if element.bits == 4 else codes << 8 * index
    return Tensor.of(word, UINT32)


def _scaled(lines: Tensor, scales: Tensor, name: str) -> np.ndarray:
    element = _ELEMENTS[name]
    data = torch.tensor(lines.format.encode(lines.array).view(np.uint8))
    values = element.decode(element.unpack(data, data.shape[1] * 8 // element.bits)).double().numpy()
    if scales.format.is_float:  # the tensor cores ignore the sign of an e4m3 scale
        block, factors = 16, abs(scales.array)
    else:
        block, factors = 32, torch.tensor(scales.array).view(E8M0).float().numpy()
    if (factors.shape[0], factors.shape[1] * block) != values.shape:
        raise SimulationError("invalid", f"{values.shape} values cannot have {factors.shape} scales")
    return values * factors.repeat(block, 1)


@models(tl.dot_scaled)
def dot_scaled(
    lhs: Tensor,
    lhs_scale: Tensor,
    lhs_format: str,
    rhs: Tensor,
    rhs_scale: Tensor,
    rhs_format: str,
    acc: Tensor,
) -> Tensor:
    current_role().require("block_scale")
    if lhs_scale.format is not rhs_scale.format:
        raise SimulationError("invalid", f"scales of {lhs_scale.format} and {rhs_scale.format} do not mix")
    left, right = _scaled(lhs, lhs_scale, lhs_format), _scaled(rhs.trans(), rhs_scale, rhs_format)
    return multiply(Tensor(left, FP32), Tensor(right.T, FP32), acc, FP32, "ieee")
