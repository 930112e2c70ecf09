"""A product with a quantised weight: checked and lowered as a dense one, then pointed at the bytes."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.formats.catalog import Format
from estoc.formats.elements import DTYPES
from estoc.formats.quantized import Quantized, as_rows
from estoc.gemm.options import Options
from estoc.gemm.problem import ALIGNMENT, Encoding, Factor, Matrix, Problem
from estoc.ops import call, lowering
from estoc.ops.lowering import Form
from estoc.runtime import executor


@dataclass(frozen=True, eq=False, kw_only=True)
class _Form(Form):
    """Its tensors are x, the weight's data, the addends, and the weight's scales and last part."""

    format: Format
    k: int
    divides: bool

    def weight(self, tensors: Sequence[Tensor]) -> Quantized:
        data, factor = tensors[1], tensors[-1] if self.format.has_global_scale else None
        shape = torch.Size((*data.shape[:-1], self.k))
        return Quantized(self.format, shape, data, tensors[-2], factor, self.divides)


@functools.lru_cache(maxsize=1024)
def _form(dense: Form, format: Format, k: int, divides: bool) -> _Form:
    return _Form(dense.names, dense.transposed, format=format, k=k, divides=divides)


def run(
    form: Form,
    x: Tensor,
    weight: Quantized,
    addends: Sequence[Tensor],
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    last = weight.scales if weight.global_scale is None else weight.global_scale
    form = _form(form, weight.format, weight.shape[-1], weight.global_divides)
    inputs = (x, weight.data, *addends, weight.scales, last)
    return call.run(form, inputs, (1,) * (1 + len(addends)), None, out_dtype, options, _Call)


def stand_in(x: Tensor, weight: Quantized) -> Tensor:
    """A dense weight of the same shape that takes no memory, for PyTorch's rules to be checked on."""
    dtype = x.dtype if isinstance(x, Tensor) else torch.float32  # the check will refuse such an x
    if not dtype.is_floating_point or dtype.itemsize < 2:
        raise ArgumentError(f"x is {dtype}, but a quantised weight multiplies floats of 16 bits or more")
    return torch.empty((), dtype=dtype, device=weight.device).expand(weight.shape)


def encode(problem: Problem, weight: Quantized) -> Problem:
    """`problem`, which was lowered with the stand-in, reading the weight itself."""
    slot = 3 + len(problem.addends)
    format = weight.format
    b, factors = _matrix(1, weight.data, DTYPES.get(format.element, torch.uint8)), []
    if format.block[1]:
        dtype = torch.uint8 if weight.scales.element_size() == 1 else torch.float32
        b = replace(b, encoding=Encoding(format, _matrix(slot, weight.scales, dtype), weight.shape[-1]))
    if (by_row := weight.global_scale if format.block[1] else weight.scales) is not None:
        steps = (0, by_row.stride(0) if by_row.dim() and problem.n > 1 else 0)
        matrix = Matrix(slot + 1, torch.float32, problem.out.shape, steps, base_aligned=False)
        factors.append(Factor(matrix, weight.global_divides))
    return replace(problem, b=b, factors=tuple(factors), extras=2)


def _matrix(slot: int, tensor: Tensor, dtype: torch.dtype) -> Matrix:
    (rows, cols), (down, across) = tensor.shape, tensor.stride()
    strides = (down if rows > 1 else 0, across if cols > 1 else 0)
    return Matrix(slot, dtype, (rows, cols), strides, base_aligned=tensor.data_ptr() % ALIGNMENT == 0)


class _Call(call.Call):
    _form: _Form

    def __init__(self, form: _Form, inputs: Sequence[Tensor], *rest: Any) -> None:
        self._weight = form.weight(inputs)
        super().__init__(form, (inputs[0], stand_in(inputs[0], self._weight), *inputs[2:-2]), *rest)
        del self._weight  # a call keeps no tensor alive

    def _computation(
        self, inputs: Sequence[Tensor], out: Tensor, zeros: Sequence[bool], options: Options
    ) -> call.Compute:
        form, runner = self._form, executor.for_device(self.device)
        if out.numel() == 0 or (runner is None and self.device.type == "meta"):
            return lambda tensors, floats: None
        if runner is None:
            return lambda tensors, floats: _with_pytorch(form, tensors, floats)
        problem = lowering.lower(form, inputs, out, zeros)
        if problem is None:
            return lambda tensors, floats: _with_copies(form, tensors, floats, options)
        return self._plan(encode(problem, self._weight), runner, options)


def _with_pytorch(form: _Form, tensors: Sequence[Tensor], floats: Sequence[float]) -> None:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    dense = (tensors[0].to(wide), form.weight(tensors).dequantize(wide), *tensors[2:-2])
    call.with_pytorch(form, dense, floats)


def _with_copies(form: _Form, tensors: Sequence[Tensor], floats: Sequence[float], options: Options) -> None:
    """For what `lower` cannot describe: copy x and the addends into plain matrices."""
    x, data, out, *addends = tensors[:-2]
    x, *addends = (as_rows(each.resolve_neg()) for each in (x, *(one.expand(out.shape) for one in addends)))
    inputs = (x, data, *addends, *tensors[-2:])
    out.copy_(call.run(form, inputs, tuple(floats), None, out.dtype, vars(options), _Call).view(out.shape))
