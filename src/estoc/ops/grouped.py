"""`grouped_linear`, for mixtures of experts: its gradients, and its operator for torch.compile."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from estoc.errors import UnsupportedError
from estoc.formats.quantized import Quantized
from estoc.formats.traced import TRACERS, is_traced
from estoc.ops import (
    activations,
    call,
    fused,
    gradients,
    grouped_call,
    lowering,
    nodes,
    packed,
    products,
    traced,
    tracked,
)
from estoc.ops.grouped_call import PLAIN
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.runtime import executor, operators

_SLAB_ROWS = 128  # no block of scales is cut by a multiple of this
_ONES = 8  # columns: the fewest 16-bit ones that TMA reads in place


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
        form, _ = fused.spell(x, weight, bias, activation, interleaved)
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
        (left, a_spelling), (right, b_spelling) = traced.taken_apart(a), traced.taken_apart(b)
        depths = [side.shape[-1] if type(side) in PACKINGS else 0 for side in (a, b)]
        recipe = traced.spell(form, a_spelling, b_spelling, options)
        return torch.ops.estoc.grouped_product(
            left, right, list(inputs[2:]), offsets, depths, out_dtype, recipe
        )
    if nodes.is_tracked(*inputs):
        return _Product.record(form, out_dtype, options, offsets, *inputs)
    return grouped_call.run(form, inputs, offsets, out_dtype, options)


def _gradients(ctx: Any, a: Any, b: Any, offsets: Tensor, grad: Tensor, needs: Sequence[bool]) -> list[Any]:
    """Of a, b and the bias. Each is a grouped product, so no row outside a group reaches that group's."""

    def times(first: Tensor, second: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return _product(PLAIN[False], (first, second), offsets, dtype, ctx.options)

    wide = [dtype for dtype in ctx.dtypes[:2] if dtype.itemsize > 1]
    rows = grad.to(wide[0]) if wide else grad
    found: list[Any] = [None] * len(needs)
    if len(b.shape) == 2:
        return [times(b, rows) if needs[0] else None, times(a, rows.mT) if needs[1] else None]
    if needs[0] and type(b) in PACKINGS:
        parts, spelling = traced.taken_apart(b)
        recipe = traced.literal(spelling, ctx.options)
        found[0] = torch.ops.estoc.through_experts(rows, parts, b.shape[-1], offsets, recipe)
    elif needs[0]:
        found[0] = times(rows, b.to(rows.dtype).mT)
    if needs[1]:
        found[1] = times(rows, packed.dense(a, rows.dtype))
    if any(needs[2:]):
        found[2] = times(grad, grad.new_ones(grad.shape[0], _ONES), ctx.dtypes[2])[..., 0].contiguous()
    return found


class _Product(nodes.Node):
    @staticmethod
    def forward(ctx: Any, form: Form, out_dtype: Any, options: Any, offsets: Tensor, *inputs: Any) -> Tensor:
        result = grouped_call.run(form, inputs, offsets, out_dtype, options)
        tracked.save_operands(ctx, inputs[0], inputs[1], offsets)
        ctx.dtypes, ctx.options = list(map(packed.dtype_of, inputs)), call.carried(options)
        ctx.stand_in = executor.stand_in.get()
        return result

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (a, b, offsets), (narrow, weight) = ctx.saved_tensors, ctx.packed
        needs = ctx.needs_input_grad[4:]
        return None, None, None, None, *_gradients(ctx, narrow or a, weight or b, offsets, grad, needs)


def _operator(
    a: list[Tensor],
    b: list[Tensor],
    biases: list[Tensor],
    offsets: Tensor,
    depths: list[int],
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    form, _, options = traced.read(recipe)
    inputs = (*traced.operands(recipe, (a, b), depths), *biases)
    return grouped_call.run(form, inputs, offsets, out_dtype, options)


def _blank_product(
    a: list[Tensor],
    b: list[Tensor],
    biases: list[Tensor],
    offsets: Tensor,
    depths: list[int],
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    form, _, options = traced.read(recipe)
    inputs = (*traced.operands(recipe, (a, b), depths), *biases)
    shape, dtype = grouped_call.check(form, inputs, offsets, out_dtype, also=TRACERS)
    grouped_call.read_options(options)
    return torch.empty(shape, dtype=dtype, device=offsets.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, biases, offsets, ctx.depths, _, ctx.recipe = inputs
    ctx.dtypes = [
        packed.dtype_of(each) for each in (*traced.operands(ctx.recipe, (a, b), ctx.depths), *biases)
    ]
    ctx.counts, ctx.options = (len(a), len(b)), call.carried(traced.read(ctx.recipe)[2])
    ctx.save_for_backward(offsets, *b, *([] if len(b) > 1 else a))


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    (offsets, *saved), (first, second) = ctx.saved_tensors, ctx.counts
    form, spellings, _ = traced.read(ctx.recipe)
    traced.check_differentiable(form)
    if spellings[1]:
        a, b = None, packed.assemble(spellings[1], ctx.depths[1], saved)
    else:
        a, b = traced.operands(ctx.recipe, (saved[1:], saved[:1]), ctx.depths)
    needs_a, needs_b, needs = ctx.needs_input_grad[:3]
    grad_a, grad_b, *biases = _gradients(ctx, a, b, offsets, grad, (needs_a[0], needs_b[0], *needs))
    return [grad_a, *[None] * (first - 1)], [grad_b, *[None] * (second - 1)], biases, *[None] * 4


def _through_experts(grad: Tensor, weight: list[Tensor], k: int, offsets: Tensor, recipe: str) -> Tensor:
    """grad @ weight for a quantised one, which is unpacked in slabs of every expert's rows.

    It is one operator, so that the compiler cannot keep the dense weight from one pass to the next.
    """
    spelling, options = traced.parsed(recipe)
    whole = packed.assemble(spelling, k, weight)
    experts, n, _ = whole.shape
    # Tensor cores want 16 bits, and then the weight is rounded as that of a 16-bit model is.
    wide = torch.promote_types(grad.dtype, torch.float32)
    rows = grad if executor.for_device(grad.device) else grad.to(wide)
    step = max(1, gradients.SLAB_BYTES // (_SLAB_ROWS * experts * max(1, k) * rows.itemsize)) * _SLAB_ROWS
    if n <= step:
        return grouped_call.run(
            PLAIN[False], (rows, whole.dequantize(rows.dtype).mT), offsets, grad.dtype, options
        )
    total = grad.new_zeros((len(grad), k), dtype=wide)
    for top in range(0, n, step):
        slab = _rows(whole, top, min(n, top + step)).dequantize(rows.dtype)
        total += grouped_call.run(PLAIN[False], (rows[:, top : top + step], slab.mT), offsets, wide, options)
        del slab
    return total.to(grad.dtype)


def _blank_gradient(grad: Tensor, weight: list[Tensor], k: int, offsets: Tensor, recipe: str) -> Tensor:
    return grad.new_empty((grad.shape[0], k))


def _rows(weight: Quantized, start: int, stop: int) -> Quantized:
    height, parts = weight.format.block[0], {}
    for name, part in weight.parts.items():
        each = height if name == "scales" else 1
        parts[name] = part[:, start // each : -(-stop // each)].contiguous() if part.dim() else part
    shape = torch.Size((weight.shape[0], stop - start, weight.shape[2]))
    return replace(weight, shape=shape, **parts)  # type: ignore[arg-type]


operators.define("grouped_product", _operator, _blank_product, _differentiate, _remember)
operators.define("through_experts", _through_experts, _blank_gradient)
