"""The gradients of a product, which are products themselves. Eager and traced calls share them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.ops import dtypes, lowering, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.runtime import executor

SLAB_BYTES = 128 << 20  # of a packed weight's dense copy at any one time
_ROWS = 128  # no block of scales is cut by a multiple of this
_MATMUL, _ADD = Form(("a", "b")), Form(("a", "b", "c"))

# Takes a form, the inputs, the floats, `out`, `out_dtype` and the options, as `call.run` does.
Product = Callable[..., Tensor]


def carried(options: dict[str, Any]) -> dict[str, Any]:
    """Tiles and splits were chosen for the forward shape; these are promises that carry over."""
    return {name: options[name] for name in ("deterministic", "backend", "precision") if name in options}


def of_operands(
    product: Product,
    form: Form,
    a: Any,
    b: Any,
    grad: Tensor,
    alpha: float,
    needs: Sequence[bool],
    options: dict[str, Any],
) -> tuple[Tensor | None, Tensor | None]:
    """For a `b` that is not packed."""
    if not any(needs):
        return None, None
    if type(a) in PACKINGS or 1 in (a.itemsize, b.itemsize):
        wide = _working_type(a, b, grad)
        a, b = packed.dense(a, wide), b.to(wide)
    left, right = lowering.as_matrices(form, a, b)
    rows = lowering.like_matrices(grad.to(a.dtype), a, b)

    def times(first: Tensor, second: Tensor, like: Tensor) -> Tensor:
        """In the order of `like`, or autograd would copy a parameter's gradient into that order."""
        if like.stride(-2) == 1 and like.stride(-1) > 1:
            return product(_MATMUL, (second.mT, first.mT), (alpha,), None, None, options).mT
        return product(_MATMUL, (first, second), (alpha,), None, None, options)

    grad_a = times(rows, right.mT.conj(), left).sum_to_size(left.shape).reshape(a.shape) if needs[0] else None
    grad_b = None
    if needs[1]:
        if right.dim() == 2:  # one sum over the whole batch, with no gradient for each of its members
            left, rows = left.flatten(0, -2), rows.flatten(0, -2)
        grad_b = times(left.mT.conj(), rows, right).sum_to_size(right.shape)
        grad_b = (grad_b.mT if form.transposed else grad_b).reshape(b.shape)
    return grad_a, grad_b


def _working_type(a: Any, b: Any, grad: Tensor) -> torch.dtype:
    wide = [dtype for dtype in map(packed.dtype_of, (a, b)) if dtype.itemsize > 1]
    return wide[0] if wide else grad.dtype if grad.dtype in dtypes.FLOATS else torch.float32


def through_weight(
    product: Product, grad: Tensor, weight: Any, dtype: torch.dtype, alpha: float, options: dict[str, Any]
) -> Tensor:
    """grad @ weight for a packed weight, as `dtype`, which is that of x. It is unpacked in slabs of rows."""
    wide = torch.promote_types(dtype, torch.float32) if dtype.itemsize > 1 else torch.float32
    # Tensor cores want 16 bits, and then the weight is rounded as that of a 16-bit model is.
    working = dtype if dtype.itemsize == 2 and executor.for_device(grad.device) else wide
    (n, k), packing = weight.shape, PACKINGS[type(weight)]
    step = max(1, SLAB_BYTES // (_ROWS * max(1, k) * working.itemsize)) * _ROWS
    grad, total = grad.to(working), None
    for top in range(0, max(1, n), step):
        slab = packing.dense(weight if n <= step else packing.rows(weight, top, min(n, top + step)), working)
        result = working if top + step >= n else wide  # sums are rounded once, at the end
        part = grad[..., top : top + step]
        if total is None:
            total = product(_MATMUL, (part, slab), (alpha,), None, result, options)
        else:
            total = product(_ADD, (part, slab, total), (alpha, 1), None, wide, options)
        del slab
    assert total is not None
    return total.to(dtype)


def of_addends(
    grad: Tensor, shapes: Sequence[Any], scales: Sequence[float], needs: Sequence[bool]
) -> list[Tensor | None]:
    return [
        (grad if scale == 1 else grad * scale).sum_to_size(shape) if need else None
        for shape, scale, need in zip(shapes, scales, needs, strict=True)
    ]
