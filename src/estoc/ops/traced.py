"""Products as `torch.library` operators, for torch.compile and torch.export. Eager calls never enter them.

An operand crosses the boundary as the list of its parts. The recipe, a Python literal, holds the rest.
"""

import ast
import functools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.types import Number

from estoc.errors import UnsupportedError
from estoc.formats.traced import TRACERS
from estoc.ops import call, custom, fused, gradients, lowering, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.runtime import operators


def product(
    form: Form,
    inputs: Sequence[Any],
    floats: Sequence[float],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    (a, a_spelling), (b, b_spelling) = taken_apart(inputs[0]), taken_apart(inputs[1])
    recipe = spell(form, a_spelling, b_spelling, options)
    depths = [side.shape[-1] if type(side) in PACKINGS else 0 for side in inputs[:2]]
    dtype = out_dtype if out is None or out_dtype else out.dtype
    result = torch.ops.estoc.product(a, b, list(inputs[2:]), depths, floats[0], floats[-1], dtype, recipe)
    if out is None:
        return result
    if out.numel() == 0:
        out.resize_(result.shape)
    lowering.check_out(out, result.shape, result.dtype)
    return out.copy_(result)


def spell(form: Form, a_spelling: str, b_spelling: str, options: dict[str, Any]) -> str:
    """The recipe."""
    if form.activation:
        function = form.activation.function
        name = function if function is None or isinstance(function, str) else custom.spelling(function)
        options = {**options, "activation": (name, form.activation.interleaved)}
    return literal(form.names, form.transposed, form.matrices_only, a_spelling, b_spelling, fixed(options))


def taken_apart(operand: Any) -> tuple[list[Tensor], str]:
    if type(operand) not in PACKINGS:
        return [operand], ""
    packing = PACKINGS[type(operand)]
    return list(packing.parts(operand)), packing.spelling(operand)


def fixed(value: Any) -> Any:
    """Dynamo may have made a symbol of an integer. This has it compile for the value instead."""
    if isinstance(value, dict):
        return {name: fixed(each) for name, each in value.items()}
    if isinstance(value, tuple | list):
        return tuple(fixed(each) for each in value)
    return operator.index(value) if isinstance(value, int) and not isinstance(value, bool) else value


def literal(*items: Any) -> str:
    return repr(items)


# What `torch.compiler.assume_constant_result` does, without the second that importing Dynamo takes.
literal._dynamo_marked_constant = True  # type: ignore[attr-defined]


parsed = functools.lru_cache(maxsize=1024)(ast.literal_eval)  # nothing may change what it returns


@functools.lru_cache(maxsize=1024)
def read(recipe: str) -> tuple[Form, list[str], dict[str, Any]]:
    names, transposed, matrices_only, *spellings, options = ast.literal_eval(recipe)
    if "activation" in options:
        name, interleaved = options.pop("activation")
        function = custom.find(name) if name and ":" in name else name
        return fused.form(names, function, interleaved), spellings, options
    return _form(names, transposed, matrices_only), spellings, options


_form = functools.cache(Form)


def operands(recipe: str, sides: Sequence[list[Tensor]], depths: Sequence[int]) -> tuple[Any, ...]:
    (first, second), (a, b) = read(recipe)[1], sides
    return (
        packed.assemble(first, depths[0], a) if first else a[0],
        packed.assemble(second, depths[1], b) if second else b[0],
    )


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
    form, _, options = read(recipe)
    inputs, floats = (*operands(recipe, (a, b), depths), *addends), (alpha, *[beta] * len(addends))
    return call.find(form, inputs, floats, None, out_dtype, options).run(inputs, floats)


def _blank_product(
    a: list[Tensor],
    b: list[Tensor],
    addends: list[Tensor],
    depths: list[int],
    alpha: Number,
    beta: Number,
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    form, _, options = read(recipe)
    inputs = (*operands(recipe, (a, b), depths), *addends)
    shape, dtype = lowering.check(form, inputs, None, out_dtype, also=TRACERS)
    call.read_options(options, inputs)
    return torch.empty(shape, dtype=dtype, device=a[0].device)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    a, b, _, ctx.depths, ctx.alpha, ctx.beta, _, ctx.recipe = inputs
    ctx.counts, ctx.dtype = (len(a), len(b)), a[0].dtype
    # A constant weight has no gradient, which is all that x would be needed for.
    ctx.save_for_backward(*([] if len(b) > 1 else a), *b)


def check_differentiable(form: Form) -> None:
    if form.activation:
        rule = "this graph was traced without gradients, so its fused activation has not kept its input"
        raise UnsupportedError(rule, "tracing it with inputs or parameters that require grad")


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    form, spellings, options = read(ctx.recipe)
    check_differentiable(form)
    options, saved, (first, second) = call.carried(options), list(ctx.saved_tensors), ctx.counts
    needs_a, needs_b, needs = ctx.needs_input_grad[:3]
    grad_a = grad_b = None
    if not spellings[1]:
        a, b = operands(ctx.recipe, (saved[:first], saved[first:]), ctx.depths)
        wanted = (needs_a[0], needs_b[0])
        grad_a, grad_b = gradients.of_operands(product, form, a, b, grad, ctx.alpha, wanted, options)
    elif needs_a[0]:
        recipe = literal(spellings[1], options)
        grad_a = torch.ops.estoc.through_weight(grad, saved, ctx.depths[1], ctx.dtype, ctx.alpha, recipe)
    addends = gradients.of_addends(grad, [ctx.beta] * len(needs), needs)
    sides = [grad_a, *[None] * (first - 1)], [grad_b, *[None] * (second - 1)]
    return *sides, addends, *[None] * 5


def _through_weight(
    grad: Tensor, weight: list[Tensor], k: int, dtype: torch.dtype, alpha: Number, recipe: str
) -> Tensor:
    """One operator, so that the compiler cannot keep the dense weight from one pass to the next."""
    spelling, options = parsed(recipe)
    return gradients.through_weight(
        call.run, grad, packed.assemble(spelling, k, weight), dtype, alpha, options
    )


def _blank_gradient(
    grad: Tensor, weight: list[Tensor], k: int, dtype: torch.dtype, alpha: Number, recipe: str
) -> Tensor:
    return grad.new_empty((*grad.shape[:-1], k), dtype=dtype)


operators.define("product", _product, _blank_product, _differentiate, _remember)
operators.define("through_weight", _through_weight, _blank_gradient)
