"""Global memory: the bytes of a launch's CPU tensors, pointers into them, and the checks on each access."""

from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch
import triton.language as tl

from estoc.sim.formats import INT64, Format, format_of
from estoc.sim.ordering import Access, Clock
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Role, current_role
from estoc.sim.tensor import Tensor, convert


def extent(shape: Any, strides: Any) -> int:
    """The number of elements from the first to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Memory:
    """One tensor's extent, as elements of `format`. It remembers who last wrote and read each."""

    def __init__(self, name: str, tensor: torch.Tensor, format: Format) -> None:
        self.name = name
        self.format = format
        self.address = tensor.data_ptr()
        self.bits = np.empty(0, format.stored)
        if size := extent(tensor.shape, tensor.stride()) * tensor.element_size() // format.size:
            # Not `.numpy()`, which would forbid resizing the tensor for good.
            layout = {"data": (self.address, False), "shape": (size,), "typestr": format.stored.str}
            self.bits = np.asarray(SimpleNamespace(__array_interface__=layout, tensor=tensor))
        self.released: dict[int, Clock] = {}  # what an acquire of each element learns
        self._accesses: list[Any] = [None]
        # Indices into `_accesses`. Both appear with the first write, so that inputs cost nothing.
        self._writers: Any = None
        self._readers: Any = None

    @property
    def written(self) -> bool:
        return self._writers is not None

    def admit(self, role: Role, what: str, offsets: Any = None) -> None:
        """The checks that every access must pass."""
        if not role.may_touch_global:
            message = f"a {what} of {self.name} in a dependent launch comes before wait_for_previous_kernel"
            raise SimulationError("early access", message)
        if offsets is not None and offsets.size:
            low, high = offsets.min(), offsets.max()
            if low < 0 or high >= self.bits.size:
                place = f"element {low if low < 0 else high} of {self.name}"
                raise SimulationError("out of bounds", f"a {what} of {place}, which spans {self.bits.size}")

    def follow_writes(self, role: Role, what: str, offsets: np.ndarray) -> None:
        if self.written:
            self._follow(role, what, self._writers[offsets])

    def read(self, role: Role, offsets: np.ndarray, access: Access) -> None:
        if self.written:
            self.follow_writes(role, access.what, offsets)
            self._readers[offsets] = self._number(access)

    def write(self, role: Role, offsets: np.ndarray, access: Access) -> None:
        if not self.written:
            self._writers = np.zeros(self.bits.size, np.int32)
            self._readers = np.zeros(self.bits.size, np.int32)
        self.follow_writes(role, access.what, offsets)
        self._follow(role, access.what, self._readers[offsets])
        self._writers[offsets] = self._number(access)

    def _number(self, access: Access) -> int:
        self._accesses.append(access)
        return len(self._accesses) - 1

    def _follow(self, role: Role, what: str, numbers: np.ndarray) -> None:
        if not numbers.any():
            return
        for number in numbers.flat[:1] if numbers.min() == numbers.max() else np.unique(numbers):
            earlier = self._accesses[number]
            if earlier and earlier.timeline is not role.threads and not role.clock.follows(earlier):
                raise SimulationError(
                    "race",
                    f"this {what} of {self.name} needs a barrier, a release and an acquire after {earlier}",
                )


class Pointers(Tensor):
    """A pointer, or a tile of them: `data` holds element offsets into `memory`."""

    __slots__ = ("memory",)

    def __init__(self, data: Any, memory: Memory) -> None:
        super().__init__(data, INT64)
        self.memory = memory

    def rearranged(self, data: Any) -> Self:
        return type(self)(data if data.ndim else int(data), self.memory)

    @property
    def dtype(self) -> Any:
        return tl.pointer_type(self.memory.format.dtype)

    def __add__(self, other: Any) -> "Pointers":
        return Pointers(self.data + convert(other, INT64).data, self.memory)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Pointers":
        return self + -other

    def to(self, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> Tensor:
        if dtype == self.dtype:
            return self
        if dtype.is_ptr():
            raise SimulationError("unsupported", "casts between pointer types have no model")
        return Tensor.of(self.memory.address + self.data * self.memory.format.size, format_of(dtype))

    cast = to

    def select(self, what: str, mask: Any, *operands: Any) -> tuple[np.ndarray, Any, tuple[int, ...]]:
        """The checked offsets of the lanes that `mask` leaves on, an index for those lanes, and the shape."""
        shape = np.broadcast_shapes(*(getattr(each, "shape", ()) for each in (self, mask, *operands)))
        on = np.asarray(True if mask is None else mask.data if isinstance(mask, Tensor) else mask, np.bool_)
        lanes = ... if on.all() else np.broadcast_to(on, shape)
        offsets = np.broadcast_to(self.array, shape)[lanes]
        if offsets.size:
            self.memory.admit(current_role(), what, offsets)
        return offsets, lanes, shape
