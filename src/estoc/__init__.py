"""Fast NVIDIA GPU kernels for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from estoc import nn as nn
    from estoc import sim as sim
    from estoc.bench.tuning import tune as tune
    from estoc.errors import CheckpointError as CheckpointError
    from estoc.errors import UnsupportedError as UnsupportedError
    from estoc.formats.loading import load_quantized as load_quantized
    from estoc.formats.quantize import quantize as quantize
    from estoc.formats.quantized import Quantized as Quantized
    from estoc.formats.saving import save_quantized as save_quantized
    from estoc.formats.sparse import Sparse as Sparse
    from estoc.formats.sparse import sparsify as sparsify
    from estoc.formats.swizzle import swizzle_scales as swizzle_scales
    from estoc.formats.swizzle import unswizzle_scales as unswizzle_scales
    from estoc.nn import convert as convert
    from estoc.nn import load_model as load_model
    from estoc.ops.attention import attention as attention
    from estoc.ops.attention import attention_backward as attention_backward
    from estoc.ops.attention import merge_attention as merge_attention
    from estoc.ops.attention import scaled_dot_product_attention as scaled_dot_product_attention
    from estoc.ops.explain import explain as explain
    from estoc.ops.grouped import grouped_linear as grouped_linear
    from estoc.ops.kernels import build as build
    from estoc.ops.products import addmm as addmm
    from estoc.ops.products import linear as linear
    from estoc.ops.products import matmul as matmul
    from estoc.sim import simulate as simulate

__version__ = "0.3.0"

# Names load on first use, so that the command line can answer --help without importing PyTorch.
_HOMES = {
    "UnsupportedError": "errors",
    "addmm": "ops.products",
    "attention": "ops.attention",
    "attention_backward": "ops.attention",
    "merge_attention": "ops.attention",
    "scaled_dot_product_attention": "ops.attention",
    "build": "ops.kernels",
    "convert": "nn",
    "load_model": "nn",
    "tune": "bench.tuning",
    "explain": "ops.explain",
    "grouped_linear": "ops.grouped",
    "linear": "ops.products",
    "matmul": "ops.products",
    "simulate": "sim",
    "CheckpointError": "errors",
    "Quantized": "formats.quantized",
    "load_quantized": "formats.loading",
    "quantize": "formats.quantize",
    "save_quantized": "formats.saving",
    "Sparse": "formats.sparse",
    "sparsify": "formats.sparse",
    "swizzle_scales": "formats.swizzle",
    "unswizzle_scales": "formats.swizzle",
}
_PACKAGES = ("nn", "sim")  # not in __all__, where the first would hide torch.nn
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _PACKAGES:
        return importlib.import_module(f"estoc.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'estoc' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"estoc.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES, *_PACKAGES})
