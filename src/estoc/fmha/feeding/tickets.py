"""Hand out work to persistent blocks.

To draw a ticket and work out what it stands for takes two microseconds, so a warp of its own does that. It
waits until the warp that streams tiles is near the end of the last one: any sooner would take work from
blocks that are about to be free. The other roles read the result from shared memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import channel, ptx
from estoc.fmha import schedule as schedules
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.sequences import Sequence, Sequences

VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_FIELDS = gl.constexpr(16)


class Tickets(NamedTuple):
    counter: Any
    numbers: Any
    channel: channel.Channel
    wanted: Any


@gluon.jit
def allocate(counter: gl.tensor, readers: gl.constexpr) -> Tickets:
    numbers = gl.allocate_shared_memory(gl.int32, [2 * _FIELDS, 1], VECTOR)
    return Tickets(counter, numbers, channel.allocate(2, readers), channel.barriers(1, 1))


@gluon.jit
def first(tickets: Tickets, schedule: Schedule, all: Sequences) -> Work:
    """The caller must still wait for the previous kernel: work that needs no memory is found before that."""
    if all.has_q_starts or all.has_k_starts or all.has_k_lengths or schedule.masked:
        ptx.wait_for_previous_kernel()
    return _redeem(tickets, schedule, all, gl.program_id(0))


@gluon.jit
def want(tickets: Tickets, pred: gl.tensor) -> None:
    """Once for each ticket: let the next be drawn."""
    mbarrier.arrive(tickets.wanted.index(0), pred=pred)


@gluon.jit
def following(tickets: Tickets, schedule: Schedule, all: Sequences, step: gl.tensor) -> Work:
    """The work after that of `step`."""
    mbarrier.wait(tickets.wanted.index(0), step & 1)
    return _redeem(tickets, schedule, all, _draw(tickets, schedule))


@gluon.jit
def _draw(tickets: Tickets, schedule: Schedule) -> gl.tensor:
    """A block's first ticket is its own number, and it draws once after each. So the last draw is known."""
    drawn = gl.atomic_add(tickets.counter, 1, sem="relaxed")
    if drawn == schedule.tickets - 1:
        gl.atomic_add(tickets.counter, -schedule.tickets, sem="relaxed")
    return gl.num_programs(0) + drawn


@gluon.jit
def _redeem(tickets: Tickets, schedule: Schedule, all: Sequences, ticket: gl.tensor) -> Work:
    """The work for `ticket`, or for a later one if that is empty. Work that does not exist marks the end."""
    work = schedules.work(schedule, all, gl.minimum(ticket, schedule.tickets - 1))
    if schedule.packed or (schedule.over_keys and all.has_k_lengths):
        while (ticket < schedule.tickets) & ~work.exists:
            ticket = _draw(tickets, schedule)
            work = schedules.work(schedule, all, gl.minimum(ticket, schedule.tickets - 1))
    exists = ticket < schedule.tickets
    return Work(work.sequence, work.head, work.part, work.first, work.partial, exists, work.split)


@gluon.jit
def send(tickets: Tickets, step: gl.tensor, work: Work, begin: gl.tensor, end: gl.tensor) -> None:
    """`begin` and `end` are the range of blocks to stream."""
    channel.wait_until_free(tickets.channel, step)
    rest = (work.head, work.part, work.first, work.partial, work.exists.to(gl.int32), begin, end)
    for index in gl.static_range(_FIELDS):
        number = work.sequence[index] if index < len(work.sequence) else rest[index - len(work.sequence)]
        _field(tickets, step, index).store(
            gl.full([1], number, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
        )
    channel.publish(tickets.channel, step)


@gluon.jit
def receive(tickets: Tickets, all: Sequences, step: gl.tensor) -> gl.tuple:
    layout: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    channel.wait(tickets.channel, step)
    n = ()  # type: tuple[Any, ...]
    for index in gl.static_range(_FIELDS):
        n += (gl.max(_field(tickets, step, index).load(layout), 0),)
    channel.release(tickets.channel, step)
    k_start = n[5] if all.has_k_starts else 0  # as a constant, it lets loads of the bias be vectors
    sequence = Sequence(n[0], n[1], n[2], n[3], n[4], k_start, n[6], n[7], n[8])
    return Work(sequence, n[9], n[10], n[11], n[12], n[13] != 0, 0), n[14], n[15]


@gluon.jit
def _field(tickets: Tickets, step: gl.tensor, index: gl.constexpr) -> gl.shared_memory_descriptor:
    return tickets.numbers.index(channel.stage(tickets.channel, step) * _FIELDS + index)
