"""Where a gated activation's two sums lie in a tile.

Along the gate's axis a tile has alternate runs of gates and ups. An interleaved weight is stored so, with
runs of one. A weight in two halves is woven as it is fetched: index i of the tile is then `stored` elsewhere.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from triton.experimental.gluon import language as gl

from estoc.gemm import strided
from estoc.gemm.activation import RUN
from estoc.gemm.problem import Problem
from estoc.runtime.launch import Int


class Gate(NamedTuple):
    half: Any  # of a woven weight's rows
    run: Any  # zero if there is no gate
    axis: Any
    gluon: Any  # whether the kernel's tiles have explicit layouts


NONE = Gate(0, 0, 1, True)


def argument(problem: Problem, gluon: bool = True) -> Gate:
    activation = problem.activation
    if not activation or not activation.gated:
        return NONE
    if not activation.woven:
        return Gate(0, 1, activation.axis, gluon)
    half = problem.out.shape[activation.axis]
    return Gate(Int(half, 1 if half % RUN else RUN), RUN, activation.axis, gluon)


@triton.jit
def unweave(gate: Gate, indices: tl.tensor) -> tl.tensor:
    """Gates past the last fall among the ups, which is harmless: their results lie outside the output."""
    return indices // (2 * gate.run) * gate.run + indices % gate.run + indices // gate.run % 2 * gate.half


@triton.jit
def stored(gate: Gate, block: strided.Block) -> strided.Block:
    """A block of sums, in the order of the weight's rows and so of their scales and biases."""
    if gate.run <= 1:
        return block
    elif gate.axis:
        return strided.Block(block.batch, block.top, block.left >> 1, block.rows, unweave(gate, block.cols))
    else:
        return strided.Block(block.batch, block.top >> 1, block.left, unweave(gate, block.rows), block.cols)


@triton.jit
def pick(gate: Gate, block: strided.Block, values: tl.tensor, side: tl.constexpr) -> tl.tensor:
    """The gates (side 0) or the ups among float32 `values`.

    A sum with zeros serves every layout. It costs nothing where a thread holds both, and else a shuffle.
    """
    rows: tl.constexpr = values.shape[0]
    cols: tl.constexpr = values.shape[1]
    bits = values.to(tl.int32, bitcast=True)
    if gate.axis:
        bits = tl.where((block.cols & gate.run) == side * gate.run, bits, 0)
        bits = tl.sum(tl.reshape(bits, (rows, cols // (2 * gate.run), 2, gate.run)), 2)
        return tl.reshape(bits, (rows, cols // 2)).to(tl.float32, bitcast=True)
    else:
        bits = tl.where((block.rows & gate.run) == side * gate.run, bits, 0)
        bits = tl.sum(tl.reshape(bits, (rows // (2 * gate.run), 2, gate.run, cols)), 1)
        return tl.reshape(bits, (rows // 2, cols)).to(tl.float32, bitcast=True)


@triton.jit
def halved(gate: Gate, block: strided.Block, picked: tl.tensor) -> strided.Block:
    """Where in the output the results of a block of sums go. `picked` has their shape and layout."""
    if not gate.run:
        return block
    elif gate.axis:
        rows = _alike(gate, block.rows, picked)
        return strided.Block(block.batch, block.top, block.left >> 1, rows, _count(gate, picked)[None, :])
    else:
        cols = _alike(gate, block.cols, picked)
        return strided.Block(block.batch, block.top >> 1, block.left, _count(gate, picked)[:, None], cols)


@triton.jit
def _count(gate: Gate, picked: tl.tensor) -> tl.tensor:
    if gate.gluon:
        return gl.arange(0, picked.shape[gate.axis], gl.SliceLayout(1 - gate.axis, picked.type.layout))
    else:
        return tl.arange(0, picked.shape[gate.axis])


@triton.jit
def _alike(gate: Gate, indices: tl.tensor, picked: tl.tensor) -> tl.tensor:
    if gate.gluon:
        return gl.convert_layout(indices, picked.type.layout, assert_trivial=True)
    else:
        return indices
