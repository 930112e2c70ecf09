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

_Plan = Callable[[Sequence[Tensor]], list[Tensor]]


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


def with_pytorch(sums: Sequence[Tensor], name: str, interleaved: bool) -> Tensor:
    """Here and below, `sums` are one tensor, or the gates and the ups apart."""
    wide = [each.to(torch.promote_types(each.dtype, torch.float32)) for each in sums]
    return IN_PYTORCH[name](*_inputs(wide, name, interleaved)).to(sums[0].dtype)


def _inputs(sums: Sequence[Tensor], name: str, interleaved: bool) -> Sequence[Tensor]:
    return parts(sums[0], name, interleaved) if len(sums) == 1 else sums


def activate(sums: Tensor, name: Any, interleaved: bool = False) -> Tensor:
    """A built-in activation along the last axis. A compiler is given PyTorch's operators, which it fuses."""
    if name is None:
        return sums
    if not isinstance(name, str):
        rule = "an activation of your own has no gradient, and takes no DTensors"
        raise UnsupportedError(rule, "torch.no_grad() and plain tensors, or a built-in activation")
    return _activate((sums,), name, interleaved)


def gate(name: str, gates: Tensor, ups: Tensor) -> Tensor:
    """As `activate`, for a gated function of two tensors."""
    return _activate((gates, ups), name, False)


def _activate(sums: Sequence[Tensor], name: str, interleaved: bool) -> Tensor:
    if any(map(is_traced, sums)) or not planned(_has_kernel, sums):
        return with_pytorch(sums, name, interleaved)
    if nodes.is_tracked(*sums):
        return _Activate.record(name, interleaved, *sums)
    return forward(sums, name, interleaved)


def _has_kernel(sums: Sequence[Tensor]) -> bool:
    first = sums[0]
    if {(type(each), each.shape, each.dtype, each.device) for each in sums} != {
        (Tensor, first.shape, first.dtype, first.device)
    }:
        return False
    return bool(first.dtype in dtypes.FLOATS and first.numel() and executor.for_device(first.device))


class _Activate(nodes.Node):
    @staticmethod
    def forward(ctx: Any, name: str, interleaved: bool, *sums: Tensor) -> Tensor:
        ctx.save_for_backward(*sums)
        ctx.manner, ctx.stand_in = (name, interleaved), executor.stand_in.get()
        return forward(sums, name, interleaved)

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *backward(grad, ctx.saved_tensors, *ctx.manner)


def forward(sums: Sequence[Tensor], name: str, interleaved: bool) -> Tensor:
    """One launch, which autograd does not see."""
    return planned(_along_rows, sums, name, interleaved, False)(sums)[0]


def backward(grad: Tensor, sums: Sequence[Tensor], name: str, interleaved: bool) -> Sequence[Tensor]:
    """The gradient of each of the sums."""
    if not torch.is_grad_enabled():
        return planned(_along_rows, tensors := (grad, *sums), name, interleaved, True)(tensors)
    # For a second derivative. One tensor may be both gates and ups, so each gets a place of its own.
    own = [each.view_as(each).requires_grad_() for each in sums]
    return torch.autograd.grad(with_pytorch(own, name, interleaved), own, grad, create_graph=True)


def write(sums: Tensor, name: str, interleaved: bool, residuals: Sequence[Tensor], out: Tensor) -> None:
    """out = function(sums) + residuals, which are all matrices."""
    tensors = [*(inputs := parts(sums, name, interleaved)), *residuals, out]
    planned(_prepared, tensors, name, False, len(inputs), len(residuals))(tensors, ())


def _along_rows(tensors: Sequence[Tensor], *manner: Any) -> _Plan:
    """From the sums to the output, or from the output's gradient and the sums to theirs."""
    if all(memory.shared(each, _as_matrix(each.resolve_neg())) for each in tensors):
        return _as_they_lie(tensors, *manner)
    plan = _as_they_lie(_copies(tensors), *manner)
    return lambda given: plan(_copies(given))


def _as_matrix(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, tensor.shape[-1])


def _copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [each.resolve_neg().contiguous() for each in tensors]


def _as_they_lie(tensors: Sequence[Tensor], name: str, interleaved: bool, backward: bool) -> _Plan:
    matrices = list(map(_as_matrix, tensors))
    sums = matrices[backward:]
    inputs = _inputs(sums, name, interleaved)
    rows = torch.empty((sums if backward else inputs)[0].shape, dtype=sums[0].dtype, device="meta")
    allocate = memory.allocator_like(rows.view(*tensors[0].shape[:-1], -1), sums[0].device)
    count, halved = len(sums) if backward else 1, len(inputs) > len(sums)
    outputs = _inputs([rows] * count, name, interleaved) if backward else [rows]
    run = _prepared([*matrices[:backward], *inputs, *outputs], name, backward, backward + len(inputs), 0)
    # A launch takes only addresses, so a tensor serves for its gates, and only the ups need a view.
    up, up_grad = _view_like(inputs[-1], sums[-1]), _view_like(outputs[-1], rows)

    def plan(given: Sequence[Tensor]) -> list[Tensor]:
        results = [allocate()] if count == 1 else [allocate(), allocate()]
        if not halved:
            run((*given, *results), ())
        elif backward:
            run((*given, up(given[1]), *results, up_grad(results[0])), ())
        else:
            run((*given, up(given[0]), *results), ())
        return results

    return plan


def _view_like(view: Tensor, base: Tensor) -> Callable[[Tensor], Tensor]:
    """By the entry that compiled graphs use, which skips the dispatcher."""
    layout = tuple(view.shape), view.stride(), view.storage_offset() - base.storage_offset()
    return lambda tensor: torch._C._dynamo.guards._reinterpret_tensor(tensor, *layout)  # type: ignore[attr-defined]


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
