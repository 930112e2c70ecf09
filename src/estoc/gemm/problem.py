"""A product as the builder sees it: sizes, types and strides, but no data."""

from dataclasses import dataclass, replace
from typing import Literal

import torch

from estoc.formats.catalog import Format
from estoc.gemm.activation import Activation

ALIGNMENT = 16  # bytes: what TMA and vector loads need
MAX_EXTENT = 2**31 - 1024  # indices are int32, with room for the last tile


# Each kind of product has its own mainloops: 16-bit floats; float32; a 16-bit operand times a quantised
# one; two operands of 8 bits or fewer; one operand 2:4 sparse.
Kind = Literal["dense", "fp32", "weight_only", "narrow", "sparse"]
Precision = Literal["bf16x9", "bf16x6", "bf16x3", "tf32"]


@dataclass(frozen=True)
class Encoding:
    """How to read an operand whose scales change along K. Elements under 8 bits are packed in uint8."""

    format: Format
    scales: "Matrix"  # one for each block; float32, or else their bytes
    k: int


@dataclass(frozen=True)
class Matrix:
    """A batch of strided matrices. Axes of size one have stride zero."""

    slot: int  # its place among the call's tensors
    dtype: torch.dtype
    shape: tuple[int, int]
    strides: tuple[int, int]
    batch_strides: tuple[int, int] = (0, 0)
    base_aligned: bool = True
    encoding: Encoding | None = None
    metadata: "Matrix | None" = None  # of a sparse operand, whose own elements are the kept half
    pieces: "tuple[Matrix, ...]" = ()  # of a float32 operand that a pass has cut into bfloat16

    @property
    def depth(self) -> int:
        """An operand's K."""
        return self.encoding.k if self.encoding else self.shape[1] * (2 if self.metadata else 1)

    def line_bytes(self, depth: int) -> int:
        """What `depth` of K takes in one row of an operand, without scales or metadata."""
        bits = self.encoding.format.element.bits if self.encoding else 8 * self.dtype.itemsize
        return depth * bits // (16 if self.metadata else 8)

    @property
    def type_name(self) -> str:
        name = str(self.encoding.format if self.encoding else self.dtype).removeprefix("torch.")
        return f"sparse {name}" if self.metadata else name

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
class Factor:
    """A scale that does not change along K: float32, broadcast to the output's shape."""

    matrix: Matrix
    divides: bool = False


@dataclass(frozen=True)
class Groups:
    """One axis is cut into runs, one for each member of the inner batch. Only the device sees where."""

    slot: int  # of the runs' ends
    dtype: torch.dtype
    axis: int  # M, N or K


@dataclass(frozen=True)
class Problem:
    """out = alpha * factors * (a @ b.T) + the sum of each addend times its scale.

    Both operands are held as [rows, K], so swapping them is symmetric. The call's floats are alpha and
    then the addends' scales.
    """

    a: Matrix
    b: Matrix
    out: Matrix
    addends: tuple[Matrix, ...] = ()
    batch: tuple[int, int] = (1, 1)
    factors: tuple[Factor, ...] = ()
    extras: int = 0  # tensors after the addends: scales and metadata
    precision: Precision | None = None  # of float32 operands; to a mainloop, None means FMA
    fast_accum: bool = False  # FP8 sums stay in the tensor cores
    swap: bool | None = None  # if the caller has fixed it; some mainloops' passes depend on the frame
    activation: Activation | None = None  # it gives the addends their roles, and the floats are then unused
    groups: Groups | None = None

    @property
    def kind(self) -> Kind:
        if self.a.metadata or self.b.metadata:
            return "sparse"
        narrow = [side.dtype.itemsize == 1 for side in (self.a, self.b)]
        if any(narrow):
            return "narrow" if all(narrow) else "weight_only"
        return "fp32" if self.a.dtype == torch.float32 else "dense"

    @property
    def sum_dtype(self) -> torch.dtype:
        exact = not any(side.dtype.is_floating_point or side.encoding for side in (self.a, self.b))
        return torch.int32 if exact else torch.float32

    @property
    def m(self) -> int:
        return self.out.shape[0] * self.pairing(0)

    @property
    def n(self) -> int:
        return self.out.shape[1] * self.pairing(1)

    def pairing(self, axis: int) -> int:
        """Sums for each output along `axis`."""
        return self.activation.pairing(axis) if self.activation else 1

    @property
    def k(self) -> int:
        return min(self.a.depth, self.b.depth)  # a copy may be padded with zeros

    @property
    def batches(self) -> int:
        return self.batch[0] * self.batch[1]

    @property
    def workspace_slot(self) -> int:
        """After the call's tensors come the partial sums and their counters, then temporaries."""
        return 3 + len(self.addends) + self.extras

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

    def ragged_axis(self, matrix: Matrix) -> int:
        """The axis of `matrix` along which an access must stop at the end of its group, or -1.

        A tile may read the next group's rows, since they reach only sums that are not written.
        """
        if self.groups and self.groups.axis == 2:
            return 1 if matrix.slot in (self.a.slot, self.b.slot) else -1
        return self.groups.axis if self.groups and matrix.slot == self.out.slot else -1

    def swapped(self) -> "Problem":
        """The same product, computed as its transpose."""
        addends = tuple(addend.transposed() for addend in self.addends)
        factors = tuple(replace(factor, matrix=factor.matrix.transposed()) for factor in self.factors)
        activation = self.activation and replace(self.activation, axis=1 - self.activation.axis)
        groups = self.groups and replace(self.groups, axis=(1, 0, 2)[self.groups.axis])
        turned = replace(self, a=self.b, b=self.a, out=self.out.transposed(), addends=addends)
        return replace(turned, factors=factors, activation=activation, groups=groups)

    def __str__(self) -> str:
        batch = f"{self.batches} x " if self.batches > 1 else ""
        batch = f"{self.batches} groups along {'MNK'[self.groups.axis]} of " if self.groups else batch
        layout = "NT"[self.a.fast_axis] + "TN"[self.b.fast_axis]
        operands = " x ".join(dict.fromkeys(side.type_name for side in (self.a, self.b)))
        then = f", {self.activation}" if self.activation else ""
        return f"{batch}{self.m}x{self.n}x{self.k} {layout} {operands} -> {self.out.type_name}{then}"


Decomposition = Literal["heuristic", "data_parallel", "split_k", "stream_k"]
