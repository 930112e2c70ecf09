"""The names of xFormers' ROCm decoding operators. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "ck_splitKF"
