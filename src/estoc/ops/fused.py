"""`linear` with an activation or scales: its arguments as a form, and the same result in steps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling, is_dynamo_compiling

from estoc.errors import ArgumentError
from estoc.gemm.activation import GATED, PLAIN, Activation
from estoc.ops import activations, custom, lowering, packed
from estoc.ops.lowering import Form
from estoc.ops.packed import Share

_SCALES = ("row_scale", "column_scale")


def spell(
    x: Any,
    weight: Any,
    bias: Any = None,
    activation: Any = None,
    interleaved: bool = False,
    extras: Sequence[Tensor] | None = None,
    row_scale: Any = None,
    column_scale: Any = None,
    residual: Any = None,
) -> tuple[Form, tuple[Any, ...]]:
    """The form and its inputs."""
    if not isinstance(extras, tuple | list | None):
        raise TypeError(f"extras must be a tuple of tensors, not {type(extras).__name__}")
    if isinstance(row_scale, Tensor) and hasattr(x, "shape"):
        if row_scale.dim() >= len(x.shape):
            wanted = f"one number for each row of x, which has shape {tuple(x.shape)}"
            raise ArgumentError(f"row_scale has shape {tuple(row_scale.shape)}, but must have {wanted}")
        row_scale = row_scale[..., None]
    if isinstance(column_scale, Tensor) and column_scale.dim() > 1:
        raise ArgumentError(f"column_scale must have at most 1 dimension, not {column_scale.dim()}")
    first = {"row_scale": row_scale, "column_scale": column_scale, "bias": bias}
    named = {"x": x, "weight": weight} | {name: each for name, each in first.items() if each is not None}
    named |= {f"extras[{index}]": each for index, each in enumerate(extras or ())}
    if residual is not None:
        named["residual"] = residual
    return form(tuple(named), activation, interleaved), tuple(named.values())


def form(names: tuple[str, ...], function: Any, interleaved: bool) -> Form:
    if is_compiling():
        return _form(names, custom.as_traced(function) if is_dynamo_compiling() else function, interleaved)
    if not (function is None or isinstance(function, str) or custom.is_jit(function)):
        raise TypeError(f"activation must be a name or a @triton.jit function, not {function!r}")
    return _known_form(names, function, interleaved)


def _form(names: tuple[str, ...], function: Any, interleaved: bool) -> Form:
    built_in = isinstance(function, str)
    if built_in and function not in PLAIN + GATED:
        known = ", ".join(repr(name) for name in PLAIN + GATED)
        raise ArgumentError(f"activation must be one of {known} or a @triton.jit function, not {function!r}")
    if interleaved and not (built_in and function in GATED):
        raise ArgumentError("interleaved=True is for a gated activation, such as 'swiglu'")
    extras = len([name for name in names if name.startswith("extras")])
    if extras and (built_in or function is None):
        raise ArgumentError("extras are for an activation of your own, which takes them after the sums")
    scales = len([name for name in names if name in _SCALES])
    if function is None and not scales:
        return Form(names, transposed=True)
    activation = Activation(function, scales, int("bias" in names), extras, bool(interleaved))
    return Form(names, transposed=True, activation=activation)


_known_form = functools.lru_cache(maxsize=1024)(_form)


def uncast(form: Form, cast: Sequence[Any], inputs: Sequence[Any]) -> tuple[Any, ...]:
    """Autocast leaves scales and extras alone."""
    return tuple(
        given if lowering.is_any_type(name) else each
        for name, each, given in zip(form.names, cast, inputs, strict=True)
    )


def in_steps(
    linear: Callable[..., Tensor], form: Form, inputs: Sequence[Any], out_dtype: Any, options: dict[str, Any]
) -> Tensor:
    """For autograd, which needs the function's input, and for DTensors, whose sums may be partial."""
    activation, named = form.activation, dict(zip(form.names, inputs, strict=True))
    assert activation is not None
    name, bias, residual = activation.function, named.get("bias"), named.get("residual")
    checked = list(inputs)
    if isinstance(share := inputs[1], Share):
        checked[1] = packed.stand_in(share.local)[:1, :1].expand(share.shape)
    _, dtype = lowering.check(form, checked, None, out_dtype, also=(Tensor,))
    if activation.scales:
        wide = dtype if dtype == torch.float64 else torch.float32
        sums = linear(*inputs[:2], out_dtype=wide, **options)
        for scale in inputs[2 : 2 + activation.scales]:
            sums = sums * scale
        sums = sums if bias is None else sums + bias
    else:
        sums = linear(*inputs[:2], bias, out_dtype=dtype, **options)
    result = activations.activate(sums, name, activation.interleaved)
    return (result if residual is None else result + residual).to(dtype)
