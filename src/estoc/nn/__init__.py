"""Layers, and ways to put them into a model. Importing this registers every `torch.library` operator."""

from estoc.nn.checkpoints import empty_weights, load_model
from estoc.nn.conversion import convert
from estoc.nn.hugging_face import register_attention
from estoc.nn.layers import Linear, PackedLinear, TransposedLinear
from estoc.nn.weight import PackedWeight

__all__ = [
    "Linear",
    "PackedLinear",
    "PackedWeight",
    "TransposedLinear",
    "convert",
    "empty_weights",
    "load_model",
    "register_attention",
]
