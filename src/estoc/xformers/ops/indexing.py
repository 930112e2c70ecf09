"""The gather and scatter of stochastic depth, by PyTorch's operators."""

from collections.abc import Sequence

import torch
from torch import Tensor

from estoc.errors import ArgumentError


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    """The rows `indices[i]` of each `sources[i]`, end to end in one flat tensor."""
    if not sources or len(sources) != len(indices):
        raise ArgumentError(f"sources and indices must pair up, but hold {len(sources)} and {len(indices)}")
    pairs = zip(sources, indices, strict=True)
    return torch.cat([source.index_select(0, index).flatten() for source, index in pairs])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """`input[index] += alpha * scaling * source`, in place. `scaling` runs along the last axis."""
    if source.shape != (shape := (index.numel(), *input.shape[1:])):
        raise ArgumentError(f"source must have shape {list(shape)}, not {list(source.shape)}")
    if scaling is not None:
        if scaling.shape != source.shape[-1:]:
            raise ArgumentError(f"scaling must have shape [{source.shape[-1]}], not {list(scaling.shape)}")
        # A layer scale can be tiny, so all factors are applied before the product is rounded.
        wide = torch.promote_types(scaling.dtype, torch.float32)
        source, alpha = source * (scaling.to(wide) * alpha), 1
    return input.index_add_(0, index, source.to(input.dtype), alpha=alpha)
