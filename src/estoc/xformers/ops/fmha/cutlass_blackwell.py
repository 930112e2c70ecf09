"""The names of xFormers' CUTLASS operators for Blackwell. They run estoc's kernels."""

from estoc.xformers.ops.fmha.common import AttentionBwOpBase, AttentionFwOpBase


class FwOp(AttentionFwOpBase):
    NAME = "cutlassF-blackwell"


class BwOp(AttentionBwOpBase):
    NAME = "cutlassB-blackwell"
