"""`attn_implementation="estoc"` for transformers."""

from typing import Any

import torch
from torch import Tensor

from estoc.errors import UnsupportedError
from estoc.ops.attention import attention


def register_attention() -> None:
    """Call it before making a model with `attn_implementation="estoc"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("estoc", _attend)
    # Those masks are boolean, and are left out where causality alone says as much.
    AttentionMaskInterface.register("estoc", AttentionMaskInterface()["sdpa"])


def _attend(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, size] and gives [batch, length, heads, size]."""
    if others.get("output_attentions") or others.get("head_mask") is not None:
        rule = "estoc's attention never holds the weights, so it cannot return or mask them"
        raise UnsupportedError(rule, "attn_implementation='eager'")
    causal = False
    # One query sees its whole cache. Several with no mask are the first, and a static cache may be longer.
    if attention_mask is None and query.shape[2] > 1:
        causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    bias, mask = position_bias, attention_mask
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else mask + bias, None
    if query.shape[0] != key.shape[0]:  # learned queries serve the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    extras: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    return attention(q, k, v, causal=causal, align="top_left", bias=bias, mask=mask, **extras), None
