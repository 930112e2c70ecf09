"""The blocks around estoc's layers: activations in one launch, and no path that skips the layers."""

import contextlib
import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling
from torch.nn import Module

from estoc.nn.layers import Linear, PackedLinear, TransposedLinear
from estoc.ops import activations

_OURS = (Linear, PackedLinear, TransposedLinear)
_LAYERS = ("gate_proj", "up_proj", "down_proj")
_GATES = {"SiLU": "swiglu", "SiLUActivation": "swiglu", "GELUTanh": "geglu_tanh"}
_GELU = ("transformers.activations", "NewGELUActivation")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


class Gelu(Module):
    """GPT-2's, which transformers writes as eight operators."""

    def forward(self, input: Tensor) -> Tensor:
        return activations.activate(input, "gelu_tanh")


def adapt(model: Module) -> None:
    block: Any
    for block in model.modules():
        ours = {name for name, child in block._modules.items() if isinstance(child, _OURS)}
        for child in block.children() if ours else ():
            if (type(child).__module__, type(child).__name__) == _GELU and "forward" not in vars(child):
                child.__class__ = Gelu
        kind: Any = type(block)
        if ours.issuperset(_LAYERS) and _is_gated(kind):
            block.__class__ = _fused(kind)
        # In inference, PyTorch's encoder would take its layers' weights and not call the layers.
        if isinstance(block, torch.nn.TransformerEncoderLayer) and _has_ours(block):
            block.activation_relu_or_gelu = 0
        if isinstance(block, torch.nn.TransformerEncoder) and _has_ours(block):
            block.use_nested_tensor = False
        if "wo" in (getattr(block, "_keep_in_fp32_modules", None) or ()):
            _keep_wide(block)


def _keep_wide(model: Module) -> None:
    """T5's `wo` overflows float16. transformers widens its input, but only if its weight is a tensor."""
    for block in model.modules():
        last, first = block._modules.get("wo"), block._modules.get("wi") or block._modules.get("wi_0")
        narrow = getattr(getattr(first, "weight", None), "dtype", None) == torch.float16
        if narrow and isinstance(last, PackedLinear) and _widen not in last._forward_pre_hooks.values():
            last.register_forward_pre_hook(_widen)


def _widen(layer: Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    return tuple(each.float() if each.dtype == torch.float16 else each for each in inputs)


def _has_ours(block: Module) -> bool:
    return any(isinstance(each, _OURS) for each in block.modules())


class _Formula:
    """It can be multiplied by another, and nothing else: not sliced, compared or branched on."""

    __bool__ = __eq__ = None  # type: ignore[assignment]

    def __init__(self, text: str) -> None:
        self.text = text

    def __mul__(self, other: "_Formula") -> "_Formula":
        return _Formula(f"{self.text} * {other.text}")


def _is_gated(kind: Any) -> bool:
    """Its `forward` must take one input and name nothing but the four steps. It is then run on symbols."""
    steps = {name: lambda x, name=name: _Formula(f"{name}({x.text})") for name in (*_LAYERS, "act_fn")}
    code = getattr(kind.forward, "__code__", None)
    if not code or set(code.co_names) != steps.keys() or code.co_freevars:
        return False
    with contextlib.suppress(Exception):
        formula = kind.forward(SimpleNamespace(**steps), _Formula("x"))
        only_input = len(inspect.signature(kind.forward).parameters) == 2
        return only_input and formula.text == "down_proj(act_fn(gate_proj(x)) * up_proj(x))"
    return False


@functools.cache
def _fused(kind: Any) -> Any:
    """A subclass of the same name, since transformers and FSDP look for blocks by name."""
    checked = kind.forward if _is_gated(kind) else None  # a pickle may meet another version of the class

    class Fused(kind):
        def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
            # The class may have been patched since it was looked at.
            if is_compiling() or kind.forward is not checked or not (name := _gate_of(self.act_fn)):
                return kind.forward(self, *args, **kwargs)
            (x,) = (*args, *kwargs.values())
            gates, ups = self.gate_proj(x), self.up_proj(x)
            if gates.shape == ups.shape and gates.dtype == ups.dtype:
                return self.down_proj(activations.gate(name, gates, ups))
            return self.down_proj(self.act_fn(gates) * ups)

        def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
            return _blank, (kind,), self.__getstate__()

    Fused.__name__ = kind.__name__
    return Fused


def _blank(kind: Any) -> Any:
    return object.__new__(_fused(kind))


def _gate_of(function: Any) -> str | None:
    """None unless it is known, and nothing watches or replaces its calls."""
    kind = type(function)
    if not isinstance(function, Module) or not kind.__module__.startswith(("torch.nn.", "transformers.")):
        return None
    watched = (
        any(getattr(function, each) for each in _HOOKS) or torch.nn.modules.module._has_any_global_hook()
    )
    return None if watched or "forward" in vars(function) else _GATES.get(kind.__name__)
