"""The ring of stages between the Blackwell kernel's loading warp and a format's MMA step.

A stage holds one tile of each feed: an operand, one of its pieces, or its scales.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import channel
from estoc.gemm import mapped, scheduler


class Feed(NamedTuple):
    matrix: mapped.Mapped
    rows: Any  # of the operand, in each of its own
    depth: Any  # its columns in one K step
    multicast: Any


@gluon.jit
def _nothing(mainloop: "Mainloop") -> gl.tuple:
    return ()


@gluon.jit
def _unchanged(
    format: gl.tuple, work: scheduler.Work, chunks: gl.tuple, rows: gl.tensor, cols: gl.tensor
) -> gl.tuple:
    return chunks


class Step(NamedTuple):
    """What a format does with its feeds."""

    format: Any  # whatever else they need
    multiply: Any  # (mainloop, ring, stage, sums, whether to add to them) issues one K step's MMAs
    allocate: Any = _nothing  # gives more tensor memory for that, which becomes `Ring.held`
    amend: Any = _unchanged  # gives the sums as the epilogue is to see them
    promotes: Any = 0  # the sums move to registers after so many K steps


class Mainloop(NamedTuple):
    a: tuple[Feed, ...]
    b: tuple[Feed, ...]
    step: Step
    down: Any  # blocks of the cluster along M
    across: Any
    sms: Any  # that share one MMA
    cols: Any  # of the sums in each block
    sum_buffers: Any
    stages: Any
    stage_bytes: Any  # that arrive in each block


class Ring(NamedTuple):
    a: Any
    b: Any
    channel: channel.Channel
    held: Any


@gluon.jit
def a_tile(
    mainloop: Mainloop, ring: Ring, feed: gl.constexpr, stage: gl.tensor
) -> gl.shared_memory_descriptor:
    """As rows x K."""
    return mapped.view(ring.a[feed].index(stage), mainloop.a[feed].matrix.transposed)


@gluon.jit
def b_tile(
    mainloop: Mainloop, ring: Ring, feed: gl.constexpr, stage: gl.tensor
) -> gl.shared_memory_descriptor:
    """As K x columns."""
    return mapped.view(ring.b[feed].index(stage), not mainloop.b[feed].matrix.transposed)
