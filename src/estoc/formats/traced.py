"""Quantising and dequantising as `torch.library` operators, for torch.compile and torch.export."""

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch._subclasses.functional_tensor import FunctionalTensor

from estoc.formats.catalog import find
from estoc.runtime import operators

TRACERS = (FakeTensor, FunctionalTensor)  # what tensors are while a graph is traced


def is_traced(tensor: object) -> bool:
    return torch.compiler.is_dynamo_compiling() or isinstance(tensor, TRACERS)


def is_neg(tensor: Tensor) -> bool:
    """Dynamo cannot ask, but the operators check again when they run."""
    return not torch.compiler.is_dynamo_compiling() and tensor.is_neg()


def _quantize(tensor: Tensor, format: str, element: str) -> list[Tensor]:
    """The parts, which are contiguous."""
    from estoc.formats.quantize import quantize_parts  # that module imports this one

    return [part for part in quantize_parts(tensor, find(format, element)) if part is not None]


def _blank_parts(tensor: Tensor, format: str, element: str) -> list[Tensor]:
    kind = find(format, element)
    data = tensor.new_empty(kind.data_shape(tensor.shape), dtype=torch.uint8)
    scales = tensor.new_empty(kind.scale_shape(tensor.shape), dtype=kind.scale_dtype)
    return [data, scales, *([tensor.new_empty((), dtype=torch.float32)] if kind.has_global_scale else [])]


def _dequantize(
    parts: list[Tensor], format: str, element: str, k: int, divides: bool, dtype: torch.dtype
) -> Tensor:
    from estoc.formats.quantized import Quantized

    shape = (*parts[0].shape[:-1], k)
    return Quantized.from_parts(format, shape, *parts, element=element, global_divides=divides)._dequantize(
        dtype
    )


def _blank_values(
    parts: list[Tensor], format: str, element: str, k: int, divides: bool, dtype: torch.dtype
) -> Tensor:
    return parts[0].new_empty((*parts[0].shape[:-1], k), dtype=dtype)


operators.define("quantize", _quantize, _blank_parts)
operators.define("dequantize", _dequantize, _blank_values)
