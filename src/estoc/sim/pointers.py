"""Pointers into global memory, and the bounds check on the lanes that an access leaves on."""

from typing import Any, Self

import numpy as np
import triton.language as tl

from estoc.sim.formats import INT64, Format, format_of
from estoc.sim.global_memory import Memory
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor, convert, from_bits, to_tensor


class Pointers(Tensor):
    """A pointer, or a tile of them. `data` holds addresses.

    `memory` is the tensor that they derive from, and must stay within. It is None for pointers made from
    integers, which may reach any one of the launch's tensors.
    """

    __slots__ = ("memory", "pointee")

    def __init__(self, data: Any, pointee: Format, memory: Memory | None) -> None:
        super().__init__(data, INT64)
        self.pointee = pointee
        self.memory = memory

    def rearranged(self, data: Any) -> Self:
        return type(self)(data if data.ndim else int(data), self.pointee, self.memory)

    @property
    def dtype(self) -> Any:
        return tl.pointer_type(self.pointee.dtype)

    def __add__(self, other: Any) -> "Pointers":
        return Pointers(self.data + convert(other, INT64).data * self.pointee.size, self.pointee, self.memory)

    __radd__ = __add__

    def __sub__(self, other: Any) -> "Pointers":
        return self + -other

    def to(self, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> Tensor:
        if dtype.is_ptr():
            return Pointers(self.data, format_of(dtype.element_ty), self.memory)
        return Tensor(self.data, INT64).to(dtype)


class Lanes:
    """The part of an access that its mask leaves on. It reaches `bits[offsets]`."""

    def __init__(self, what: str, pointers: Pointers, mask: Any, value: Any = None) -> None:
        self.format = format = pointers.pointee
        self.shape = np.broadcast_shapes(*(getattr(each, "shape", ()) for each in (pointers, mask, value)))
        on = to_tensor(True if mask is None else mask).array.astype(np.bool_, copy=False)
        self._on: Any = ... if on.all() else np.broadcast_to(on, self.shape)
        addresses = self.pick(pointers.array)
        self.empty = not addresses.size
        if self.empty:
            return
        self.memory = memory = _owner(
            what, pointers, int(addresses.min()), int(addresses.max()) + format.size
        )
        memory.admit(current_role(), what)
        if np.bitwise_or.reduce(addresses, axis=None) % format.size:
            raise SimulationError("broken promise", f"this {what} of {format} in {memory.name} is misaligned")
        self._bytes = addresses - memory.address
        self.offsets = self._bytes >> format.size.bit_length() - 1
        self.bits = memory.bits
        if format is not memory.format:
            skip = -memory.address % format.size
            whole = (memory.bits.nbytes - skip) // format.size * format.size
            self.bits = memory.bits.view(np.uint8)[skip : skip + whole].view(format.stored)

    @property
    def elements(self) -> np.ndarray:
        """The offsets in the memory's own type, in which it keeps track of accesses."""
        size = self.memory.format.size
        if size == self.format.size:
            return self.offsets
        return (self._bytes[..., None] + np.arange(0, self.format.size, size)) // size

    def pick(self, tile: np.ndarray) -> np.ndarray:
        return np.broadcast_to(tile, self.shape)[self._on]

    def spread(self, bits: Any, other: Any = None) -> Tensor:
        """A tile with `bits` in these lanes. The rest hold `other`, or poison."""
        format = self.format
        if self._on is ...:
            return from_bits(bits.reshape(self.shape), format)
        tile = np.empty(self.shape, format.stored)
        tile[...] = format.poison() if other is None else format.encode(convert(other, format).data)
        if not self.empty:
            tile[self._on] = bits
        return from_bits(tile, format)


def _owner(what: str, pointers: Pointers, start: int, stop: int) -> Memory:
    candidates = [pointers.memory] if pointers.memory else current_role().grid.memories
    for memory in candidates:
        if memory.holds(start, stop):
            return memory
    near = min(candidates, key=lambda each: max(each.address - stop, start - each.address - each.bits.nbytes))
    element = ((start if start < near.address else stop - 1) - near.address) // near.format.size
    message = f"this {what} reaches element {element} of {near.name}, which spans {near.bits.size}"
    raise SimulationError("out of bounds", message)
