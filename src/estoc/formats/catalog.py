"""The table of quantised formats. Saved files use these names, so none may change its meaning."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch

from estoc.errors import ArgumentError
from estoc.formats.elements import E2M1, E2M3, E3M2, E4M3, E5M2, INT8, Element

E8M0 = torch.float8_e8m0fnu
_SLAB = 1 << 22  # elements


@dataclass(frozen=True)
class Format:
    name: str
    element: Element
    block: tuple[int, int]  # the rows and columns that share a scale; 0 is all of them
    scale_dtype: torch.dtype

    @property
    def has_global_scale(self) -> bool:
        """e4m3 scales have too little range to stand alone."""
        return self.scale_dtype == torch.float8_e4m3fn

    def data_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        return (*shape[:-1], self.element.row_bytes(shape[-1]))

    def scale_shape(self, shape: Sequence[int]) -> tuple[int, ...]:
        rows, cols = self.block
        return (*shape[:-2], -(-shape[-2] // rows), -(-shape[-1] // cols) if cols else 1) if rows else ()

    def slabs(self, shape: Sequence[int]) -> Iterator[tuple[slice, slice]]:
        """Runs of rows, and of their scales' rows, with leading axes flattened. They bound temporaries."""
        rows, total = self.block[0], math.prod(shape[:-1])
        if not total or not shape[-1]:
            return
        step = max(1, _SLAB // shape[-1] // (rows or 1)) * (rows or 1)
        height = shape[-2] if rows > 1 else total  # a block never spans two matrices
        for matrix in range(total // height):
            for top in range(0, height, step):
                start, count = matrix * height + top, min(step, height - top)
                first = matrix * -(-height // rows) + top // rows if rows else 0
                yield slice(start, start + count), slice(first, first + (-(-count // rows) if rows else 1))

    def __str__(self) -> str:
        return self.name if self == find(self.name) else f"{self.name} ({self.element.name})"


# Each has its elements, the default first, then its block and the type of its scales.
_TABLE: dict[str, tuple[tuple[Element, ...], tuple[int, int], torch.dtype]] = {
    "fp8": ((E4M3, E5M2), (0, 0), torch.float32),
    "fp8_row": ((E4M3, E5M2), (1, 0), torch.float32),
    "fp8_group": ((E4M3, E5M2), (1, 128), torch.float32),
    "fp8_block": ((E4M3, E5M2), (128, 128), torch.float32),
    "int8_row": ((INT8,), (1, 0), torch.float32),
    "mxfp8": ((E4M3, E5M2), (1, 32), E8M0),
    "mxfp6": ((E2M3, E3M2), (1, 32), E8M0),
    "mxfp4": ((E2M1,), (1, 32), E8M0),
    "nvfp4": ((E2M1,), (1, 16), torch.float8_e4m3fn),
}
FORMATS = tuple(Format(name, element, *rest) for name, (kinds, *rest) in _TABLE.items() for element in kinds)  # type: ignore[arg-type]


_BY_NAMES: dict[tuple[str, str | None], Format] = {
    (each.name, element): each for each in reversed(FORMATS) for element in (each.element.name, None)
}


def find(name: str | Format, element: str | None = None) -> Format:
    if isinstance(name, Format):  # another tensor's
        return find(name.name, element or name.element.name)
    if isinstance(name, str) and isinstance(element, str | None) and (name, element) in _BY_NAMES:
        return _BY_NAMES[name, element]
    named = [each for each in FORMATS if each.name == name]
    if not named:
        raise ArgumentError(f"format must be one of {', '.join(map(repr, _TABLE))}, not {name!r}")
    allowed = " or ".join(repr(each.element.name) for each in named)
    raise ArgumentError(f"element must be {allowed} for {name}, not {element!r}")
