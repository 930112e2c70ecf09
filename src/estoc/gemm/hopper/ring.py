"""The ring of stages between the Hopper kernel's producer and a format's MMA step.

A stage holds one tile of each feed. Feeds of `a` have a tile for each consumer that shares the work, and
feeds of `b` have one for all. Gluon's tensors are powers of two, so a tile 192 wide has two feeds of `b`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import channel, tiles
from estoc.device import team as teams
from estoc.gemm import mapped


class Feed(NamedTuple):
    matrix: mapped.Mapped
    offset: Any  # of its first row in the tile
    depth: Any  # its columns in one K step
    repeats: Any = 1  # tiles of following rows, which lie end to end in a stage
    member_rows: Any = 0  # woven rows from one member of a batch to the next
    woven: Any = False  # see weaving.py


class Mainloop(NamedTuple):
    a: tuple[Feed, ...]
    b: tuple[Feed, ...]
    team: teams.Team
    stage_bytes: Any
    lead: Any  # K steps of the first feed to prefetch
    format: Any  # whatever else `multiply` needs
    multiply: Any  # (mainloop, ring, work, first step, consumer, chunk_cols) -> the sums, as column chunks
    rows: Any  # for each consumer
    cols: Any
    widths: Any
    tile_k: Any
    stages: Any
    consumers: Any
    sharers: Any  # consumers that work on the same tile
    registers: Any  # for each consumer thread
    alternates: Any  # whether sharers take turns to issue each step's MMAs


class Ring(NamedTuple):
    a: Any
    b: Any
    channel: teams.Channel
    turns: Any


@gluon.jit
def zeros(mainloop: Mainloop, dtype: gl.constexpr = gl.float32, depth: gl.constexpr = 16) -> gl.tuple:
    """A consumer's sums for each piece of the tile's width, for instructions that take `depth` of K."""
    return [gl.zeros([mainloop.rows, cols], dtype, tiles.wgmma_sums(cols, depth)) for cols in mainloop.widths]


@gluon.jit
def wait(ring: Ring, step: gl.tensor, pred: gl.tensor = True) -> gl.tensor:
    """The stage of this step, once it is full."""
    channel.wait(ring.channel.barriers, step, pred)
    return stage_of(ring, step)


@gluon.jit
def stage_of(ring: Ring, step: gl.tensor) -> gl.tensor:
    return channel.stage(ring.channel.barriers, step)


@gluon.jit
def a_tile(
    mainloop: Mainloop, ring: Ring, feed: gl.constexpr, stage: gl.tensor, consumer: gl.constexpr
) -> gl.shared_memory_descriptor:
    """As rows x K."""
    buffer = ring.a[feed].index(stage * mainloop.sharers + consumer % mainloop.sharers)
    return mapped.view(buffer, mainloop.a[feed].matrix.transposed)


@gluon.jit
def b_tile(
    mainloop: Mainloop, ring: Ring, feed: gl.constexpr, stage: gl.tensor
) -> gl.shared_memory_descriptor:
    """As K x columns."""
    return mapped.view(ring.b[feed].index(stage), not mainloop.b[feed].matrix.transposed)


@gluon.jit
def release(mainloop: Mainloop, ring: Ring, step: gl.tensor, pred: gl.tensor = True) -> None:
    teams.release(mainloop.team, ring.channel, step, pred)


@gluon.jit
def await_turn(ring: Ring, number: gl.tensor, consumer: gl.constexpr) -> None:
    """Each consumer numbers its own turns. The first one's comes first."""
    mbarrier.wait(ring.turns.index(consumer), (number + 1 - consumer) & 1)


@gluon.jit
def end_turn(ring: Ring, consumer: gl.constexpr) -> None:
    mbarrier.arrive(ring.turns.index(1 - consumer))


@gluon.jit
def pass_turn(mainloop: Mainloop, ring: Ring, consumer: gl.constexpr) -> None:
    """A tile's last MMA has been issued, so in ping-pong the other consumer may start."""
    if mainloop.consumers > mainloop.sharers:
        end_turn(ring, consumer)


@gluon.jit
def as_chunks(sums: gl.tuple, chunk_cols: gl.constexpr) -> gl.tuple:
    chunks: gl.tuple = ()
    for piece in gl.static_range(len(sums)):
        chunks += tiles.column_chunks(sums[piece], chunk_cols, tiles.wgmma_sums(chunk_cols))
    return chunks
