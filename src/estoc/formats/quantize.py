"""From floats to a `Quantized`: choose each block's scale, then round its elements."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from estoc.errors import ArgumentError
from estoc.formats import plans, traced
from estoc.formats.catalog import E8M0, Format, find
from estoc.formats.elements import E4M3, biased_exponent
from estoc.formats.quantized import Quantized, as_rows, spread

_SMALLEST_E4M3 = 2.0**-9


def quantize(tensor: Tensor, format: str | Format, *, element: str | None = None) -> Quantized:
    """`tensor` in `format`, scaled along its last axis. `element` picks "e5m2" for FP8 or "e3m2" for FP6.

    A NaN or an infinity makes NaN of every scale that it has a part in.
    """
    kind = find(format, element)
    if not isinstance(tensor, Tensor):
        raise TypeError(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.dtype not in (torch.float16, torch.bfloat16, torch.float32):
        raise ArgumentError(f"tensor must be float16, bfloat16 or float32, not {tensor.dtype}")
    if tensor.layout != torch.strided or tensor.is_nested:
        raise ArgumentError("tensor must be dense, not sparse or nested")
    if tensor.dim() < 2:
        raise ArgumentError(f"tensor must have at least 2 dimensions, but has shape {tuple(tensor.shape)}")
    if traced.is_traced(tensor):
        made = torch.ops.estoc.quantize(tensor.detach(), kind.name, kind.element.name)
        return Quantized(kind, tensor.shape, *made)
    parts = quantize_parts(tensor, kind)
    # The parts fit by construction, and checking them would take longer than the launch.
    result = object.__new__(Quantized)
    vars(result).update(
        format=kind, shape=tensor.shape, data=parts[0], scales=parts[1], global_scale=parts[2]
    )
    return result


def quantize_parts(tensor: Tensor, kind: Format) -> plans.Parts:
    return plans.quantize(tensor, kind) or _with_pytorch(tensor, kind)


def _with_pytorch(tensor: Tensor, kind: Format) -> plans.Parts:
    source = as_rows(tensor.detach())
    data = source.new_empty(kind.data_shape(tensor.shape), dtype=torch.uint8)
    peaks = source.new_zeros(kind.scale_shape(tensor.shape), dtype=torch.float32)
    slabs = list(kind.slabs(tensor.shape))
    for rows, scale_rows in slabs:
        so_far = as_rows(peaks)[scale_rows]
        so_far.copy_(torch.maximum(so_far, _peaks(source[rows], kind)))
    scales, global_scale = _scales(peaks, kind)
    for rows, scale_rows in slabs:
        values, divisors = source[rows].float(), as_rows(scales)[scale_rows].float()
        divisors = divisors if global_scale is None else divisors * global_scale
        codes = kind.element.encode(values / spread(divisors, kind, values.shape))
        as_rows(data)[rows] = kind.element.pack(codes)
    return data, scales, global_scale


def _peaks(matrix: Tensor, format: Format) -> Tensor:
    """The largest magnitude in each block."""
    rows, cols = (size or whole for size, whole in zip(format.block, matrix.shape, strict=True))
    padded = pad(matrix.abs(), (0, -matrix.shape[1] % cols, 0, -matrix.shape[0] % rows))
    return padded.reshape(-1, rows, padded.shape[1] // cols, cols).amax((1, 3)).float()


def _scales(peaks: Tensor, format: Format) -> tuple[Tensor, Tensor | None]:
    largest = format.element.largest
    if format.scale_dtype == E8M0:
        # OCP Microscaling 1.0, section 6.3: the peak's power of two over the element type's largest one.
        codes = (biased_exponent(peaks) - int(math.log2(largest))).clamp(min=0)
        return torch.where(peaks.isfinite(), codes, 0xFF).to(torch.uint8).view(E8M0), None
    if not format.has_global_scale:
        return _ratio(peaks, largest), None
    global_scale = _ratio(peaks.amax() if peaks.numel() else peaks.new_zeros(()), largest * E4M3.largest)
    wanted = torch.where(peaks == 0, 1, peaks / (largest * global_scale)).clamp(min=_SMALLEST_E4M3)
    return E4M3.encode(wanted).view(format.scale_dtype), global_scale


def _ratio(peaks: Tensor, largest: float) -> Tensor:
    """The float32 scales that bring `peaks` to `largest`."""
    # On a GPU, PyTorch would multiply by a Python number's reciprocal, which rounds differently.
    ratio = (peaks / torch.full_like(peaks, largest)).clamp(min=torch.finfo(torch.float32).tiny)
    return torch.where(peaks.isfinite(), torch.where(peaks == 0, 1, ratio), torch.nan)
