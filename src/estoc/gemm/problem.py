"""A product as the builder sees it: sizes, types and strides, but no data."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from estoc.formats.catalog import Format

ALIGNMENT = 16  # bytes: what TMA and vector loads need
MAX_EXTENT = 2**31 - 1024  # indices are int32, with room for the last tile


@dataclass(frozen=True)
class Matrix:
    """A batch of strided matrices. Axes of size one have stride zero."""

    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    shape: tuple[int, int]
    strides: tuple[int, int]
    batch_strides: tuple[int, int] = (0, 0)
    base_aligned: bool = True

    @property
    def vector(self) -> int:
        return ALIGNMENT // self.dtype.itemsize

    @property
    def fast_axis(self) -> int:
        """The axis along which neighbours are closest in memory."""
        row, col = self.strides
        return 0 if row and (not col or row < col) else 1

    @property
    def mappable(self) -> bool:
        """Whether TMA can read it: contiguous along one axis, and every line starts on 16 bytes."""
        fast, slow = self.fast_axis, 1 - self.fast_axis
        contiguous = self.strides[fast] == 1 or self.shape[fast] == 1
        steps = (self.strides[slow], *self.batch_strides)
        expanded = self.strides[slow] == 0 and self.shape[slow] > 1
        return self.base_aligned and contiguous and not expanded and not any(s % self.vector for s in steps)

    @property
    def vectorised(self) -> bool:
        """Whether it also ends each line on 16 bytes, so that threads can move whole vectors."""
        return self.mappable and self.shape[self.fast_axis] % self.vector == 0

    @property
    def run(self) -> int:
        """Elements that a thread may move at once: a vector, a pair or one. Each has its own binary."""
        if self.vectorised:
            return self.vector
        fast, slow = self.fast_axis, 1 - self.fast_axis
        odd = any(count % 2 for count in (self.shape[fast], self.strides[slow], *self.batch_strides))
        return 2 if self.base_aligned and self.strides[fast] == 1 and not odd else 1

    def transposed(self) -> "Matrix":
        return replace(self, shape=self.shape[::-1], strides=self.strides[::-1])


@dataclass(frozen=True)
class Encoding:
    """How to read an operand whose matrix holds the bytes of quantised rows."""

    format: Format
    block_scales: Matrix  # unused if the format's scales do not change along K
    row_scales: Matrix  # N x 1: the scales that do not, or the global scale. Unused if there are neither
    divides: bool  # by the row scales


@dataclass(frozen=True)
class Problem:
    """out = alpha * a @ b.T + the sum of each addend times its scale.

    Both operands are held as [rows, K], so swapping them is symmetric. The call's floats are alpha and
    then the addends' scales.
    """

    a: Matrix
    b: Matrix
    out: Matrix
    addends: tuple[Matrix, ...] = ()
    batch: tuple[int, int] = (1, 1)
    encoding: Encoding | None = None  # of b. Its two tensors of scales follow the addends

    @property
    def m(self) -> int:
        return self.out.shape[0]

    @property
    def n(self) -> int:
        return self.out.shape[1]

    @property
    def k(self) -> int:
        return self.a.shape[1]

    @property
    def batches(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def workspace_slot(self) -> int:
        """After the call's tensors come the partial sums and their counters, then the copies of a and b."""
        return 3 + len(self.addends) + (2 if self.encoding else 0)

    @property
    def copy_slot(self) -> int:
        return self.workspace_slot + 2

    def copies(self, matrix: Matrix) -> tuple[int, int]:
        """The batch sizes of `matrix` itself: one along each axis that it is broadcast over."""
        outer, inner = matrix.batch_strides
        return self.batch[0] if outer else 1, self.batch[1] if inner else 1

    def bytes_of(self, matrix: Matrix) -> int:
        outer, inner = self.copies(matrix)
        return outer * inner * matrix.shape[0] * matrix.shape[1] * matrix.dtype.itemsize

    def span(self, matrix: Matrix) -> int:
        """Elements from the first of `matrix` to its last."""
        axes = zip((*self.batch, *matrix.shape), (*matrix.batch_strides, *matrix.strides), strict=True)
        return 1 + sum((size - 1) * stride for size, stride in axes)

    def swapped(self) -> "Problem":
        """The same product, computed as its transpose."""
        addends = tuple(addend.transposed() for addend in self.addends)
        return Problem(self.b, self.a, self.out.transposed(), addends, self.batch)

    def __str__(self) -> str:
        batch = f"{self.batches} x " if self.batches > 1 else ""
        layout = "NT"[self.a.fast_axis] + "TN"[self.b.fast_axis]
        types = " -> ".join(str(side.dtype).removeprefix("torch.") for side in (self.a, self.out))
        weights = f", {self.encoding.format} weights" if self.encoding else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {layout} {types}{weights}"


Decomposition = Literal["heuristic", "data_parallel", "split_k", "stream_k"]
