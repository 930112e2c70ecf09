"""The two warps that feed a forward kernel by TMA. One draws tickets and loads q; the other streams the rest.

They serve any kernel whose consumers each own some rows of queries, and share the keys.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import channel, ptx
from estoc.device.divide import divide
from estoc.fmha import schedule as schedules
from estoc.fmha import sequences
from estoc.fmha.feeding import mapped, tickets
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.sequences import Sequences


class Feed(NamedTuple):
    q: mapped.Mapped  # one consumer's rows
    k: mapped.Mapped
    v: mapped.Mapped
    bias: Any
    counter: Any
    consumers: Any
    staged_bias: Any  # it comes by TMA; otherwise consumers read it themselves
    stages: Any
    q_stages: Any


class Ring(NamedTuple):
    tiles: Any  # by stage and piece
    channel: channel.Channel


class Rings(NamedTuple):
    """In those of q and the bias, the consumers take a step each in turn."""

    q: Ring
    k: Ring
    v: Ring
    bias: Ring
    tickets: tickets.Tickets


@gluon.jit
def _ring(tensor: mapped.Mapped, stages: gl.constexpr, arrivals: gl.constexpr) -> Ring:
    ptx.prefetch_map(tensor.tma.symbol)
    return Ring(mapped.allocate(tensor, stages * tensor.pieces), channel.allocate(stages, arrivals))


@gluon.jit
def allocate(feed: Feed, arrivals: gl.constexpr, readers: gl.constexpr) -> Rings:
    """A consumer frees a stage with so many `arrivals`. `readers` more roles receive each ticket."""
    k = _ring(feed.k, feed.stages, arrivals * feed.consumers)
    v = _ring(feed.v, feed.stages, arrivals * feed.consumers)
    bias = _ring(feed.bias, feed.stages * feed.consumers, arrivals) if feed.staged_bias else k
    q = _ring(feed.q, feed.q_stages * feed.consumers, arrivals)
    return Rings(q, k, v, bias, tickets.allocate(feed.counter, readers + 1))


@gluon.jit
def tile(ring: Ring, step: gl.tensor, piece: gl.constexpr = 0) -> gl.shared_memory_descriptor:
    pieces: gl.constexpr = ring.tiles.shape[0] // ring.channel.full.shape[0]
    return ring.tiles.index(channel.stage(ring.channel, step) * pieces + piece)


@gluon.jit
def deal(feed: Feed, all: Sequences, schedule: Schedule, rings: Rings) -> None:
    work, served = tickets.first(rings.tickets, schedule, all), 0
    while work.exists:
        begin, end = schedules.key_blocks(schedule, work, feed.k.rows)
        tickets.send(rings.tickets, served, work, begin, end)
        ptx.wait_for_previous_kernel()
        _load_queries(feed.q, rings.q, served, work, 0, feed.consumers)
        work = tickets.following(rings.tickets, schedule, all, served)
        served += 1
    tickets.send(rings.tickets, served, work, 0, 0)
    ptx.let_next_kernel_start()


@gluon.jit
def stream(feed: Feed, all: Sequences, rings: Rings) -> None:
    ptx.wait_for_previous_kernel()
    served, step = 0, 0
    work, begin, end = tickets.receive(rings.tickets, all, served)
    while work.exists:
        tickets.want(rings.tickets, begin == end)
        for block in range(begin, end):
            _load_keys(feed.k, rings.k, step, all, work, block, 0)
            tickets.want(rings.tickets, block + 1 == end)
            if feed.staged_bias:
                _load_queries(feed.bias, rings.bias, step, work, block * feed.k.rows, feed.consumers)
            _load_keys(feed.v, rings.v, step, all, work, block, work.part * feed.v.width)
            step += 1
        served += 1
        work, begin, end = tickets.receive(rings.tickets, all, served)


@gluon.jit
def _load_queries(
    tensor: mapped.Mapped, ring: Ring, step: gl.tensor, work: Work, col: gl.tensor, consumers: gl.constexpr
) -> None:
    sequence = work.sequence
    for consumer in gl.static_range(consumers):
        own, first = step * consumers + consumer, work.first + consumer * tensor.rows
        _load(
            tensor,
            ring,
            own,
            sequence.q_batch,
            work.head,
            sequence.q_start + first,
            col,
            sequence.queries - first,
        )


@gluon.jit
def _load_keys(
    tensor: mapped.Mapped,
    ring: Ring,
    step: gl.tensor,
    all: Sequences,
    work: Work,
    block: gl.tensor,
    col: gl.tensor,
) -> None:
    key, head = block * tensor.rows, divide(work.head, all.group)
    batch, row = sequences.locate_keys(all, work.sequence, key)
    _load(tensor, ring, step, batch, head, row, col, work.sequence.keys - key)


@gluon.jit
def _load(
    tensor: mapped.Mapped,
    ring: Ring,
    step: gl.tensor,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    left: gl.tensor,
) -> None:
    full = channel.acquire(ring.channel, step, tensor.pieces * tensor.size)
    for piece in gl.static_range(tensor.pieces):
        mapped.load(
            tensor, batch * tensor.pieces + piece, head, row, col, left, full, tile(ring, step, piece)
        )
