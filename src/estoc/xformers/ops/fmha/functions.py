"""xFormers' attention functions. Tensors are [B, M, K], [B, M, H, K] or [B, M, G, H, K]."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.ops.attention import merge_attention
from estoc.ops.attention_checks import require_tensor
from estoc.xformers.ops.fmha import lowering
from estoc.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase, AttentionOp, BwOp, FwOp
from estoc.xformers.ops.fmha.inputs import Inputs
from estoc.xformers.ops.fmha.parts import AttentionBias

Bias = Tensor | AttentionBias | None


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | None = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """dropout(softmax(scale * query key^T + attn_bias), p) value, with autograd."""
    inputs = Inputs(query, key, value, attn_bias, p, scale, output_dtype)
    return lowering.forward(inputs, None, False) if op is None else _forward(inputs, _first(op), False)


def memory_efficient_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: FwOp = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """The output, without autograd."""
    return _untracked(Inputs(query, key, value, attn_bias, p, scale, output_dtype), op, False)


def memory_efficient_attention_forward_requires_grad(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: FwOp = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp that the backward function takes, without autograd."""
    return _untracked(Inputs(query, key, value, attn_bias, p, scale, output_dtype), op, True)


def memory_efficient_attention_backward(
    grad: Tensor,
    output: Tensor,
    lse: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: BwOp = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of query, key and value, without autograd."""
    _check_op(op, AttentionBwOpBase)
    inputs = Inputs(query, key, value, attn_bias, p, scale)
    return _under(op, lowering.backward, inputs, grad, output, lse, False)[:3]


def memory_efficient_attention_partial(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Bias = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: AttentionOp | FwOp = None,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """The output, float32 by default, and the log-sum-exp over some of the keys, for `merge_attentions`."""
    inputs = Inputs(query, key, value, attn_bias, p, scale, output_dtype, is_partial=True)
    return _forward(inputs, _first(op) if isinstance(op, tuple | list) else op, True)


def merge_attentions(
    attn_split: Tensor | Sequence[Tensor],
    lse_split: Tensor | Sequence[Tensor],
    write_lse: bool = True,
    output_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor | None]:
    """Join partial results, given as lists or stacked on a new first axis. Returns (output, lse or None)."""
    if len(attn_split) != len(lse_split) or not len(attn_split):
        counts = f"{len(attn_split)} and {len(lse_split)}"
        raise ArgumentError(f"attn_split and lse_split must pair up, but hold {counts} parts")
    like = attn_split[0]
    for part in [like] if isinstance(attn_split, Tensor) else attn_split:
        require_tensor("each of attn_split", part)
        if part.shape != like.shape or not 3 <= part.dim() <= 5:
            raise ArgumentError(f"attn_split must hold outputs of one shape, but holds {list(part.shape)}")
    outs: Tensor | list[Tensor]
    if isinstance(attn_split, Tensor):
        outs = lowering.one_head_axis(attn_split, like.dim(), 3)
    else:
        outs = [lowering.one_head_axis(part, like.dim()) for part in attn_split]
    lses = [lowering.lower_lse("each of lse_split", part, like) for part in lse_split]
    out, lse = merge_attention(outs, lses, out_dtype=output_dtype)
    return lowering.output_as(out, like), lowering.lse_as(lse, like) if write_lse else None


def _first(op: Any) -> FwOp:
    if not isinstance(op, tuple | list) or len(op) != 2:
        raise TypeError(f"op must be a (forward, backward) pair of operator classes, not {op!r}")
    _check_op(op[1], AttentionBwOpBase)
    return op[0]


def _check_op(op: Any, base: Any) -> None:
    if op is None:
        return
    if not (isinstance(op, type) and issubclass(op, base)):
        raise TypeError(f"op: expected None or a subclass of {base.__name__}, not {op!r}")
    if getattr(op.apply, "__func__", None) is not base.apply.__func__:  # type: ignore[attr-defined]
        raise ArgumentError(
            f"op: {op.__name__} has its own apply(), which would not be run; call it directly"
        )


def _forward(inputs: Inputs, op: FwOp, with_lse: bool) -> Any:
    _check_op(op, AttentionFwOpBase)
    return _under(op, lowering.forward, inputs, op and op.SPLIT_K, with_lse)


def _untracked(inputs: Inputs, op: FwOp, with_lse: bool) -> Any:
    if not torch.is_grad_enabled():
        return _forward(inputs, op, with_lse)
    with torch.no_grad():
        return _forward(inputs, op, with_lse)


def _under(op: FwOp | BwOp, function: Callable[..., Any], inputs: Inputs, *rest: Any) -> Any:
    """What a forced operator cannot run is a ValueError in xFormers. Misplaced dropout is not."""
    try:
        return function(inputs, *rest)
    except UnsupportedError as error:
        if op is None or op.supports(inputs):
            raise
        raise ArgumentError(f"op: {op.NAME} cannot run these inputs: {error}") from None
