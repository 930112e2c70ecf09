"""The gradients of a grouped product. Eager and traced calls share them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.ops import gradients, grouped_call, nodes, packed, recipes
from estoc.ops.grouped_call import PLAIN
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import planned
from estoc.runtime import executor, operators

_ONES = 8  # columns: the fewest 16-bit ones that TMA reads in place


def of_inputs(
    product: Callable[..., Tensor],
    saved: Sequence[Any],
    dtypes: Sequence[torch.dtype],
    grad: Tensor,
    needs: Sequence[bool],
    options: dict[str, Any],
) -> list[Any]:
    """Of a, b and the bias. Each is a grouped product, so no row outside a group reaches that group's."""
    a, b, offsets = saved

    def times(first: Tensor, second: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return product(PLAIN[False], (first, second), offsets, dtype, options)

    wide = [dtype for dtype in dtypes[:2] if dtype.itemsize > 1]
    rows = grad.to(wide[0]) if wide else grad
    found: list[Any] = [None] * len(needs)
    if len(b.shape) == 2:
        return [times(b, rows) if needs[0] else None, times(a, rows.mT) if needs[1] else None]
    if needs[0] and type(b) in PACKINGS:
        parts, spelling = recipes.taken_apart(b)
        recipe = recipes.literal(spelling, options)
        found[0] = torch.ops.estoc.through_experts(rows, parts, b.shape[-1], offsets, recipe)
    elif needs[0]:
        found[0] = times(rows, b.to(rows.dtype).mT)
    if needs[1]:
        found[1] = times(rows, packed.dense(a, rows.dtype))
    if any(needs[2:]):
        found[2] = times(grad, grad.new_ones(grad.shape[0], _ONES), dtypes[2])[..., 0].contiguous()
    return found


def by_launches(tensors: Sequence[Any], needs: tuple[bool, ...], options: dict[str, Any]) -> list[Any] | None:
    """`of_inputs` as bare launches on a, b, the offsets and the gradient. None if it takes more."""
    if (calls := planned(_calls, tensors, needs, *options.items())) is None:
        return None
    a, b, offsets, grad = tensors
    found: list[Any] = [None] * len(needs)
    for side, each in calls:
        found[side] = out = each.allocate()
        each.launch((grad, a if side else b, out, offsets), (1, 1))
    return found


def _calls(tensors: Sequence[Any], needs: Sequence[bool], *options: tuple[str, Any]) -> list[Any] | None:
    a, b, offsets, grad = tensors
    if any(needs[2:]) or b.dim() != 3:
        return None
    if b.dtype != grad.dtype or b.itemsize == 1 or (needs[1] and a.dtype != b.dtype):
        return None
    calls = [
        (side, grouped_call.Call((grad, other, offsets), PLAIN[False], None, *options))
        for side, other in enumerate((b.mT, a))
        if needs[side]
    ]
    return calls if all(each.launch for _, each in calls) else None


def _through_experts(grad: Tensor, weight: list[Tensor], k: int, offsets: Tensor, recipe: str) -> Tensor:
    """grad @ weight for a quantised one, which is unpacked in slabs of every expert's rows.

    It is one operator, so that the compiler cannot keep the dense weight from one pass to the next.
    """
    if forward_ad._current_level >= 0:
        nodes.refuse_tangents(grad)
    spelling, options = recipes.parsed(recipe)
    whole = packed.assemble(spelling, k, weight)
    # Tensor cores want 16 bits, and then the weight is rounded as that of a 16-bit model is.
    wide = torch.promote_types(grad.dtype, torch.float32)
    rows = grad if executor.for_device(grad.device) else grad.to(wide)
    experts, n, _ = whole.shape
    slabs = packed.slabs(n, experts * k * rows.itemsize, gradients.SLAB_BYTES)
    if len(slabs) == 1:
        dense = whole.dequantize(rows.dtype)
        return grouped_call.run(PLAIN[False], (rows, dense.mT), offsets, grad.dtype, options)
    total = grad.new_zeros((len(grad), k), dtype=wide)
    for top, end in slabs:
        slab = packed.rows(whole, top, end).dequantize(rows.dtype)
        total += grouped_call.run(PLAIN[False], (rows[:, top:end], slab.mT), offsets, wide, options)
        del slab
    return total.to(grad.dtype)


def _blank_gradient(grad: Tensor, weight: list[Tensor], k: int, offsets: Tensor, recipe: str) -> Tensor:
    return grad.new_empty((grad.shape[0], k))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, parts, ctx.k, offsets, ctx.recipe = inputs
    ctx.save_for_backward(offsets, *parts)


def _differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """For a second derivative."""
    from estoc.ops.grouped_traced import product  # that module imports this one

    (offsets, *parts), (spelling, options) = ctx.saved_tensors, recipes.parsed(ctx.recipe)
    found = product(PLAIN[False], (grad, packed.assemble(spelling, ctx.k, parts)), offsets, None, options)
    return found, [None] * len(parts), None, None, None


operators.define("through_experts", _through_experts, _blank_gradient, _differentiate, _remember)
