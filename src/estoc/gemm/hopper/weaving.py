"""A gated weight that is stored in two halves: feeds that put each gate's row near its up's."""

from dataclasses import replace

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import ptx, woven
from estoc.device import team as teams
from estoc.gemm import mapped
from estoc.gemm.activation import RUN
from estoc.gemm.config import Config
from estoc.gemm.hopper import geometry
from estoc.gemm.hopper.ring import Feed
from estoc.gemm.problem import Matrix, Problem
from estoc.runtime.launch import Int

Feeds = tuple[Feed, ...]

_RUN = gl.constexpr(RUN)


def obstacle(config: Config, problem: Problem) -> str | None:
    """Why this kernel cannot fetch the weight woven."""
    assert problem.activation
    axis = problem.activation.axis
    weight = (problem.a, problem.b)[axis]
    if problem.kind == "sparse" or problem.a.pieces or problem.b.pieces:
        return "the Hopper kernels read sparse and split float32 weights only in order"
    if weight.encoding and problem.b.dtype.itemsize == 1:
        return "the Hopper kernels read the block scales of two 8-bit operands only in order"
    if weight.fast_axis == 0 or weight.shape[0] % (2 * RUN):
        return f"TMA needs a weight that is contiguous in K, with a multiple of {RUN} rows in each half"
    if not all(map(_is_stacked, (weight, weight.encoding.scales if weight.encoding else weight))):
        return "TMA needs each expert's rows to follow the last one's"
    if problem.copies(weight)[1] * weight.shape[0] >= 1 << 30:
        return "a woven weight's rows are counted twice over in int32, so all experts have under 2^30"
    if axis and min(geometry.widths(config.tile[1])) < 2 * RUN * config.cluster[0]:
        return f"each block of a cluster must fetch at least {2 * RUN} rows of the weight"
    return None


def _is_stacked(matrix: Matrix) -> bool:
    return matrix.batch_strides in ((0, 0), (0, matrix.shape[0] * matrix.strides[0]))


def weave(problem: Problem, a: Feeds, b: Feeds) -> tuple[Feeds, Feeds]:
    if not (problem.activation and problem.activation.woven):
        return a, b
    return (a, tuple(map(_woven, b))) if problem.activation.axis else (tuple(map(_woven, a)), b)


def _woven(feed: Feed) -> Feed:
    tensor = feed.matrix.tma
    (members, rows, depth), pitch = tensor.shape[1:], tensor.strides[2]
    # The map has no axis left for a batch, so its first axis runs on over the members' second halves.
    pairs = (2 * members - 1) * rows // (2 * RUN)
    shape, strides = (pairs, 2, RUN, depth), (RUN * pitch, rows // 2 * pitch, pitch, 1)
    tensor = replace(tensor, shape=shape, strides=strides, lines=0, woven=True)
    apart = Int(2 * rows) if members > 1 else 0
    return feed._replace(matrix=feed.matrix._replace(tma=tensor), member_rows=apart, woven=True)


@gluon.jit
def load_for_team(
    feed: Feed,
    batch: gl.tuple,
    row: gl.tensor,
    col: gl.tensor,
    barrier: gl.tensor,
    ring: gl.tensor,
    index: gl.tensor,
    turn: teams.Turn,
) -> None:
    """As `mapped.load_for_team`."""
    block: gl.constexpr = feed.matrix.tma.descriptor.block_type
    line, receivers = mapped.own_part(feed.matrix, turn)
    row += batch[1] * feed.member_rows
    woven.load_for_team(
        feed.matrix.tma, row, col, barrier, ring + index * block.nbytes, line, receivers, _RUN
    )


@gluon.jit
def prefetch(feed: Feed, row: gl.tensor, col: gl.tensor) -> None:
    ptx.prefetch_tile(feed.matrix.tma, (row // (2 * _RUN), row * 0, row * 0, col))
