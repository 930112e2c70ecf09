"""How a kernel gets at its operands: in place, or through launches that first rewrite them."""

from dataclasses import dataclass
from typing import Protocol

from estoc.arch import Machine, Target
from estoc.gemm.problem import Matrix, Problem
from estoc.runtime.launch import Launch


class Pass(Protocol):
    """One launch before the product. Its `str` completes the words "after ..."."""

    @property
    def pairs(self) -> tuple[tuple[Matrix, Matrix], ...]:
        """Each source with a temporary made from it. Temporaries have slots from `Problem.copy_slot` on."""

    def microseconds(self, machine: Machine) -> float: ...

    def launch(self, target: Target) -> Launch: ...


@dataclass(frozen=True)
class Reading:
    problem: Problem  # with the temporaries in place of their sources
    passes: tuple[Pass, ...] = ()

    def then(self, later: "Reading") -> "Reading":
        """`later` reads this one's problem."""
        return Reading(later.problem, self.passes + later.passes)


def free_slot(problem: Problem) -> int:
    """The first slot that neither the call nor a temporary operand has."""
    operands = (problem.a, problem.b, *problem.a.pieces, *problem.b.pieces)
    return max(problem.copy_slot, *(operand.slot + 1 for operand in operands))
