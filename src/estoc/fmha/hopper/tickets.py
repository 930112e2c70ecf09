"""Hand out work to persistent blocks. The producer warp draws each ticket and passes it to the consumers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import channel
from estoc.fmha.schedule import Schedule

_SCALAR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class Tickets(NamedTuple):
    counter: Any
    numbers: Any
    channel: channel.Channel


@gluon.jit
def allocate(counter: gl.tensor, consumers: gl.constexpr) -> Tickets:
    return Tickets(
        counter, gl.allocate_shared_memory(gl.int32, [2, 1], _SCALAR), channel.allocate(2, consumers)
    )


@gluon.jit
def draw(tickets: Tickets, schedule: Schedule) -> gl.tensor:
    """A block's first ticket is its own number, and it draws once after each. So the last draw is known."""
    drawn = gl.atomic_add(tickets.counter, 1, sem="relaxed")
    if drawn == schedule.tickets - 1:
        gl.atomic_add(tickets.counter, -schedule.tickets, sem="relaxed")
    return gl.num_programs(0) + drawn


@gluon.jit
def send(tickets: Tickets, step: gl.tensor, ticket: gl.tensor) -> None:
    channel.wait_until_free(tickets.channel, step)
    value = gl.full([1], ticket, gl.int32, gl.BlockedLayout([1], [32], [1], [0]))
    tickets.numbers.index(channel.stage(tickets.channel, step)).store(value)
    channel.publish(tickets.channel, step)


@gluon.jit
def receive(tickets: Tickets, step: gl.tensor) -> gl.tensor:
    channel.wait(tickets.channel, step)
    value = tickets.numbers.index(channel.stage(tickets.channel, step)).load(
        gl.BlockedLayout([1], [32], [4], [0])
    )
    ticket = gl.max(value, 0)
    channel.release(tickets.channel, step)
    return ticket
