"""Tensors for a product that is given only by sizes, type names and layout letters."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.formats import catalog, sparse
from estoc.formats.catalog import Format
from estoc.formats.elements import DTYPES
from estoc.formats.quantize import quantize
from estoc.formats.quantized import Quantized
from estoc.ops import dtypes, packed


@dataclass(frozen=True)
class SparseType:
    dense: torch.dtype | Format

    def __str__(self) -> str:
        return f"sparse {self.dense}"


type Type = torch.dtype | Format | SparseType

_DTYPES = {
    "f16": torch.float16,
    "fp16": torch.float16,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "fp32": torch.float32,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s32": torch.int32,
}


def read_dtype(argument: str, name: str | torch.dtype) -> torch.dtype:
    """Accepts f16, bf16, f32, e4m3, e5m2, s8, u8, s32 and PyTorch's own names."""
    spelled = str(name).strip().lower().removeprefix("torch.")
    dtype = _DTYPES.get(spelled) or vars(torch).get(spelled)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(
            f"{argument}: {name!r} is not a type; use f16, bf16, f32, e4m3, e5m2, int8 or uint8"
        )
    return dtype


def read_type(argument: str, name: str | Type) -> Type:
    """A plain type, a quantised format such as "nvfp4" or "mxfp8:e5m2", or either after "sparse_"."""
    if isinstance(name, Format | SparseType):
        return name
    if match := re.fullmatch(r"sparse[-_: ](?!sparse)(.*)", str(name).strip().lower()):
        dense: Any = read_type(argument, match[1])
        sparse.sparsify(operand(0, 0, "T", dense, "meta"))  # refuses what has no sparse form
        return SparseType(dense)
    format, _, element = str(name).strip().lower().partition(":")
    formats = dict.fromkeys(each.name for each in catalog.FORMATS)
    if format in formats:
        return catalog.find(format, element or None)
    try:
        return read_dtype(argument, name)
    except ArgumentError as error:
        raise ArgumentError(f"{error}, or a format: {', '.join(formats)}") from None


def type_of(operand: Any) -> Type:
    if not isinstance(operand, sparse.Sparse):
        return operand.format if isinstance(operand, Quantized) else operand.dtype
    if operand.scales is None:
        return SparseType(operand.dtype)
    element = next(element.name for element, dtype in DTYPES.items() if dtype == operand.dtype)
    name = "int8_row" if element == "int8" else "fp8_row" if operand.scales.dim() else "fp8"
    return SparseType(catalog.find(name, element))


def read_types(names: tuple[str, str], a: str | Type | None, b: str | Type | None) -> tuple[Type, Type]:
    """Of both operands. One that is left out is the other's, though the first is never sparse."""
    first = None if a is None else read_type(names[0], a)
    second = read_type(names[1], b) if b is not None else first or torch.bfloat16
    first = first or second
    dtypes.check_for_kernels(
        [each for each in (first, second) if isinstance(each, torch.dtype)], torch.float32
    )
    return first.dense if isinstance(first, SparseType) and None in (a, b) else first, second


def default_result(a: Type, b: Type) -> torch.dtype:
    first, second = (packed.dtype_of(operand(1, 1, "T", each, "meta")) for each in (a, b))
    plain = isinstance(a, torch.dtype) and isinstance(b, torch.dtype)
    return (*dtypes.results(first, second, linear=True, packed=not plain), first)[0]


def read_layout(letters: str) -> str:
    """One letter each for A, B and the output, which may be left out. T is row-major and N column-major."""
    if not re.fullmatch("[TN]{2,3}", spelled := str(letters).strip().upper()):
        raise ArgumentError(
            f"layout is 2 or 3 letters, T for row-major and N for column-major, not {letters!r}"
        )
    return spelled.ljust(3, "T")


def matrix(
    rows: int, cols: int, letter: str, dtype: torch.dtype, device: str, offset_bytes: int = 0
) -> Tensor:
    """Uninitialised."""
    skip = -(-offset_bytes // dtype.itemsize)
    flat = torch.empty(skip + rows * cols, dtype=dtype, device=device)[skip:]
    return flat.view(rows, cols) if letter == "T" else flat.view(cols, rows).T


def operand(rows: int, k: int, letter: str, type: Type, device: str, offset_bytes: int = 0) -> Any:
    """Uninitialised, with K as its second axis."""
    if isinstance(type, torch.dtype):
        return matrix(rows, k, letter, type, device, offset_bytes)
    if isinstance(type, SparseType):
        outline = sparse.sparsify(operand(rows, k, "T", type.dense, "meta"))
        parts = [torch.empty_like(part, device=device) for part in outline.parts.values()]
        return sparse.Sparse.from_parts(outline.shape, *parts)
    data = matrix(rows, type.element.row_bytes(k), letter, torch.uint8, device, offset_bytes)
    scales = torch.empty(type.scale_shape((rows, k)), dtype=type.scale_dtype, device=device)
    factor = torch.empty((), dtype=torch.float32, device=device) if type.has_global_scale else None
    return Quantized(type, torch.Size((rows, k)), data, scales, factor)


def converted(values: Tensor, type: Type) -> Any:
    """`values` as an operand of that type, pruned if it is sparse."""
    if isinstance(type, torch.dtype):
        return values.to(type)
    if isinstance(type, SparseType):
        return sparse.sparsify(converted(values, type.dense), prune=True)
    return quantize(values, type.name, element=type.element.name)


def random(rows: int, k: int, letter: str, type: Type, device: str) -> Any:
    """Normal values, or for a plain integer type any that it holds."""
    dense = type.dense if isinstance(type, SparseType) else type
    whole = isinstance(dense, torch.dtype) and not dense.is_floating_point
    dtype = dense if whole or dense in dtypes.FLOATS else torch.bfloat16
    assert isinstance(dtype, torch.dtype)
    values = matrix(rows, k, letter, dtype, device)
    if device != "meta":
        values = values.random_(torch.iinfo(dtype).min, None) if whole else values.normal_()
    return converted(values, type)


def exact(rows: int, k: int, letter: str, type: Type, device: str, largest: int = 8) -> Any:
    """Small integers, with scales of 1/2, 1 or 2, whose products and sums are exact in any order."""
    if isinstance(type, SparseType):
        return sparse.sparsify(exact(rows, k, "T", type.dense, device, largest), prune=True)
    largest = min(largest, 4) if isinstance(type, Format) else largest  # FP4 has no 5
    values = matrix(rows, k, letter, torch.float32, device)
    values.random_(0 if type == torch.uint8 else -largest, largest + 1)
    if isinstance(type, torch.dtype):
        return values.to(type)
    result = operand(rows, k, letter, type, device)
    result.data.copy_(type.element.pack(type.element.encode(values.contiguous())))
    for part in list(result.parts.values())[1:]:
        part.copy_((2.0 ** torch.randint(-1, 2, part.shape, device=device)).to(part.dtype))
    return result


def layer(
    shape: tuple[int, int, int],
    layout: str,
    types: tuple[Any, ...],
    device: str,
    make: Callable[..., Any] = operand,
) -> list[Any]:
    """x, the weight and, if a third type is given, the output. The letters are A's, B's and its."""
    m, n, k = shape
    if max(m, n, k, m * k, n * k, m * n) >= 2**60:  # PyTorch counts a tensor's bytes in an int64
        raise ArgumentError(f"a product of {m}x{n}x{k} is too large for PyTorch's tensors")
    sides = ((m, k, layout[0]), (n, k, "TN"[layout[1] == "T"]), (m, n, layout[2:]))
    return [make(*side, type, device) for side, type in zip(sides, types, strict=False)]


def product(
    shape: tuple[int, int, int],
    layout: str,
    dtypes: tuple[torch.dtype, ...],
    device: str,
    offset_bytes: int = 0,
) -> list[Tensor]:
    """Uninitialised A, B and output."""
    m, n, k = shape
    sides = zip(((m, k), (k, n), (m, n)), layout, dtypes, strict=True)
    return [matrix(*size, letter, dtype, device, offset_bytes) for size, letter, dtype in sides]
