"""`attn_implementation="estoc"` for transformers."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from estoc.errors import UnsupportedError
from estoc.ops.attention import attention

# Arguments that change the result, and that no mask stands for.
_REFUSED = {"block_indices": "a choice of blocks of keys", "sinks": "a sink for each query"}


def register_attention() -> None:
    """Call it before making a model with `attn_implementation="estoc"`."""
    from transformers import AttentionInterface, AttentionMaskInterface

    AttentionInterface.register("estoc", _attend)
    AttentionMaskInterface.register("estoc", _mask)


def _mask(*arguments: Any, config: Any = None, **others: Any) -> Tensor | None:
    """sdpa's masks are boolean, and are left out where causality alone says as much.

    transformers lets any model ask for "estoc", even one that adds its mask to scores of its own.
    """
    from transformers.masking_utils import eager_mask, sdpa_mask

    if getattr(config, "num_kv_shared_layers", 0):  # Gemma 4's last layers may see only the last queries
        others["allow_is_causal_skip"] = False
    make = sdpa_mask if _takes_sdpa_masks(type(config)) else eager_mask
    return make(*arguments, config=config, **others)


def _takes_sdpa_masks(config: type) -> bool:
    models = [each for each in _models() if each.config_class is config]
    return bool(models) and all(map(_is_ready, models))


def _is_causal_by_default(source: str) -> bool:
    """For an attention layer of that Python module. Under eager masks, no mask means that all is seen."""
    models = [each for each in _models() if each.__module__ == source]
    return not models or any(map(_is_ready, models))


def _is_ready(model: Any) -> bool:
    """Whether it leaves its masks to the attention function."""
    return model._supports_sdpa or (model._supports_attention_backend and model._supports_flash_attn)


def _models(base: Any = None) -> Iterator[Any]:
    from transformers import PreTrainedModel

    for each in (base or PreTrainedModel).__subclasses__():
        yield each
        yield from _models(each)


_takes_sdpa_masks._dynamo_marked_constant = True  # type: ignore[attr-defined]
_is_causal_by_default._dynamo_marked_constant = True  # type: ignore[attr-defined]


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
    for name, what in _REFUSED.items():
        if others.get(name) is not None:
            rule = f"this model passes {what} ({name}=), which estoc's attention does not take"
            raise UnsupportedError(rule, "attn_implementation='eager'")
    causal: Any = False
    # One query sees its whole cache. Several with no mask are the first, and a static cache may be longer.
    if attention_mask is None and query.shape[2] > 1:
        causal = getattr(module, "is_causal", None) if is_causal is None else is_causal
        causal = _is_causal_by_default(type(module).__module__) if causal is None else causal
    bias, mask = position_bias, attention_mask
    if mask is not None and mask.dtype != torch.bool:
        bias, mask = mask if bias is None else mask + bias, None
    if query.shape[0] != key.shape[0]:  # learned queries serve the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    extras: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux, "dropout": dropout}
    return attention(q, k, v, causal=causal, align="top_left", bias=bias, mask=mask, **extras), None
