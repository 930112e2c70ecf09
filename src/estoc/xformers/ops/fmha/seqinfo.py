"""Where sequences lie along an axis: packed, padded or with gaps.

Kernels read the tensors, which callers may update in place. Checks read the lists, so none waits for the GPU.
"""

import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, Self

import torch
from torch import Tensor

from estoc.errors import ArgumentError

Device = torch.device | str | None


def integer(name: str, value: int, least: int = 0) -> int:
    try:
        value = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {type(value).__name__}") from None
    if value < least:
        raise ArgumentError(f"{name} must be at least {least}, not {value}")
    return value


def integers(name: str, values: Iterable[int], count: int | None = None) -> list[int]:
    if isinstance(values, Tensor) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of integers, not {type(values).__name__}")
    label = f"each of {name}"
    found = [integer(label, value) for value in values]
    if count is not None and len(found) != count:
        raise ArgumentError(f"{name} must have {count} entries, not {len(found)}")
    return found


def moved(tensor: Tensor, device: Device) -> Tensor:
    """Only a copy to the host waits: it could be read too early otherwise."""
    return tensor.to(device, non_blocking=tensor.is_cpu)


def _upload(values: Sequence[int], device: Device) -> Tensor:
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    pinned = torch.device(device).type == "cuda"
    return moved(torch.tensor(values, dtype=torch.int32, device="cpu", pin_memory=pinned), device)


def _extremes(lengths: Sequence[int]) -> tuple[int, int]:
    return max(lengths, default=0), min(lengths, default=0)


@dataclass(eq=False)
class _SeqLenInfo:
    """Sequences end to end. `seqstart` holds each one's start, and then the length of the axis."""

    seqstart: Tensor
    max_seqlen: int
    min_seqlen: int
    seqstart_py: list[int]

    @staticmethod
    def from_seqlens(seqlens: Iterable[int], *, device: Device = None) -> "_SeqLenInfo":
        lengths = integers("seqlens", seqlens)
        starts = [0, *accumulate(lengths)]
        return _SeqLenInfo(_upload(starts, device), *_extremes(lengths), starts)

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        """Take new lengths into the same tensor, so that a captured CUDA graph sees them."""
        lengths = integers("seqlens", seqlens, len(self.seqstart_py) - 1)
        self.seqstart_py[1:] = accumulate(lengths)
        self._overwrite(self.seqstart, self.seqstart_py, lengths)

    def _overwrite(self, tensor: Tensor, values: Sequence[int], lengths: Sequence[int]) -> None:
        tensor.copy_(_upload(values, tensor.device))
        self.max_seqlen, self.min_seqlen = _extremes(lengths)

    def to(self, device: Device) -> Self:
        if (seqstart := moved(self.seqstart, device)) is self.seqstart:
            return self
        changes: dict[str, Any] = {"seqstart": seqstart}
        for name, value in vars(self).items():
            if isinstance(value, list):  # copied, as an update in place reaches one device only
                changes[name] = list(value)
            elif isinstance(value, Tensor) and name not in changes:
                changes[name] = moved(value, device)
        return replace(self, **changes)

    def intervals(self) -> Iterator[tuple[int, int]]:
        return pairwise(self.seqstart_py)

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cut [1, total, ...] into sequences, stacking `batch_sizes[i]` of them in the i-th piece."""
        starts = self.seqstart_py
        if x.shape[:2] != (1, starts[-1]):
            raise ArgumentError(f"tensor must have shape [1, {starts[-1]}, ...], not {list(x.shape)}")
        lengths = [end - start for start, end in self.intervals()]
        sizes = [1] * len(lengths) if batch_sizes is None else batch_sizes
        groups = [lengths[first:last] for first, last in pairwise([0, *accumulate(sizes)])]
        if sum(sizes) != len(lengths) or any(len(set(group)) > 1 for group in groups):
            raise ArgumentError(f"batch_sizes {list(sizes)} must group equal lengths, and all of {lengths}")
        pieces = zip(x.split([sum(group) for group in groups], 1), groups, strict=True)
        return [piece.reshape(len(group), max(group, default=0), *x.shape[2:]) for piece, group in pieces]


@dataclass(eq=False)
class _UsedInfo(_SeqLenInfo):
    """Sequences that need not reach the next one's start."""

    seqlen: Tensor
    seqlen_py: list[int]

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + used) for start, used in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def from_seqlens_inplace(self, seqlens: Iterable[int]) -> None:
        raise TypeError("from_seqlens_inplace is for packed sequences; see from_seqlens_padded_inplace")

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        raise TypeError("split is for packed sequences; slice these by intervals()")


@dataclass(eq=False)
class _PaddedSeqLenInfo(_UsedInfo):
    """Each sequence has `padding` rows, and uses the first `seqlen` of them."""

    padding: int

    @classmethod
    def from_seqlens_padded(cls, seqlens: Iterable[int], padding: int, *, device: Device = None) -> Self:
        lengths = _within(integers("seqlens", seqlens), padding)
        starts = [index * padding for index in range(len(lengths) + 1)]
        return cls(
            _upload(starts, device), *_extremes(lengths), starts, _upload(lengths, device), lengths, padding
        )

    def from_seqlens_padded_inplace(self, seqlens: Iterable[int]) -> None:
        """Take new lengths into the same tensor, so that a captured CUDA graph sees them."""
        self.seqlen_py[:] = _within(integers("seqlens", seqlens, len(self.seqlen_py)), self.padding)
        self._overwrite(self.seqlen, self.seqlen_py, self.seqlen_py)


def _within(lengths: list[int], padding: int) -> list[int]:
    if (longest := max(lengths, default=0)) > padding:
        raise ArgumentError(f"kv_seqlen holds {longest}, but each sequence has room for {padding} keys")
    return lengths


@dataclass(eq=False)
class _GappySeqInfo(_UsedInfo):
    """Sequences that start anywhere, and may overlap.

    With pages, starts count from the sequence's first page, and `seqlen` holds ends instead of lengths.
    """

    @classmethod
    def from_seqlens_gappy(
        cls, seqstarts: Iterable[int], seqlens: Iterable[int], paged: bool, *, device: Device = None
    ) -> Self:
        lengths = integers("kv_seqlen", seqlens)
        starts = integers("kv_seqstarts", seqstarts, len(lengths) + (not paged))
        ends = list(map(operator.add, starts, lengths))
        if not paged and (last := max(ends, default=0)) > starts[-1]:
            raise ArgumentError(f"kv_seqstarts must end with the number of keys, {last} or more: {starts}")
        starts, used = ([*starts, -1], ends) if paged else (starts, lengths)
        return cls(_upload(starts, device), *_extremes(lengths), starts, _upload(used, device), used)
