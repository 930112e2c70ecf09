"""Tensors for a product that is given only by sizes, type names and layout letters."""

import re

import torch
from torch import Tensor

from estoc.errors import ArgumentError

_DTYPES = {
    "f16": torch.float16,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "fp32": torch.float32,
}


def read_dtype(argument: str, name: str | torch.dtype) -> torch.dtype:
    """Accepts f16, bf16, f32 and PyTorch's own names."""
    spelled = str(name).strip().lower().removeprefix("torch.")
    dtype = _DTYPES.get(spelled) or vars(torch).get(spelled)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"{argument}: {name!r} is not a type; use f16, bf16 or f32")
    return dtype


def read_layout(letters: str) -> str:
    """One letter each for A, B and the output, which may be left out. T is row-major and N column-major."""
    if not re.fullmatch("[TN]{2,3}", spelled := letters.strip().upper()):
        raise ArgumentError(
            f"layout is 2 or 3 letters, T for row-major and N for column-major, not {letters!r}"
        )
    return spelled.ljust(3, "T")


def matrix(
    rows: int, cols: int, letter: str, dtype: torch.dtype, device: str, offset_bytes: int = 0
) -> Tensor:
    """Uninitialised."""
    skip = -(-offset_bytes // dtype.itemsize)
    flat = torch.empty(skip + rows * cols, dtype=dtype, device=device)[skip:]
    return flat.view(rows, cols) if letter == "T" else flat.view(cols, rows).T


def product(
    shape: tuple[int, int, int],
    layout: str,
    dtypes: tuple[torch.dtype, ...],
    device: str,
    offset_bytes: int = 0,
) -> list[Tensor]:
    """Uninitialised A, B and output."""
    m, n, k = shape
    sides = zip(((m, k), (k, n), (m, n)), layout, dtypes, strict=True)
    return [matrix(*size, letter, dtype, device, offset_bytes) for size, letter, dtype in sides]
