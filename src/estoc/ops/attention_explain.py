"""Say which attention kernels a call would get, and why."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from estoc.arch import Machine
from estoc.errors import UnsupportedError
from estoc.fmha import builder
from estoc.fmha.problem import Problem
from estoc.ops import attention, attention_call, attention_checks

FUNCTIONS = (attention.attention, attention.scaled_dot_product_attention)


@dataclass(frozen=True, repr=False)
class Explanation:
    problem: Problem
    machine: Machine
    forward: builder.Forward
    backward: builder.Backward | UnsupportedError

    def __repr__(self) -> str:
        machine = self.machine
        lines = [
            f"{self.problem} on {machine.name} ({machine.target}, {machine.sms} SMs)",
            f"Forward: {self.forward}",
            f"  predicted time: {self.forward.microseconds:.1f} us",
            f"  workspace: {self.forward.workspace_bytes / 2**20:.2f} MiB",
            *self._passed_over(self.forward.config.backend, False),
            f"Backward: {self.backward}",
        ]
        if isinstance(self.backward, builder.Backward):
            lines.append(f"  workspace: {4 * self.backward.dq_sums / 2**20:.2f} MiB")
            lines += self._passed_over(self.backward.config.backend, True)
        return "\n".join(lines)

    def _passed_over(self, chosen: str, backward: bool) -> list[str]:
        return [
            f"  not {name}: {objection or f'it can run here; ask for backend={name!r}'}"
            for name, objection in builder.objections(self.problem, self.machine, backward).items()
            if name != chosen
        ]


def explain(
    function: Callable[..., Any], machine: Machine | None, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Explanation | str:
    if function is attention.attention:
        given = {name: value for name, value in kwargs.items() if name != "return_lse"}
        operands, settings = attention.request(*args, **given)
    else:
        operands, settings, _ = attention.sdpa_request(*args, **kwargs)
        attention_checks.check(operands, settings)
    operands = operands.rows_first(settings.heads_first)
    if machine is None:
        return (
            "PyTorch computes this: estoc's kernels need a GPU of sm_80 or later. Pass arch= to see theirs."
        )
    if attention_call.is_empty(operands):
        return "There are no queries or no keys, so no kernel runs."
    problem = Problem.of(operands, settings)
    bias_grad = operands.bias is not None and operands.bias.requires_grad
    backward: builder.Backward | UnsupportedError
    try:
        backward = builder.choose_backward(
            problem, machine, bias_grad, torch.are_deterministic_algorithms_enabled()
        )
    except UnsupportedError as refusal:
        backward = refusal
    return Explanation(problem, machine, builder.choose_forward(problem, machine), backward)
