"""gpt-oss's experts in transformers, with their weights kept packed."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from estoc.nn.weight import PackedWeight
from estoc.ops.grouped import grouped_linear

WEIGHTS = ("gate_up_proj", "down_proj")


class PackedExperts(Module):
    """What `load_model` makes of a `GptOssExperts`. Dense weights are [E, K, N], packed ones [E, N, K]."""

    options: dict[str, Any]

    def forward(self, hidden_states: Tensor, router_indices: Tensor, routing_weights: Tensor) -> Tensor:
        tokens, top = router_indices.shape
        chosen, order = router_indices.flatten().sort()
        experts = torch.arange(self.get_parameter("down_proj_bias").shape[0], device=chosen.device)
        offsets = torch.searchsorted(chosen, experts, right=True, out_int32=True)
        rows = hidden_states[order // top]
        rows = self._project("gate_up_proj", rows, offsets, activation="swiglu_clamped", interleaved=True)
        rows = self._project("down_proj", rows, offsets)
        rows = torch.empty_like(rows).index_copy(0, order, rows).unflatten(0, (tokens, top))
        return (rows * routing_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _project(self, name: str, rows: Tensor, offsets: Tensor, **ending: Any) -> Tensor:
        weight, bias = getattr(self, name), getattr(self, f"{name}_bias")
        operand: Any = weight.local() if isinstance(weight, PackedWeight) else weight.mT
        return grouped_linear(rows, operand, offsets, bias, **ending, **self.options)


def takes(module: Module, attribute: str) -> bool:
    """Whether that parameter may be packed. The gate's constants must be those of "swiglu_clamped"."""
    kind = type(module)
    theirs = kind.__name__ == "GptOssExperts" and kind.__module__.startswith("transformers.")
    known = (theirs or kind is PackedExperts) and attribute in WEIGHTS
    return known and (module.alpha, module.limit) == (1.702, 7.0)


def give(module: Any, attribute: str, weight: PackedWeight, options: dict[str, Any]) -> None:
    """The module changes its class and stays the same object, as a linear layer does."""
    delattr(module, attribute)
    module.__class__, module.options = PackedExperts, options
    setattr(module, attribute, weight.train(module.training))
