"""`grouped_linear`, for mixtures of experts."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from estoc.errors import UnsupportedError
from estoc.formats.quantized import Quantized
from estoc.formats.traced import is_traced
from estoc.ops import (
    activations,
    call,
    fused,
    grouped_call,
    grouped_gradients,
    grouped_traced,
    lowering,
    nodes,
    packed,
    products,
    tracked,
)
from estoc.ops.grouped_call import PLAIN
from estoc.ops.lowering import Form
from estoc.runtime import executor


def grouped_linear(
    x: Tensor | Quantized,
    weight: Tensor | Quantized,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    activation: Any = None,
    interleaved: bool = False,
    out_dtype: torch.dtype | None = None,
    **options: Any,
) -> Tensor:
    """activation(x[start:end] @ weight[e].T + bias[e]) for each expert e, whose rows end at offsets[e].

    Rows past the last offset give zeros. A GPU reads the offsets itself, and clamps them. `activation` and
    `interleaved` are as in `linear`.
    """
    grouped_call.check_weight(weight)
    inputs: Sequence[Any] = (x, weight) if bias is None else (x, weight, bias)
    if torch._C._is_any_autocast_enabled():
        inputs = tuple(map(products.autocast, inputs))
    form = plain = PLAIN[bias is not None]
    if activation is not None or interleaved:
        form = fused.form(plain.names, activation, interleaved)
    if not form.activation or not nodes.is_tracked(*inputs):
        return _product(form, inputs, offsets, out_dtype, options)
    if not isinstance(activation, str):
        raise UnsupportedError(
            "an activation of your own has no gradient", "torch.no_grad(), or a built-in one"
        )
    # Autograd needs the function's input. Every built-in one gives zero at zero, so spare rows stay zero.
    sums = _product(plain, inputs, offsets, out_dtype, options)
    lowering.activated(form.activation, tuple(sums.shape), weight.shape[1:], sums.dtype)
    return activations.activate(sums, activation, interleaved)


def _product(
    form: Form, inputs: Sequence[Any], offsets: Tensor, out_dtype: torch.dtype | None, options: dict[str, Any]
) -> Tensor:
    """As `grouped_call.run`, but differentiable and traceable."""
    a, b = inputs[:2]
    direct = type(a) in products.DIRECT and type(b) in products.DIRECT
    if is_compiling() or (not direct and any(map(is_traced, inputs))):
        return grouped_traced.product(form, inputs, offsets, out_dtype, options)
    if nodes.is_tracked(*inputs):
        return _Product.record(form, out_dtype, options, offsets, *inputs)
    return grouped_call.run(form, inputs, offsets, out_dtype, options)


class _Product(nodes.Node):
    @staticmethod
    def forward(ctx: Any, form: Form, out_dtype: Any, options: Any, offsets: Tensor, *inputs: Any) -> Tensor:
        result = grouped_call.run(form, inputs, offsets, out_dtype, options)
        tracked.save_operands(ctx, inputs[0] if ctx.needs_input_grad[5] else None, inputs[1], offsets)
        ctx.dtypes, ctx.options = list(map(packed.dtype_of, inputs)), call.carried(options)
        ctx.stand_in = executor.stand_in.get()
        return result

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, needs = tracked.saved_operands(ctx), ctx.needs_input_grad[4:]
        bare = not ctx.packed and nodes.is_final(grad)
        found = bare and grouped_gradients.by_launches((*saved, grad), needs, ctx.options)
        found = found or grouped_gradients.of_inputs(_product, saved, ctx.dtypes, grad, needs, ctx.options)
        return None, None, None, None, *found
