"""The names of xFormers' CUTLASS operators. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB"
