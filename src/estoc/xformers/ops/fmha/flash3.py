"""The names of xFormers' FlashAttention-3 operators. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa3F"


class BwOp(AttentionBwOpBase):
    NAME = "fa3B"
