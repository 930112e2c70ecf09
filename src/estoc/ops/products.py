"""matmul, addmm and linear. Semantics and errors follow the PyTorch functions of the same names."""

from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.errors import ArgumentError
from estoc.formats.quantized import Quantized
from estoc.ops import call, lowering, quantized
from estoc.ops.lowering import Form

MATMUL = Form(("a", "b"))
_ADDMM = Form(("a", "b", "c"), matrices_only=True)
_LINEAR = {
    (bias, residual): Form(("x", "weight", *["bias"] * bias, *["residual"] * residual), transposed=True)
    for bias in (False, True)
    for residual in (False, True)
}
_ONES = {count: (1,) * (count - 1) for count in (2, 3, 4)}  # linear's floats, by its number of tensors


def matmul(
    a: Tensor, b: Tensor, *, out: Tensor | None = None, out_dtype: torch.dtype | None = None, **options: Any
) -> Tensor:
    """a @ b, with torch.matmul's broadcasting. Sums are float32, and are rounded once to `out_dtype`."""
    return _product(MATMUL, (a, b), (1,), out, out_dtype, options)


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
    return _product(_ADDMM, (a, b, c), (alpha, beta), out, out_dtype, options)


def linear(
    x: Tensor,
    weight: Tensor | Quantized,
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
    if isinstance(weight, Quantized):
        return _quantized_product(form, inputs, out_dtype, options)
    return _product(form, inputs, _ONES[len(inputs)], None, out_dtype, options)


def _quantized_product(
    form: Form, inputs: tuple[Any, ...], out_dtype: torch.dtype | None, options: dict[str, Any]
) -> Tensor:
    if torch.compiler.is_compiling():
        return torch.compiler.disable(_quantized_product)(form, inputs, out_dtype, options)
    x, weight, *addends = map(autocast, inputs) if torch._C._is_any_autocast_enabled() else inputs
    if (
        torch.is_grad_enabled() and torch._C._any_requires_grad(x, *addends)
    ) or forward_ad._current_level >= 0:
        return _QuantizedProduct.apply(form, weight, out_dtype, options, x, *addends)
    return quantized.run(form, x, weight, addends, out_dtype, options)


def _product(
    form: Form,
    inputs: tuple[Tensor, ...],
    floats: tuple[float, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    if torch.compiler.is_compiling():  # a launch cannot be traced, so the graph breaks around it
        return torch.compiler.disable(_product)(form, inputs, floats, out, out_dtype, options)
    if torch._C._is_any_autocast_enabled() and out is None:
        inputs = tuple(map(autocast, inputs))
    tracked = torch.is_grad_enabled() and torch._C._any_requires_grad(*inputs, out)
    if not tracked and forward_ad._current_level < 0:
        return call.run(form, inputs, floats, out, out_dtype, options)
    if out is not None:
        raise ArgumentError("out= does not support automatic differentiation, but an argument requires grad")
    return _Product.apply(form, floats, out_dtype, options, *inputs)


def autocast(tensor: Any) -> Any:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point() or tensor.dtype == torch.float64:
        return tensor
    device = tensor.device.type
    enabled = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    return tensor.to(torch.get_autocast_dtype(device)) if enabled else tensor


def _backward_options(options: dict[str, Any]) -> dict[str, Any]:
    """Tiles and splits were chosen for the forward shape; these two are promises that carry over."""
    return {name: options[name] for name in ("deterministic", "backend") if name in options}


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        form: Form,
        floats: tuple[float, ...],
        out_dtype: Any,
        options: dict[str, Any],
        *inputs: Tensor,
    ) -> Tensor:
        result = call.run(form, inputs, floats, None, out_dtype, options)
        ctx.save_for_backward(*inputs[:2])
        ctx.form, ctx.floats = form, floats
        ctx.addend_shapes = [addend.shape for addend in inputs[2:]]
        ctx.options = _backward_options(options)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        a, b = ctx.saved_tensors
        needs = ctx.needs_input_grad[4:]
        left, right = lowering.as_matrices(ctx.form, a, b)
        rows = lowering.like_matrices(grad.to(a.dtype), a, b)

        def times(first: Tensor, second: Tensor) -> Tensor:
            return _product(MATMUL, (first, second), ctx.floats[:1], None, None, ctx.options)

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


class _QuantizedProduct(torch.autograd.Function):
    """The weight is a constant. Gradients reach x and the addends."""

    @staticmethod
    def forward(
        ctx: Any, form: Form, weight: Quantized, out_dtype: Any, options: dict[str, Any], *inputs: Tensor
    ) -> Tensor:
        result = quantized.run(form, inputs[0], weight, inputs[1:], out_dtype, options)
        ctx.weight, ctx.options = weight, _backward_options(options)
        ctx.addend_shapes = [addend.shape for addend in inputs[1:]]
        ctx.wide = torch.promote_types(inputs[0].dtype, torch.float32)  # 16 bits would round the scales
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_x, *needs = ctx.needs_input_grad[4:]
        grad_x = (
            matmul(grad.to(ctx.wide), ctx.weight.dequantize(ctx.wide), **ctx.options) if needs_x else None
        )
        addends = zip(ctx.addend_shapes, needs, strict=True)
        return (
            None,
            None,
            None,
            None,
            grad_x,
            *(grad.sum_to_size(to) if need else None for to, need in addends),
        )
