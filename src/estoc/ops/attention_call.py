"""From tensors to attention launches. All that depends only on shapes and strides is done once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.fmha.problem import Array
from estoc.fmha.request import Gradients, Operands, Results, Settings, Wishes, needs_lse_rest
from estoc.ops import attention_checks as checks
from estoc.ops import attention_torch
from estoc.runtime import executor

_REMEMBERED = 2048
_calls: dict[tuple[Any, ...], Any] = {}


def _remembered(kind: Any, tensors: Sequence[Tensor | None], *rest: Any) -> Any:
    """`kind(tensors, *rest)`, made once for all tensors that look alike."""
    try:
        looks = [
            t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.is_neg())
            for t in tensors
        ]
        call = _calls.get(key := (kind, rest, executor.stand_in.get(), *looks))
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor: the checks say which
        return kind(tensors, *rest)
    if call is None:
        if len(_calls) >= _REMEMBERED:
            for stale in list(_calls)[: _REMEMBERED // 4]:
                _calls.pop(stale, None)
        call = _calls[key] = kind(tensors, *rest)
    return call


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
    return _remembered(Forward, operands, settings, with_lse).run(operands)


class Forward:
    """What every call with the same shapes, strides, types and settings shares. It keeps no tensor alive."""

    def __init__(self, operands: Operands, settings: Settings, with_lse: bool) -> None:
        checks.check(operands, settings)
        seen = operands.rows_first(settings.heads_first)
        out = blank_output(seen, settings)
        given = out.transpose(1, 2) if settings.heads_first else out
        self._settings, self._device = settings, seen.q.device
        self._shape, self._strides, self._dtype = given.shape, given.stride(), out.dtype
        # empty_like takes the least time, if it gives the same.
        like_q = torch.empty_like(operands.q, device="meta")
        self._like_q = (like_q.shape, like_q.stride(), like_q.dtype) == (
            self._shape,
            self._strides,
            out.dtype,
        )
        self._lse_shape = seen.score_shape[:3] if with_lse else None
        self._lse_dtype = attention_torch.wide_type(seen.q.dtype)
        self._with_rest = needs_lse_rest(seen.additive, seen.q.dtype)
        self._on_host = any(each is not None and each.is_cpu for each in operands[5:9])
        self._plan = None
        if runner := _executor(seen):
            from estoc.fmha.plan import ForwardPlan  # imports Triton, which the CPU path should not wait for

            readable = _readable(seen)
            self._copies = any(new is not old for new, old in zip(readable, seen, strict=True))
            self._plan = ForwardPlan(readable, settings, out, with_lse, runner)

    def run(self, operands: Operands) -> Results:
        settings, device = self._settings, self._device
        if self._on_host:
            checks.check_indices(operands.rows_first(settings.heads_first))
        if self._like_q and type(operands[0]) is Tensor:
            out = torch.empty_like(operands[0])
        else:
            out = torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=device)
        lse = rest = None
        if self._lse_shape:
            lse = torch.empty(self._lse_shape, dtype=self._lse_dtype, device=device)
            rest = torch.empty_like(lse) if self._with_rest else None
        results = tuple.__new__(Results, (out, lse, rest))
        if self._plan:
            self._plan.run(
                _readable(operands.rows_first(settings.heads_first)) if self._copies else operands, results
            )
        else:
            seen = results._replace(out=out.transpose(1, 2)) if settings.heads_first else results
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
    assert lse is not None
    operands = operands.rows_first(settings.heads_first)
    if settings.heads_first:
        grad, out = grad.transpose(1, 2), out.transpose(1, 2)
    if rest is not None:
        # Weights rebuilt from the rounded lse are off by one factor a row, which the gradient absorbs.
        factor = (-rest).exp()
        grad = torch.mul(grad, factor.mT[..., None], out=grad.new_empty(grad.shape))
        grad_lse = None if grad_lse is None else grad_lse * factor
    # Only autograd has `rest`, and only it knows that `out` was not merged.
    wishes = Wishes(
        grad_lse is not None, bias, torch.are_deterministic_algorithms_enabled(), rest is not None
    )
    if _executor(operands):
        found, delta = _by_kernels(_readable(operands), settings, wishes, grad, out, lse, grad_lse)
    else:
        found, delta = attention_torch.backward(operands, settings, grad, out, lse, grad_lse, wishes)
    if operands.sinks is not None:
        share = (operands.sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
        found = found._replace(sinks=-(share * delta).sum((0, 2)))
    grads: list[Any] = list(found)
    for index, (each, like) in enumerate(zip(found, operands, strict=False)):
        if each is not None and like is not None:
            if each.shape != like.shape or each.dtype != like.dtype:
                each = each.sum_to_size(like.shape).to(like.dtype)
            grads[index] = each.transpose(1, 2) if settings.heads_first and index < 3 else each
    return Gradients(*grads)


def _by_kernels(
    operands: Operands,
    settings: Settings,
    wishes: Wishes,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None,
) -> tuple[Gradients, Tensor]:
    grad, out = grad.resolve_neg().to(operands.q.dtype), out.resolve_neg()
    if not Array.of(0, grad).mappable:  # such as the expanded gradient of a sum
        size = grad.shape[3]
        grad = grad.new_empty(*grad.shape[:3], size + -size % 8)[..., :size].copy_(grad)
    out = out.float() if out.dtype == torch.float64 else out
    lse = lse.resolve_neg().float().contiguous()
    grad_lse = None if grad_lse is None else grad_lse.resolve_neg().float().contiguous()
    plan = _remembered(_backward_plan, (*operands, out, grad), settings, wishes)
    return plan(operands, Results(out, lse), grad, grad_lse)


def _backward_plan(tensors: Sequence[Any], settings: Settings, wishes: Wishes) -> Any:
    from estoc.fmha.plan import BackwardPlan

    *given, out, grad = tensors
    operands = Operands._make(given)
    runner = _executor(operands)
    assert runner
    return BackwardPlan(operands, settings, wishes, out, grad, runner)
