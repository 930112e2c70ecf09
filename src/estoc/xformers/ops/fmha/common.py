"""The operator classes that `op=` takes. Whichever is named, estoc's builder chooses the kernel."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.fmha.problem import Problem
from estoc.fmha.request import Operands, Settings
from estoc.ops.attention import attention, attention_backward, request
from estoc.ops.attention_call import is_empty
from estoc.runtime import executor
from estoc.xformers.ops.fmha import lowering
from estoc.xformers.ops.fmha.attn_bias import ALL_BIASES
from estoc.xformers.ops.fmha.inputs import Inputs as Inputs


@dataclass
class Context:
    """What the backward pass needs of the forward one."""

    lse: Tensor
    out: Tensor


@dataclass
class Gradients:
    dq: Tensor
    dk: Tensor
    dv: Tensor
    db: Tensor | None = None


def _ask_builder(operands: Operands, settings: Settings, backward: bool) -> None:
    """Raises if the device has kernels and none serves. Nothing is compiled."""
    runner = None if is_empty(operands) else executor.for_device(operands.q.device)
    if runner is None:
        return
    from estoc.fmha import builder  # imports Triton, which the CPU path should not wait for

    problem = Problem.of(operands, settings)
    if backward:
        bias_grad = operands.bias is not None and operands.bias.requires_grad
        deterministic = torch.are_deterministic_algorithms_enabled()
        builder.choose_backward(problem, runner.machine, bias_grad, deterministic)
    else:
        builder.choose_forward(problem, runner.machine)


class AttentionOpBase:
    NAME: ClassVar[str]
    OPERATOR: ClassVar[Any]
    OPERATOR_CATEGORY = "memory_efficient_attention"
    SUPPORTED_DEVICES = frozenset(("cuda", "cpu"))
    SUPPORTED_DTYPES = (torch.float16, torch.bfloat16, torch.float32)  # callers probe with the first
    SUPPORTED_MIN_K, SUPPORTED_MAX_K = 1, math.inf
    SUPPORTED_ATTN_BIAS_TYPES = frozenset((type(None), Tensor, *ALL_BIASES))
    CUDA_MINIMUM_COMPUTE_CAPABILITY = (5, 0)  # PyTorch computes where estoc has no kernel
    CUDA_MAXIMUM_COMPUTE_CAPABILITY = None
    SUPPORTS_BMGHK = SUPPORTS_CUSTOM_SCALE = SUPPORTS_DIFFERENT_VALUE_EMBED = True
    SUPPORTS_DROPOUT = SUPPORTS_OUTPUT_DTYPE = SUPPORTS_PARTIAL = True
    VARLEN_LSE_PACKED = True

    @classmethod
    def is_available(cls) -> bool:
        """Always: there is no build step that could have left an operator out."""
        return True

    @classmethod
    def supports(cls, d: Inputs) -> bool:
        return not cls.not_supported_reasons(d)

    @classmethod
    def not_supported_reasons(cls, d: Inputs) -> list[str]:
        """What a call with these inputs would raise; empty if it would run."""
        backward = issubclass(cls, AttentionBwOpBase)
        try:
            q, k, v, arguments = lowering.lower(d, backward)
            _ask_builder(*request(q, k, v, **arguments), backward)
        except (ArgumentError, TypeError, UnsupportedError) as error:
            return [str(error)]
        return []


class AttentionFwOpBase(AttentionOpBase):
    OPERATOR = staticmethod(attention)
    SPLIT_K: ClassVar[int | None] = None  # forces the number of parts that the keys are split into

    @classmethod
    @torch.no_grad()
    def apply(cls, inp: Inputs, needs_gradient: bool) -> tuple[Tensor, Context | None]:
        if not needs_gradient:
            return lowering.forward(inp, cls.SPLIT_K, False), None
        out, lse = lowering.forward(inp, cls.SPLIT_K, True)
        return out, Context(lse, out)


class AttentionBwOpBase(AttentionOpBase):
    OPERATOR = staticmethod(attention_backward)
    SUPPORTS_ATTN_BIAS_GRAD = True

    @classmethod
    def apply(cls, ctx: Context, inp: Inputs, grad: Tensor) -> Gradients:
        bias_grad = getattr(inp.bias_tensor, "requires_grad", False)
        return Gradients(*lowering.backward(inp, grad, ctx.out, ctx.lse, bias_grad))


FwOp = type[AttentionFwOpBase] | None
BwOp = type[AttentionBwOpBase] | None
AttentionOp = tuple[FwOp, BwOp]
