"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

import contextlib
import math
from typing import Any

import torch
from torch import Tensor

from estoc.errors import UnsupportedError
from estoc.fmha import builder, extents
from estoc.fmha.config import BackwardArrays
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.request import Gradients, Operands, Results, Settings, Wishes, needs_lse_rest
from estoc.runtime.executor import Executor, Run
from estoc.runtime.launch import Launch

_built: set[tuple[Any, ...]] = set()


def _slots(
    operands: Operands, results: Results, counters: Any, partials: Tensor | None, *more: Any
) -> list[Any]:
    """In the order of `Slot`. Unused ones hold the output, which no kernel reaches through them."""
    out, lse, lse_rest = results
    tensors = (*operands[:3], out, lse, counters, partials, *operands[3:], lse_rest, *more)
    return [out if tensor is None else tensor for tensor in tensors]


def _prepare(launches: list[Launch], executor: Executor) -> list[Run]:
    """Those without blocks are built too, so that no later length has to compile them."""
    runs = [executor.prepare(launch) for launch in launches]
    return [run for run, launch in zip(runs, launches, strict=True) if launch.blocks]


def _temporaries(out: Tensor, sizes: list[tuple[int, torch.dtype]]) -> list[Tensor | None]:
    return [out.new_empty(size, dtype=dtype) if size else None for size, dtype in sizes]


class ForwardPlan:
    def __init__(
        self, operands: Operands, settings: Settings, out: Tensor, with_lse: bool, executor: Executor
    ) -> None:
        problem, result = Problem.of(operands, settings), Array.of(Slot.out, out)
        choice = builder.choose_forward(problem, executor.machine)
        self._floats, self._partials = problem.floats, choice.partial_floats
        self._counters = executor.counters if choice.config.backend != "portable" else lambda: None
        self._runs = _prepare(choice.launches(result, with_lse, executor.machine), executor)
        self._sizes = choice.temporaries
        more = with_lse or self._partials or needs_lse_rest(False, problem.q.dtype)
        self._plain = not more and all(each is None for each in operands[3:])
        if executor.machine.real:
            _build_for_other_lengths(problem, result, executor)

    def run(self, operands: Operands, results: Results) -> None:
        out, counters = results[0], self._counters()
        if self._plain:  # the commonest call, in the least time
            slots: Any = (*operands[:3], out, out, out if counters is None else counters, out)
        else:
            partials = out.new_empty(self._partials, dtype=torch.float32) if self._partials else None
            slots = _slots(operands, results, counters, partials, *_temporaries(out, self._sizes))
        for run in self._runs:
            run(slots, self._floats)


def _build_for_other_lengths(problem: Problem, out: Array, executor: Executor) -> None:
    """Tiles depend on the lengths. A model's first call builds them all, so that no later one stalls."""
    settings, arrays = problem.settings, (problem.q, problem.k, problem.v, out, problem.bias, problem.sinks)
    indices = (problem.q_starts, problem.k_starts, problem.k_lengths, problem.page_table)
    model = (
        executor,
        (settings.backend, bool(settings.softcap), bool(settings.dropout)),
        problem.group,
        *(each.shape[3] for each in arrays[:3]),
        *(each and each.dtype for each in arrays + indices),
    )
    if model not in _built:
        for queries in builder.QUERY_COUNTS:
            other = problem.with_queries(queries)
            with contextlib.suppress(UnsupportedError):  # then no call will have that length
                for choice in builder.forward_choices(other, executor.machine):
                    _prepare(choice.launches(out.with_rows(other.queries), False, executor.machine), executor)
        _built.add(model)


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
        blanks, arrays = _backward_arrays(problem, operands, wishes, out, grad)
        # Kernels do not visit keys that no sequence uses, nor scores that the band hides.
        sparse = bool(problem.k_lengths or problem.page_table)
        self._blanks = list(zip(blanks, (False, sparse, sparse, True), strict=False))
        self._floats, self._dq_sums, self._counters = problem.floats, choice.dq_sums, executor.counters
        self._runs = _prepare(choice.launches(arrays, wishes.whole, executor.machine), executor)
        self._extents = [(extents.size(problem, over_keys), torch.int32) for over_keys in (False, True)]

    def __call__(
        self, operands: Operands, results: Results, grad: Tensor, grad_lse: Tensor | None
    ) -> tuple[Gradients, Tensor]:
        """The gradients, the sinks' aside, and delta."""
        assert results.lse is not None
        grads: list[Any] = [None] * 4
        for index, (blank, cleared) in enumerate(self._blanks):
            made = torch.empty_strided(blank.shape, blank.stride(), dtype=blank.dtype, device=grad.device)
            grads[index] = made.zero_() if cleared else made
        delta = torch.empty_like(results.lse)
        sums = delta.new_empty(self._dq_sums) if self._dq_sums else None
        by_query, by_key = _temporaries(delta, self._extents)
        more = (by_query, None, None, None, by_key, grad, grad_lse, delta, *grads, sums)
        slots = _slots(operands, results, self._counters(), None, *more)
        for run in self._runs:
            run(slots, self._floats)
        return Gradients(*grads), delta
