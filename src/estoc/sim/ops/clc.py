"""Cluster launch control: a running cluster cancels one that has not started."""

from functools import partial

from triton.experimental.gluon.language.nvidia import blackwell

from estoc.sim.formats import BOOL, INT32, INT64
from estoc.sim.ops.mbarrier import Barrier, barrier_at
from estoc.sim.ordering import Access
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models


class Reply:
    def __init__(self, program: int) -> None:
        self._program = program

    def is_canceled(self) -> Tensor:
        return Tensor(int(self._program >= 0), BOOL)

    def program_id(self, dim: int) -> Tensor:
        if self._program < 0:
            raise SimulationError("invalid", "a reply that cancelled nothing names no program")
        return Tensor(0 if dim else self._program, INT32)


def try_cancel(result: Shared, barrier: Shared) -> None:
    """The cluster's first block asks. Every block gets the reply, and its 16 bytes on its own barrier."""
    role = current_role()
    role.require("clc")
    if result.format is not INT64 or result.bits.shape != (2,) or result.region.start % 16:
        raise SimulationError("invalid", "a reply needs two int64 in each block, aligned to 16 bytes")
    if role.block.rank:
        return
    if role.block.refused:
        raise SimulationError(
            "invalid", "a block that has seen a request to cancel fail may not make another"
        )
    deliveries = []
    for block in role.block.cluster.blocks:
        slot, access = result.within(block), role.start("launch control reply")
        slot.write(access)
        deliveries.append((slot, barrier_at(barrier.within(block)), access))

    def land(slot: Shared, signal: Barrier, access: Access, program: int) -> None:
        slot.bits[...] = program
        signal.deliver(access, slot.bits.nbytes)

    def decide() -> None:
        program = role.grid.cancel()
        for delivery in deliveries:
            role.grid.later(partial(land, *delivery, program))

    role.grid.later(decide)


def load_result(src: Shared) -> Reply:
    program = int(src.load().data[0])
    current_role().block.refused |= program < 0
    return Reply(program)


if hasattr(blackwell, "clc"):  # Triton 3.6 lacks it
    models(blackwell.clc.try_cancel)(try_cancel)
    models(blackwell.clc.load_result)(load_result)
