"""matmul, addmm and linear. Semantics and errors follow the PyTorch functions of the same names."""

from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from estoc.errors import ArgumentError, UnsupportedError
from estoc.formats.sparse import Sparse
from estoc.formats.traced import is_traced
from estoc.ops import call, dtypes, fused, lowering, traced, tracked
from estoc.ops.lowering import Form
from estoc.ops.nodes import is_tracked
from estoc.ops.packed import PACKINGS, Operand, Share

DIRECT = frozenset((Tensor, torch.nn.Parameter, *PACKINGS))  # surely neither traced nor sharded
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
    activation: Any = None,
    interleaved: bool = False,
    extras: Sequence[Tensor] | None = None,
    row_scale: Tensor | None = None,
    column_scale: Tensor | None = None,
    residual: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """activation(x @ weight.T * row_scale * column_scale + bias) + residual.

    `activation` is "relu", "gelu", "gelu_tanh" or "silu"; a gate that halves the width, "swiglu", "geglu",
    "geglu_tanh" or "swiglu_clamped", whose rows are all gates and then all ups unless `interleaved`; or an
    elementwise `@triton.jit` function of the sums and then of each of `extras`.
    """
    if not (extras is row_scale is column_scale is None):
        given = (activation, interleaved, extras, row_scale, column_scale, residual)
        return _activated(*fused.spell(x, weight, bias, *given), out_dtype, options)
    inputs: tuple[Any, ...] = (x, weight) if bias is None else (x, weight, bias)
    if residual is not None:
        inputs += (residual,)
    form = _LINEAR[bias is not None, residual is not None]
    if activation is None and not interleaved:
        return product(form, inputs, _ONES[len(inputs)], None, out_dtype, options)
    return _activated(fused.form(form.names, activation, interleaved), inputs, out_dtype, options)


def _activated(form: Form, inputs: tuple[Any, ...], out_dtype: Any, options: dict[str, Any]) -> Tensor:
    floats = (1,) * (len(inputs) - 1)
    if not form.activation:
        return product(form, inputs, floats, None, out_dtype, options)
    if torch._C._is_any_autocast_enabled():
        cast, options = autocast_product(inputs, options)
        inputs = fused.uncast(form, cast, inputs)
    if not is_compiling() and type(inputs[0]) in DIRECT and type(inputs[1]) in DIRECT:
        if not is_tracked(*inputs):
            return call.find(form, inputs, floats, None, out_dtype, options).run(inputs, floats)
        if (result := tracked.activated(form, inputs, out_dtype, options)) is not None:
            return result
    if is_tracked(*inputs) or is_sharded(inputs):
        return fused.in_steps(linear, form, inputs, out_dtype, options)
    run = traced.product if is_compiling() or any(map(is_traced, inputs)) else call.run
    return run(form, inputs, floats, None, out_dtype, options)


def product(
    form: Form,
    inputs: tuple[Any, ...],
    floats: tuple[float, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    if torch._C._is_any_autocast_enabled() and out is None:
        inputs, options = autocast_product(inputs, options)
    if is_compiling() or type(inputs[0]) not in DIRECT or type(inputs[1]) not in DIRECT:
        if is_sharded(inputs):
            return _sharded(form, inputs, floats, out, out_dtype, options)
        if is_compiling() or any(map(is_traced, inputs)):
            return traced.product(form, inputs, floats, out, out_dtype, options)
    if not is_tracked(*inputs, out):
        return call.find(form, inputs, floats, out, out_dtype, options).run(inputs, floats, out)
    if out is not None:
        raise ArgumentError("out= does not support automatic differentiation, but an argument requires grad")
    return tracked.Product.record(call.find(form, inputs, floats, None, out_dtype, options), floats, *inputs)


def is_sharded(tensors: Sequence[Any]) -> bool:
    """By name, since importing DTensor takes a second."""
    return any(type(each).__name__ == "DTensor" or type(each) is Share for each in tensors)


def _sharded(
    form: Form,
    inputs: tuple[Any, ...],
    floats: tuple[float, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    from estoc.ops import sharded

    if out is not None:
        raise UnsupportedError("a product of DTensors takes no out=", "the same call without it")
    shape = lowering.product_shape(form, inputs[0].shape, inputs[1].shape)
    return sharded.product(
        lambda local: product(form, local, floats, None, out_dtype, options), form, inputs, shape
    )


def autocast(tensor: Any) -> Any:
    return tensor.to(torch.get_autocast_dtype(tensor.device.type)) if _is_autocast(tensor) else tensor


def _is_autocast(tensor: Any) -> bool:
    if not isinstance(tensor, Tensor) or tensor.dtype not in dtypes.FLOATS:
        return False
    return not tensor.is_meta and torch.is_autocast_enabled(tensor.device.type)


def autocast_product(
    inputs: tuple[Any, ...], options: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    cast, weight = tuple(map(autocast, inputs)), inputs[1]
    if isinstance(weight, Sparse) and weight.dtype in dtypes.FLOATS:
        # Its layout depends on its type, so the rest follow it.
        cast = tuple(each.to(weight.dtype) if _is_autocast(each) else each for each in inputs)
    if "precision" in options and cast[0] is not inputs[0]:  # it spoke of the float32 that is gone now
        options = {**options, "precision": None}
    return cast, options
