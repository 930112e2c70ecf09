"""A grouped product as a `torch.library` operator, for torch.compile and torch.export."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.formats.traced import TRACERS
from estoc.ops import grouped_call, grouped_gradients, packed, recipes
from estoc.ops.lowering import Form
from estoc.runtime import operators


def product(
    form: Form, inputs: Sequence[Any], offsets: Tensor, out_dtype: torch.dtype | None, options: dict[str, Any]
) -> Tensor:
    a, b, depths, recipe = recipes.spell(form, inputs, options)
    return torch.ops.estoc.grouped_product(a, b, list(inputs[2:]), offsets, depths, out_dtype, recipe)


def _product(
    a: list[Tensor],
    b: list[Tensor],
    biases: list[Tensor],
    offsets: Tensor,
    depths: list[int],
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    return recipes.run(_find, a, b, [*biases, offsets], depths, (1, 1), out_dtype, recipe)


def _find(form: Form, tensors: Sequence[Any], floats: Any, out: None, out_dtype: Any, options: Any) -> Any:
    return grouped_call.Call(tensors, form, out_dtype, *options.items())


def _blank_product(
    a: Any, b: Any, biases: Any, offsets: Tensor, depths: Any, dtype: Any, recipe: str
) -> Tensor:
    form, operands, options = recipes.read(a, b, depths, recipe)
    shape, dtype = grouped_call.check(form, operands + biases, offsets, dtype, also=TRACERS)
    grouped_call.read_options(options)
    return torch.empty(shape, dtype=dtype, device=offsets.device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, biases, offsets, depths, _, recipe = inputs
    ctx.dtypes = list(map(packed.dtype_of, recipes.read(a, b, depths, recipe)[1] + list(biases)))
    recipes.remember(ctx, a, b, depths, recipe, offsets)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    _, saved, options = recipes.recall(ctx)
    (needs_a, *_), (needs_b, *_), needs = ctx.needs_input_grad[:3]
    found = grouped_gradients.of_inputs(product, saved, ctx.dtypes, grad, (needs_a, needs_b, *needs), options)
    return *recipes.by_parts(ctx, found), found[2:], *[None] * 4


operators.define("grouped_product", _product, _blank_product, _differentiate, _remember)
