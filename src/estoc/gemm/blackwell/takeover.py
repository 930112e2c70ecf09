"""Cluster launch control: a running cluster cancels one that has not started, and does its work.

The first block of the cluster asks, and the reply goes to every block. Each role reads each reply, and
counts those that it has read as its `turn`. After a refusal nobody may ask again.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.device import channel

_REPLY_BYTES = gl.constexpr(16)
_SLOTS = gl.constexpr(4)  # more than the tiles by which loading can be ahead of writing


class Replies(NamedTuple):
    slots: Any
    channel: channel.Channel


@gluon.constexpr_function
def _in_every_block(blocks: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(1, 1, 1, [0], [[0]] * (blocks.bit_length() - 1))


@gluon.jit
def allocate(readers: gl.constexpr) -> Replies:
    slots = gl.allocate_shared_memory(gl.int64, [_SLOTS, _REPLY_BYTES // 8], _in_every_block(gl.num_ctas()))
    empty = channel.barriers(_SLOTS, readers, gl.num_ctas())
    return Replies(slots, channel.Channel(channel.barriers(_SLOTS, 1), empty))


@gluon.jit
def ask(replies: Replies, turn: gl.tensor) -> None:
    full = channel.acquire(replies.channel, turn, _REPLY_BYTES)
    blackwell.clc.try_cancel(replies.slots.index(channel.stage(replies.channel, turn)), full)


@gluon.jit
def next_block(replies: Replies, turn: gl.tensor) -> gl.tensor:
    """The program that was cancelled, or -1 if there was none left."""
    channel.wait(replies.channel, turn)
    reply = blackwell.clc.load_result(replies.slots.index(channel.stage(replies.channel, turn)))
    block = -1
    if reply.is_canceled():
        block = reply.program_id(0)
    blackwell.fence_async_shared()  # the next reply in this slot is written asynchronously
    channel.release(replies.channel, turn)
    return block
