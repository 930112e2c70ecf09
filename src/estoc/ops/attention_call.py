"""From tensors to attention launches. All that depends only on shapes and strides is done once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.fmha.problem import Array
from estoc.fmha.request import Gradients, Operands, Results, Settings, Wishes, needs_lse_rest
from estoc.ops import attention_checks as checks
from estoc.ops import attention_torch
from estoc.ops.plans import planned
from estoc.runtime import executor
from estoc.runtime.memory import allocator_like

_named: Any = tuple.__new__  # faster than a NamedTuple's own constructor


def is_empty(operands: Operands) -> bool:
    return 0 in (operands.q.numel(), operands.v.numel(), operands.keys, operands.sequences)


def _executor(operands: Operands) -> executor.Executor | None:
    """None where PyTorch computes."""
    return None if is_empty(operands) else executor.for_device(operands.q.device)


def _readable(operands: Operands) -> Operands:
    """As kernels can read them: no lazy signs, and indices side by side on the device."""
    tensors = [tensor if tensor is None else tensor.resolve_neg() for tensor in operands]
    tensors[5:9] = [
        each if each is None else each.to(operands.q.device).contiguous() for each in tensors[5:9]
    ]
    return Operands._make(tensors)


def blank_output(operands: Operands, settings: Settings) -> Tensor:
    """A meta tensor, [batch, row, head, dim]. If heads are first it follows q's order, as PyTorch's does."""
    q, dtype = operands.q, settings.out_dtype or operands.q.dtype
    out = torch.empty(*q.shape[:3], operands.v.shape[3], dtype=dtype, device="meta")
    if settings.heads_first and q.stride(1) <= q.stride(2):
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return out


def forward(operands: Operands, settings: Settings, with_lse: bool) -> Results:
    return planned(Forward, operands, settings, with_lse).run(operands)


class Forward:
    """What every call with the same shapes, strides, types and settings shares. It keeps no tensor alive."""

    def __init__(self, operands: Operands, settings: Settings, with_lse: bool) -> None:
        checks.check(operands, settings)
        seen = operands.rows_first(settings.heads_first)
        out = blank_output(seen, settings)
        given = out.transpose(1, 2) if settings.heads_first else out
        self._settings, self._new_out = settings, allocator_like(given, seen.q.device)
        lse = torch.empty(seen.score_shape[:3], dtype=attention_torch.wide_type(seen.q.dtype), device="meta")
        self._new_lse = allocator_like(lse, seen.q.device) if with_lse else None
        self._new_rest = self._new_lse if needs_lse_rest(seen.additive, seen.q.dtype) else None
        self._on_host = any(each is not None and each.is_cpu for each in operands[5:9])
        self._plan = None
        if runner := _executor(seen):
            from estoc.fmha.plan import ForwardPlan  # imports Triton, which the CPU path should not wait for

            readable = _readable(seen)
            self._copies = any(new is not old for new, old in zip(readable, seen, strict=True))
            self._plan = ForwardPlan(readable, settings, out, with_lse, runner)

    def run(self, operands: Operands) -> Results:
        settings = self._settings
        if self._on_host:
            checks.check_indices(operands.rows_first(settings.heads_first))
        lse, rest = self._new_lse, self._new_rest
        results = _named(Results, (self._new_out(), lse and lse(), rest and rest()))
        if self._plan:
            self._plan.run(
                _readable(operands.rows_first(settings.heads_first)) if self._copies else operands, results
            )
        else:
            seen = results._replace(out=results.out.transpose(1, 2)) if settings.heads_first else results
            attention_torch.forward(operands.rows_first(settings.heads_first), settings, seen)
        return results


def backward(
    operands: Operands,
    settings: Settings,
    results: Results,
    grad: Tensor,
    grad_lse: Tensor | None,
    bias: bool,
) -> Gradients:
    """The bias gets a gradient only if `bias` is set."""
    out, lse, rest = results
    if rest is not None:
        # Weights rebuilt from the rounded lse are off by one factor a row, which the gradients absorb.
        rest = rest.contiguous()
        grad_lse = None if grad_lse is None else grad_lse * (-rest).exp()
    # Only autograd has `rest`, and only it knows that `out` was not merged.
    wishes = (grad_lse is not None, bias, torch.are_deterministic_algorithms_enabled(), rest is not None)
    tensors = (*operands, out, lse, grad, grad_lse)
    return planned(Backward, tensors, settings, wishes).run(tensors, rest)


class Backward:
    """As `Forward`. Its tensors are the operands, out, lse, and the gradients of those two."""

    def __init__(self, tensors: Sequence[Any], settings: Settings, wishes: Sequence[bool]) -> None:
        self._settings, self._wishes = settings, Wishes(*wishes)
        self._plan, seen = None, self._rows_first(tensors)
        self._finished = False
        if runner := _executor(seen[0]):
            from estoc.fmha.plan import BackwardPlan

            operands, out, lse, grad, grad_lse = _for_kernels(*seen)
            pairs = zip((*operands, out, lse, grad, grad_lse), (*seen[0], *seen[1:]), strict=True)
            self._copies = any(new is not old for new, old in pairs)
            self._plan = BackwardPlan(operands, settings, self._wishes, out, grad, runner)
            blanks = self._turned(self._plan.blanks)
            self._new_grads = [allocator_like(blank, grad.device) for blank in blanks]
            self._new_delta = allocator_like(lse, grad.device)
            self._finished = operands.sinks is None and all(map(_is_like, blanks, tensors))

    def run(self, tensors: Sequence[Any], rest: Tensor | None) -> Gradients:
        grads: list[Any]
        if self._plan:
            inputs = tensors
            if self._copies:
                operands, *others = _for_kernels(*self._rows_first(tensors))
                inputs = (*operands, *others)
            grads, delta = [new() for new in self._new_grads], self._new_delta()
            self._plan.run((*inputs, rest), delta, grads)
            if self._finished:
                return Gradients(*grads)
        else:
            operands, out, lse, grad, grad_lse = self._rows_first(tensors)
            if rest is not None:
                grad = torch.mul(grad, (-rest).exp().mT[..., None], out=grad.new_empty(grad.shape))
            found, delta = attention_torch.backward(
                operands, self._settings, grad, out, lse, grad_lse, self._wishes
            )
            grads = self._turned(found)
        grads, sinks, lse = list(Gradients(*grads)), tensors[4], tensors[-3]
        if sinks is not None:
            share = (sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
            grads[4] = -(share * delta).sum((0, 2))
        return Gradients._make(
            each if each is None or _is_like(each, like) else each.sum_to_size(like.shape).to(like.dtype)
            for each, like in zip(grads, tensors, strict=False)
        )

    def _rows_first(self, tensors: Sequence[Any]) -> tuple[Operands, Tensor, Tensor, Tensor, Tensor | None]:
        *operands, out, lse, grad, grad_lse = tensors
        out, grad = self._turned((out, grad))
        return Operands._make(self._turned(operands)), out, lse, grad, grad_lse

    def _turned(self, tensors: Sequence[Any]) -> list[Any]:
        """If heads are first, up to three leading tensors change between that order and rows first."""
        count = 3 * self._settings.heads_first
        return [*(each.transpose(1, 2) for each in tensors[:count]), *tensors[count:]]


def _is_like(gradient: Tensor, operand: Tensor) -> bool:
    return gradient.shape == operand.shape and gradient.dtype == operand.dtype


def _for_kernels(
    operands: Operands, out: Tensor, lse: Tensor, grad: Tensor, grad_lse: Tensor | None
) -> tuple[Operands, Tensor, Tensor, Tensor, Tensor | None]:
    """The same tensors, or copies of those that the kernels cannot read."""
    grad, out = grad.resolve_neg().to(operands.q.dtype), out.resolve_neg()
    if not Array.of(0, grad).mappable:  # such as the expanded gradient of a sum
        size = grad.shape[3]
        grad = grad.new_empty(*grad.shape[:3], size + -size % 8)[..., :size].copy_(grad)
    out = out.float() if out.dtype == torch.float64 else out
    grad_lse = None if grad_lse is None else grad_lse.resolve_neg().float().contiguous()
    return _readable(operands), out, lse.resolve_neg().float().contiguous(), grad, grad_lse
