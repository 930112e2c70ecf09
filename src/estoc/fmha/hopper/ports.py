"""A channel as consumers use it in their inner loops: each warp waits and arrives for itself.

Triton's own barrier operations make a role's warps meet. These do not, so a channel counts one arrival for
each warp.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import channel as channels
from estoc.device import compat, ptx, warps


class Port(NamedTuple):
    channel: channels.Channel
    full: Any  # the barriers' addresses
    empty: Any


@gluon.jit
def of(channel: channels.Channel) -> Port:
    return Port(channel, compat.shared_address(channel.full), compat.shared_address(channel.empty))


@gluon.jit
def wait(port: Port, step: gl.tensor) -> None:
    ptx.wait(port.full + 8 * channels.stage(port.channel, step), channels.phase(port.channel, step))


@gluon.jit
def release(port: Port, step: gl.tensor) -> None:
    """This can overtake a load from the stage, so an MMA or a barrier must have waited for all of those."""
    warps.arrive(port.empty + 8 * channels.stage(port.channel, step))


@gluon.jit
def wait_until_free(port: Port, step: gl.tensor) -> None:
    ptx.wait(port.empty + 8 * channels.stage(port.channel, step), channels.phase(port.channel, step) ^ 1)


@gluon.jit
def publish(port: Port, step: gl.tensor) -> None:
    warps.arrive(port.full + 8 * channels.stage(port.channel, step))
