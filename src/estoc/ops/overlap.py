"""Whether an output shares memory with an input, or with itself."""

import types
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from estoc.errors import ArgumentError

_EFFORT = 100_000  # the exact question is NP-hard; past this many steps the answer is "it may"


def byte_span(tensor: Tensor) -> int:
    reach = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (1 + reach) * tensor.itemsize if tensor.numel() else 0


def check_distinct_elements(out: Tensor) -> None:
    reach = 0
    for step, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and step <= reach and out.numel():
            raise ArgumentError(f"out has elements that may share memory: its strides are {out.stride()}")
        reach += (size - 1) * step


def check_apart(out: Tensor, inputs: Sequence[Tensor], names: Sequence[str], spans: Sequence[int]) -> None:
    """`spans` are those of the inputs and then of `out`. An addend may be `out` itself, but no operand."""
    start = out.data_ptr()
    for index, tensor in enumerate(inputs):
        offset = tensor.data_ptr() - start
        if not -spans[index] < offset < spans[-1] or (index >= 2 and _same_view(tensor, out)):
            continue
        # Slices of one buffer interleave without touching, so look closer.
        if np.may_share_memory(_outline(tensor), _outline(out), max_work=_EFFORT):
            raise ArgumentError(f"out overlaps {names[index]}, which would be overwritten while it is read")


def _same_view(tensor: Tensor, out: Tensor) -> bool:
    steps = zip(out.shape, tensor.expand(out.shape).stride(), out.stride(), strict=True)
    same_steps = all(size == 1 or ours == theirs for size, ours, theirs in steps)
    return same_steps and tensor.data_ptr() == out.data_ptr() and tensor.dtype == out.dtype


def _outline(tensor: Tensor) -> np.ndarray:
    """An array at the same addresses. NumPy only does arithmetic on them."""
    interface = {
        "version": 3,
        "data": (tensor.data_ptr(), True),
        "shape": tuple(tensor.shape),
        "strides": tuple(step * tensor.itemsize for step in tensor.stride()),
        "typestr": f"|V{tensor.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface))
