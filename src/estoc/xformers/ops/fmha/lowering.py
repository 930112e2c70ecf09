"""From xFormers' three layouts to calls of estoc's attention, and back."""

from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.ops.attention import attention, attention_backward
from estoc.ops.attention_checks import require_tensor
from estoc.xformers.ops.fmha.inputs import Inputs
from estoc.xformers.ops.fmha.parts import AttentionBias


def one_head_axis(tensor: Tensor, dims: int, axis: int = 2) -> Tensor:
    """Give the heads, which start at `axis`, one axis: BMK (`dims` 3) has none for them, and BMGHK two."""
    return tensor if dims == 4 else tensor.unsqueeze(axis) if dims == 3 else tensor.flatten(axis, axis + 1)


def output_as(out: Tensor, like: Tensor) -> Tensor:
    """Undo `one_head_axis`."""
    dims = like.dim()
    return out if dims == 4 else out.squeeze(2) if dims == 3 else out.unflatten(2, like.shape[2:4])


def lse_as(lse: Tensor, like: Tensor) -> Tensor:
    """As in xFormers, it keeps an axis for BMK's one head."""
    return lse.unflatten(1, like.shape[2:4]) if like.dim() == 5 else lse


def lower_lse(name: str, lse: Tensor, like: Tensor) -> Tensor:
    require_tensor(name, lse)
    shape = [like.shape[0], *(like.shape[2:-1] or (1,)), like.shape[1]]
    if list(lse.shape) != shape:
        raise ArgumentError(f"{name} must have shape {shape}, not {list(lse.shape)}")
    return lse.flatten(1, -2)


def _tracked(tensor: Tensor) -> bool:
    return tensor.requires_grad and torch.is_grad_enabled()


def _lower_bias(bias: Tensor, dims: int, whole: bool) -> Tensor:
    if dims == 5 and not (whole or _tracked(bias)):
        # Joining G and H may copy, which must not fill in the other expanded axes.
        for axis in (0, 3, 4):
            if bias.stride(axis) == 0 and bias.shape[axis] > 1:
                bias = bias.narrow(axis, 0, 1)
    return one_head_axis(bias, dims, 1)


def lower(inputs: Inputs, backward: bool = False) -> tuple[Tensor, Tensor, Tensor, dict[str, Any]]:
    """Check the inputs, and give the q, k, v and other arguments of estoc's attention."""
    inputs.validate_inputs()
    q, k, v, mask = inputs.query, inputs.key, inputs.value, inputs.attn_bias
    dims = q.dim()
    # Expanded heads are read once for their whole group, unless each is to get a gradient of its own.
    expanded = dims > 3 and k.stride()[-2] == 0 == v.stride()[-2] and k.shape[-2] > 1
    if expanded and not (backward or _tracked(k) or _tracked(v)):
        q = one_head_axis(q, dims)
        k, v = (k.select(3, 0), v.select(3, 0)) if dims == 5 else (k.narrow(2, 0, 1), v.narrow(2, 0, 1))
    elif dims != 4:
        q, k, v = one_head_axis(q, dims), one_head_axis(k, dims), one_head_axis(v, dims)
    arguments: dict[str, Any] = {"scale": inputs.scale, "dropout": inputs.p}
    if inputs.output_dtype or inputs.is_partial:
        arguments["out_dtype"] = inputs.get_output_dtype()
    if mask is not None:
        if isinstance(mask, AttentionBias):
            k, v = mask._lower(q, k, v, arguments)
        if (bias := inputs.bias_tensor) is not None:
            arguments["bias"] = _lower_bias(bias, dims, backward)
    return q, k, v, arguments


def forward(inputs: Inputs, splits: int | None, with_lse: bool) -> Any:
    """The output, or the pair of it and the log-sum-exp."""
    if torch._C._is_any_autocast_enabled():
        with torch._C._DisableAutocast():  # xFormers computes in the types that it is given
            return forward(inputs, splits, with_lse)
    q, k, v, arguments = lower(inputs)
    if not with_lse:
        return output_as(attention(q, k, v, splits=splits, **arguments), inputs.query)
    _refuse_dropout(inputs)
    out, lse = attention(q, k, v, splits=splits, return_lse=True, **arguments)
    return output_as(out, inputs.query), lse_as(lse, inputs.query)


@torch.no_grad()
def backward(
    inputs: Inputs, grad: Tensor, output: Tensor, lse: Tensor, bias_grad: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    """The gradients of query, key, value and, if asked, the bias tensor."""
    q, k, v, arguments = lower(inputs, backward=True)
    _refuse_dropout(inputs)
    query, bias = inputs.query, inputs.bias_tensor
    shape = [*query.shape[:-1], v.shape[3]]
    for name, tensor in (("grad", grad), ("output", output)):
        require_tensor(name, tensor)
        if list(tensor.shape) != shape:
            raise ArgumentError(f"{name} must have shape {shape}, not {list(tensor.shape)}")
    saved = one_head_axis(grad, query.dim()), one_head_axis(output, query.dim()), lower_lse("lse", lse, query)
    with torch._C._DisableAutocast():
        dq, dk, dv, db, _ = attention_backward(*saved, q, k, v, bias_grad=bias_grad, **arguments)
    db = None if db is None or bias is None else db.reshape(bias.shape)
    return dq.reshape(query.shape), dk.reshape(inputs.key.shape), dv.reshape(inputs.value.shape), db


def _refuse_dropout(inputs: Inputs) -> None:
    if inputs.p:
        rule = "p must be 0 here, as this function has no way to pass on the pattern of dropout"
        raise UnsupportedError(rule, "memory_efficient_attention")
