"""A 2:4 sparse tensor: the half of its values that is kept, and where each belongs.

The layout is that of saved files, so it may never change. Each row is padded with zeros to whole words of
16 groups. A group has 4 elements and keeps 2; in float32 it has 2 and keeps 1.

- `values` [..., rows, padded K / 2] holds the kept elements in order.
- `metadata` [..., words, rows rounded up to even] holds an int64 for each word of each row. Bits 4g to
  4g + 3 are `first + 4 * second`, the places that group g keeps, with first < second. A float32 counts as
  two places, so its codes are 0x4 and 0xE. Rows lie side by side, so any tile's words are long runs.
"""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from estoc.errors import ArgumentError
from estoc.formats import plans, traced
from estoc.formats.quantized import Quantized

GROUPS = 16  # in a word of metadata
_SLAB = 1 << 22  # elements
_BITS = {1: torch.int8, 2: torch.int16, 4: torch.int32}
# With the names that `Quantized` has for the elements that may be scaled.
_TYPES = {
    torch.float16: None,
    torch.bfloat16: None,
    torch.float32: None,
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int8: "int8",
}
_TYPE_NAMES = ", ".join(str(dtype).removeprefix("torch.") for dtype in _TYPES)


def group_size(dtype: torch.dtype) -> int:
    return 2 if dtype == torch.float32 else 4


def part_shapes(shape: Sequence[int], dtype: torch.dtype) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Those of the values and of the metadata."""
    *batch, rows, k = shape
    word = GROUPS * group_size(dtype)
    words = -(-k // word)
    return (*batch, rows, words * word // 2), (*batch, words, rows + rows % 2)


@dataclass(frozen=True, eq=False, repr=False)
class Sparse:
    """At most two of every four neighbours along the last axis are not zero; in float32, one of two."""

    shape: torch.Size
    values: Tensor
    metadata: Tensor
    scales: Tensor | None = None  # of 8-bit values: one number, or a column with one for each row

    @staticmethod
    def from_parts(
        shape: Sequence[int], values: Tensor, metadata: Tensor, scales: Tensor | None = None
    ) -> "Sparse":
        """Wrap tensors that are compressed already, without copying them."""
        return Sparse(torch.Size(shape), values, metadata, scales)

    def __post_init__(self) -> None:
        shape = tuple(self.shape)
        if len(shape) < 2 or any(size < 0 for size in shape):
            raise ArgumentError(f"a sparse tensor has at least 2 sizes, none negative, not {shape}")
        if not isinstance(self.values, Tensor) or self.values.dtype not in _TYPES:
            found = self.values.dtype if isinstance(self.values, Tensor) else repr(self.values)
            raise ArgumentError(f"values must be a tensor of {_TYPE_NAMES}, not {found}")
        values, metadata = part_shapes(shape, self.dtype)
        self._check_part("values", self.dtype, values)
        self._check_part("metadata", torch.int64, metadata)
        if self.scales is not None:
            if self.dtype.itemsize != 1:
                raise ArgumentError(f"only 8-bit values have scales, and these are {self.dtype}")
            self._check_part("scales", torch.float32, (), (*shape[:-1], 1))

    def _check_part(self, name: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
        part = getattr(self, name)
        if not isinstance(part, Tensor) or part.dtype != dtype or all(part.shape != each for each in shapes):
            found = f"{part.dtype} {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)
            wanted = f"{dtype} {' or '.join(map(str, shapes))}"
            raise ArgumentError(f"sparse {tuple(self.shape)} needs {name} of {wanted}, not {found}")
        if part.device != self.device:
            raise ArgumentError(f"{name} is on {part.device}, but values is on {self.device}")
        if part.requires_grad or traced.is_neg(part) or not part.is_contiguous():
            remedy = f"pass {name}.detach().resolve_neg().contiguous()"
            raise ArgumentError(f"{name} requires grad, has a lazy sign or is not contiguous; {remedy}")

    @property
    def device(self) -> torch.device:
        return self.values.device

    @property
    def dtype(self) -> torch.dtype:
        return self.values.dtype

    @property
    def parts(self) -> dict[str, Tensor]:
        named = {"values": self.values, "metadata": self.metadata, "scales": self.scales}
        return {name: part for name, part in named.items() if part is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Sparse":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"to() takes a device, not {device!r}; sparsify(s.dequantize(dtype)) converts")
        moved = {name: part.to(device, non_blocking=non_blocking) for name, part in self.parts.items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def to_dense(self) -> Tensor | Quantized:
        """What was compressed: a tensor, or a `Quantized` if there are scales."""
        dense = self._expanded()
        if self.scales is None:
            return dense
        scales, element = self.scales, _TYPES[self.dtype]
        if self.dtype == torch.int8:
            format, scales = "int8_row", scales.expand(*self.shape[:-1], 1).contiguous()
        else:
            format = "fp8_row" if scales.dim() else "fp8"
        return Quantized.from_parts(format, self.shape, dense.view(torch.uint8), scales, element=element)

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The dense values, times their scales if there are any, as `dtype`."""
        if not isinstance(dtype, torch.dtype):
            raise ArgumentError(f"dtype must be a torch.dtype, such as torch.float32, not {dtype!r}")
        dense = self.to_dense()
        return dense.to(dtype) if isinstance(dense, Tensor) else dense.dequantize(dtype)

    def check(self) -> None:
        """Raise if the parts are ones that `sparsify` cannot give. On a GPU this waits for the device."""
        legal = (0x4, 0xE) if self.dtype == torch.float32 else (0x4, 0x8, 0x9, 0xC, 0xD, 0xE)
        for at, rows in _slabs(self.shape):
            codes = self._codes(at, rows)
            if (wrong := ~torch.isin(codes, codes.new_tensor(legal))).any():
                row, group = wrong.nonzero()[0].tolist()
                where = f"group {group} of row {[*at, rows.start + row]}"
                raise ArgumentError(f"metadata has the code {int(codes[row, group]):#x} in {where}")
            if (beyond := self._expand(at, rows)[:, self.shape[-1] :]).any():
                row = [*at, rows.start + int(beyond.nonzero()[0, 0])]
                raise ArgumentError(f"values has an element past K = {self.shape[-1]} in row {row}")
        if self.scales is not None and (wrong := ~(self.scales.isfinite() & (self.scales >= 0))).any():
            raise ArgumentError(f"scales{wrong.nonzero()[0].tolist() or ''} is negative or not finite")

    def _codes(self, at: tuple[int, ...], rows: slice) -> Tensor:
        words = self.metadata[at][:, rows].T
        return (words[..., None] >> _shifts(self.device) & 15).flatten(1)

    def _expand(self, at: tuple[int, ...], rows: slice) -> Tensor:
        """The bits of these rows, padding included."""
        codes, kept = self._codes(at, rows), self.values[at][rows].view(_BITS[self.dtype.itemsize])
        wide = self.dtype == torch.float32
        places = (codes >> 3)[..., None] if wide else torch.stack((codes & 3, codes >> 2), -1)
        dense = kept.new_zeros((*codes.shape, group_size(self.dtype)))
        return dense.scatter_(-1, places, kept.view(places.shape)).flatten(1)

    def _expanded(self) -> Tensor:
        dense = self.values.new_empty(self.shape, dtype=_BITS[self.dtype.itemsize])
        done = dense.numel() and plans.sparse((_batched(dense), self.values, self.metadata), None)
        for at, rows in () if done else _slabs(self.shape):
            dense[at][rows] = self._expand(at, rows)[:, : self.shape[-1]]
        return dense.view(self.dtype)

    def __repr__(self) -> str:
        scaled = "" if self.scales is None else ", scaled by row" if self.scales.dim() else ", scaled"
        return f"Sparse({self.dtype}{scaled}, shape={tuple(self.shape)}, device={self.device})"


def sparsify(weight: Tensor | Quantized, prune: bool = False) -> Sparse:
    """Compress a weight that is 2:4 sparse along its last axis, or 1:2 if it is float32.

    With `prune`, any weight will do: each group keeps its largest magnitudes, and the first of equals.
    """
    tensor, scales = _elements(weight)
    shapes, size = part_shapes(tensor.shape, tensor.dtype), group_size(tensor.dtype)
    bits = tensor.view(_BITS[tensor.element_size()])
    values, metadata = bits.new_empty(shapes[0]), bits.new_zeros(shapes[1], dtype=torch.int64)
    crowded, done = torch.zeros_like(metadata, dtype=torch.int8), tensor.is_meta or not tensor.numel()
    if not done and plans.sparse((_batched(bits), values, metadata, crowded), tensor.is_floating_point()):
        done = prune or not crowded.any()  # or else the loop finds the group to name
    for at, rows in () if done else _slabs(tensor.shape):
        groups = pad(bits[at][rows], (0, 2 * shapes[0][-1] - tensor.shape[-1])).unflatten(1, (-1, size))
        # Floats' magnitudes are ordered as their bits are, with NaN on top.
        sizes = groups & torch.iinfo(bits.dtype).max if tensor.is_floating_point() else groups.short().abs()
        if not prune:
            _check_pattern(sizes, at, rows)
        places = sizes.argsort(dim=-1, descending=True, stable=True)[..., : size // 2].sort(-1).values
        values[at][rows] = groups.masked_fill(sizes == 0, 0).gather(-1, places).flatten(1)
        codes = 0x4 + 0xA * places[..., 0] if size == 2 else places[..., 0] + 4 * places[..., 1]
        metadata[at][:, rows] = (codes.unflatten(1, (-1, GROUPS)) << _shifts(bits.device)).sum(-1).T
    return Sparse(tensor.shape, values.view(tensor.dtype), metadata, scales)


def _elements(weight: Tensor | Quantized) -> tuple[Tensor, Tensor | None]:
    """The tensor to compress, and its scales."""
    if isinstance(weight, Quantized):
        if weight.format.block[1]:
            rule = "a sparse weight has one scale, or one for each row (fp8, fp8_row, int8_row)"
            raise ArgumentError(f"{rule}, and {weight.format} has them along K")
        dtype = next(dtype for dtype, name in _TYPES.items() if name == weight.format.element.name)
        return weight.data.view(dtype), weight.scales.contiguous()
    if not isinstance(weight, Tensor):
        raise TypeError(f"weight must be a torch.Tensor or a Quantized, not {type(weight).__name__}")
    if weight.layout != torch.strided or weight.is_nested:
        raise ArgumentError("weight must be an ordinary dense tensor, with its zeros in place")
    if weight.dtype not in _TYPES:
        raise ArgumentError(f"weight must be one of {_TYPE_NAMES}, not {weight.dtype}")
    if weight.dim() < 2:
        raise ArgumentError(f"weight must have at least 2 dimensions, but has shape {tuple(weight.shape)}")
    return weight.detach().resolve_neg(), None


def _check_pattern(sizes: Tensor, at: tuple[int, ...], rows: slice) -> None:
    size, counts = sizes.shape[-1], (sizes != 0).sum(-1)
    if (crowded := counts > size // 2).any():
        row, group = crowded.nonzero()[0].tolist()
        where = ", ".join(map(str, (*at, rows.start + row, f"{group * size}:{group * size + size}")))
        pattern = "1:2 sparse, as float32 must be" if size == 2 else "2:4 sparse"
        found = f"weight[{where}] has {int(counts[row, group])} non-zeros"
        raise ArgumentError(f"weight is not {pattern}: {found}. prune=True keeps the largest")


def _batched(tensor: Tensor) -> Tensor:
    return tensor.reshape(-1, *tensor.shape[-2:])


def _slabs(shape: Sequence[int]) -> Iterator[tuple[tuple[int, ...], slice]]:
    """Each matrix's index with runs of its rows. They bound temporaries."""
    *batch, rows, k = shape
    step = max(1, _SLAB // (k or 1))
    for at in itertools.product(*map(range, batch)):
        for top in range(0, rows if k else 0, step):
            yield at, slice(top, min(top + step, rows))


def _shifts(device: torch.device) -> Tensor:
    return torch.arange(0, 4 * GROUPS, 4, device=device)
