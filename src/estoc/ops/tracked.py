"""Products under eager autograd. A linear layer and its activation are one node."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.ops import activations, call, dtypes, fused, gradients, lowering, nodes
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import planned
from estoc.runtime import executor


def activated(form: Form, inputs: Sequence[Any], out_dtype: Any, options: dict[str, Any]) -> Tensor | None:
    """None if the form takes more steps than a product, a launch of its activation, and a residual."""
    if (first := planned(_before_activation, inputs, form, out_dtype, *options.items())) is None:
        return None
    count = len(first.form.names)
    result = _Activated.record(first, form.activation, *inputs[:count])[0]
    return result if len(inputs) == count else (result + inputs[count]).to(first.dtype)


def _before_activation(inputs: Sequence[Any], form: Form, out_dtype: Any, *options: Any) -> call.Call | None:
    activation = form.activation
    assert activation
    if activation.scales or not isinstance(activation.function, str):
        return None
    _, dtype = lowering.check(form, inputs, None, out_dtype, also=(Tensor,))
    count = 2 + activation.biases
    plain = fused.form(form.names[:count], None, False)
    first = call.find(plain, inputs[:count], (1,), None, dtype, dict(options))
    return first if first.runner and dtype in dtypes.FLOATS else None


class Product(nodes.Node):
    @staticmethod
    def forward(ctx: Any, planned: call.Call, floats: Sequence[float], *inputs: Any) -> Tensor:
        _remember(ctx, planned, floats, inputs)
        return planned.run(inputs, floats)

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        return _differentiate(ctx, grad, *saved_operands(ctx))


class _Activated(nodes.Node):
    """The sums are a second output, through which a second derivative reaches the operands."""

    @staticmethod
    def forward(ctx: Any, first: call.Call, activation: Any, *inputs: Any) -> tuple[Tensor, Tensor]:
        floats, ctx.manner = (1,) * (len(inputs) - 1), (activation.function, activation.interleaved)
        sums = first.run(inputs, floats)
        _remember(ctx, first, floats, inputs, sums)
        ctx.set_materialize_grads(False)
        return activations.forward((sums,), *ctx.manner), sums

    @staticmethod
    @nodes.on_the_same_executor
    def backward(ctx: Any, grad: Tensor | None, direct: Tensor | None) -> tuple[Tensor | None, ...]:
        a, b, sums = saved_operands(ctx)
        if grad is not None:
            (grad,) = activations.backward(grad, (sums,), *ctx.manner)
            direct = grad if direct is None else grad + direct
        if direct is None:
            return (None,) * len(ctx.needs_input_grad)
        if nodes.is_final(direct):  # the products can have the sums' memory, unless the graph is retained
            del sums
            ctx.maybe_clear_saved_tensors()
        return _differentiate(ctx, direct, a, b)


def _remember(
    ctx: Any, planned: call.Call, floats: Sequence[float], inputs: Sequence[Any], *more: Tensor
) -> None:
    ctx.planned, ctx.floats, ctx.stand_in = planned, floats, executor.stand_in.get()
    _, _, needs_a, needs_b, *_ = ctx.needs_input_grad  # each operand serves only the other's gradient
    save_operands(ctx, inputs[0] if needs_b else None, inputs[1] if needs_a else None, *more)


def save_operands(ctx: Any, a: Any, b: Any, *more: Tensor) -> None:
    """Autograd is given None for a packed operand, whose parts may be inference tensors."""
    if type(b) in PACKINGS:
        ctx.packed, b = (1, b, _versions(b)), None
    elif type(a) in PACKINGS:
        ctx.packed, a = (0, a, _versions(a)), None
    else:
        ctx.packed = None
    ctx.save_for_backward(a, b, *more)


def saved_operands(ctx: Any) -> Sequence[Any]:
    """All that `save_operands` took."""
    if ctx.packed is None:
        return ctx.saved_tensors
    saved, (side, operand, versions) = list(ctx.saved_tensors), ctx.packed
    if _versions(operand) != versions:
        raise ArgumentError(f"a gradient needs {operand}, but it has been modified by an inplace operation")
    saved[side] = operand
    return saved


def _versions(operand: Any) -> list[int]:
    return [part._version for part in PACKINGS[type(operand)].parts(operand) if not part.is_inference()]


def _differentiate(ctx: Any, grad: Tensor, a: Any, b: Any) -> tuple[Tensor | None, ...]:
    forward, floats, needs = ctx.planned, ctx.floats, ctx.needs_input_grad
    final, alpha, wanted, options = nodes.is_final(grad), floats[0], needs[2:4], forward.carried
    a, b = forward.blanks[0] if a is None else a, forward.blanks[1] if b is None else b
    product: gradients.Product = call.run if final else _again
    sides: list[Tensor | None] | None
    if type(b) in PACKINGS:
        sides = [gradients.through_by_launches(forward, grad, b, a.dtype, alpha) if final else None, None]
        if sides[0] is None:
            sides[0] = gradients.through_weight(product, grad, b, a.dtype, alpha, options)
    elif ctx.packed or not final or not (sides := gradients.by_launches(forward, a, b, grad, alpha, wanted)):
        sides = gradients.of_operands(product, forward.form, a, b, grad, alpha, wanted, options)
    return None, None, *sides, *gradients.of_addends(grad, floats[1:], needs[4:])


def _again(*arguments: Any) -> Tensor:
    """A product that is differentiated or traced in its turn. Its types are settled already."""
    from estoc.ops.products import product  # that module imports this one

    with torch._C._DisableAutocast():
        return product(*arguments)
