"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

import math
from typing import Any

import torch
from torch import Tensor

from estoc.fmha import builder
from estoc.fmha.config import BackwardArrays
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.request import Gradients, Operands, Results, Settings, Wishes
from estoc.runtime.executor import Executor


def _slots(
    operands: Operands, results: Results, counters: Any, partials: Tensor | None, *more: Any
) -> list[Any]:
    """In the order of `Slot`. Unused ones hold the output, which no kernel reaches through them."""
    out, lse, lse_rest = results
    tensors = (*operands[:3], out, lse, counters, partials, *operands[3:], lse_rest, *more)
    return [out if tensor is None else tensor for tensor in tensors]


class ForwardPlan:
    def __init__(
        self, operands: Operands, settings: Settings, out: Tensor, with_lse: bool, executor: Executor
    ) -> None:
        problem = Problem.of(operands, settings)
        choice = builder.choose_forward(problem, executor.machine)
        self._floats, self._partials = problem.floats, choice.partial_floats
        self._counters = executor.counters if choice.config.backend == "hopper" else lambda: None
        # The merge is built even if nothing is split, so that no later length has to compile it.
        launches = choice.launches(Array.of(Slot.out, out), with_lse, executor.machine)
        self._attend, self._merge = (executor.prepare(launch) for launch in launches)

    def __call__(self, operands: Operands, results: Results) -> None:
        partials = results.out.new_empty(self._partials, dtype=torch.float32) if self._partials else None
        slots = _slots(operands, results, self._counters(), partials)
        self._attend(slots, self._floats)
        if self._partials:
            self._merge(slots, self._floats)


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
        self._runs = [
            executor.prepare(each) for each in choice.launches(arrays, wishes.whole, executor.machine)
        ]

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
        sums = delta.new_zeros(self._dq_sums) if self._dq_sums else None
        slots = _slots(operands, results, self._counters(), None, grad, grad_lse, delta, *grads, sums)
        for run in self._runs:
            run(slots, self._floats)
        return Gradients(*grads), delta
