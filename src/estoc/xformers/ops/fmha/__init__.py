"""`xformers.ops.fmha`: the attention functions, their biases and their operators."""

# ruff: noqa: F401 - every name imported here is public

from estoc.xformers.ops.fmha import (
    attn_bias,
    ck,
    ck_splitk,
    cutlass,
    cutlass_blackwell,
    flash,
    flash3,
    triton_splitk,
)
from estoc.xformers.ops.fmha.attn_bias import (
    VARLEN_BIASES,
    AttentionBias,
    BlockDiagonalMask,
    LowerTriangularMask,
)
from estoc.xformers.ops.fmha.common import (
    AttentionBwOpBase,
    AttentionFwOpBase,
    AttentionOp,
    AttentionOpBase,
    Context,
    Gradients,
    Inputs,
)
from estoc.xformers.ops.fmha.dispatch import _get_use_fa3, _set_use_fa3
from estoc.xformers.ops.fmha.functions import (
    memory_efficient_attention,
    memory_efficient_attention_backward,
    memory_efficient_attention_forward,
    memory_efficient_attention_forward_requires_grad,
    memory_efficient_attention_partial,
    merge_attentions,
)

MemoryEfficientAttentionCkOp = (ck.FwOp, ck.BwOp)
MemoryEfficientAttentionCutlassBlackwellOp = (cutlass_blackwell.FwOp, cutlass_blackwell.BwOp)
MemoryEfficientAttentionCutlassFwdFlashBwOp = (cutlass.FwOp, flash.BwOp)
MemoryEfficientAttentionCutlassOp = (cutlass.FwOp, cutlass.BwOp)
MemoryEfficientAttentionFlashAttentionOp = (flash.FwOp, flash.BwOp)
MemoryEfficientAttentionSplitKCkOp = (ck_splitk.FwOp, ck.BwOp)

ALL_FW_OPS = [cutlass.FwOp, cutlass_blackwell.FwOp, flash.FwOp, flash3.FwOp, triton_splitk.FwOp]
ALL_BW_OPS = [cutlass.BwOp, cutlass_blackwell.BwOp, flash.BwOp, flash3.BwOp]
