"""A choice made ready to run: kernels loaded, parameters laid out, temporaries sized."""

from collections.abc import Sequence
from typing import Any

import torch

from estoc.gemm import align
from estoc.gemm.builder import Choice
from estoc.runtime.executor import Executor


class Plan:
    def __init__(
        self, choice: Choice, executor: Executor, device: torch.device, deterministic: bool = True
    ) -> None:
        problem, target = choice.problem, executor.machine.target
        self.choice = choice
        self._device = device
        self._counters = executor.counters
        self._partials = choice.partition.workspace_bytes // 4
        self._copies = [(copy.slot, problem.span(copy), copy.dtype) for _, copy in choice.copies]
        self._slot = problem.workspace_slot
        self._align = (
            executor.prepare(align.launch(problem, choice.copies, target)) if choice.copies else None
        )
        self._multiply = executor.prepare(choice.launch(target, deterministic))

    def __call__(self, tensors: Sequence[torch.Tensor], floats: Sequence[float]) -> None:
        """`tensors` are a, b, out and the addends; `floats` are alpha and the addends' scales."""
        # Slots that this plan does not use hold the output, which the kernel never reaches through them.
        out = tensors[2]
        slots: list[Any] = [*tensors[: self._slot], out, out, out, out]
        # Temporaries come from PyTorch's allocator, which keeps streams and graph captures apart.
        if self._partials:
            slots[self._slot] = torch.empty(self._partials, dtype=torch.float32, device=self._device)
            slots[self._slot + 1] = self._counters()
        if self._align:
            for slot, size, dtype in self._copies:
                slots[slot] = torch.empty(size, dtype=dtype, device=self._device)
            self._align(slots, ())
        self._multiply(slots, floats)
