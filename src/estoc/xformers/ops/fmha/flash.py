"""The names of xFormers' FlashAttention-2 operators. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "fa2F"


class BwOp(AttentionBwOpBase):
    NAME = "fa2B"
