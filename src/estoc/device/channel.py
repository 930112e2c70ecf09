"""The two rings of barriers that pass buffers from a producer to its consumers.

Each side counts the buffers it has handled. That count, the `step`, gives both the stage and the phase.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Channel(NamedTuple):
    full: Any
    empty: Any


@gluon.constexpr_function
def _layout(blocks: int, group: int) -> mbarrier.MBarrierLayout:
    return mbarrier.MBarrierLayout([[(1 << bit) // group] for bit in range(blocks.bit_length() - 1)])


@gluon.jit
def barriers(
    count: gl.constexpr, arrivals: gl.constexpr, group: gl.constexpr = 1
) -> gl.shared_memory_descriptor:
    """In a cluster, each `group` of blocks shares a barrier: all arrive, and only the first waits."""
    layout: gl.constexpr = _layout(gl.num_ctas(), group)
    ring = gl.allocate_shared_memory(gl.int64, [count, gl.num_ctas() // group], layout)
    for index in gl.static_range(count):
        mbarrier.init(ring.index(index), count=arrivals)
    return ring


@gluon.jit
def allocate(stages: gl.constexpr, consumers: gl.constexpr) -> Channel:
    return Channel(barriers(stages, 1), barriers(stages, consumers))


@gluon.jit
def stage(channel: Channel, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) % channel.full.shape[0]).to(gl.int32)


@gluon.jit
def phase(channel: Channel, step: gl.tensor) -> gl.tensor:
    return (step.to(gl.uint32) // channel.full.shape[0]).to(gl.int32) & 1


@gluon.jit
def wait_until_free(channel: Channel, step: gl.tensor) -> None:
    # A fresh barrier counts as having passed phase 1, so the first lap does not wait.
    mbarrier.wait(channel.empty.index(stage(channel, step)), phase(channel, step) ^ 1)


@gluon.jit
def acquire(channel: Channel, step: gl.tensor, size: gl.constexpr) -> gl.shared_memory_descriptor:
    """Producer: wait until the stage is free, and return the barrier that `size` bytes of copies complete."""
    wait_until_free(channel, step)
    full = channel.full.index(stage(channel, step))
    mbarrier.expect(full, size)
    return full


@gluon.jit
def wait(channel: Channel, step: gl.tensor, pred: gl.tensor = True) -> None:
    """Consumer: wait until the stage is filled."""
    mbarrier.wait(channel.full.index(stage(channel, step)), phase(channel, step), pred)


@gluon.jit
def release(channel: Channel, step: gl.tensor, pred: gl.tensor = True) -> None:
    """Consumer: hand the stage back. Every MMA that reads it must have finished."""
    mbarrier.arrive(channel.empty.index(stage(channel, step)), pred=pred)


@gluon.jit
def publish(channel: Channel, step: gl.tensor) -> None:
    """Producer: hand over a stage that its own threads have filled, after `wait_until_free`."""
    mbarrier.arrive(channel.full.index(stage(channel, step)))
