"""`xformers.ops`: attention, and the helpers that vision transformers import beside it."""

# ruff: noqa: F401 - every name imported here is public

from estoc.xformers.ops import fmha
from estoc.xformers.ops.fmha import (
    AttentionBias,
    AttentionOp,
    AttentionOpBase,
    LowerTriangularMask,
    MemoryEfficientAttentionCkOp,
    MemoryEfficientAttentionCutlassBlackwellOp,
    MemoryEfficientAttentionCutlassFwdFlashBwOp,
    MemoryEfficientAttentionCutlassOp,
    MemoryEfficientAttentionFlashAttentionOp,
    MemoryEfficientAttentionSplitKCkOp,
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)
from estoc.xformers.ops.indexing import index_select_cat, scaled_index_add
from estoc.xformers.ops.swiglu_op import SwiGLU
from estoc.xformers.ops.unbind import unbind

AttentionMask = AttentionBias
