"""One model for each wrapper in `estoc.device.pairs`."""

from typing import Any

import numpy as np
import triton.language as tl

from estoc.device import pairs
from estoc.sim.formats import BF16, FP16, UINT32, Format, format_of
from estoc.sim.tensor import Tensor, convert
from estoc.sim.translate import models


def _parts(value: Any, dtype: Any) -> np.ndarray:
    """The parts of each word, lowest first, along a new last axis."""
    return np.ascontiguousarray(convert(value, UINT32).array[..., None]).view(dtype)


def _words(parts: np.ndarray) -> Tensor:
    return Tensor.of(np.ascontiguousarray(parts).view(np.uint32)[..., 0], UINT32)


def _numbers(value: Any, format: Format) -> np.ndarray:
    return format.decode(_parts(value, format.stored)).astype(np.float64)


@models(pairs.permute)
def permute(low: Any, high: Any, selector: Any) -> Tensor:
    low, high, selector = (convert(each, UINT32).array.astype(np.uint64) for each in (low, high, selector))
    nibbles = selector[..., None] >> np.arange(0, 16, 4, dtype=np.uint64)
    picked = ((high << np.uint64(32) | low)[..., None] >> (nibbles & 7) * 8).astype(np.uint8)
    return _words(np.where(nibbles & 8, (picked >> 7) * 0xFF, picked))


@models(pairs.times)
def times(values: Any, factors: Any, half: int, dtype: Any) -> Tensor:
    format = format_of(dtype)
    return _words(format.encode(_numbers(values, format) * _numbers(factors, format)[..., half, None]))


@models(pairs.fma)
def fma(a: Any, b: Any, c: Any, dtype: Any) -> Tensor:
    format = format_of(dtype)
    return _words(format.encode(_numbers(a, format) * _numbers(b, format) + _numbers(c, format)))


@models(pairs.larger)
def larger(a: Any, b: Any) -> Tensor:
    return _words(np.maximum(_parts(a, np.uint16), _parts(b, np.uint16)))


@models(pairs.from_e4m3)
def from_e4m3(codes: Any, half: int) -> Tensor:
    return _words(FP16.encode(_numbers(codes, format_of(tl.float8e4nv))[..., 2 * half : 2 * half + 2]))


@models(pairs.to_bfloat16)
def to_bfloat16(values: Any) -> Tensor:
    return _words((_numbers(values, FP16).astype(np.float32).view(np.int32) >> 16).astype(BF16.stored))


@models(pairs.halves)
def halves(values: Any, dtype: Any) -> tuple[Tensor, Tensor]:
    format = format_of(dtype)
    return Tensor.of(_numbers(values, format), format).split()


@models(pairs.select)
def select(ones: Tensor, zeros: Tensor, mask: int) -> Tensor:
    return ones & mask | zeros & (mask ^ 0xFFFFFFFF)
