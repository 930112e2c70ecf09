"""Barriers in shared memory, which count arrivals, bytes and phases."""

from typing import Any

from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.sim.ordering import Access, Clock, Timeline
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Signal, current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.translate import Steps, models

# Of both the arrival count and the byte count, from the PTX manual.
LIMIT = (1 << 20) - 1


class Barrier(Signal, Timeline):
    """A phase ends when no arrivals and no bytes are outstanding."""

    def __init__(self, count: int) -> None:
        super().__init__()
        self.count = count
        self.arrivals = count
        self.bytes = 0
        self.phase = 0
        self.creation = current_role().access("initialisation")
        self.clock = Clock()  # what a wait learns
        self._gathered = Clock()  # the same, with the open phase's arrivals

    def __str__(self) -> str:
        return (
            f"phase {self.phase} of a barrier that lacks {self.arrivals} of {self.count} arrivals "
            f"and {self.bytes} bytes"
        )

    def arrive(self, count: int, expected_bytes: int = 0) -> None:
        current_role().release(self._gathered)
        self._count(count, expected_bytes)

    def arrive_late(self, access: Access, known: Clock) -> None:
        """One arrival, for a role that asked for it when it knew `known`."""
        access.timeline, access.time = self, self.phase + 1
        self._gathered.join(known)
        self._count(1, 0)

    def _count(self, count: int, expected_bytes: int) -> None:
        if count > self.arrivals:
            raise SimulationError("barrier", f"{count} more arrive at {self}")
        self.arrivals -= count
        self.bytes += expected_bytes
        if self.bytes > LIMIT:
            raise SimulationError("barrier", f"a barrier counts at most {LIMIT} bytes, not {self.bytes}")
        self._settle()

    def deliver(self, access: Access, size: int) -> None:
        """A copy has landed. Whoever sees this phase end may rely on it."""
        access.timeline, access.time = self, self.phase + 1
        self.bytes -= size
        if self.bytes < 0 and not self.arrivals:
            raise SimulationError("barrier", f"{-self.bytes} bytes more than expected come with {access}")
        self._settle()

    def _settle(self) -> None:
        if not self.arrivals and not self.bytes:
            self.phase += 1
            self.arrivals = self.count
            self._gathered[self] = self.phase
            self.clock = Clock(self._gathered)
            self.wake()


def barrier_at(shared: Shared, arrival: Access | None = None) -> Barrier:
    """If the barrier lies in another block, that block may not end before the `arrival`."""
    role, allocation = current_role(), shared.allocation
    barrier = allocation.barriers.get(shared.region.start)
    if barrier is None:
        raise SimulationError("barrier", "this barrier is not initialised")
    if allocation.block is not role.block:
        if not role.clock.follows(barrier.creation):
            raise SimulationError("barrier", f"no cluster barrier lies between this and {barrier.creation}")
        if arrival:
            allocation.visits[shared.region.start, role.name] = arrival
    return barrier


def _leads(shared: Shared) -> bool:
    """Blocks that a barrier's layout does not tell apart share one, which lies in the first of them."""
    return not shared.allocation.block.rank & shared.spread.alike


def in_leader(shared: Shared) -> Shared:
    return shared if _leads(shared) else shared.within(shared.allocation.block.alike(shared.spread.alike)[0])


def _arrive(shared: Shared, count: int, expected_bytes: int = 0) -> None:
    arrival = None if _leads(shared) else current_role().access("arrival")
    barrier_at(in_leader(shared), arrival).arrive(count, expected_bytes)


@models(mbarrier.init)
def init(mbarrier: Shared, count: int) -> None:
    count <<= mbarrier.spread.alike.bit_count()  # each block that shares it arrives so often
    if not 1 <= count <= LIMIT:
        raise SimulationError("barrier", f"a barrier counts from 1 to {LIMIT} arrivals, not {count}")
    if _leads(mbarrier):
        mbarrier.allocation.barriers[mbarrier.region.start] = Barrier(int(count))


@models(mbarrier.invalidate)
def invalidate(mbarrier: Shared) -> None:
    if _leads(mbarrier):
        barrier_at(mbarrier)
        del mbarrier.allocation.barriers[mbarrier.region.start]


@models(mbarrier.expect)
def expect(mbarrier: Shared, size: int, pred: Any = True) -> Steps:
    if pred:
        _arrive(mbarrier, 1, int(size))
        yield


@models(mbarrier.arrive)
def arrive(mbarrier: Shared, *, count: int = 1, pred: Any = True) -> Steps:
    if pred:
        current_role().gather_threads()  # Triton joins the role's warps before one thread arrives
        _arrive(mbarrier, count)
        yield


@models(mbarrier.wait)
def wait(mbarrier: Shared, phase: Any, pred: Any = True, deps: Any = ()) -> Steps:
    """Only the parity is compared, so a waiter that falls two phases behind hangs, as on the GPU."""
    if pred and _leads(mbarrier):
        barrier, parity = barrier_at(mbarrier), int(phase)
        if parity not in (0, 1):
            raise SimulationError("barrier", f"a phase is 0 or 1, not {parity}")
        while barrier.phase & 1 == parity:
            yield barrier
        current_role().clock.join(barrier.clock)
