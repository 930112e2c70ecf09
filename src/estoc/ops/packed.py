"""Operands that are several tensors. Each type says here how they make a matrix; the rest is general."""

import functools
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.formats.catalog import find
from estoc.formats.elements import DTYPES
from estoc.formats.quantized import Quantized, as_rows
from estoc.formats.sparse import Sparse
from estoc.gemm.problem import ALIGNMENT, Encoding, Factor, Matrix, Problem
from estoc.ops.dtypes import FP8

type Packed = Quantized | Sparse
type Operand = Tensor | Packed

_SCALED = torch.float8_e4m3fn  # with its scales, any element follows the rules of a narrow float
_ROWS = 128  # no block of scales is cut by a multiple of this


@dataclass(frozen=True)
class RowScale:
    """A part that holds one float32 for each of an operand's rows, or one for them all."""

    slot: int
    step: int
    aligned: bool
    divides: bool = False


@dataclass(frozen=True)
class Share:
    """A rank's packed share of a weight that was a DTensor, whose names it has."""

    local: Packed
    shape: torch.Size
    device_mesh: Any
    placements: tuple[Any, ...]


class Packing(Protocol):
    def parts(self, operand: Any) -> tuple[Tensor, ...]:
        """The elements first. The others follow the addends among a call's tensors."""

    def spelling(self, operand: Any) -> str:
        """All that the parts and the shape do not say. Exported graphs hold it, so it keeps its meaning."""

    def assemble(self, spelling: str, k: int, parts: Sequence[Tensor]) -> Any: ...

    def dtype(self, operand: Any) -> torch.dtype:
        """The type that the rules for plain tensors should see."""

    def dense(self, operand: Any, dtype: torch.dtype) -> Tensor: ...

    def matrix(self, operand: Any, slot: int, extra: int) -> tuple[Matrix, list[RowScale]] | None:
        """All its rows as one matrix, with its other parts from slot `extra` on. None if it cannot be."""

    def flattened(self, operand: Any) -> Any:
        """The same rows in two dimensions."""

    def rows(self, operand: Any, start: int, stop: int) -> Any:
        """Of each matrix, from the start of a block of scales."""


class _QuantizedPacking:
    def parts(self, operand: Quantized) -> tuple[Tensor, ...]:
        if operand.global_scale is None:
            return operand.data, operand.scales
        return operand.data, operand.scales, operand.global_scale

    def spelling(self, operand: Quantized) -> str:
        return f"{operand.format.name} {operand.format.element.name}" + " divides" * operand.global_divides

    def assemble(self, spelling: str, k: int, parts: Sequence[Tensor]) -> Quantized:
        name, element, *divides = spelling.split()
        shape, factor = torch.Size((*parts[0].shape[:-1], k)), parts[2] if len(parts) > 2 else None
        return Quantized(find(name, element), shape, parts[0], parts[1], factor, bool(divides))

    def dtype(self, operand: Quantized) -> torch.dtype:
        return _SCALED

    def dense(self, operand: Quantized, dtype: torch.dtype) -> Tensor:
        return operand.dequantize(dtype)

    def matrix(self, operand: Quantized, slot: int, extra: int) -> tuple[Matrix, list[RowScale]] | None:
        format, k = operand.format, operand.shape[-1]
        data = part_matrix(slot, operand.data, DTYPES.get(format.element, torch.uint8))
        dtype = torch.uint8 if operand.scales.element_size() == 1 else torch.float32
        scales = part_matrix(extra, operand.scales, dtype)
        if data is None or scales is None or _has_ragged_blocks(operand):
            return None
        if not format.block[1]:
            return data, [RowScale(extra, scales.strides[0], scales.base_aligned)]
        data = replace(data, encoding=Encoding(format, scales, k))
        if format.element.bits == 4 and operand.data.data_ptr() % 32:  # TMA needs that to spread FP4 out
            data = replace(data, base_aligned=False)
        if operand.global_scale is None:
            return data, []
        factors = part_matrix(extra + 1, operand.global_scale[..., None], torch.float32)
        if factors is None:
            return None
        return data, [RowScale(extra + 1, factors.strides[0], factors.base_aligned, operand.global_divides)]

    def flattened(self, operand: Quantized) -> Quantized:
        format, scales, factor = operand.format, operand.scales, operand.global_scale
        if _has_ragged_blocks(operand):
            scales = scales.repeat_interleave(format.block[0], -2)[..., : operand.shape[-2], :]
            format = find("fp8_group", format.element.name)
        data = as_rows(operand.data)
        return Quantized(
            format,
            torch.Size((len(data), operand.shape[-1])),
            data,
            as_rows(scales) if scales.dim() else scales,
            factor.flatten() if factor is not None and factor.dim() else factor,
            operand.global_divides,
        )

    def rows(self, operand: Quantized, start: int, stop: int) -> Quantized:
        scales, factor, height = operand.scales, operand.global_scale, operand.format.block[0]
        return replace(
            operand,
            shape=torch.Size((*operand.shape[:-2], stop - start, operand.shape[-1])),
            data=operand.data[..., start:stop, :],
            scales=scales[..., start // height : -(-stop // height), :] if height else scales,
            global_scale=factor[..., start:stop] if factor is not None and factor.dim() else factor,
        )


def _has_ragged_blocks(operand: Quantized) -> bool:
    """Whether a batch's matrices end within a block of rows, so that their blocks cannot be stacked."""
    rows = operand.format.block[0]
    return rows > 1 and operand.shape[-2] % rows != 0 and operand.shape[:-2].numel() > 1


class _SparsePacking:
    def parts(self, operand: Sparse) -> tuple[Tensor, ...]:
        if operand.scales is None:
            return operand.values, operand.metadata
        return operand.values, operand.metadata, operand.scales

    def spelling(self, operand: Sparse) -> str:
        return "sparse"

    def assemble(self, spelling: str, k: int, parts: Sequence[Tensor]) -> Sparse:
        return Sparse.from_parts((*parts[0].shape[:-1], k), *parts)

    def dtype(self, operand: Sparse) -> torch.dtype:
        return operand.dtype if operand.scales is None else _SCALED

    def dense(self, operand: Sparse, dtype: torch.dtype) -> Tensor:
        return operand.dequantize(dtype)

    def matrix(self, operand: Sparse, slot: int, extra: int) -> tuple[Matrix, list[RowScale]]:
        values = part_matrix(slot, operand.values, operand.dtype)
        assert values is not None  # a weight has no batch
        values = replace(values, metadata=part_matrix(extra, operand.metadata.T, torch.int64))
        if operand.scales is None:
            return values, []
        aligned = operand.scales.data_ptr() % ALIGNMENT == 0
        return values, [RowScale(extra + 1, int(operand.scales.numel() > 1), aligned)]

    def flattened(self, operand: Sparse) -> Sparse:
        return operand

    def rows(self, operand: Sparse, start: int, stop: int) -> Sparse:
        metadata, scales = operand.metadata[:, start : stop + stop % 2].contiguous(), operand.scales
        scales = scales[start:stop] if scales is not None and scales.dim() else scales
        return Sparse.from_parts(
            (stop - start, operand.shape[1]), operand.values[start:stop], metadata, scales
        )


PACKINGS: dict[type, Packing] = {Quantized: _QuantizedPacking(), Sparse: _SparsePacking()}


def assemble(spelling: str, k: int, parts: Sequence[Tensor]) -> Any:
    return PACKINGS[Sparse if spelling == "sparse" else Quantized].assemble(spelling, k, parts)


def check_sparse(x: Any, weight: Any, names: Sequence[str]) -> None:
    """The sparse tensor cores take two operands of one kind, and no scales along K."""
    if isinstance(x, Sparse):
        raise UnsupportedError(
            f"{names[0]} is Sparse, which only {names[1]} may be", f"{names[0]}.to_dense()"
        )
    if not isinstance(weight, Sparse):
        return
    element = getattr(x, "dtype", None)
    if isinstance(x, Quantized) and not x.format.block[1]:
        element = DTYPES[x.format.element]
    if weight.dtype == torch.int8:
        fits, wanted = element == torch.int8, "int8, or estoc.quantize(x, 'int8_row')"
    elif weight.dtype.itemsize == 1:
        fits, wanted = element in FP8, "fp8, or estoc.quantize(x, 'fp8_row')"
    else:
        fits, wanted = element == weight.dtype, "the same type"
    if not fits:
        found = f"{names[0]} is {type_name(x)}, but {names[1]} is {type_name(weight)}"
        raise ArgumentError(f"{found}, which multiplies {wanted}")


def type_name(operand: Any) -> str:
    if isinstance(operand, Quantized):
        return f"quantised {operand.format}"
    return "sparse " * isinstance(operand, Sparse) + str(operand.dtype)


def part_matrix(slot: int, part: Tensor, dtype: torch.dtype) -> Matrix | None:
    """`part` with its leading axes as one, if its strides allow that."""
    *leading, (cols, across) = zip(part.shape or (1,), part.stride() or (0,), strict=True)
    rows, down = 1, 0
    for size, step in reversed(leading):
        if size != 1 and rows == 1:
            down = step
        elif size > 1 and step != rows * down and part.numel():
            return None
        rows *= size
    aligned = part.data_ptr() % ALIGNMENT == 0
    return Matrix(slot, dtype, (rows, cols), (down, across if cols > 1 else 0), base_aligned=aligned)


def dtype_of(operand: Any) -> torch.dtype:
    packing = PACKINGS.get(type(operand))
    return packing.dtype(operand) if packing else operand.dtype


def dense(operand: Any, dtype: torch.dtype) -> Tensor:
    packing = PACKINGS.get(type(operand))
    return packing.dense(operand, dtype) if packing else operand.to(dtype)


def rows(operand: Any, start: int, stop: int) -> Any:
    if stop - start == operand.shape[-2]:
        return operand
    packing = PACKINGS.get(type(operand))
    return packing.rows(operand, start, stop) if packing else operand[..., start:stop, :]


def slabs(count: int, row_bytes: int, most_bytes: int) -> list[tuple[int, int]]:
    """Where one or more runs of `count` rows start and stop, so that none needs much over `most_bytes`."""
    step = max(1, most_bytes // (_ROWS * max(1, row_bytes))) * _ROWS
    return [(top, min(top + step, count)) for top in range(0, max(1, count), step)]


def stand_in(operand: Any) -> Tensor:
    """A plain tensor of the same shape that takes no memory, for PyTorch's rules to be checked on."""
    if type(operand) not in PACKINGS:
        return operand
    return torch.empty((), dtype=dtype_of(operand), device=operand.device).expand(operand.shape)


def encode(problem: Problem, inputs: Sequence[Any]) -> Problem | None:
    """`problem`, which was lowered with stand-ins, reading the operands' own parts. None if it cannot."""
    if type(inputs[0]) not in PACKINGS and type(inputs[1]) not in PACKINGS:
        return problem
    sides, factors, shape = [problem.a, problem.b], [], (problem.m, problem.n)
    extras = len(inputs) - 2 - len(problem.addends)  # an addend that is not read keeps its slot
    for slot, operand in enumerate(inputs[:2]):
        if packing := PACKINGS.get(type(operand)):
            described = packing.matrix(operand, slot, 3 + len(problem.addends) + extras)
            if described is None or described[0].shape[0] != shape[slot]:
                return None
            if slot == 0 and problem.batches > 1:
                return None
            sides[slot], scales = described
            extras += len(packing.parts(operand)) - 1
            for scale in scales:
                steps = (0, scale.step) if slot else (scale.step, 0)
                matrix = Matrix(scale.slot, torch.float32, shape, steps, base_aligned=scale.aligned)
                factors.append(Factor(matrix, scale.divides))
    return replace(problem, a=sides[0], b=sides[1], factors=tuple(factors), extras=extras)


def in_slots(inputs: Sequence[Any], out: Tensor) -> tuple[Tensor, ...]:
    """A product's tensors as launches take them: the elements of a and b, out, the rest, the other parts."""
    a, b = inputs[:2]
    extras: tuple[Tensor, ...] = ()
    if type(a) in PACKINGS:
        _, a, extras = unpack(a)
    if type(b) in PACKINGS:
        _, b, others = unpack(b)
        extras += others
    return a, b, out, *inputs[2:], *extras


# What `unpack` said of each live operand, by its id, after a weak reference and each part with its address.
_unpacked: dict[int, tuple[Any, list[tuple[Tensor, int]], tuple[object, Tensor, tuple[Tensor, ...]]]] = {}


def unpack(operand: Any) -> tuple[object, Tensor, tuple[Tensor, ...]]:
    """A token that operands laid out alike share, the elements, and the other parts.

    A weight is seen again and again, so it is looked over only once, unless its memory moves.
    """
    if known := _unpacked.get(identity := id(operand)):
        for part, address in known[1]:
            if part.data_ptr() != address:
                break
        else:
            return known[2]
    packing = PACKINGS[type(operand)]
    parts = packing.parts(operand)
    look: list[Any] = [packing, packing.spelling(operand), operand.shape, operand.device]
    places = [(part, part.data_ptr()) for part in parts]
    for part, address in places:
        look += (type(part), part.shape, part.stride(), part.dtype, address & 31)
    result = _token(tuple(look)), parts[0], parts[1:]
    forget = functools.partial(_unpacked.pop, identity)
    _unpacked[identity] = weakref.ref(operand, forget), places, result
    return result


@functools.lru_cache(maxsize=4096)
def _token(look: tuple[Any, ...]) -> object:
    return object()
