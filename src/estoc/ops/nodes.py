"""What estoc's autograd functions share."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from estoc.errors import UnsupportedError
from estoc.runtime import executor


class Node(torch.autograd.Function):
    @classmethod
    def record(cls, *arguments: Any) -> Any:
        """`apply`, without the Python around it that only `torch.func` needs."""
        if torch._C._are_functorch_transforms_active():
            raise under_torch_func()
        return super(torch.autograd.Function, cls).apply(*arguments)  # type: ignore[misc]

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise _in_forward_mode()


def under_torch_func() -> UnsupportedError:
    rule = "estoc's kernels cannot run under a torch.func transform"
    return UnsupportedError(rule, "torch.autograd.grad, or a batch axis")


def _in_forward_mode() -> UnsupportedError:
    return UnsupportedError("estoc's kernels have no forward-mode derivative (jvp)", "reverse mode")


def refuse_tangents(*tensors: Any) -> None:
    """A kernel would read a dual tensor's values, and drop its tangent."""
    if any(each is not None and forward_ad.unpack_dual(each).tangent is not None for each in tensors):
        raise _in_forward_mode()


def on_the_same_executor(backward: Callable[..., Any]) -> Callable[..., Any]:
    """Autograd may call from a thread of its own, so the forward pass notes `ctx.stand_in`.

    The gradient of `sgn`, and so the second of `abs`, is zeros without memory, so it is given some.
    """

    @functools.wraps(backward)
    def run(ctx: Any, *grads: Any) -> Any:
        if forward_ad._current_level >= 0:
            refuse_tangents(*grads)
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
    return type(grad) is torch.Tensor
