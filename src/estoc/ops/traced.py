"""Products as `torch.library` operators, for torch.compile and torch.export. Eager calls never enter them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.types import Number

from estoc.formats.sparse import Sparse
from estoc.formats.traced import TRACERS
from estoc.ops import call, gradients, lowering, nodes, packed, recipes
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.runtime import operators

_LINEAR = Form(("x", "weight"), transposed=True)


def product(
    form: Form,
    inputs: Sequence[Any],
    floats: Sequence[float],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    a, b, depths, recipe = recipes.spell(form, inputs, options)
    dtype = out_dtype if out is None or out_dtype else out.dtype
    result = torch.ops.estoc.product(a, b, list(inputs[2:]), depths, floats[0], floats[-1], dtype, recipe)
    if out is None:
        return result
    if out.numel() == 0:
        out.resize_(result.shape)
    lowering.check_out(out, result.shape, result.dtype)
    return out.copy_(result)


def _product(
    a: list[Tensor],
    b: list[Tensor],
    addends: list[Tensor],
    depths: list[int],
    alpha: Number,
    beta: Number,
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    floats = (alpha, *[beta] * len(addends))
    return recipes.run(call.find, a, b, addends, depths, floats, out_dtype, recipe)


def _blank_product(a: Any, b: Any, addends: Any, depths: Any, *rest: Any) -> Tensor:
    *_, out_dtype, recipe = rest
    form, operands, options = recipes.read(a, b, depths, recipe)
    shape, dtype = lowering.check(form, operands + addends, None, out_dtype, also=TRACERS)
    call.read_options(options, operands)
    return torch.empty(shape, dtype=dtype, device=a[0].device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, depths, ctx.alpha, ctx.beta, _, recipe = inputs
    ctx.dtype = a[0].dtype
    recipes.remember(ctx, a, b, depths, recipe)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    form, (a, b), options = recipes.recall(ctx)
    (needs_a, *_), (needs_b, *_), needs = ctx.needs_input_grad[:3]
    if type(b) not in PACKINGS:
        sides = gradients.of_operands(product, form, a, b, grad, ctx.alpha, (needs_a, needs_b), options)
    else:
        sides = [through_weight(grad, b, ctx.dtype, ctx.alpha, options) if needs_a else None, None]
    addends = gradients.of_addends(grad, [ctx.beta] * len(needs), needs)
    return *recipes.by_parts(ctx, sides), addends, *[None] * 5


def through_weight(
    grad: Tensor, weight: Any, dtype: torch.dtype, alpha: float, options: dict[str, Any]
) -> Tensor:
    parts, spelling = recipes.taken_apart(weight)
    recipe = recipes.literal(spelling, options)
    return torch.ops.estoc.through_weight(grad, parts, weight.shape[1], dtype, alpha, recipe)


def _through_weight(
    grad: Tensor, weight: list[Tensor], k: int, dtype: torch.dtype, alpha: Number, recipe: str
) -> Tensor:
    """One operator, so that the compiler cannot keep the dense weight from one pass to the next."""
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(grad)
    spelling, options = recipes.parsed(recipe)
    return gradients.through_weight(
        call.run, grad, packed.assemble(spelling, k, weight), dtype, alpha, options
    )


def _blank_gradient(
    grad: Tensor, weight: list[Tensor], k: int, dtype: torch.dtype, alpha: Number, recipe: str
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k), dtype=dtype)


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    grad, parts, ctx.k, _, ctx.alpha, ctx.recipe = inputs
    ctx.dtype = grad.dtype
    ctx.save_for_backward(*parts)


def _back_through_weight(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """For a second derivative."""
    spelling, options = recipes.parsed(ctx.recipe)
    weight = packed.assemble(spelling, ctx.k, parts := ctx.saved_tensors)
    if isinstance(weight, Sparse) and weight.dtype != ctx.dtype:  # it multiplies only its own type
        weight = weight.dequantize(ctx.dtype)
    found = product(_LINEAR, (grad.to(ctx.dtype), weight), (1,), None, None, options)
    return found * ctx.alpha, [None] * len(parts), *[None] * 4


operators.define("product", _product, _blank_product, _differentiate, _remember)
operators.define("through_weight", _through_weight, _blank_gradient, _back_through_weight, _remember_weight)
