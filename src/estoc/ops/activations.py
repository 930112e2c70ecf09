"""An activation apart from its product: for training, and for gates that a kernel cannot fuse."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from estoc.errors import UnsupportedError
from estoc.formats.traced import is_traced
from estoc.gemm.activation import GATED
from estoc.gemm.problem import ALIGNMENT, Matrix
from estoc.ops import dtypes, nodes
from estoc.ops.plans import planned
from estoc.runtime import executor, memory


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
    if is_traced(sums) or type(sums) is not Tensor or not planned(_has_kernel, (sums,)):
        return with_pytorch(sums, name, interleaved)
    return _Activate.record(sums, name, interleaved)


def _has_kernel(tensors: Sequence[Tensor]) -> bool:
    (sums,) = tensors
    return bool(sums.dtype in dtypes.FLOATS and sums.numel() and executor.for_device(sums.device))


class _Activate(nodes.Node):
    @staticmethod
    def forward(ctx: Any, sums: Tensor, name: str, interleaved: bool) -> Tensor:
        ctx.save_for_backward(sums)
        ctx.manner, ctx.stand_in = (name, interleaved), executor.stand_in.get()
        return forward(sums, name, interleaved)

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return backward(grad, *ctx.saved_tensors, *ctx.manner), None, None


def forward(sums: Tensor, name: str, interleaved: bool) -> Tensor:
    """One launch, which autograd does not see."""
    return planned(_along_rows, (sums,), name, interleaved)(sums)


def backward(grad: Tensor, sums: Tensor, name: str, interleaved: bool) -> Tensor:
    """The gradient of the sums."""
    if torch.is_grad_enabled():  # for a second derivative
        return torch.autograd.grad(with_pytorch(sums, name, interleaved), sums, grad, create_graph=True)[0]
    return planned(_along_rows, (grad, sums), name, interleaved)(grad, sums)


def write(sums: Tensor, name: str, interleaved: bool, residuals: Sequence[Tensor], out: Tensor) -> None:
    """out = function(sums) + residuals, which are all matrices."""
    launch(name, False, parts(sums, name, interleaved), residuals, [out])


def launch(name: str, backward: bool, *groups: Sequence[Tensor]) -> None:
    """On matrices: the function's inputs, what is added to its result, and its outputs."""
    tensors = [*groups[0], *groups[1], *groups[2]]
    planned(_prepared, tensors, name, backward, len(groups[0]), len(groups[1]))(tensors, ())


def _along_rows(tensors: Sequence[Tensor], name: str, interleaved: bool) -> Callable[..., Tensor]:
    """From the sums to the output, or from the output's gradient and the sums to theirs."""
    *grad, sums = matrices = [each.resolve_neg().reshape(-1, each.shape[-1]) for each in tensors]
    if any(each.is_neg() for each in tensors) or not all(map(memory.shared, matrices, tensors)):
        return lambda *given: _from_copies(given, name, interleaved)
    gated, width = name in GATED, sums.shape[1]
    shape = (*tensors[-1].shape[:-1], width // 2 if gated and not grad else width)
    blank = torch.empty(shape, dtype=sums.dtype, device="meta")
    allocate, rows = (
        memory.allocator_like(blank, sums.device),
        blank.view(len(sums), -1),
    )
    inputs, outputs = parts(sums, name, interleaved), parts(rows, name, interleaved) if grad else [rows]
    run = _prepared([*grad, *inputs, *outputs], name, bool(grad), len(grad) + len(inputs), 0)
    # A launch takes only addresses, so a tensor serves for its gates, and only the ups need a view.
    up, up_grad = _view_like(inputs[-1], sums), _view_like(outputs[-1], rows)
    ungated, backwards = not gated, bool(grad)

    def plan(*given: Tensor) -> Tensor:
        result = allocate()
        if ungated:
            run((*given, result), ())
        else:
            run((*given, up(given[-1]), result, up_grad(result) if backwards else result), ())
        return result

    return plan


def _view_like(view: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """By the entry that compiled graphs use, which skips the dispatcher."""
    layout = tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()
    return lambda tensor: torch._C._dynamo.guards._reinterpret_tensor(tensor, *layout)  # type: ignore[attr-defined]


def _from_copies(tensors: Sequence[Tensor], name: str, interleaved: bool) -> Tensor:
    copies = [each.resolve_neg().contiguous() for each in tensors]
    return planned(_along_rows, copies, name, interleaved)(*copies)


def _prepared(
    tensors: Sequence[Tensor], name: str, backward: bool, inputs: int, addends: int
) -> executor.Run:
    from estoc.gemm import elementwise, functions  # they import Triton

    matrices = []
    for slot, each in enumerate(tensors):
        down, across = (step * (size > 1) for size, step in zip(each.shape, each.stride(), strict=True))
        aligned = each.data_ptr() % ALIGNMENT == 0
        matrices.append(
            Matrix(slot, each.dtype, (len(each), each.shape[1]), (down, across), base_aligned=aligned)
        )
    groups = matrices[:inputs], matrices[inputs : inputs + addends], matrices[inputs + addends :]
    runner: Any = executor.for_device(tensors[0].device)
    function = functions.BY_NAME[name].backward if backward else functions.BY_NAME[name].forward
    return runner.prepare(elementwise.launch(function, groups, runner.machine.target))
