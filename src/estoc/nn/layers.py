"""Linear layers on estoc's kernels."""

from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.formats import catalog
from estoc.formats.quantize import quantize
from estoc.gemm.options import Options
from estoc.nn.weight import PackedWeight
from estoc.ops import gradients, products, traced
from estoc.ops.packed import Packed


def checked(options: dict[str, Any]) -> dict[str, Any]:
    Options.read(options)
    return options


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with a product's options."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.options = checked(options)

    def forward(self, input: Tensor) -> Tensor:
        return products.linear(input, self.weight, self.bias, **self.options)


class TransposedLinear(torch.nn.Module):
    """What `convert` makes of transformers' `Conv1D`, whose weight stays [in_features, out_features]."""

    weight: Tensor
    bias: Tensor
    options: dict[str, Any]

    def forward(self, x: Tensor) -> Tensor:
        return products.linear(x, self.weight.T, self.bias, **self.options)


class PackedLinear(torch.nn.Module):
    """A layer whose weight is quantised or sparse, and constant.

    With `activations`, an input is first quantised to that format, and its gradient passes straight through.
    """

    weight: PackedWeight
    bias: torch.nn.Parameter | None

    def __init__(
        self,
        weight: Packed | PackedWeight,
        bias: Tensor | None = None,
        *,
        activations: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        plain = bias is None or isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", bias if plain else torch.nn.Parameter(bias))  # type: ignore[arg-type]
        self.take(weight if isinstance(weight, PackedWeight) else PackedWeight(weight), activations, options)

    def take(self, weight: PackedWeight, activations: str | None, options: dict[str, Any]) -> None:
        self.activations, self.options = read_activations(activations), checked(options)
        self.weight = weight
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight.operand()
        if self.activations is None:
            return products.linear(input, weight, self.bias, **self.options)
        x = products.autocast(input)
        name, element = self.activations
        rows = quantize(x.reshape(-1, x.shape[-1]), name, element=element)
        result = products.linear(rows, weight, self.bias, out_dtype=x.dtype, **self.options)
        result = result.view(*x.shape[:-1], self.out_features)
        if x.requires_grad and torch.is_grad_enabled():
            return result + _StraightThrough.apply(x, weight, gradients.carried(self.options))
        return result

    def extra_repr(self) -> str:
        return f"bias={self.bias is not None}" + (
            f", activations={self.activations[0]}" if self.activations else ""
        )


def read_activations(name: str | None) -> tuple[str, str] | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise ArgumentError(f"activations must name a quantised format, not {name!r}")
    format, _, element = name.partition(":")
    return format, catalog.find(format, element or None).element.name


class _StraightThrough(torch.autograd.Function):
    """Zeros, whose gradient is that of x @ weight.T."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Packed, options: dict[str, Any]) -> Tensor:
        parts, spelling = traced.taken_apart(weight)
        ctx.save_for_backward(*parts)
        ctx.k, ctx.recipe = weight.shape[1], traced.literal(spelling, options)
        return x.new_zeros(()).expand(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = list(ctx.saved_tensors)
        return torch.ops.estoc.through_weight(grad, parts, ctx.k, grad.dtype, 1, ctx.recipe), None, None
