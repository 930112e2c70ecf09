"""Fetch a tile whose lines come alternately from the two halves of a matrix, in runs.

The map's axes are [pair of runs, half, line of the run, K], so one copy does it and nothing is rearranged.
"""

import triton
import triton.language as tl

from estoc.device import ptx
from estoc.runtime.launch import Tma


@triton.jit
def load_for_team(
    tma: Tma,
    row: tl.tensor,
    col: tl.tensor,
    barrier: tl.tensor,
    buffer: tl.tensor,
    line: tl.tensor,
    receivers: tl.tensor,
    run: tl.constexpr,
) -> None:
    """As `ptx.load_for_team`, from woven row `row`. That and `line` are multiples of two runs."""
    pair = ((row + line).to(tl.uint32) // (2 * run)).to(tl.int32)
    # It adds `line` to the third coordinate, which must be zero here.
    ptx.load_for_team(tma, (pair, row * 0, -line, col), barrier, buffer, line, receivers)
