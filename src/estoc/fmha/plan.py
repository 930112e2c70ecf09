"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from estoc.arch import Machine
from estoc.errors import UnsupportedError
from estoc.fmha import builder, extents
from estoc.fmha.config import BackwardArrays
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.request import Operands, Results, Settings, Wishes, needs_lse_rest
from estoc.runtime.executor import Executor, Run, Slots
from estoc.runtime.launch import Launch

_built: set[tuple[Any, ...]] = set()
_OPERANDS = [Slot[name] for name in Operands._fields]


def _present(slots: Sequence[int], tensors: Sequence[Any]) -> list[int]:
    return [slot for slot, tensor in zip(slots, tensors, strict=True) if tensor is not None]


def _chain(launches: list[Launch], slots: Slots, executor: Executor) -> Run:
    """Those without blocks are built too, so that no later length has to compile them."""
    for launch in launches:
        if not launch.blocks:
            executor.prepare(launch)
    return executor.chain([launch for launch in launches if launch.blocks], slots)


class ForwardPlan:
    def __init__(
        self, operands: Operands, settings: Settings, out: Tensor, with_lse: bool, executor: Executor
    ) -> None:
        problem, result = Problem.of(operands, settings), Array.of(Slot.out, out)
        choice = builder.choose_forward(problem, executor.machine)
        with_rest = with_lse and needs_lse_rest(operands.additive, operands.q.dtype)
        given = [
            *_present(_OPERANDS, operands),
            Slot.out,
            *[Slot.lse] * with_lse,
            *[Slot.lse_rest] * with_rest,
        ]
        temporaries = dict(enumerate(choice.temporaries, Slot.query_extents))
        temporaries[Slot.partials] = choice.partial_floats, torch.float32
        slots = Slots(
            given, Slot.out, temporaries, None if choice.config.backend == "portable" else Slot.counters
        )
        self._run = _chain(choice.launches(result, with_lse, executor.machine), slots, executor)
        self._floats = problem.floats
        if executor.machine.real:
            others = _every_forward(problem, result, executor.machine)
            _build_for_other_lengths(problem, result, executor, None, others)

    def run(self, operands: Operands, results: Results) -> None:
        self._run([each for each in operands + results if each is not None], self._floats)


def _build_for_other_lengths(
    problem: Problem, out: Array, executor: Executor, wishes: Wishes | None, launches: Iterable[Launch]
) -> None:
    """Tiles depend on the lengths. A model's first call builds them all, so that no later one stalls."""
    settings, arrays = problem.settings, (problem.q, problem.k, problem.v, out, problem.bias, problem.sinks)
    indices = (problem.q_starts, problem.k_starts, problem.k_lengths, problem.page_table)
    model = (
        executor,
        wishes,
        (settings.backend, bool(settings.softcap), bool(settings.dropout)),
        problem.group,
        *(each.shape[3] for each in arrays[:3]),
        *(each and each.dtype for each in arrays + indices),
    )
    if model not in _built:
        for launch in launches:
            executor.prepare(launch)
        _built.add(model)


def _every_forward(problem: Problem, out: Array, machine: Machine) -> Iterator[Launch]:
    for queries in builder.QUERY_COUNTS:
        other = problem.with_queries(queries)
        with contextlib.suppress(UnsupportedError):  # then no call will have that length
            for choice in builder.forward_choices(other, machine):
                yield from choice.launches(out.with_rows(other.queries), False, machine)


def _every_backward(
    problem: Problem, arrays: BackwardArrays, wishes: Wishes, machine: Machine
) -> Iterator[Launch]:
    for length in builder.BACKWARD_LENGTHS:
        with contextlib.suppress(UnsupportedError):
            choice = builder.choose_backward(
                problem.with_lengths(length), machine, wishes.bias_grad, wishes.deterministic
            )
            yield from replace(choice, problem=problem).launches(arrays, wishes.whole, machine)


def _backward_arrays(
    problem: Problem, operands: Operands, wishes: Wishes, out: Tensor, grad: Tensor
) -> tuple[list[Tensor], BackwardArrays]:
    """Meta tensors for dq, dk, dv and perhaps the bias's gradient, and how the kernels see them all."""
    key_type = torch.float32 if problem.shared_keys else operands.k.dtype
    blanks = [
        torch.empty_like(tensor, dtype=dtype, device="meta")
        for tensor, dtype in ((operands.q, operands.q.dtype), (operands.k, key_type), (operands.v, key_type))
    ]
    dq, dk, dv = (Array.of(slot, blank) for slot, blank in enumerate(blanks, Slot.dq))
    dbias, shape = None, operands.score_shape
    if wishes.bias_grad and operands.bias is not None:
        # A broadcast bias sums its gradient by atomic additions, or to be deterministic, from a full copy.
        dtype = operands.bias.dtype if operands.bias.numel() == math.prod(shape) else torch.float32
        blanks.append(
            torch.empty(shape if wishes.deterministic else operands.bias.shape, dtype=dtype, device="meta")
        )
        dbias = Array.like_scores(Slot.dbias, blanks[-1], shape)
    return blanks, BackwardArrays(
        Array.of(Slot.out, out), Array.of(Slot.grad, grad), wishes.grad_lse, dq, dk, dv, dbias
    )


class BackwardPlan:
    """`blanks` are meta tensors like dq, dk, dv and perhaps the bias's gradient, which the caller makes."""

    def __init__(
        self,
        operands: Operands,
        settings: Settings,
        wishes: Wishes,
        out: Tensor,
        grad: Tensor,
        executor: Executor,
    ) -> None:
        problem = Problem.of(operands, settings)
        choice = builder.choose_backward(problem, executor.machine, wishes.bias_grad, wishes.deterministic)
        self.blanks, arrays = _backward_arrays(problem, operands, wishes, out, grad)
        # Kernels do not visit keys that no sequence uses, nor scores that the band hides.
        sparse = bool(problem.k_lengths or problem.page_table)
        self._cleared = [index for index in range(1, len(self.blanks)) if sparse or index == 3]
        given = [*_present(_OPERANDS, operands), Slot.out, Slot.lse, Slot.grad]
        given += [*[Slot.grad_lse] * wishes.grad_lse, *[Slot.lse_rest] * wishes.whole]
        given += [Slot.delta, *range(Slot.dq, Slot.dq + len(self.blanks))]
        temporaries: dict[int, tuple[int, torch.dtype]] = {
            Slot.query_extents: (extents.size(problem, False), torch.int32),
            Slot.key_extents: (extents.size(problem, True), torch.int32),
            Slot.dq_sums: (choice.dq_sums, torch.float32),
            Slot.absorbed: (builder.absorbed(arrays.grad).span * wishes.whole, grad.dtype),
        }
        slots = Slots(given, Slot.out, temporaries, Slot.counters)
        self._run = _chain(choice.launches(arrays, wishes.whole, executor.machine), slots, executor)
        self._floats = problem.floats
        if executor.machine.real:
            others = _every_backward(problem, arrays, wishes, executor.machine)
            _build_for_other_lengths(problem, arrays.out, executor, wishes, others)

    def run(self, inputs: Sequence[Tensor | None], delta: Tensor, grads: Sequence[Tensor]) -> None:
        """`inputs` are the operands, out, lse, the gradients of those two, and lse's rest."""
        for index in self._cleared:
            grads[index].zero_()
        self._run([*[each for each in inputs if each is not None], delta, *grads], self._floats)
