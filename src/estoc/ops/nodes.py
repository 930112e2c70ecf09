"""What estoc's autograd functions share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from estoc.runtime import executor


class Node(torch.autograd.Function):
    @classmethod
    def record(cls, *arguments: Any) -> Any:
        """`apply`, without the Python around it that only `torch.func` needs."""
        if torch._C._are_functorch_transforms_active():
            return cls.apply(*arguments)
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]


def on_the_same_executor(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd may call from a thread of its own, so the forward pass notes `ctx.stand_in`.

    The gradient of `sgn`, and so the second of `abs`, is zeros without memory, so it is given some.
    """

    @functools.wraps(backward)
    def run(ctx: Any, *grads: Any) -> Any:
        if not is_compiling() and any(map(_is_lazy_zero, grads)):
            grads = tuple(grad.clone() if _is_lazy_zero(grad) else grad for grad in grads)
        if ctx.stand_in is None:
            return backward(ctx, *grads)
        with executor.using(*ctx.stand_in):
            return backward(ctx, *grads)

    return run


def _is_lazy_zero(grad: Any) -> bool:
    return grad is not None and grad._is_zerotensor()


def is_tracked(*inputs: Any) -> bool:
    """Whether autograd, in either mode, must see a call on these."""
    if torch.is_grad_enabled():
        for each in inputs:
            if getattr(each, "requires_grad", False):
                return True
    return forward_ad._current_level >= 0


def is_final(grad: Any) -> bool:
    """Whether a backward pass may go straight to kernels, since nothing differentiates or traces it."""
    if is_compiling() or torch.is_grad_enabled():
        return False
    return type(grad) is torch.Tensor and forward_ad._current_level < 0
