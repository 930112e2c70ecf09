"""How a product, grouped or not, crosses the boundary of a `torch.library` operator.

An operand goes as the list of its parts, with its depth. The recipe, a Python literal, holds the rest.
"""

import ast
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.errors import UnsupportedError
from estoc.ops import call, custom, fused, nodes, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import planned

Parts = list[Tensor]


def spell(form: Form, inputs: Sequence[Any], options: dict[str, Any]) -> tuple[Parts, Parts, list[int], str]:
    """The parts of a and of b, their depths, and the recipe."""
    (a, a_spelling), (b, b_spelling) = taken_apart(inputs[0]), taken_apart(inputs[1])
    depths = [side.shape[-1] if type(side) in PACKINGS else 0 for side in inputs[:2]]
    if form.activation:
        function = form.activation.function
        name = function.name if isinstance(function, custom.Spelled) else function
        name = name if name is None or isinstance(name, str) else custom.spelling(name)
        options = {**options, "activation": (name, form.activation.interleaved)}
    recipe = literal(form.names, form.transposed, form.matrices_only, a_spelling, b_spelling, fixed(options))
    return a, b, depths, recipe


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
def _read(recipe: str) -> tuple[Form, list[str], dict[str, Any]]:
    names, transposed, matrices_only, *spellings, options = ast.literal_eval(recipe)
    if "activation" in options:
        name, interleaved = options.pop("activation")
        function = custom.find(name) if name and ":" in name else name
        return fused.form(names, function, interleaved), spellings, options
    return _form(names, transposed, matrices_only), spellings, options


_form = functools.cache(Form)


def read(a: Parts, b: Parts, depths: Sequence[int], recipe: str) -> tuple[Form, list[Any], dict[str, Any]]:
    """The form, the two operands and the options. An operand without parts is None."""
    form, spellings, options = _read(recipe)
    operands = [
        None if not parts else packed.assemble(spelling, k, parts) if spelling else parts[0]
        for spelling, k, parts in zip(spellings, depths, (a, b), strict=True)
    ]
    return form, operands, options


def run(
    find: Callable[..., Any],
    a: Parts,
    b: Parts,
    others: Parts,
    depths: Sequence[int],
    floats: Sequence[float],
    out_dtype: torch.dtype | None,
    recipe: str,
) -> Tensor:
    """By the call that `find` gives, as `call.find` does. A launch needs no operand to be put together."""
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(a[0], b[0], *others)
    zeros = floats[0] == 0, floats[-1] == 0
    found = planned(
        _found, a + b + others, find, len(a), len(b), *depths, zeros, len(floats), out_dtype, recipe
    )
    if found.launch and found.dtype.is_floating_point:  # whole sums have their scales checked
        found.launch((a[0], b[0], out := found.allocate(), *others, *a[1:], *b[1:]), floats)
        return out
    return found.run([*read(a, b, depths, recipe)[1], *others], floats)


def _found(tensors: Parts, find: Callable[..., Any], first: int, second: int, *rest: Any) -> Any:
    *depths, zeros, count, out_dtype, recipe = rest
    form, operands, options = read(tensors[:first], tensors[first : first + second], depths, recipe)
    floats = (int(not zeros[0]), *[int(not zeros[1])] * (count - 1))
    return find(form, [*operands, *tensors[first + second :]], floats, None, out_dtype, options)


def remember(ctx: Any, a: Parts, b: Parts, depths: Sequence[int], recipe: str, *more: Tensor) -> None:
    ctx.counts, ctx.depths, ctx.recipe = (len(a), len(b), len(more)), depths, recipe
    # A constant weight has no gradient, which is all that x would be needed for.
    ctx.save_for_backward(*more, *b, *([] if len(b) > 1 else a))


def recall(ctx: Any) -> tuple[Form, list[Any], dict[str, Any]]:
    """The form; a, b and whatever else was remembered; and the options for the gradients."""
    saved, (_, second, more) = list(ctx.saved_tensors), ctx.counts
    form, operands, options = read(
        saved[more + second :], saved[more : more + second], ctx.depths, ctx.recipe
    )
    if form.activation:
        rule = "this graph was traced without gradients, so its fused activation has not kept its input"
        raise UnsupportedError(rule, "tracing it with inputs or parameters that require grad")
    return form, operands + saved[:more], call.carried(options)


def by_parts(ctx: Any, grads: Sequence[Tensor | None]) -> list[list[Tensor | None]]:
    """The gradients of a and b, as those of their parts."""
    return [[grad, *[None] * (count - 1)] for grad, count in zip(grads, ctx.counts[:2], strict=False)]
