"""Splitting a fused projection into query, key and value."""

from torch import Tensor


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    """The slices of `x` along `dim`, as views. Attention reads them in place."""
    return x.unbind(dim)
