"""Put estoc's layers into a model, in place."""

import collections
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from estoc.errors import ArgumentError, UnsupportedError
from estoc.formats import catalog
from estoc.formats.sparse import Sparse, sparsify
from estoc.nn import blocks, layers
from estoc.nn.layers import Linear, PackedLinear, TransposedLinear
from estoc.nn.weight import PackedWeight
from estoc.ops import dtypes, products, samples
from estoc.ops.packed import Packed, Share


def is_transposed(module: Module) -> bool:
    kind = type(module)
    return kind is TransposedLinear or (
        kind.__name__ == "Conv1D" and kind.__module__.startswith("transformers.")
    )


def is_dense_layer(module: Module) -> bool:
    """Not a subclass, nor a layer whose weight a hook computes, for those do more than multiply."""
    known = type(module) in (torch.nn.Linear, Linear) or is_transposed(module)
    return known and "weight" in module._parameters and "forward" not in vars(module)


def check_model(model: Any) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def convert[Model: Module](
    model: Model,
    weights: str | None = None,
    *,
    filter: Callable[[str, Module], bool] | None = None,
    activations: str | None = None,
    prune: bool = False,
    **options: Any,
) -> Model:
    """Make `model`'s linear layers estoc's, or those for which `filter(name, layer)` holds. Returns `model`.

    `weights` is a quantised format, "sparse", or a format after "sparse_"; None leaves them as they are.
    A weight that is tied to something that is not converted, such as an embedding, stays dense.
    """
    check_model(model)
    if not (filter is None or callable(filter)):
        raise TypeError(f"filter must be a function of a layer's name and the layer, not {filter!r}")
    pack = _packer(weights, activations, prune)
    layers.checked(options)
    chosen = {
        layer: name
        for name, layer in model.named_modules()
        if is_dense_layer(layer) and (filter is None or filter(name, layer))
    }
    # Only ids are kept, so that each dense weight is freed as soon as it is replaced.
    owners: dict[int, list[Any]] = collections.defaultdict(list)
    for module in model.modules():
        for name, identity in [(name, id(each)) for name, each in module._parameters.items()]:
            owners[identity].append(module if name == "weight" else None)
    for tied in [owners[identity] for identity in dict.fromkeys(id(layer.weight) for layer in chosen)]:
        group = [layer for layer in tied if layer in chosen]
        if pack is None or len(group) < len(tied) or len(set(map(is_transposed, group))) > 1:
            for layer in group:
                make_dense(layer, options)
            continue
        try:
            weight = _packed(group[0], pack, activations)
        except ArgumentError as error:
            raise ArgumentError(f"{chosen[group[0]] or 'the model'}: {error}") from None
        for layer in group:
            make_packed(layer, weight, activations, options)
    blocks.adapt(model)
    _save_as_they_are(model)
    return model


def _save_as_they_are(model: Module) -> None:
    """`save_pretrained` would rename, split and transpose a packed weight's parts into a published layout."""
    owner: Any
    for owner in model.modules():
        if not hasattr(type(owner), "_keys_to_ignore_on_save"):  # no model of transformers
            continue
        # Layers that predict several tokens are loaded later, from that layout.
        parts = list(owner.modules())
        needed = any(getattr(getattr(each, "config", None), "num_mtp_layers", 0) for each in parts)
        if not needed and any(isinstance(each, PackedWeight) for each in parts):
            owner._weight_conversions = []


def _packer(weights: str | None, activations: str | None, prune: bool) -> Callable[[Tensor], Packed] | None:
    layers.read_activations(activations)
    kind: Any = weights if weights in (None, "sparse") else samples.read_type("weights", str(weights))
    dense = kind.dense if isinstance(kind, samples.SparseType) else kind
    if isinstance(dense, torch.dtype):
        formats = ", ".join(dict.fromkeys(each.name for each in catalog.FORMATS))
        cast = f"; model.to({dense}) changes the type" * (dense in dtypes.FLOATS)
        raise ArgumentError(f"weights is None, 'sparse' or a format ({formats}), not {weights!r}{cast}")
    is_sparse = kind == "sparse" or dense is not kind
    if (prune and not is_sparse) or (activations and kind in (None, "sparse")):
        raise ArgumentError(
            f"{'prune' if prune and not is_sparse else 'activations'} does not go with weights={weights!r}"
        )
    if kind is None:
        return None

    def pack(weight: Tensor) -> Any:
        narrow = weight if kind == "sparse" else samples.converted(weight, dense)
        return sparsify(narrow, prune) if is_sparse else narrow

    return pack


def _packed(layer: Any, pack: Callable[[Tensor], Packed], activations: str | None) -> PackedWeight:
    dense = layer.weight.detach().T if is_transposed(layer) else layer.weight.detach()
    if not products.is_sharded([dense]):
        return PackedWeight(pack(dense), dense.dtype)
    if activations or not all(
        each.is_replicate() or type(each).__name__ == "Shard" for each in dense.placements
    ):
        rule = "a packed weight is split only by rows or columns, and then takes no activations="
        raise UnsupportedError(rule, "ColwiseParallel or RowwiseParallel, with weights= alone")
    return PackedWeight(
        Share(pack(dense.to_local()), dense.shape, dense.device_mesh, dense.placements), dense.dtype
    )


# A layer changes its class and stays the same object, so that hooks and references to it hold.


def _own_options(layer: Any) -> dict[str, Any]:
    return layer.options if isinstance(layer, Linear | PackedLinear | TransposedLinear) else {}


def make_dense(layer: Any, options: dict[str, Any]) -> None:
    layer.options = _own_options(layer) | options
    layer.__class__ = TransposedLinear if is_transposed(layer) else Linear


def make_packed(layer: Any, weight: PackedWeight, activations: str | None, options: dict[str, Any]) -> None:
    local = weight.local()
    if activations is None and isinstance(layer, PackedLinear) and layer.activations:
        activations = ":".join(layer.activations)
    if isinstance(local, Sparse) and local.dtype.itemsize == 1 and activations is None:
        kind = "int8_row" if local.dtype == torch.int8 else "fp8_row"
        raise ArgumentError(f"an 8-bit sparse weight multiplies 8-bit inputs; pass activations={kind!r}")
    own = _own_options(layer)  # all but the promises were chosen for the old weight
    promises = {name: own[name] for name in ("batch_invariant", "deterministic") if name in own}
    del layer.weight
    layer.__class__ = PackedLinear
    layer.take(weight, activations, promises | options)
