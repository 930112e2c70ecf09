"""Linear layers on estoc's kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from estoc.errors import ArgumentError
from estoc.formats import catalog
from estoc.formats.quantize import quantize
from estoc.gemm.options import Options
from estoc.nn.weight import PackedWeight
from estoc.ops import activations as functions
from estoc.ops import call, fused, nodes, products, recipes
from estoc.ops.lowering import Form
from estoc.ops.packed import Packed

_PLAIN, _BIASED = Form(("x", "weight")), Form(("x", "weight", "bias"))


def checked(options: dict[str, Any]) -> dict[str, Any]:
    Options.read(options)
    return options


class _Activated:
    """A layer that `convert` has changed from PyTorch's has these defaults."""

    activation: Any = None
    interleaved: bool = False

    def end_with(self, activation: Any, interleaved: bool, rows: int) -> None:
        form, _ = fused.spell(None, None, None, activation, interleaved)
        if form.activation and form.activation.gated and rows % 2:
            raise ArgumentError(f"{activation} halves out_features, which must be even, not {rows}")
        self.activation, self.interleaved = activation, interleaved

    def described(self) -> str:
        name = getattr(self.activation, "__name__", self.activation)
        return f", activation={name}" * bool(name) + ", interleaved=True" * self.interleaved


class Linear(torch.nn.Linear, _Activated):
    """`torch.nn.Linear`, with `linear`'s activation and options. A gate gives half of `out_features`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        activation: Any = None,
        interleaved: bool = False,
        **options: Any,
    ) -> None:
        super().__init__(in_features, out_features, bias, device, dtype)
        self.options = checked(options)
        self.end_with(activation, interleaved, out_features)

    def forward(self, input: Tensor) -> Tensor:
        return products.linear(
            input,
            self.weight,
            self.bias,
            activation=self.activation,
            interleaved=self.interleaved,
            **self.options,
        )

    def extra_repr(self) -> str:
        return super().extra_repr() + self.described()


class TransposedLinear(torch.nn.Module):
    """What `convert` makes of transformers' `Conv1D`, whose weight stays [in_features, out_features]."""

    weight: Tensor
    bias: Tensor | None
    options: dict[str, Any]

    def forward(self, x: Tensor) -> Tensor:
        # A transposed view would be one more node for autograd.
        bias = self.bias
        form, inputs = (_PLAIN, (x, self.weight)) if bias is None else (_BIASED, (x, self.weight, bias))
        return products.product(form, inputs, (1,) * (len(inputs) - 1), None, None, self.options)


class PackedLinear(torch.nn.Module, _Activated):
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
        activation: Any = None,
        interleaved: bool = False,
        **options: Any,
    ) -> None:
        super().__init__()
        if not isinstance(weight, PackedWeight):
            weight = PackedWeight(weight)
        if not isinstance(bias, Tensor | None):
            raise TypeError(f"bias must be a torch.Tensor or None, not {type(bias).__name__}")
        plain = bias is None or isinstance(bias, torch.nn.Parameter)
        self.register_parameter("bias", bias if plain else torch.nn.Parameter(bias))  # type: ignore[arg-type]
        self.take(weight, activations, options)
        self.end_with(activation, interleaved, self.out_features)

    def take(self, weight: PackedWeight, activations: str | None, options: dict[str, Any]) -> None:
        self.activations, self.options = read_activations(activations), checked(options)
        self.weight = weight.train(self.training)
        self.out_features, self.in_features = weight.shape

    def forward(self, input: Tensor) -> Tensor:
        held: Any = self._modules["weight"]  # `self.weight` takes ten times as long
        weight = held.operand()
        ending = {"activation": self.activation, "interleaved": self.interleaved, **self.options}
        if self.activations is None:
            return products.linear(input, weight, self.bias, **ending)
        x = products.autocast(input)
        if forward_ad._current_level >= 0:
            nodes.refuse_tangents(x)
        name, element = self.activations
        rows = quantize(x.reshape(-1, x.shape[-1]), name, element=element)
        if not (x.requires_grad and torch.is_grad_enabled()):
            result = products.linear(rows, weight, self.bias, out_dtype=x.dtype, **ending)
            return result.view(*x.shape[:-1], result.shape[-1])
        result = products.linear(rows, weight, self.bias, out_dtype=x.dtype, **self.options)
        result = result.view(*x.shape[:-1], self.out_features)
        result = result + _StraightThrough.apply(x, weight, call.carried(self.options))
        return functions.activate(result, self.activation, self.interleaved)

    def extra_repr(self) -> str:
        narrow = f", activations={self.activations[0]}" if self.activations else ""
        return f"bias={self.bias is not None}{narrow}{self.described()}"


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
        parts, spelling = recipes.taken_apart(weight)
        ctx.save_for_backward(*parts)
        ctx.k, ctx.recipe = weight.shape[1], recipes.literal(spelling, options)
        return x.new_zeros(()).expand(*x.shape[:-1], weight.shape[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        parts = list(ctx.saved_tensors)
        return torch.ops.estoc.through_weight(grad, parts, ctx.k, grad.dtype, 1, ctx.recipe), None, None
