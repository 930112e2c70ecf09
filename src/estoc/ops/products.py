"""matmul, addmm and linear. Semantics and errors follow the PyTorch functions of the same names."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.errors import ArgumentError
from estoc.formats.sparse import Sparse
from estoc.ops import call, dtypes, lowering, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import Operand

MATMUL = Form(("a", "b"))
_ADDMM = Form(("a", "b", "c"), matrices_only=True)
_LINEAR = {
    (bias, residual): Form(("x", "weight", *["bias"] * bias, *["residual"] * residual), transposed=True)
    for bias in (False, True)
    for residual in (False, True)
}
LINEAR = _LINEAR[False, False]
GEMM = Form(("A", "B", "C"), transposed=True)  # every format, with both scales and an `out`
_ONES = {count: (1,) * (count - 1) for count in (2, 3, 4)}  # linear's floats, by its number of tensors


def matmul(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """a @ b, with torch.matmul's broadcasting. Sums are float32, and are rounded once to `out_dtype`."""
    return product(MATMUL, (a, b), (1,), out, out_dtype, options)


def addmm(
    c: Tensor,
    a: Tensor,
    b: Tensor,
    *,
    beta: float = 1,
    alpha: float = 1,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """beta * c + alpha * (a @ b). With beta = 0, c is not read. `out` may be c itself."""
    for name, scale in (("alpha", alpha), ("beta", beta)):
        if not isinstance(scale, (float, int, Real)) and not (isinstance(scale, complex) and a.is_complex()):
            raise TypeError(f"{name} must be a real Python number, not {type(scale).__name__}")
    return product(_ADDMM, (a, b, c), (alpha, beta), out, out_dtype, options)


def linear(
    x: Operand,
    weight: Operand,
    bias: Tensor | None = None,
    *,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """x @ weight.T + bias + residual."""
    inputs: tuple[Any, ...] = (x, weight) if bias is None else (x, weight, bias)
    if residual is not None:
        inputs += (residual,)
    form = _LINEAR[bias is not None, residual is not None]
    return product(form, inputs, _ONES[len(inputs)], None, out_dtype, options)


def product(
    form: Form,
    inputs: tuple[Any, ...],
    floats: tuple[float, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    if torch.compiler.is_compiling():  # a launch cannot be traced, so the graph breaks around it
        return torch.compiler.disable(product)(form, inputs, floats, out, out_dtype, options)
    if torch._C._is_any_autocast_enabled() and out is None:
        inputs, options = _autocast_product(inputs, options)
    tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs, out)
    if not tracked and forward_ad._current_level < 0:
        return call.run(form, inputs, floats, out, out_dtype, options)
    if out is not None:
        raise ArgumentError("out= does not support automatic differentiation, but an argument requires grad")
    return _Product.apply(form, floats, out_dtype, options, *inputs)


def autocast(tensor: Any) -> Any:
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_autocast(tensor) else tensor


def _is_autocast(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes.FLOATS:
        return False
    device = tensor.device.type
    return torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)


def _autocast_product(
    inputs: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    cast, weight = tuple(map(autocast, inputs)), inputs[1]
    if isinstance(weight, Sparse) and weight.dtype in dtypes.FLOATS:
        # Its layout depends on its type, so the rest follow it.
        cast = tuple(each.to(weight.dtype) if _is_autocast(each) else each for each in inputs)
    if "precision" in options and cast[0] is not inputs[0]:  # it spoke of the float32 that is gone now
        options = {**options, "precision": None}
    return cast, options


def _backward_options(options: dict[str, Any]) -> dict[str, Any]:
    """Tiles and splits were chosen for the forward shape; these are promises that carry over."""
    return {name: options[name] for name in ("deterministic", "backend", "precision") if name in options}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        form: Form,
        floats: tuple[float, ...],
        out_dtype: Any,
        options: dict[str, Any],
        *inputs: Any,
    ) -> Tensor:
        result = call.run(form, inputs, floats, None, out_dtype, options)
        ctx.save_for_backward(*(side if isinstance(side, Tensor) else None for side in inputs[:2]))
        ctx.packed = [None if isinstance(side, Tensor) else side for side in inputs[:2]]
        ctx.form, ctx.floats = form, floats
        ctx.addend_shapes = [addend.shape for addend in inputs[2:]]
        ctx.options = _backward_options(options)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = (side or tensor for side, tensor in zip(ctx.packed, ctx.saved_tensors, strict=True))
        needs = ctx.needs_input_grad[4:]
        if any(needs[:2]) and (any(ctx.packed) or 1 in (a.itemsize, b.itemsize)):
            wide = torch.promote_types(grad.dtype, torch.float32)  # 16 bits would round the scales
            a, b = packed.dense(a, wide), packed.dense(b, wide)
        a, b = packed.stand_in(a), packed.stand_in(b)
        left, right = lowering.as_matrices(ctx.form, a, b)
        rows = lowering.like_matrices(grad.to(a.dtype) if any(needs[:2]) else grad, a, b)

        def times(first: Tensor, second: Tensor) -> Tensor:
            return product(MATMUL, (first, second), ctx.floats[:1], None, None, ctx.options)

        grad_a = times(rows, right.mT.conj()).sum_to_size(left.shape).reshape(a.shape) if needs[0] else None
        grad_b = None
        if needs[1]:
            if right.dim() == 2:  # one sum over the whole batch, with no gradient for each of its members
                left, rows = left.flatten(0, -2), rows.flatten(0, -2)
            grad_b = times(rows.mT, left.conj()) if ctx.form.transposed else times(left.mT.conj(), rows)
            grad_b = grad_b.sum_to_size(b.shape) if b.dim() > 1 else grad_b.reshape(b.shape)
        addends = zip(ctx.addend_shapes, ctx.floats[1:], needs[2:], strict=True)
        summed = [
            (grad if scale == 1 else grad * scale).sum_to_size(shape) if need else None
            for shape, scale, need in addends
        ]
        return None, None, None, None, grad_a, grad_b, *summed
