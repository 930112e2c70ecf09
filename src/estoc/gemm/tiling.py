"""How a pass that rewrites a matrix deals it out: one tile to each block, across, down and by batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.gemm.partition import cdiv
from estoc.runtime.launch import Int


class Tiling(NamedTuple):
    across: Divisor
    down: Divisor
    inner_batch: Divisor
    blocks: Any
    rows: Any  # of a tile
    cols: Any


def counts(shape: Sequence[int], tile: tuple[int, int]) -> list[int]:
    """Tiles down and across. A launch needs a block, so an empty matrix has one."""
    return [max(1, cdiv(*pair)) for pair in zip(shape, tile, strict=True)]


def argument(batch: Sequence[int], shape: Sequence[int], tile: tuple[int, int]) -> Tiling:
    (outer, inner), (down, across) = batch, counts(shape, tile)
    return Tiling(divisor(across), divisor(down), divisor(inner), Int(outer * inner * down * across), *tile)


@triton.jit
def corner(tiling: Tiling, block: tl.tensor) -> tl.tuple:
    """The batch, top and left of a block's tile."""
    block, left = divide_with_rest(block, tiling.across)
    block, top = divide_with_rest(block, tiling.down)
    return divide_with_rest(block, tiling.inner_batch), top * tiling.rows, left * tiling.cols
