"""A quantised tensor: packed codes, and the scales that give them their size."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.formats import plans, traced
from estoc.formats.catalog import Format, find


@dataclass(frozen=True, eq=False, repr=False)
class Quantized:
    """Each value is its code's, times its block's scale, times (or over) the global scale if there is one."""

    format: Format
    shape: torch.Size
    data: Tensor
    scales: Tensor
    global_scale: Tensor | None = None  # one number, or one for each row
    global_divides: bool = False  # kept as stored, since a reciprocal would round

    @staticmethod
    def from_parts(
        format: str | Format,
        shape: Sequence[int],
        data: Tensor,
        scales: Tensor,
        global_scale: Tensor | None = None,
        *,
        element: str | None = None,
        global_divides: bool = False,
    ) -> "Quantized":
        """Wrap tensors that are quantised already, without copying them."""
        return Quantized(find(format, element), torch.Size(shape), data, scales, global_scale, global_divides)

    def __post_init__(self) -> None:
        format, shape = self.format, tuple(self.shape)
        if not isinstance(format, Format):
            raise TypeError(f"format is {format!r}; Quantized.from_parts takes a format by name")
        if len(shape) < 2 or any(size < 0 for size in shape):
            raise ArgumentError(f"a quantised tensor has at least 2 sizes, none negative, not {shape}")
        self._check_part("data", torch.uint8, format.data_shape(shape))
        self._check_part("scales", format.scale_dtype, format.scale_shape(shape))
        if format.has_global_scale:
            self._check_part("global_scale", torch.float32, (), shape[:-1])
        elif self.global_scale is not None or self.global_divides:
            raise ArgumentError(f"{format} has no global scale")

    def _check_part(self, name: str, dtype: torch.dtype, *shapes: tuple[int, ...]) -> None:
        part = getattr(self, name)
        if not isinstance(part, Tensor) or part.dtype != dtype or all(part.shape != each for each in shapes):
            found = f"{part.dtype} {tuple(part.shape)}" if isinstance(part, Tensor) else repr(part)
            wanted = f"{dtype} {' or '.join(map(str, shapes))}"
            raise ArgumentError(f"{self.format} {tuple(self.shape)} needs {name} of {wanted}, not {found}")
        if part.device != self.device:
            raise ArgumentError(f"{name} is on {part.device}, but data is on {self.device}")
        if part.requires_grad or traced.is_neg(part):
            raise ArgumentError(
                f"{name} requires grad or has a lazy sign; pass {name}.detach().resolve_neg()"
            )

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def parts(self) -> dict[str, Tensor]:
        named = {"data": self.data, "scales": self.scales, "global_scale": self.global_scale}
        return {name: part for name, part in named.items() if part is not None}

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.parts.values())

    def __getitem__(self, index: int) -> "Quantized":
        """One of a batch, such as an expert. It shares this tensor's memory."""
        if type(index) is not int or len(self.shape) < 3:
            raise TypeError(f"only the leading axes of a batch take an int as index, not {self}[{index!r}]")
        parts = {name: part[index] if part.dim() else part for name, part in self.parts.items()}
        return replace(self, shape=self.shape[1:], **parts)  # type: ignore[arg-type]

    def to(self, device: torch.device | str | int, *, non_blocking: bool = False) -> "Quantized":
        if not isinstance(device, torch.device | str | int):
            raise TypeError(f"to() takes a device, not {device!r}; dequantize(dtype) changes the type")
        moved = {name: part.to(device, non_blocking=non_blocking) for name, part in self.parts.items()}
        return replace(self, **moved)  # type: ignore[arg-type]

    def dequantize(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The values, computed in float32 (float64 if that is asked for) and then rounded to `dtype`."""
        if dtype not in (torch.float16, torch.bfloat16, torch.float32, torch.float64):
            raise ArgumentError(f"dtype must be float16, bfloat16, float32 or float64, not {dtype!r}")
        if traced.is_traced(self.data):
            names = (self.format.name, self.format.element.name)
            tensors = list(self.parts.values())
            return torch.ops.estoc.dequantize(tensors, *names, self.shape[-1], self.global_divides, dtype)
        return self._dequantize(dtype)

    def _dequantize(self, dtype: torch.dtype) -> Tensor:
        parts = (self.data, self.scales, self.global_scale)
        result = plans.dequantize(self.format, self.shape, parts, self.global_divides, dtype)
        return self._with_pytorch(dtype) if result is None else result

    def _with_pytorch(self, dtype: torch.dtype) -> Tensor:
        wide, element = torch.promote_types(dtype, torch.float32), self.format.element
        count, k = math.prod(self.shape[:-1]), self.shape[-1]
        result = torch.empty((count, k), dtype=dtype, device=self.device)
        data, scales = as_rows(self.data), as_rows(self.scales)
        for rows, scale_rows in self.format.slabs(self.shape):
            values = element.decode(element.unpack(data[rows], k)).to(wide)
            values *= spread(scales[scale_rows].float(), self.format, values.shape)
            if (factor := self.global_scale) is not None:
                factor = factor.reshape(-1, 1)[rows] if factor.dim() else factor
                values = values / factor if self.global_divides else values * factor
            result[rows] = values
        return result.view(self.shape)

    def check_scales(self) -> None:
        """Raise if a scale is one that no finite tensor has. On a GPU this waits for the device."""
        named = {"scales": self.scales, "global_scale": self.global_scale}
        for name, part in named.items():
            if part is None:
                continue
            values = part.float()
            faults = {"NaN": values.isnan(), "infinite": values.isinf(), "negative": values < 0}
            if name == "global_scale" and self.global_divides:
                faults["zero, and divides"] = values == 0
            for fault, where in faults.items():
                if where.any():
                    raise ArgumentError(f"{name}{where.nonzero()[0].tolist() or ''} is {fault}")

    def __repr__(self) -> str:
        return f"Quantized({self.format}, shape={tuple(self.shape)}, device={self.device})"


def as_rows(tensor: Tensor) -> Tensor:
    return torch.atleast_2d(tensor).flatten(0, -2)


def spread(scales: Tensor, format: Format, shape: Sequence[int]) -> Tensor:
    """A matrix of scales, repeated so that it broadcasts over the matrix of `shape` that it belongs to."""
    for axis, size in enumerate(format.block):
        if size > 1:
            scales = scales.repeat_interleave(size, axis).narrow(axis, 0, shape[axis])
    return scales
