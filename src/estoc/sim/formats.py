"""Number formats: how each is held in a register tile, how it rounds, and its bits in memory.

Floats narrower than FP32 are held as the FP32 numbers that they stand for, and rounded after each operation.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl

from estoc.sim.report import SimulationError


class Format:
    """A type that numpy has too, so values and bits are the same array."""

    def __init__(self, dtype: Any, torch_dtype: torch.dtype, held: Any) -> None:
        self.dtype = dtype
        self.torch_dtype = torch_dtype
        self.held = np.dtype(held)
        self.stored = self.held
        self.size = torch_dtype.itemsize
        self.width: int = dtype.primitive_bitwidth
        self.is_float: bool = dtype.is_floating()
        self.low = -(1 << self.width - 1) if self.held.kind == "i" else 0
        self.mask = (1 << self.width) - 1

    def __repr__(self) -> str:
        return str(self.dtype)

    def wrap(self, value: int) -> int:
        return ((value - self.low) & self.mask) + self.low

    def round(self, values: Any) -> np.ndarray:
        return np.asarray(values).astype(self.held, copy=False)

    def encode(self, values: Any) -> np.ndarray:
        return self.round(values)

    def decode(self, bits: Any) -> np.ndarray:
        """Always a copy, so that a later store leaves the values alone."""
        return np.array(bits)

    def poison(self) -> np.ndarray:
        """All bits set, which is NaN in every float format."""
        return np.full(self.size, 1 if self.width == 1 else 0xFF, np.uint8).view(self.stored)[0]


class NarrowFloat(Format):
    def __init__(self, dtype: Any, torch_dtype: torch.dtype) -> None:
        super().__init__(dtype, torch_dtype, np.float32)
        self.stored = np.dtype(f"i{self.size}")

    @functools.cached_property
    def _table(self) -> np.ndarray:
        every = np.arange(1 << self.width).astype(self.stored)
        return torch.from_numpy(every).view(self.torch_dtype).float().numpy()

    def round(self, values: Any) -> np.ndarray:
        return self.decode(self.encode(values))

    def encode(self, values: Any) -> np.ndarray:
        wide = torch.from_numpy(np.array(values, np.float32))
        if self.size == 1:  # the GPU's only conversion to fp8 is cvt.rn.satfinite
            largest = torch.finfo(self.torch_dtype).max
            wide = wide.clamp(-largest, largest)
        return wide.to(self.torch_dtype).view(torch.int8 if self.size == 1 else torch.int16).numpy()

    def decode(self, bits: Any) -> np.ndarray:
        if self.torch_dtype is torch.bfloat16:
            return np.asarray(np.left_shift(bits, 16, dtype=np.int32)).view(np.float32)
        return np.asarray(self._table.take(bits))


BOOL = Format(tl.int1, torch.bool, np.bool_)
INT32 = Format(tl.int32, torch.int32, np.int32)
UINT32 = Format(tl.uint32, torch.uint32, np.uint32)
INT64 = Format(tl.int64, torch.int64, np.int64)
UINT64 = Format(tl.uint64, torch.uint64, np.uint64)
FP16 = NarrowFloat(tl.float16, torch.float16)
BF16 = NarrowFloat(tl.bfloat16, torch.bfloat16)
FP32 = Format(tl.float32, torch.float32, np.float32)
FP64 = Format(tl.float64, torch.float64, np.float64)

_ALL = (
    *(BOOL, INT32, UINT32, INT64, UINT64, FP16, BF16, FP32, FP64),
    Format(tl.int8, torch.int8, np.int8),
    Format(tl.uint8, torch.uint8, np.uint8),
    Format(tl.int16, torch.int16, np.int16),
    Format(tl.uint16, torch.uint16, np.uint16),
    NarrowFloat(tl.float8e4nv, torch.float8_e4m3fn),
    NarrowFloat(tl.float8e5, torch.float8_e5m2),
)
_BY_NAME = {each.dtype.name: each for each in _ALL}
BY_TORCH_DTYPE = {each.torch_dtype: each for each in _ALL}


def format_of(dtype: Any) -> Format:
    try:
        return _BY_NAME[dtype.name]
    except KeyError:
        raise SimulationError("unsupported", f"the simulator has no type {dtype}") from None


def format_of_constant(value: float) -> Format:
    if isinstance(value, bool):
        return BOOL
    if isinstance(value, float):
        return FP32
    for each in (INT32, UINT32, INT64, UINT64):
        if each.wrap(value) == value:
            return each
    raise SimulationError("invalid", f"{value} fits no integer type")


@functools.cache
def promote(a: Format, b: Format) -> Format:
    """Triton's rule for two tensors (`computation_type_impl`)."""
    if a is b:
        return a
    if a.is_float or b.is_float:
        widest = next((each for each in (FP64, FP32, FP16, BF16) if each in (a, b)), FP16)
        return FP32 if widest is BF16 else widest
    return max(a, b, key=lambda each: (each.width, each.low == 0))
