"""The names of xFormers' decoding operators. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "triton_splitKF"


FwOp_Map = {
    count: type(f"FwOp_S{count}", (FwOp,), {"NAME": f"triton_splitK{count}", "SPLIT_K": count})
    for count in (1, 2, 4, 8, 16, 32, 64, 128)
}
FwOp_S1, FwOp_S2, FwOp_S4, FwOp_S8, FwOp_S16, FwOp_S32, FwOp_S64, FwOp_S128 = FwOp_Map.values()
