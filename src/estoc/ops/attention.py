"""Attention, its gradients, and the merging of partial results. See docs/attention.md."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.errors import ArgumentError, UnsupportedError
from estoc.fmha.request import Gradients, Operands, Results, Settings
from estoc.formats.traced import is_traced
from estoc.ops import attention_call as call
from estoc.ops import attention_checks as checks
from estoc.ops import attention_traced as traced
from estoc.ops import nodes
from estoc.ops.attention_torch import wide_type
from estoc.ops.products import DIRECT, autocast, is_sharded
from estoc.runtime import executor

_named: Any = tuple.__new__  # faster than a NamedTuple's own constructor
_NOT_DIFFERENTIABLE = (None,) * (len(Operands._fields) - len(Gradients._fields))


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int | None, int | None] | None = None,
    align: str = "bottom_right",
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    q_starts: Tensor | None = None,
    k_starts: Tensor | None = None,
    k_lengths: Tensor | None = None,
    page_table: Tensor | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout: float = 0.0,
    seed: Tensor | None = None,
    return_lse: bool = False,
    out_dtype: torch.dtype | None = None,
    backend: str | None = None,
    splits: int | None = None,
) -> Any:
    """softmax(scale * q k^T + bias) v on [batch, length, heads, size] tensors.

    Returns the output, or with `return_lse` the pair of it and the log-sum-exp, [batch, heads, queries].
    k and v may have fewer heads than q. A query that sees no key gives zeros.
    """
    operands = _named(Operands, (q, k, v, bias, sinks, q_starts, k_starts, k_lengths, page_table, seed))
    settings = _named(
        Settings, (causal, window, align, scale, softcap, dropout, out_dtype, backend, splits, False)
    )
    if mask is not None:
        operands = _with_mask(operands, settings, mask)
    results = _attend(operands, settings, return_lse)
    return results[:2] if return_lse else results[0]


def request(q: Tensor, k: Tensor, v: Tensor, **arguments: Any) -> tuple[Operands, Settings]:
    """`attention`'s arguments, sorted and checked."""
    mask = arguments.pop("mask", None)
    operands = Operands(q, k, v, *(arguments.pop(name, None) for name in Operands._fields[3:]))
    if unknown := [name for name in arguments if name not in Settings._fields[:-1]]:
        raise TypeError(f"attention has no argument {min(unknown)!r}")
    settings = Settings(**arguments)
    if not is_traced(q):  # the operator checks when it runs
        checks.check(operands, settings)
    return operands if mask is None else _with_mask(operands, settings, mask), settings


def attention_backward(
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    grad_lse: Tensor | None = None,
    bias_grad: bool = False,
    **arguments: Any,
) -> Gradients:
    """The gradients of q, k, v, bias and sinks, without autograd. `arguments` are those of the forward call.

    `out` and `lse` may be merged over more keys than these; the gradients are then these keys' share.
    """
    with torch.no_grad():
        operands, settings = request(q, k, v, **arguments)
        checks.require(operands.additive or not bias_grad, "bias_grad needs a float bias")
        if is_traced(q):
            found = traced.backward(operands, settings, Results(out, lse), grad, grad_lse, bias_grad)
        else:
            checks.check_saved(operands, settings, grad=grad, out=out, lse=lse, grad_lse=grad_lse)
            checks.check_indices(operands)
            found = call.backward(operands, settings, Results(out, lse), grad, grad_lse, bias_grad)
        return (
            found
            if found.bias is None
            else found._replace(bias=found.bias.sum_to_size(arguments["bias"].shape))
        )


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """PyTorch's function of this name: [..., heads, length, size] tensors, and causal aligns top-left."""
    operands, settings, shape = sdpa_request(
        query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa
    )
    out = _attend(operands, settings, False)[0]
    return out if shape is None else out.reshape(shape)


def sdpa_request(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> tuple[Operands, Settings, tuple[int, ...] | None]:
    """The same call on 4-d tensors, and the output's shape if it is another."""
    settings = _named(Settings, (is_causal, None, "top_left", scale, None, dropout_p, None, None, None, True))
    if isinstance(query, Tensor) and isinstance(key, Tensor) and isinstance(value, Tensor):
        q, k, v = query.shape, key.shape, value.shape
        if (
            len(q) == len(k) == len(v) == 4
            and q[0] == k[0] == v[0]
            and k[1] == v[1]
            and (enable_gqa or q[1] == k[1])
        ):
            return _named(Operands, (query, key, value, attn_mask, *(None,) * 6)), settings, None

    for name, tensor in (("query", query), ("key", key), ("value", value)):
        checks.require_tensor(name, tensor)
        least = 3 if enable_gqa else 2
        checks.require(tensor.dim() >= least, f"{name} needs at least {least} dimensions, not {tensor.dim()}")
    kept = 3 if enable_gqa else 2
    try:
        lead = tuple(torch.broadcast_shapes(*(tensor.shape[:-kept] for tensor in (query, key, value))))
    except RuntimeError:
        shapes = f"query {list(query.shape)}, key {list(key.shape)} and value {list(value.shape)}"
        raise ArgumentError(f"the leading dimensions of {shapes} do not broadcast; see enable_gqa") from None
    query, key, value = (tensor.expand(*lead, *tensor.shape[-kept:]) for tensor in (query, key, value))
    if enable_gqa and key.shape[-3] != value.shape[-3]:
        heads = math.lcm(key.shape[-3], value.shape[-3])
        key, value = (tensor.repeat_interleave(heads // tensor.shape[-3], -3) for tensor in (key, value))
    if attn_mask is not None:
        checks.require_tensor("attn_mask", attn_mask)
        checks.check_broadcast("attn_mask", attn_mask, (*query.shape[:-1], key.shape[-2]))
        if math.prod(attn_mask.shape[:-3]) != 1:
            attn_mask = attn_mask.expand(*query.shape[:-3], *attn_mask.shape[-3:])
        attn_mask = _four_dims(attn_mask)
    operands = Operands(_four_dims(query), _four_dims(key), _four_dims(value), attn_mask)
    return operands, settings, (*query.shape[:-1], value.shape[-1])


def _four_dims(tensor: Tensor) -> Tensor:
    return tensor[(None,) * (4 - tensor.dim())].flatten(0, -4)


def merge_attention(
    outs: Tensor | Sequence[Tensor], lses: Tensor | Sequence[Tensor], *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Join attention over disjoint sets of keys into attention over them all. Returns (out, lse).

    Takes lists, or tensors stacked on a new first axis, of what `attention(return_lse=True)` gives.
    """
    out, lse = _stacked("outs", outs, 5), _stacked("lses", lses, 4)
    shape = [*out.shape[:2], out.shape[3], out.shape[2]]
    checks.require(
        list(lse.shape) == shape, f"lses must stack to {shape} to match outs, not {list(lse.shape)}"
    )
    checks.require(lse.device == out.device, f"lses is on {lse.device}, but outs is on {out.device}")
    lse = lse.to(wide_type(lse.dtype))
    unseen = lse == -math.inf
    empty = unseen.all(0)
    lse = lse.masked_fill(empty, 0)  # keeps NaN out of the gradients
    parts = out.masked_fill(unseen.mT[..., None], 0) * lse.softmax(0).mT[..., None]
    return parts.sum(0).to(out_dtype or out.dtype), lse.logsumexp(0).masked_fill(empty, -math.inf)


def _stacked(name: str, parts: Tensor | Sequence[Tensor], dims: int) -> Tensor:
    checks.require(len(parts) > 0, f"{name} is empty")
    if not isinstance(parts, Tensor):
        for part in parts:
            checks.require_tensor(f"each of {name}", part)
            checks.require(part.shape == parts[0].shape, f"{name} holds tensors of different shapes")
        parts = torch.stack(list(parts))
    checks.require(
        parts.dim() == dims, f"each of {name} must have {dims - 1} dimensions, not {parts.dim() - 1}"
    )
    checks.require(parts.is_floating_point(), f"{name} must be float tensors, not {parts.dtype}")
    return parts


def _with_mask(operands: Operands, settings: Settings, mask: Tensor) -> Operands:
    """Kernels read one tensor beside the scores, so a mask joins the bias if there is one."""
    checks.require_tensor("mask", mask)
    checks.require(mask.dtype == torch.bool, f"mask must be boolean, not {mask.dtype}; pass numbers as bias")
    bias = operands.bias
    if bias is None:
        return operands._replace(bias=mask)
    checks.require_tensor("bias", bias)
    if not is_traced(bias):  # they would fix its sizes; what the two make is checked when it runs
        checks.check(operands._replace(bias=mask), settings)
        checks.check_broadcast("bias", bias, operands.score_shape)
    return operands._replace(bias=torch.where(mask, bias, -math.inf) if operands.additive else mask & bias)


def _attend(operands: Operands, settings: Settings, with_lse: bool) -> tuple[Any, ...]:
    if torch._C._is_any_autocast_enabled():
        operands = Operands._make((*map(autocast, operands[:4]), *operands[4:]))
    if settings.dropout and operands.seed is None:
        checks.require_tensor("q", operands.q)
        # Drawn on the device by PyTorch's generator, so each replay of a CUDA graph gets a new one.
        operands = operands._replace(seed=torch.randint(1 << 62, (1,), device=operands.q.device))
    if torch.compiler.is_dynamo_compiling() or type(operands.q) not in DIRECT:
        if is_sharded(operands):
            from estoc.ops import sharded

            return sharded.attention(_attend, operands, settings)
        if is_traced(operands.q):
            return traced.forward(operands, settings)
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(*operands[:5])
    if torch.is_grad_enabled() and nodes.is_tracked(*operands[:5]):
        return _Attention.record(settings, *operands)
    return call.forward(operands, settings, with_lse)


class _Attention(nodes.Node):
    @staticmethod
    def forward(ctx: Any, settings: Settings, *tensors: Any) -> tuple[Tensor, Tensor | None]:
        results = call.forward(_named(Operands, tensors), settings, True)
        ctx.save_for_backward(*results, *tensors)
        ctx.settings, ctx.stand_in = settings, executor.stand_in.get()
        ctx.set_materialize_grads(False)
        return results[:2]

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor | None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, settings, bias = ctx.saved_tensors, ctx.settings, ctx.needs_input_grad[4]
        grad = torch.zeros_like(saved[0]) if grad is None else grad
        if torch.is_grad_enabled():
            found = _Gradients.record(settings, bias, grad, grad_lse, *saved)
        else:
            found = call.backward(saved[3:], settings, saved[:3], grad, grad_lse, bias)
        return None, *found, *_NOT_DIFFERENTIABLE


class _Gradients(nodes.Node):
    """`once_differentiable` would cut them off from q, k and v, and so give zero for a second derivative."""

    @staticmethod
    def forward(ctx: Any, settings: Settings, bias: bool, grad: Tensor, grad_lse: Any, *saved: Any) -> Any:
        operands, results = Operands._make(saved[3:]), Results._make(saved[:3])
        return tuple(call.backward(operands, settings, results, grad, grad_lse, bias))

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> None:
        raise UnsupportedError("attention has no second derivative", "PyTorch's, with SDPBackend.MATH")
