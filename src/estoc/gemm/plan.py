"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

from collections.abc import Sequence
from typing import Any

import torch

from estoc.gemm.builder import Choice
from estoc.runtime.executor import Executor
from estoc.runtime.memory import allocator


class Plan:
    """`tensors` are a, b, out, the addends and the extras; `floats` are alpha and the addends' scales."""

    def __init__(
        self, choice: Choice, executor: Executor, device: torch.device, deterministic: bool = True
    ) -> None:
        plans = {
            each: Plan(each, executor, device, deterministic) for each in set(dict(choice.parts).values())
        }
        self._slabs: list[tuple[Any, Plan]] = [(slab.windows, plans[each]) for slab, each in choice.parts]
        if self._slabs:
            return
        problem, target = choice.problem, executor.machine.target
        self._slot = problem.workspace_slot
        self._counters = executor.counters
        partials = choice.partition.workspace_bytes // 4
        self._partials = allocator([partials], [1], problem.sum_dtype, device) if partials else None
        self._temporaries = [
            (copy.slot, allocator([problem.span(copy)], [1], copy.dtype, device)) for _, copy in choice.copies
        ]
        self._spare = max([problem.copy_slot, *(slot + 1 for slot, _ in self._temporaries)]) - self._slot
        self._passes = [executor.prepare(each.launch(target)) for each in choice.passes]
        self._multiply = executor.prepare(choice.launch(target, deterministic))

    def __call__(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        if self._slabs:
            self._in_slabs(tensors, floats)
            return
        # Slots that this plan does not use hold the output, which the kernel never reaches through them.
        slots: list[Any] = [*tensors[: self._slot], *[tensors[2]] * self._spare]
        if self._partials:
            slots[self._slot] = self._partials()
            slots[self._slot + 1] = self._counters()
        if self._passes:
            for slot, allocate in self._temporaries:
                slots[slot] = allocate()
            for run in self._passes:
                run(slots, ())
        self._multiply(slots, floats)

    def _in_slabs(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        """One plan after another, on windows of the tensors. Each reuses the last one's temporaries."""
        for windows, plan in self._slabs:
            views = list(tensors)
            for slot, start, span in windows:
                whole = tensors[slot].detach()
                views[slot] = whole.as_strided((span,), (1,), int(whole.storage_offset()) + start)
            plan(views, floats)
