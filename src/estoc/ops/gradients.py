"""The gradients of a product, which are products themselves. Eager and traced calls share them."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.formats import plans
from estoc.formats.quantized import Quantized
from estoc.ops import call, dtypes, lowering, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import planned
from estoc.runtime import executor, memory

SLAB_BYTES = 128 << 20  # of a packed weight's dense copy at any one time
_MATMUL, _ADD = Form(("a", "b")), Form(("a", "b", "c"))

# Takes a form, the inputs, the floats, `out`, `out_dtype` and the options, as `call.run` does.
Product = Callable[..., Tensor]


def of_operands(
    product: Product,
    form: Form,
    a: Any,
    b: Any,
    grad: Tensor,
    alpha: float,
    needs: Sequence[bool],
    options: dict[str, Any],
) -> list[Tensor | None]:
    """For a `b` that is not packed."""
    if not any(needs):
        return [None, None]
    if type(a) in PACKINGS or 1 in (a.itemsize, b.itemsize):
        wide = _working_type(a, b, grad)
        a, b = packed.dense(a, wide), b.to(wide)
    found: list[Tensor | None] = [None, None]
    for side in range(2):
        if needs[side]:
            factors, _, shaped = _as_product(form, a, b, grad.to(a.dtype), side)
            found[side] = shaped(product(_MATMUL, factors, (_conjugate(alpha),), None, None, options))
    return found


def _conjugate(scale: Any) -> Any:
    return scale.conjugate() if isinstance(scale, complex) else scale


def _as_product(
    form: Form, a: Tensor, b: Tensor, grad: Tensor, side: int
) -> tuple[Sequence[Tensor], Sequence[int], Callable[[Tensor], Tensor]]:
    """Two factors, which of a, b and grad each comes from, and what makes their product side's gradient."""
    left, right = lowering.as_matrices(form, a, b)
    rows, like = lowering.like_matrices(grad, a, b), right if side else left
    if side and right.dim() == 2:  # one sum over the whole batch, with no gradient for each of its members
        left, rows = left.flatten(0, -2), rows.flatten(0, -2)
    first, second = (left.mT.conj(), rows) if side else (rows, right.mT.conj())
    sources = (0, 2) if side else (2, 1)
    # In the operand's order, or autograd would copy a parameter's gradient into that order.
    by_columns = like.stride(-2) == 1 and like.stride(-1) > 1

    def shaped(result: Tensor) -> Tensor:
        result = (result.mT if by_columns else result).sum_to_size(like.shape)
        return (result.mT if side and form.transposed else result).reshape((a, b)[side].shape)

    return (
        ((second.mT, first.mT), sources[::-1], shaped) if by_columns else ((first, second), sources, shaped)
    )


def by_launches(
    forward: call.Call, a: Tensor, b: Tensor, grad: Tensor, alpha: float, needs: tuple[bool, ...]
) -> list[Tensor | None] | None:
    """`of_operands` as bare launches, which need no views. None if a gradient takes more than its product."""
    tensors = (a, b, grad)
    if (steps := planned(_steps, tensors, forward, alpha == 0, needs)) is None:
        return None
    found: list[Tensor | None] = [None, None]
    for side, first, second, allocate, launch in steps:
        found[side] = out = allocate()
        launch((tensors[first], tensors[second], out), (alpha,))
    return found


def _steps(
    tensors: Sequence[Tensor], forward: call.Call, zero: bool, needs: Sequence[bool]
) -> list[Any] | None:
    a, b, grad = tensors
    if not forward.launch or not a.dtype == b.dtype == grad.dtype or a.itemsize == 1:
        return None
    steps = []
    for side in range(2):
        if needs[side]:
            factors, sources, shaped = _as_product(forward.form, a, b, grad, side)
            if not all(map(memory.shared, factors, (tensors[each] for each in sources))):
                return None
            found = call.find(_MATMUL, factors, (int(not zero),), None, None, forward.carried)
            if not found.launch or math.prod(found.shape) != tensors[side].numel():  # a batch is still to sum
                return None
            like = shaped(blank := torch.empty(found.shape, dtype=found.dtype, device="meta"))
            if not memory.shared(like, blank):
                return None
            steps.append((side, *sources, memory.allocator_like(like, found.device), found.launch))
    return steps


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
    slabs = _slabs(weight, working)
    grad = grad.to(working)
    if len(slabs) == 1:
        return product(_MATMUL, (grad, packed.dense(weight, working)), (alpha,), None, None, options).to(
            dtype
        )
    total: tuple[Tensor, ...] = ()
    for top, end in slabs:  # sums are rounded once, at the end
        slab = packed.dense(packed.rows(weight, top, end), working)
        form, floats = (_ADD, (alpha, 1)) if total else (_MATMUL, (alpha,))
        total = (product(form, (grad[..., top:end], slab, *total), floats, None, wide, options),)
        del slab
    return total[0].to(dtype)


def through_by_launches(
    forward: call.Call, grad: Tensor, weight: Any, dtype: torch.dtype, alpha: float
) -> Tensor | None:
    """`through_weight` as two bare launches. None unless a quantised weight fits one 16-bit slab."""
    plan = planned(_unpacking, (grad, weight), forward, dtype, alpha == 0)
    return plan and plan(grad, weight, alpha)


def _unpacking(operands: Sequence[Any], forward: call.Call, dtype: torch.dtype, zero: bool) -> Any:
    grad, weight = operands
    if not forward.launch or type(weight) is not Quantized or grad.dtype != dtype or dtype.itemsize != 2:
        return None
    if not weight.shape.numel() or len(_slabs(weight, dtype)) > 1:
        return None
    unpack: Any = plans.dequantizer(weight.format, weight.shape, _parts(weight), weight.global_divides, dtype)
    found = call.find(_MATMUL, (grad, unpack(_parts(weight))), (int(not zero),), None, None, forward.carried)
    return lambda grad, weight, alpha: found.run((grad, unpack(_parts(weight))), (alpha,))


def _parts(weight: Quantized) -> tuple[Tensor, ...]:
    return weight.data, weight.scales, weight.scales if weight.global_scale is None else weight.global_scale


def _slabs(weight: Any, dtype: torch.dtype) -> list[tuple[int, int]]:
    return packed.slabs(weight.shape[0], weight.shape[1] * dtype.itemsize, SLAB_BYTES)


def of_addends(grad: Tensor, scales: Sequence[float], needs: Sequence[bool]) -> list[Tensor | None]:
    """Autograd itself sums each to its addend's shape, as it does for PyTorch's products."""
    return [
        (grad if scale == 1 else grad * _conjugate(scale)) if need else None
        for scale, need in zip(scales, needs, strict=True)
    ]
