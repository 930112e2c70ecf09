"""The 128x4 layout in which block-scaled tensor cores, and some checkpoints, hold one-byte scales."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from estoc.errors import ArgumentError


def swizzled_shape(rows: int, cols: int) -> tuple[int, int]:
    return rows + -rows % 128, cols + -cols % 4


def swizzle_scales(scales: Tensor) -> Tensor:
    """Scales [..., rows, cols] in swizzled order, padded with zero bytes to multiples of 128 and 4."""
    *batch, rows, cols = _checked_shape(scales)
    height, width = swizzled_shape(rows, cols)
    padded = pad(scales.view(torch.uint8), (0, width - cols, 0, height - rows))
    tiles = padded.reshape(*batch, height // 128, 4, 32, width // 4, 4).transpose(-4, -2)
    return tiles.reshape(padded.shape).view(scales.dtype)


def unswizzle_scales(scales: Tensor, rows: int, cols: int) -> Tensor:
    """The inverse of `swizzle_scales`. The padding is dropped, whatever it holds."""
    *batch, height, width = _checked_shape(scales)
    if min(rows, cols) < 0 or (height, width) != swizzled_shape(rows, cols):
        wanted = swizzled_shape(rows, cols)
        raise ArgumentError(f"{rows}x{cols} swizzled scales have shape {wanted}, not {(height, width)}")
    tiles = scales.view(torch.uint8).reshape(*batch, height // 128, width // 4, 32, 4, 4).transpose(-4, -2)
    return tiles.reshape(scales.shape)[..., :rows, :cols].contiguous().view(scales.dtype)


def _checked_shape(scales: Tensor) -> torch.Size:
    if not isinstance(scales, Tensor):
        raise TypeError(f"scales must be a torch.Tensor, not {type(scales).__name__}")
    if scales.dim() < 2 or scales.element_size() != 1:
        found = f"{scales.dtype} {tuple(scales.shape)}"
        raise ArgumentError(f"scales must be one byte each and have at least 2 dimensions, not {found}")
    return scales.shape
