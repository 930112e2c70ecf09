"""Which block of a cluster holds which part of each operand, and of the sums.

A block's rank counts down M first and then along N, so the two SMs of a pair are neighbours. A spread is
Gluon's cga_layout: for each bit of the rank, how many parts further down and across that block's part lies.
Blocks that differ only in bits that move nothing hold the same part, and get it by one multicast.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.blackwell import TensorMemoryLayout

from estoc.device import tiles

LANES = gl.constexpr(128)  # of an SM's tensor memory, each with one row of the sums
COLUMNS = 512  # of 32 bits in each lane


@gluon.constexpr_function
def _sums_spread(down: int, across: int) -> list[list[int]]:
    return tiles.stacked(down) + [bit[::-1] for bit in tiles.stacked(across)]


def a_spread(down: int, across: int) -> list[list[int]]:
    return [[rows, 0] for rows, _ in _sums_spread(down, across)]


def b_spread(down: int, across: int, sms: int) -> list[list[int]]:
    """For B as N x K. Each SM of a pair holds half, and the MMA reads both halves."""
    pair = tiles.stacked(sms)
    return pair + [[cols * sms, 0] for _, cols in _sums_spread(down, across)[len(pair) :]]


@gluon.constexpr_function
def sums_layout(cols: int, down: int, across: int, sms: int) -> TensorMemoryLayout:
    return TensorMemoryLayout((LANES.value, cols), 1, _sums_spread(down, across), two_ctas=sms == 2)


@gluon.constexpr_function
def chunk_layout(cols: int, blocks: int) -> gl.BlockedLayout:
    """Each thread reads a row from its own lane."""
    return gl.BlockedLayout([1, cols], [32, 1], [4, 1], [0, 1], tiles.stacked(blocks))
