"""Models of the PTX wrappers for teams: clusters whose blocks run freely."""

from functools import partial
from typing import Any

import numpy as np

from estoc.device import compat, ptx
from estoc.sim.formats import INT32
from estoc.sim.ops import mbarrier
from estoc.sim.ops.mbarrier import Barrier, barrier_at
from estoc.sim.ordering import Access
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor, to_tensor
from estoc.sim.translate import Steps, models

_OFFSET_BITS = 20  # a simulated address is the number of a buffer, and an offset into it


@models(ptx.cluster_index)
def cluster_index() -> Tensor:
    return Tensor(current_role().block.index, INT32)


@models(ptx.join_team)
def join_team() -> Steps:
    current_role().require("cluster")
    yield from current_role().meet()


@models(compat.shared_address)
def shared_address(buffer: Shared) -> Tensor:
    addressed = current_role().block.addressed
    addressed.append(buffer)
    return Tensor(len(addressed) << _OFFSET_BITS, INT32)


def ring_at(address: Any) -> Shared:
    return current_role().block.addressed[(int(address) >> _OFFSET_BITS) - 1]


def item(address: Any) -> Shared:
    """The tile or barrier at `address`, in a ring whose address was taken."""
    ring, offset = ring_at(address), int(address) % (1 << _OFFSET_BITS)
    index, rest = divmod(offset, ring.bits.strides[0])
    if rest:
        raise SimulationError("invalid", f"offset {offset} is not the start of an item of {list(ring.shape)}")
    return ring.index(index)


@models(ptx.is_leader)
def is_leader() -> Tensor:
    return to_tensor(True)


@models(ptx.rejoin_warp)
def rejoin_warp() -> None:
    """A role is one thread here."""


@models(ptx.init_barrier)
def init_barrier(barrier: Any, count: int) -> None:
    mbarrier.init(item(barrier), int(count))


@models(ptx.wait)
def wait(barrier: Any, phase: Any) -> Steps:
    return mbarrier.wait(item(barrier), phase)


@models(ptx.expect)
def expect(barrier: Any, size: int) -> Steps:
    return mbarrier.expect(item(barrier), int(size))


@models(ptx.arrive_in_team)
def arrive_in_team(barrier: Any, first: Any, blocks: Any, count: Any) -> Steps:
    role = current_role()
    role.gather_threads()
    for block in role.block.cluster.blocks[int(first) : int(first + blocks)]:
        barrier_at(item(barrier).within(block), role.access("arrival")).arrive(int(count))
    yield


@models(ptx.load_for_team)
def load_for_team(tma: Any, at: Any, barrier: Any, buffer: Any, line: Any, receivers: Any) -> None:
    role, descriptor = current_role(), tma.descriptor
    barrier, buffer, receivers = item(barrier), item(buffer), int(receivers) or 1 << role.block.rank
    blocks, lines = role.block.cluster.blocks, buffer.shape[0] // descriptor.map.parts
    if receivers >> len(blocks) or (lines % 8 and descriptor.map.swizzle_bytes):
        raise SimulationError(
            "invalid", f"{lines} lines cannot go to mask {receivers:b} of {len(blocks)} blocks"
        )
    lines = descriptor.map.lines or lines
    in_tensor, in_box = descriptor.clip("TMA load", at, buffer)
    if descriptor.memory.written:
        descriptor.memory.follow_writes(role, "TMA load", descriptor.offsets(in_tensor))
    tile = np.zeros(descriptor.map.block, descriptor.bits.dtype)
    tile[in_box] = descriptor.fetch(in_tensor)
    fetched = tile[0, 0, int(line) : int(line) + lines]

    def land(part: Shared, signal: Barrier, access: Access) -> None:
        part.bits[...] = fetched.view(part.bits.dtype)
        signal.deliver(access, fetched.nbytes)

    for block in blocks:
        if receivers >> block.rank & 1:
            part, access = buffer.within(block).slice(line, lines), role.start("TMA load")
            part.write(access)
            role.grid.later(partial(land, part, barrier_at(barrier.within(block)), access))
