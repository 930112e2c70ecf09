"""Shared memory: poisoned bytes, views of them, and the check that every two accesses are ordered.

Bytes lie in row-major order. Swizzles are not modelled.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from estoc.sim.formats import Format, format_of
from estoc.sim.ordering import Access, Timeline
from estoc.sim.report import Kind, SimulationError
from estoc.sim.scheduler import Block, Role, current_role
from estoc.sim.spread import Spread
from estoc.sim.tensor import Tensor, TileType, from_bits


class Region(NamedTuple):
    start: int
    stop: int
    mask: int  # a bit for each byte from `start`

    def overlaps(self, other: "Region") -> bool:
        if self.stop <= other.start or other.stop <= self.start:
            return False
        first, second = (self, other) if self.start < other.start else (other, self)
        return self.start == other.start or bool(first.mask >> second.start - first.start & second.mask)

    def covers(self, other: "Region") -> bool:
        if other.start < self.start or self.stop < other.stop:
            return False
        return self is other or self.mask >> other.start - self.start & other.mask == other.mask


@functools.lru_cache(maxsize=4096)
def _region(start: int, shape: tuple[int, ...], strides: tuple[int, ...], size: int) -> Region:
    span = size + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
    used = np.zeros(span, np.bool_)
    as_strided(used, (*shape, size), (*strides, 1))[...] = True
    return Region(
        start, start + span, int.from_bytes(np.packbits(used, bitorder="little").tobytes(), "little")
    )


class Allocation:
    memory = "shared memory"
    needs_fence = True  # between an ordinary store and an asynchronous access

    def __init__(self, size: int, role: Role) -> None:
        self.block = role.block
        # The same in every block of a cluster.
        self.name: tuple[int, int] = (
            role.number,
            sum(e.name[0] == role.number for e in role.block.allocations),
        )
        # The last arrival of each role of another block at each barrier.
        self.visits: dict[tuple[int, str], Access] = {}
        self.bytes = np.full(size, 0xFF, np.uint8)
        self.address = self.bytes.ctypes.data
        self.barriers: dict[int, Any] = {}
        self._reads: list[tuple[Region, Access]] = []
        self._writes: list[tuple[Region, Access]] = []
        # Ordinary stores, each with the proxy fences that have followed it.
        self._fences: dict[Access, list[Access]] = {}

    def read(self, role: Role, region: Region, access: Access) -> None:
        self._follow_writes(role, region, access, "in flight")
        # A read that this one follows can no longer be the only one that a write collides with.
        follows = role.clock.follows
        self._reads = [each for each in self._reads if each[0] is not region or not follows(each[1])]
        self._reads.append((region, access))

    def write(self, role: Role, region: Region, access: Access) -> None:
        for other, read in self._reads:
            if not role.clock.follows(read) and region.overlaps(other):
                message = f"this {access.what} overwrites {self.memory} that may still be in use by {read}"
                raise SimulationError("overwritten", message)
        self._follow_writes(role, region, access, "overwritten")
        self._reads = [each for each in self._reads if not region.covers(each[0])]
        self._writes = [each for each in self._writes if not region.covers(each[0])]
        self._writes.append((region, access))
        self._fences = {write: self._fences[write] for _, write in self._writes if write in self._fences}
        if self.needs_fence and not access.asynchronous:
            self._fences[access] = []

    def forget_write(self, region: Region, timeline: Timeline) -> None:
        """The hardware itself puts the next write of `region` after those on `timeline`."""
        self._writes = [
            each for each in self._writes if each[0] != region or each[1].timeline is not timeline
        ]

    def in_order(self, write: Access, access: Access) -> bool:
        """Whether the hardware itself makes `access` wait for `write`."""
        return False

    def _follow_writes(self, role: Role, region: Region, access: Access, kind: Kind) -> None:
        follows = role.clock.follows
        for other, write in self._writes:
            if not region.overlaps(other):
                continue
            if not follows(write) and not self.in_order(write, access):
                message = f"this {access.what} touches {self.memory} without having waited for {write}"
                raise SimulationError(kind, message)
            if access.asynchronous and write in self._fences and not any(map(follows, self._fences[write])):
                message = f"no fence_async_shared lies between this {access.what} and {write}"
                raise SimulationError("missing fence", message)

    def fence(self, role: Role, fence: Access) -> None:
        follows = role.clock.follows
        for write, fences in self._fences.items():
            if follows(write) and not any(map(follows, fences)):
                fences.append(fence)

    def free(self, role: Role) -> None:
        """The block ends, and the next one may be given these bytes."""
        for access in (*(each[1] for each in self._reads + self._writes), *self.visits.values()):
            if not role.clock.follows(access):
                raise SimulationError("in flight", f"the block ends without having waited for {access}")


class Shared:
    """A view of an allocation: Gluon's `shared_memory_descriptor`.

    In a cluster, `shape` is that of the whole tile, and `bits` are this block's part of it.
    """

    allocation_type = Allocation

    def __init__(
        self, allocation: Allocation, bits: np.ndarray, format: Format, layout: Any, spread: Spread
    ) -> None:
        self.allocation = allocation
        self.bits = bits
        self.format = format
        self.layout = layout
        self.spread = spread
        self.dtype = format.dtype
        self.shape = tuple(length * spread.parts(axis) for axis, length in enumerate(bits.shape))
        self.rank = bits.ndim
        self.numel = math.prod(self.shape)
        self._views: dict[Any, Any] = {}

    @classmethod
    def allocate(cls, dtype: Any, shape: Any, layout: Any) -> "Shared":
        role, format, spread = current_role(), format_of(dtype), Spread.of(layout, len(shape))
        shape = spread.part_shape(shape)
        allocation = cls.allocation_type(math.prod(shape) * format.size, role)
        role.block.allocations.append(allocation)
        return cls(allocation, allocation.bytes.view(format.stored).reshape(shape), format, layout, spread)

    def within(self, block: Block) -> "Shared":
        """The same addresses in a block of this cluster."""
        if block is self.allocation.block:
            return self
        if block.roles[0].done:
            raise SimulationError(
                "in flight", f"this reaches the {self.allocation.memory} of {block}, which has ended"
            )
        if block not in self._views:
            twin = next((each for each in block.allocations if each.name == self.allocation.name), None)
            if twin is None:
                raise SimulationError("barrier", f"no cluster barrier has waited for {block} to start")
            bits = np.ndarray(
                self.bits.shape, self.bits.dtype, twin.bytes, self.region.start, self.bits.strides
            )
            self._views[block] = type(self)(twin, bits, self.format, self.layout, self.spread)
        return self._views[block]

    @property
    def type(self) -> TileType:
        return TileType(self.dtype, self.shape, self.layout)

    @functools.cached_property
    def fast_axis(self) -> int:
        """The axis along which a tile is contiguous on the GPU."""
        last = int(np.argmin(self.bits.strides[-2:]))
        return self.rank - 2 + (last ^ getattr(self.layout, "transposed", False))

    @functools.cached_property
    def region(self) -> Region:
        start = self.bits.ctypes.data - self.allocation.address
        return _region(start, self.bits.shape, self.bits.strides, self.format.size)

    def read(self, access: Access) -> None:
        self.allocation.read(current_role(), self.region, access)

    def write(self, access: Access) -> None:
        self.allocation.write(current_role(), self.region, access)

    def _view(self, key: Any, select: Callable[[], np.ndarray], axes: Sequence[int]) -> "Shared":
        """A loop asks for the same few views again and again. The new one has these of our `axes`."""
        if key not in self._views:
            self._views[key] = type(self)(
                self.allocation, select(), self.format, self.layout, self.spread.keeping(axes)
            )
        return self._views[key]

    def _check_range(self, start: int, length: int, dim: int) -> None:
        if start < 0 or start + length > self.shape[dim]:
            message = (
                f"[{start}:{start + length}] on axis {dim} of {self.allocation.memory} of shape {self.shape}"
            )
            raise SimulationError("out of bounds", message)
        if self.shape[dim] != self.bits.shape[dim]:
            raise SimulationError(
                "unsupported", f"axis {dim} is spread over the cluster, so it cannot be cut"
            )

    def index(self, index: Any) -> "Shared":
        index = int(index)
        self._check_range(index, 1, 0)
        return self._view(index, lambda: self.bits[index, ...], range(1, self.rank))

    def slice(self, start: int, length: int, dim: int = 0) -> "Shared":
        start = int(start)
        self._check_range(start, length, dim)
        where = (*[slice(None)] * (dim % self.rank), slice(start, start + length))
        return self._view(("slice", start, length, dim), lambda: self.bits[where], range(self.rank))

    def permute(self, order: Any) -> "Shared":
        return self._view(("permute", *order), lambda: self.bits.transpose(order), order)

    def reshape(self, shape: Any) -> "Shared":
        if self.spread:
            raise SimulationError("unsupported", "in a cluster, reshape has no model; reinterpret has")
        view = self._view(("reshape", *shape), lambda: self.bits.reshape(shape), ())
        if not np.may_share_memory(view.bits, self.bits):
            raise SimulationError("unsupported", f"this view of shared memory cannot be reshaped to {shape}")
        return view

    def reinterpret(self, dtype: Any = None, shape: Any = None, layout: Any = None) -> "Shared":
        format = self.format if dtype is None else format_of(dtype)
        shape = shape or self.shape
        if hasattr(layout, "offset_bases"):
            key: tuple[Any, ...] = ("linear", format, layout)
            if key not in self._views:
                self._views[key] = Linear(self, format, shape, layout)
            return self._views[key]
        spread = self.spread if layout is None else Spread.of(layout, len(shape))
        key = ("reinterpret", format, spread, *shape)
        if key not in self._views:
            shape = spread.part_shape(shape)
            start, size = self.region.start, math.prod(shape) * format.size
            if start + size > self.allocation.bytes.size:
                message = f"{format}{list(shape)} reaches past the end of its shared allocation"
                raise SimulationError("out of bounds", message)
            bits = self.allocation.bytes[start : start + size].view(format.stored).reshape(shape)
            self._views[key] = type(self)(self.allocation, bits, format, layout or self.layout, spread)
        return self._views[key]

    _reinterpret = reinterpret

    def _keep_alive(self) -> None:
        pass

    def load(self, layout: Any = None) -> Tensor:
        if self.spread and hasattr(layout, "cga_layout") and Spread.of(layout, self.rank) != self.spread:
            raise SimulationError("unsupported", "a load from other blocks of the cluster has no model")
        self.read(current_role().access("load"))
        return from_bits(self.bits, self.format)

    def store(self, value: Tensor) -> None:
        if value.format is not self.format or value.shape != self.bits.shape:
            message = f"{value.format}{list(value.shape)} is stored to {self.format}{list(self.bits.shape)}"
            raise SimulationError("invalid", message)
        self.write(current_role().access("store"))
        self.bits[...] = self.format.encode(value.data)


class Linear:
    """Unswizzled bytes, seen through a `SharedLinearLayout`. Only `tcgen05_copy` can read such a view."""

    def __init__(self, source: Shared, format: Format, shape: Any, layout: Any) -> None:
        if getattr(source.layout, "swizzle_byte_width", None) != 0 or not source.bits.flags.c_contiguous:
            raise SimulationError("unsupported", "only whole unswizzled tiles can be seen in a linear layout")
        self.source, self.format, self.dtype, self.layout = source, format, format.dtype, layout
        self.shape = tuple(shape)
        # Each bit of an element's offset flips some bits of its coordinates.
        places = np.zeros((1, len(shape)), np.int64)
        for basis in layout.offset_bases:
            places = np.concatenate([places, places ^ basis])
        part = places.max(0) + 1
        self.spread = Spread(tuple(map(int, bit // part)) for bit in np.array(layout.block_bases))
        self._offsets = np.full(part.tolist(), -1)
        self._offsets[tuple(places.T)] = np.arange(len(places))
        fits = len(places) * format.size == source.bits.nbytes and self.spread.alike == source.spread.alike
        if not fits or self._offsets.min() < 0 or self.spread.part_shape(shape) != tuple(part):
            raise SimulationError("invalid", f"{layout} does not lay {format}{list(shape)} over these bytes")

    def gather(self, block: Block, access: Access) -> np.ndarray:
        source = self.source.within(block)
        source.read(access)
        return source.bits.reshape(-1).view(self.format.stored)[self._offsets]
