"""Runs one launch: blocks, their warp roles and their copies, interleaved in a seeded random order."""

import random
import traceback
from collections import defaultdict, deque
from collections.abc import Callable
from contextvars import ContextVar
from functools import partial
from typing import Any

from estoc.runtime.launch import Launch
from estoc.sim.ordering import Access, Clock, Timeline
from estoc.sim.report import SimulationError, quote_stack, quote_suspended
from estoc.sim.translate import Steps, call

# A role yields nothing to let others run, a `Signal` to sleep on it, or this after a look at global memory
# that changed nothing.
POLLED = object()

# So many polls in a row, with nothing else left to run, count as a deadlock.
POLL_LIMIT = 100_000

_running: ContextVar["Role"] = ContextVar("role")
current_role = _running.get


class Signal:
    """What roles sleep on. Its `str` says what they wait for, should that never come."""

    def __init__(self) -> None:
        self.sleepers: list[Role] = []

    def wake(self) -> None:
        for role in self.sleepers:
            role.asleep_on = None
            role.grid.ready.append(role)
        self.sleepers.clear()


class Meeting(Signal):
    """The same role of every block in a cluster comes together."""

    def __init__(self, blocks: int) -> None:
        super().__init__()
        self.absent = blocks
        self.clock = Clock()
        self.value: Any = None

    def __str__(self) -> str:
        return f"{self.absent} more blocks of its cluster"


class Cluster:
    """One program. Without clusters it is a single block."""

    def __init__(self, index: int, size: int) -> None:
        self.index = index
        self.blocks = [Block(self, rank) for rank in range(size)]
        self.meetings: dict[int, Meeting] = {}  # by the number of the role


class Block:
    def __init__(self, cluster: Cluster, rank: int) -> None:
        self.cluster = cluster
        self.index = cluster.index
        self.rank = rank
        self.roles: list[Role] = []
        self.allocations: list[Any] = []
        self.addressed: list[Any] = []  # buffers whose address inline PTX was given
        self.paired = False  # whether two SMs share each MMA
        self.refused = False  # whether it has seen that launch control cancelled nothing

    def __str__(self) -> str:
        return f"block {self.index}" + (f".{self.rank}" if len(self.cluster.blocks) > 1 else "")

    def alike(self, bits: int) -> list["Block"]:
        """The blocks whose ranks differ from this one's only in `bits`. The first of them leads."""
        return [block for block in self.cluster.blocks if not (block.rank ^ self.rank) & ~bits]


class Role(Timeline):
    """One logical thread of tile operations: a partition of `warp_specialize`, or a whole block."""

    def __init__(self, grid: "Grid", block: Block, function: Any, args: Any, warps: int) -> None:
        self.grid = grid
        self.block = block
        self.number = len(block.roles)
        self.name = f"{block}, role {self.number} ({function.__name__})"
        self.warps = warps
        self.steps = call(function, *args)
        self.result: Any = None
        self.done = False
        self.on_end: Callable[[], None] = lambda: None
        self.asleep_on: Signal | None = None
        # A tile in global memory is touched by all of the role's threads, while one thread signals for it.
        # So those accesses have a timeline of their own, which moves on only when the threads meet.
        self.threads = Timeline()
        self.tensor_core = Timeline()  # counts the tcgen05 MMAs, of which only a commit brings news
        self.mmas = 0
        self.clock = Clock({self: 1})
        self.may_touch_global = not grid.launch.dependent
        self.in_flight: defaultdict[str, deque[Access]] = defaultdict(deque)
        block.roles.append(self)
        grid.ready.append(self)

    def access(self, what: str) -> Access:
        """An access that ends here and now."""
        return Access(what, self.name, self, self.clock[self])

    def start(self, what: str) -> Access:
        """An access that goes on in the background, until someone sets its time."""
        return Access(what, self.name, self, asynchronous=True)

    def retire(self, what: str, keep: int) -> None:
        """Wait for all but the newest `keep` of this role's operations of one kind, which end in order."""
        pending = self.in_flight[what]
        while len(pending) > keep:
            access = pending.popleft()
            access.timeline, access.time = self, self.clock[self]

    def gather_threads(self) -> None:
        self.clock[self.threads] = self.clock.get(self.threads, 0) + 1

    def release(self, into: Clock) -> None:
        """Let whoever acquires `into` know of all that this role has done so far."""
        into.join(self.clock)
        self.clock[self] += 1

    def meet(self, value: Any = None, orders: bool = True) -> Steps:
        """Wait for this role in the cluster's other blocks, and return the first block's `value`."""
        cluster = self.block.cluster
        meeting = cluster.meetings.setdefault(self.number, Meeting(len(cluster.blocks)))
        if orders:
            self.gather_threads()
            self.release(meeting.clock)
        if not self.block.rank:
            meeting.value = value
        meeting.absent -= 1
        if meeting.absent:
            yield meeting
        else:
            cluster.meetings.pop(self.number).wake()
        self.clock.join(meeting.clock)
        return meeting.value

    def require(self, feature: str) -> None:
        target = self.grid.launch.target
        if not target.has(feature):
            raise SimulationError("invalid", f"{target} has no {feature}")


class Grid:
    def __init__(
        self, launch: Launch, args: Any, memories: list[Any], resident: int, rng: random.Random
    ) -> None:
        self.launch = launch
        self.memories = memories
        self.ready: list[Role] = []
        self.cancellations = 0
        self._args = args
        self._resident = resident
        self._together = launch.cluster * launch.team
        self._rng = rng
        self._blocks: list[Block] = []
        self._background: list[tuple[Role, Callable[[], None]]] = []
        # CUDA promises no order of blocks.
        self._unstarted = rng.sample(range(launch.blocks), launch.blocks)

    def later(self, complete: Callable[[], None]) -> None:
        """Call `complete` at some random later moment."""
        self._background.append((current_role(), complete))

    def cancel(self) -> int:
        """Withdraw a program that has not started, or give -1. The GPU may refuse while some are left."""
        if not self._unstarted or self._rng.random() < 0.1:
            return -1
        self.cancellations += 1
        return self._unstarted.pop()

    def run(self) -> None:
        for _ in range(max(1, self._resident // self._together)):
            self._start_program()
        ready, background, chance = self.ready, self._background, self._rng.random
        # Launches differ in how fast copies are beside warps, and in how far one role may run ahead.
        copy_speed = self._rng.choice((0.02, 0.2, 1.0))
        persistence = self._rng.choice((0.0, 0.7, 0.95))
        polls = 0
        while (ready or background) and polls < POLL_LIMIT:
            if chance() * (len(ready) + copy_speed * len(background)) >= len(ready):
                self._as_role(*self._take(background))
                polls = 0
            else:
                role = self._take(ready)
                polled = self._as_role(role, self._advance, role, persistence)
                polls = polls + 1 if polled else 0
        if self._blocks:
            raise SimulationError("deadlock", self._describe_deadlock())

    def _take(self, items: list[Any]) -> Any:
        index = int(self._rng.random() * len(items))
        items[index], items[-1] = items[-1], items[index]
        return items.pop()

    def _as_role(self, role: Role, action: Callable[..., Any], *args: Any) -> Any:
        token = _running.set(role)
        try:
            return action(*args)
        except Exception as error:
            place = f"\n  in {role.name}{quote_stack(traceback.walk_tb(error.__traceback__))}"
            if isinstance(error, SimulationError):
                raise SimulationError(error.kind, error.message + place) from None
            raise SimulationError("invalid", f"{error!r}{place}") from error
        finally:
            _running.reset(token)

    def _advance(self, role: Role, persistence: float) -> bool:
        """Run `role` for a while, and say whether all that it did was poll."""
        try:
            first = request = next(role.steps)
            while request is None and self._rng.random() < persistence:
                request = next(role.steps)
        except StopIteration as end:
            role.result, role.done = end.value, True
            role.on_end()
            return False
        if isinstance(request, Signal):
            role.asleep_on = request
            request.sleepers.append(role)
        else:
            self.ready.append(role)
        return first is POLLED or isinstance(first, Meeting)  # a cluster meets around each poll

    def _start_program(self) -> None:
        if self._unstarted:
            for block in Cluster(self._unstarted.pop(), self._together).blocks:
                self._blocks.append(block)
                role = Role(self, block, self.launch.kernel, self._args, self.launch.warps)
                role.on_end = partial(self._end_block, block)

    def _end_block(self, block: Block) -> None:
        for allocation in block.allocations:
            allocation.free(block.roles[0])
        block.allocations.clear()
        self._blocks.remove(block)
        if all(other.roles[0].done for other in block.cluster.blocks):
            self._start_program()

    def _describe_deadlock(self) -> str:
        # Blocks tend to be stuck alike, so each place is quoted once.
        stuck: dict[str, list[Role]] = {}
        for block in sorted(self._blocks, key=lambda block: block.index):
            for role in block.roles:
                if not role.done:
                    stuck.setdefault(quote_suspended(role.steps), []).append(role)
        lines = [f"no role can go on, and {len(self._unstarted)} blocks have not started"]
        for place, (role, *others) in stuck.items():
            state = f"waits for {role.asleep_on}" if role.asleep_on else "polls global memory"
            alike = f" ({len(others)} more stand here)" if others else ""
            lines.append(f"  {role.name} {state}{alike}{place}")
        return "\n".join(lines)


class _End(Signal):
    def __str__(self) -> str:
        return "its partitions to end"


def fork(partitions: Any, warps: Any) -> Steps:
    """Run each (function, arguments) as a role of this block, and return what the first returns."""
    parent = current_role()
    parent.gather_threads()
    end = _End()
    children = [
        Role(parent.grid, parent.block, function, args, count)
        for (function, args), count in zip(partitions, warps, strict=True)
    ]
    for child in children:
        parent.release(child.clock)
        child.may_touch_global = parent.may_touch_global
        child.on_end = end.wake
    children[0].in_flight = parent.in_flight  # the first partition runs on the parent's warps
    while not all(child.done for child in children):
        yield end
    for child in children:
        child.gather_threads()
        child.release(parent.clock)
    parent.may_touch_global = children[0].may_touch_global
    return children[0].result
