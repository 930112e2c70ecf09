"""Uninitialised tensors from PyTorch's allocator, which keeps streams and graph captures apart."""

from collections.abc import Callable, Sequence

import torch

# Whether two tensors are views of one storage, which addresses cannot say of meta tensors.
shared = torch._C._is_alias_of  # type: ignore[attr-defined]


def allocator(
    shape: Sequence[int], strides: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Callable[[], torch.Tensor]:
    shape, strides = tuple(shape), tuple(strides)

    def anywhere() -> torch.Tensor:
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    if device.type != "cuda":
        return anywhere
    # The entry that compiled graphs use. It skips the dispatcher, but knows only the current device.
    quick, current, index = (
        torch._C._dynamo.guards._empty_strided_cuda,  # type: ignore[attr-defined]
        torch._C._cuda_getDevice,
        device.index,
    )
    return lambda: quick(shape, strides, dtype) if current() == index else anywhere()


def allocator_like(blank: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    return allocator(blank.shape, blank.stride(), blank.dtype, device)
