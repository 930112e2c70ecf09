"""From tensors to attention launches. All that depends only on shapes and strides is done once."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.fmha.request import Gradients, Operands, Results, Settings
from estoc.ops import attention_checks as checks
from estoc.ops import attention_torch
from estoc.runtime import executor

_REMEMBERED = 2048
_calls: dict[tuple[Any, ...], Any] = {}


def _remembered(kind: type, tensors: Sequence[Tensor | None], *rest: Any) -> Any:
    """`kind(tensors, *rest)`, made once for all tensors that look alike."""
    key: list[Any] = [kind, rest, executor.stand_in.get()]
    try:
        for t in tensors:
            key.append(
                t if t is None else (t.shape, t.stride(), t.dtype, t.device, t.data_ptr() & 15, t.is_neg())
            )
        call = _calls.get(found := tuple(key))
    except (AttributeError, RuntimeError, TypeError):  # not a plain tensor, or a list: the checks say which
        return kind(tensors, *rest)
    if call is None:
        if len(_calls) >= _REMEMBERED:
            for stale in list(_calls)[: _REMEMBERED // 4]:
                _calls.pop(stale, None)
        call = _calls[found] = kind(tensors, *rest)
    return call


def forward(operands: Operands, settings: Settings, with_lse: bool) -> Results:
    return _remembered(Forward, operands, settings, with_lse)(operands)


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
    found, delta = attention_torch.backward(operands, settings, grad, out, lse, grad_lse, bias)
    dsinks = None
    if operands.sinks is not None:
        share = (operands.sinks[:, None] - lse).exp().masked_fill(lse == -torch.inf, 0)
        dsinks = -(share * delta).sum((0, 2))
    grads: list[Any] = [*found[:4], dsinks]
    for index, (each, like) in enumerate(zip(grads, operands, strict=False)):
        if each is not None and like is not None:
            each = each if each.dtype == like.dtype else each.to(like.dtype)
            grads[index] = each.transpose(1, 2) if settings.heads_first and index < 3 else each
    return Gradients(*grads)


class Forward:
    """What every call with the same shapes, strides, types and settings shares. It keeps no tensor alive."""

    def __init__(self, operands: Operands, settings: Settings, with_lse: bool) -> None:
        checks.check(operands, settings)
        seen = operands.rows_first(settings.heads_first)
        batch, queries, heads, _ = seen.q.shape
        self._settings, self._device = settings, seen.q.device
        self._dtype, self._lse_dtype = (
            settings.out_dtype or seen.q.dtype,
            attention_torch.wide_type(seen.q.dtype),
        )
        self._lse_shape = (batch, heads, queries) if with_lse else None
        self._with_rest = with_lse and seen.additive
        out = torch.empty(batch, queries, heads, seen.v.shape[3], dtype=self._dtype, device="meta")
        if settings.heads_first:  # like PyTorch's kernels, keep the order in which q lies in memory
            out = out.transpose(1, 2)
            out = out if seen.q.stride(1) > seen.q.stride(2) else out.contiguous()
        self._shape, self._strides = out.shape, out.stride()
        self._on_host = any(each is not None and each.is_cpu for each in operands[5:9])

    def __call__(self, operands: Operands) -> Results:
        settings, device = self._settings, self._device
        if self._on_host:
            checks.check_indices(operands.rows_first(settings.heads_first))
        out = torch.empty_strided(self._shape, self._strides, dtype=self._dtype, device=device)
        lse = torch.empty(self._lse_shape, dtype=self._lse_dtype, device=device) if self._lse_shape else None
        results = Results(out, lse, torch.empty_like(lse) if self._with_rest and lse is not None else None)
        if device.type != "meta":
            seen = results._replace(out=out.transpose(1, 2)) if settings.heads_first else results
            with torch.autocast(device.type, enabled=False):
                attention_torch.forward(operands.rows_first(settings.heads_first), settings, seen)
        return results
