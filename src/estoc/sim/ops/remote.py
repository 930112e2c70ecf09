"""The model of `estoc.device.remote`."""

from typing import Any

from estoc.device import remote
from estoc.sim.ops.mbarrier import barrier_at
from estoc.sim.ops.team import item, ring_at
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models


@models(remote.send)
def send(tile: Tensor, buffer: Any, offset: Any, barrier: Any, rank: Any) -> None:
    role, size = current_role(), tile.type.nbytes
    role.require("cluster")
    if not 0 <= int(rank) < len(role.block.cluster.blocks) or int(offset) % size:
        raise SimulationError("invalid", f"block {int(rank)} has no tile of {size} bytes at {int(offset)}")
    block, index = role.block.cluster.blocks[int(rank)], int(offset) // size
    target = ring_at(buffer).reinterpret(tile.dtype, (index + 1, *tile.shape)).index(index).within(block)
    signal, access = barrier_at(item(barrier).within(block)), role.start("remote store")
    target.write(access)

    def land() -> None:
        target.bits[...] = tile.format.encode(tile.data)
        signal.deliver(access, size)

    role.grid.later(land)
