"""An activation apart from its product: for training, and for gates that a kernel cannot fuse."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from estoc.errors import UnsupportedError
from estoc.formats.traced import is_traced
from estoc.gemm.activation import GATED
from estoc.gemm.problem import ALIGNMENT, Matrix
from estoc.ops import dtypes
from estoc.runtime import executor


def _gelu_tanh(x: Tensor) -> Tensor:
    return functional.gelu(x, approximate="tanh")


def _swiglu_clamped(gate: Tensor, up: Tensor) -> Tensor:
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


IN_PYTORCH: dict[str, Any] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": _gelu_tanh,
    "silu": functional.silu,
    "swiglu": lambda gate, up: functional.silu(gate) * up,
    "geglu": lambda gate, up: functional.gelu(gate) * up,
    "geglu_tanh": lambda gate, up: _gelu_tanh(gate) * up,
    "swiglu_clamped": _swiglu_clamped,
}


def parts(sums: Tensor, name: str, interleaved: bool) -> list[Tensor]:
    """The function's inputs, as views."""
    if name not in GATED:
        return [sums]
    half = sums.shape[-1] // 2
    return [sums[..., 0::2], sums[..., 1::2]] if interleaved else [sums[..., :half], sums[..., half:]]


def with_pytorch(sums: Tensor, name: str, interleaved: bool) -> Tensor:
    wide = sums.to(torch.promote_types(sums.dtype, torch.float32))
    return IN_PYTORCH[name](*parts(wide, name, interleaved)).to(sums.dtype)


def activate(sums: Tensor, name: Any, interleaved: bool = False) -> Tensor:
    """A built-in activation along the last axis. A compiler is given PyTorch's operators, which it fuses."""
    if name is None:
        return sums
    if not isinstance(name, str):
        rule = "an activation of your own has no gradient, and takes no DTensors"
        raise UnsupportedError(rule, "torch.no_grad() and plain tensors, or a built-in activation")
    if is_traced(sums) or type(sums) is not Tensor or sums.dtype not in dtypes.FLOATS:
        return with_pytorch(sums, name, interleaved)
    if not sums.numel() or not executor.for_device(sums.device):
        return with_pytorch(sums, name, interleaved)
    return _Activate.apply(sums, name, interleaved)


def write(sums: Tensor, name: str, interleaved: bool, residuals: Sequence[Tensor], out: Tensor) -> None:
    """out = function(sums) + residuals, which are all matrices."""
    _launch(name, False, parts(sums, name, interleaved), residuals, [out])


class _Activate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, name: str, interleaved: bool) -> Tensor:
        ctx.save_for_backward(sums)
        ctx.function, ctx.interleaved, ctx.stand_in = name, interleaved, executor.stand_in.get()
        out = sums.new_empty((*sums.shape[:-1], sums.shape[-1] // (2 if name in GATED else 1)))
        write(_as_matrix(sums), name, interleaved, (), _as_matrix(out))
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        (sums,), manner = ctx.saved_tensors, (ctx.function, ctx.interleaved)
        if torch.is_grad_enabled():  # for a second derivative
            return (
                torch.autograd.grad(with_pytorch(sums, *manner), sums, grad, create_graph=True)[0],
                None,
                None,
            )
        result = sums.new_empty(sums.shape)
        inputs = [_as_matrix(grad.resolve_neg()), *parts(_as_matrix(sums), *manner)]
        with executor.using(*ctx.stand_in) if ctx.stand_in else contextlib.nullcontext():
            _launch(ctx.function, True, inputs, (), parts(_as_matrix(result), *manner))
        return result, None, None


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _launch(name: str, backward: bool, *groups: Sequence[Tensor]) -> None:
    tensors = [tensor for group in groups for tensor in group]
    looks = tuple((each.dtype, each.stride(), each.data_ptr() % ALIGNMENT == 0) for each in tensors)
    runner: Any = executor.for_device(tensors[0].device)
    _prepared(runner, name, backward, tensors[0].shape, tuple(map(len, groups)), looks)(tensors, ())


@functools.lru_cache(maxsize=1024)
def _prepared(
    runner: Any, name: str, backward: bool, shape: Any, counts: tuple[int, ...], looks: tuple[Any, ...]
) -> executor.Run:
    from estoc.gemm import elementwise, functions  # they import Triton

    def matrix(slot: int, dtype: torch.dtype, strides: Sequence[int], aligned: bool) -> Matrix:
        down, across = (step if size > 1 else 0 for size, step in zip(shape, strides, strict=True))
        return Matrix(slot, dtype, tuple(shape), (down, across), base_aligned=aligned)

    matrices = (matrix(slot, *look) for slot, look in enumerate(looks))
    groups = [[next(matrices) for _ in range(count)] for count in counts]
    function = functions.BY_NAME[name].backward if backward else functions.BY_NAME[name].forward
    return runner.prepare(elementwise.launch(function, groups, runner.machine.target))
