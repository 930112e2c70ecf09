"""Attention as `torch.library` operators, for torch.compile and torch.export."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.fmha.request import Gradients, Operands, Results, Settings, needs_lse_rest
from estoc.ops import attention_call as call
from estoc.ops import attention_checks as checks
from estoc.ops import nodes, recipes
from estoc.ops.attention_torch import wide_type
from estoc.runtime import operators

_TENSORS = ", ".join(f"Tensor{'' if name in 'qkv' else '?'} {name}" for name in Operands._fields)
# These may be symbols while a graph is traced. The other settings are constants, which the recipe holds.
_SETTINGS = (
    "float? scale, float? softcap, float dropout, SymInt? left, SymInt? right, "
    "ScalarType? out_dtype, str recipe"
)
_OWN = ("scale", "softcap", "dropout", "window", "out_dtype")
_COUNT = len(Operands._fields)


def _spelled(settings: Settings) -> tuple[Any, ...]:
    rest = {name: getattr(settings, name) for name in Settings._fields if name not in _OWN}
    left, right = (None, None) if settings.window is None else settings.window
    rest["causal"] = bool(settings.causal)
    numbers = (settings.scale, settings.softcap, settings.dropout, left, right)
    return *numbers, settings.out_dtype, recipes.literal(recipes.fixed(rest))


def _read(arguments: tuple[Any, ...]) -> tuple[Operands, Settings]:
    scale, softcap, dropout, left, right, out_dtype, recipe = arguments[_COUNT:]
    window = None if left is None and right is None else (left, right)
    (rest,) = recipes.parsed(recipe)
    settings = Settings(
        scale=scale, softcap=softcap, dropout=dropout, window=window, out_dtype=out_dtype, **rest
    )
    return Operands._make(arguments[:_COUNT]), settings


def forward(operands: Operands, settings: Settings) -> tuple[Tensor, Tensor]:
    out, lse, _ = torch.ops.estoc.attention(*operands, *_spelled(settings))
    return out, lse


def backward(
    operands: Operands,
    settings: Settings,
    results: Results,
    grad: Tensor,
    grad_lse: Tensor | None,
    bias: bool,
) -> Gradients:
    """As `attention_call.backward`."""
    found = torch.ops.estoc.attention_backward(*results, grad, grad_lse, bias, *operands, *_spelled(settings))
    q, k, v, *others = found
    return Gradients(q, k, v, others[0] if bias else None, None if operands.sinks is None else others[1])


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(*arguments[:5])
    out, lse, rest = call.forward(*_read(arguments), True)
    assert lse is not None
    return out, lse, lse.new_empty(0) if rest is None else rest


def _blank_results(*arguments: Any) -> tuple[Tensor, ...]:
    """The checks would fix sizes, so they wait for the real call."""
    operands, settings = _read(arguments)
    seen, q = operands.rows_first(settings.heads_first), operands.q
    blank = call.blank_output(seen, settings)
    blank = blank.transpose(1, 2) if settings.heads_first else blank
    lse = q.new_empty(seen.score_shape[:3], dtype=wide_type(q.dtype))
    rest = lse.new_empty(lse.shape if needs_lse_rest(operands.additive, q.dtype) else 0)
    return q.new_empty_strided(blank.shape, blank.stride(), dtype=blank.dtype), lse, rest


def _remember(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(*output, *inputs[:_COUNT])
    ctx.settings = inputs[_COUNT:]
    ctx.mark_non_differentiable(output[2])
    ctx.set_materialize_grads(False)


def _differentiate(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None, _: None) -> tuple[Any, ...]:
    out, lse, rest, *tensors = ctx.saved_tensors
    operands, settings = _read((*tensors, *ctx.settings))
    results = Results(out, lse, rest)
    grad = torch.zeros_like(out) if grad is None else grad
    found = backward(operands, settings, results, grad, grad_lse, ctx.needs_input_grad[3])
    return *found, *[None] * (_COUNT + len(ctx.settings) - len(found))


def _backward(
    out: Tensor,
    lse: Tensor,
    rest: Tensor | None,
    grad: Tensor,
    grad_lse: Tensor | None,
    bias: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(grad, grad_lse)
    operands, settings = _read(arguments)
    if rest is None:  # a caller's own tensors, which could not be checked while they were traced
        checks.check(operands, settings)
        checks.check_saved(operands, settings, grad=grad, out=out, lse=lse, grad_lse=grad_lse)
        checks.check_indices(operands)
    elif not needs_lse_rest(operands.additive, operands.q.dtype):
        rest = None
    found = call.backward(operands, settings, Results(out, lse, rest), grad, grad_lse, bias)
    return tuple(
        out.new_empty(0) if each is None else _laid_out(each, like)
        for each, like in zip(found, arguments, strict=False)
    )


def _laid_out(gradient: Tensor, operand: Tensor) -> Tensor:
    if gradient.stride() == _dense_strides(operand.shape, operand.stride()):
        return gradient
    return torch.empty_like(operand).copy_(gradient)


@functools.lru_cache(maxsize=1024)
def _dense_strides(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[int, ...]:
    return torch.empty_like(torch.empty_strided(shape, strides, device="meta")).stride()


def _blank_gradients(
    out: Tensor,
    lse: Tensor,
    rest: Tensor | None,
    grad: Tensor,
    grad_lse: Tensor | None,
    bias: bool,
    *arguments: Any,
) -> tuple[Tensor, ...]:
    """Each is laid out as its operand is. One that is not wanted is empty."""
    wanted = (True, True, True, bias, _read(arguments)[0].sinks is not None)
    return tuple(
        torch.empty_like(like) if want else arguments[0].new_empty(0)
        for like, want in zip(arguments, wanted, strict=False)
    )


operators.define(
    "attention",
    _forward,
    _blank_results,
    _differentiate,
    _remember,
    schema=f"({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)",
)
operators.define(
    "attention_backward",
    _backward,
    _blank_gradients,
    schema="(Tensor out, Tensor lse, Tensor? lse_rest, Tensor grad, Tensor? grad_lse, bool bias_grad, "
    f"{_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor, Tensor, Tensor)",
)
