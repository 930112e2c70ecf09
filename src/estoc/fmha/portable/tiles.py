"""Loading and multiplying tiles, for the portable kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.fmha import sequences, views
from estoc.fmha.sequences import Sequence, Sequences
from estoc.fmha.views import Lines, View


class Inputs(NamedTuple):
    q: View
    k: View
    v: View
    tile_m: Any  # queries
    tile_n: Any  # keys
    k_width: Any  # columns of q and k that a tile holds
    v_width: Any
    ahead: Any  # keys that a block pulls into the L2 while the previous kernel ends
    chunk: Any  # for heads too wide to hold: the columns that `scores` reads at a time
    piece: Any  # multistage: columns in each piece of a tile
    held: Any  # multistage: how many of the tiles that stay are kept in registers


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, sums: tl.tensor = None) -> tl.tensor:
    if b.dtype == tl.float32:
        # Six products of bfloat16 thirds are as exact as float32, and still use the tensor cores.
        return tl.dot(a, b, sums, input_precision="bf16x6")
    else:
        return tl.dot(a.to(b.dtype), b, sums)


@triton.jit
def scores(
    chunk: tl.constexpr, a: View, a_at: Lines, a_tile: tl.tensor, b: View, b_at: Lines, b_tile: tl.tensor
) -> tl.tensor:
    """a . b for each pair of lines: from the tiles if they hold whole heads, and else from memory."""
    if chunk == 0:
        return dot(a_tile, tl.trans(b_tile))
    else:
        sums = tl.zeros((a_tile.shape[0], b_tile.shape[0]), tl.float32)
        for first in range(0, a.size, chunk):
            dims = first + tl.arange(0, chunk)[None, :]
            sums = dot(views.load(a, a_at, dims), tl.trans(views.load(b, b_at, dims)), sums)
        return sums


@triton.jit
def columns(part: tl.tensor, width: tl.constexpr) -> tl.tensor:
    return part * width + tl.arange(0, width)[None, :]


@triton.jit
def query_lines(view: View, sequence: Sequence, head: tl.tensor, rows: tl.tensor) -> Lines:
    return views.lines(view, sequence.q_batch, sequence.q_start + rows, head, rows < sequence.queries)


@triton.jit
def key_lines(
    k: View, v: View, all: Sequences, sequence: Sequence, head: tl.tensor, keys: tl.tensor
) -> tl.tuple:
    batch, rows = sequences.locate_keys(all, sequence, keys)
    valid = keys < sequence.keys
    return views.lines(k, batch, rows, head, valid), views.lines(v, batch, rows, head, valid)
