"""The choices that make one kernel out of many."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any, Literal, Protocol

from estoc.arch import Machine, Target
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.runtime.launch import Launch

KernelSchedule = Literal["cooperative", "pingpong", "multistage", "thin", "one_sm", "two_sm"]


@dataclass(frozen=True)
class Config:
    backend: str
    tile: tuple[int, int, int]  # in the kernel's own frame: along N first if swapped
    stages: int
    schedule: KernelSchedule
    swap: bool = False  # compute the transpose, which puts a small M on the tensor core's narrow side
    cluster: tuple[int, int] = (1, 1)

    def options(self) -> dict[str, Any]:
        """The keyword arguments that make a product use this configuration."""
        return asdict(self)

    @property
    def sms(self) -> int:
        """That work on one tile."""
        return 2 if self.schedule == "two_sm" else 1

    @property
    def blocks(self) -> int:
        return self.cluster[0] * self.cluster[1]

    @property
    def cluster_tile(self) -> tuple[int, int, int]:
        """What a whole cluster computes, which is the scheduler's tile."""
        m, n, k = self.tile
        return m * self.cluster[0] // self.sms, n * self.cluster[1], k

    def stage_bytes(self, problem: Problem) -> int:
        m, n, k = self.tile
        return (m * problem.a.line_bytes(k) + n * problem.b.line_bytes(k)) // self.sms

    def stages_rule(self, most: int, target: Target) -> str | None:
        if self.stages < 2:
            return "a pipeline needs at least 2 stages"
        if self.stages > most:
            room = f"{target} has {target.chip.shared_bytes // 1024} KiB of shared memory"
            share = f"a {self.tile} tile gets at most {most} stages, not {self.stages}"
            return f"{room}, and beside the epilogue {share}"
        return None

    def __str__(self) -> str:
        tile = "x".join(map(str, self.tile))
        cluster = f", cluster {self.cluster[0]}x{self.cluster[1]}" if self.blocks > 1 else ""
        swapped = ", swapped" if self.swap else ""
        stages = f"{self.stages} stages" if self.stages > 1 else "1 stage"
        return f"{self.backend} {tile} {self.schedule}{cluster}, {stages}{swapped}"


class Backend(Protocol):
    """A mainloop, as the builder sees it. Problems are given in the kernel's frame, swapped if need be."""

    name: str

    @property
    def kinds(self) -> tuple[Kind, ...]: ...

    def refusal(self, problem: Problem, target: Target) -> str | None:
        """The rule that keeps every kernel of this backend from the problem."""

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterable[Config]:
        """The few configurations that the cost model chooses among, for the reading's problem, unswapped."""

    def schedules(self) -> tuple[KernelSchedule, ...]: ...

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        """Why `config` cannot be built. Triton aborts the process on some of these."""

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int: ...

    def reading(self, problem: Problem) -> Reading: ...

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        """How many blocks to keep on the GPU at once."""

    def microseconds(
        self, config: Config, problem: Problem, partition: Partition, machine: Machine
    ) -> float: ...

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch: ...
