"""The copy engine (TMA): boxes move between global and shared memory in the background."""

import math
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided
from triton.experimental.gluon.language.nvidia.hopper import tma

from estoc.device import compat
from estoc.runtime.compiler import shared_layout
from estoc.runtime.launch import TensorMap
from estoc.sim.formats import INT32, INT64
from estoc.sim.global_memory import Memory, extent
from estoc.sim.ops.mbarrier import Barrier, barrier_at, in_leader
from estoc.sim.ordering import Access, Timeline
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor, TileType, to_tensor
from estoc.sim.translate import models

Slices = tuple[slice, ...]

_WRAPS = 1 << 64  # a map this large counts on addresses wrapping round


def _check_map(map: TensorMap, memory: Memory) -> None:
    """The rules of cuTensorMapEncodeTiled."""
    size = map.dtype.itemsize
    strides = [stride * size for stride in map.strides[:-1]]
    box = (*map.block[:-1], map.swizzle_bytes // size or map.block[-1])
    unit = 32 if map.form == "padded_fp4" else 16
    for holds, rule in (
        (1 <= len(map.shape) == len(map.strides) == len(box) <= 5, "have 1 to 5 dimensions"),
        (all(1 <= n < 1 << 31 for n in map.shape), "have sizes from 1 to 2^31 - 1"),
        (memory.address % unit == 0, f"start at a multiple of {unit} bytes"),
        (map.strides[-1] == 1, "have a last stride of 1"),
        (all(stride % unit == 0 for stride in strides), f"have strides that are multiples of {unit} bytes"),
        (all(0 <= stride < 1 << 40 for stride in strides), "have strides from 0 to 2^40 - 1 bytes"),
        (all(1 <= n <= 256 for n in box), "have a box of 1 to 256 elements a side"),
        (
            map.form == "plain" or map.swizzle_bytes in (32, 64, 128),
            "have box rows of 32, 64, or 128 bytes and more",
        ),
        (box[-1] * size % 16 == 0, "have box rows that are multiples of 16 bytes"),
        (unit == 16 or map.shape[-1] % 64 == map.block[-1] % 64 == 0, "have whole runs of 128 padded codes"),
    ):
        if not holds:
            raise SimulationError("broken promise", f"the map of {memory.name} must {rule}: {map}")
    if memory.bits.size < extent(map.shape, map.strides) < _WRAPS:
        message = f"{memory.name} spans {memory.bits.size} elements, fewer than its map: {map}"
        raise SimulationError("out of bounds", message)


class _Wrapped:
    """The elements of a map that wraps round. It cannot lie within its tensor, so each box is checked."""

    def __init__(self, descriptor: "Descriptor") -> None:
        self.descriptor = descriptor
        self.dtype = descriptor.memory.bits.dtype

    def _offsets(self, in_tensor: Slices) -> np.ndarray:
        offsets, memory = self.descriptor.offsets(in_tensor), self.descriptor.memory
        if offsets.size and not 0 <= offsets.min() <= offsets.max() < memory.bits.size:
            raise SimulationError("out of bounds", f"the box {in_tensor} reaches outside {memory.name}")
        return offsets

    def __getitem__(self, in_tensor: Slices) -> np.ndarray:
        return self.descriptor.memory.bits[self._offsets(in_tensor)]

    def __setitem__(self, in_tensor: Slices, values: np.ndarray) -> None:
        self.descriptor.memory.bits[self._offsets(in_tensor)] = values


class Descriptor:
    """Gluon's `tensor_descriptor`."""

    def __init__(self, map: TensorMap, memory: Memory) -> None:
        _check_map(map, memory)
        size = memory.format.size
        self.map = map
        self.memory = memory
        self.bits: Any = _Wrapped(self)
        if extent(map.shape, map.strides) < _WRAPS:
            self.bits = as_strided(memory.bits, map.shape, [stride * size for stride in map.strides])
        self.dtype = memory.format.dtype
        self.layout = shared_layout(map)
        self.block_shape = map.cluster_block
        self.block_type = TileType(self.dtype, self.block_shape, self.layout)
        self.shape = tuple(Tensor(n, INT32) for n in map.shape)
        self.strides = tuple(Tensor(stride, INT64) for stride in map.strides)

    def clip(self, what: str, coord: Any, shared: Shared) -> tuple[Slices, Slices]:
        """Where this block's part of the box at `coord` meets the tensor, as slices of both."""
        role, map = current_role(), self.map
        role.require("tma")
        self.memory.admit(role, what)
        if shared.bits.size != math.prod(map.block) or shared.format.size != self.memory.format.size:
            message = (
                f"a box of {self.dtype}{list(map.block)} does not fit {shared.dtype}{list(shared.shape)}"
            )
            raise SimulationError("invalid", message)
        if len(coord) != len(map.block) or any(to_tensor(each).format.width != 32 for each in coord):
            raise SimulationError(
                "invalid", f"a {what} takes {len(map.block)} 32-bit coordinates, not {coord}"
            )
        if getattr(shared.layout, "fp4_padded", False) != (map.form == "padded_fp4"):
            raise SimulationError("invalid", f"a {map.form} box does not fit {shared.layout}")
        if shared.spread != map.spread:
            raise SimulationError("invalid", f"a box spread as {map.spread} does not fit {shared.spread}")
        corner = shared.spread.corner(role.block.rank, map.block)
        coord = [int(each) + offset for each, offset in zip(coord, corner, strict=True)]
        if what == "TMA store" and min(coord) < 0:
            raise SimulationError("out of bounds", f"a {what} may not start at negative coordinates: {coord}")
        if coord[-1] * shared.format.size % 16:
            message = f"the last coordinate of a {what}, {coord[-1]}, is not a multiple of 16 bytes"
            raise SimulationError("broken promise", message)
        if shared.region.start % 128:
            raise SimulationError("broken promise", f"a {what} needs shared memory aligned to 128 bytes")
        in_tensor, in_box = [], []
        for at, length, size in zip(coord, map.block, map.shape, strict=True):
            start = max(at, 0)
            stop = max(start, min(at + length, size))
            in_tensor.append(slice(start, stop))
            in_box.append(slice(start - at, stop - at))
        return tuple(in_tensor), tuple(in_box)

    def fetch(self, in_tensor: Slices) -> np.ndarray:
        """The elements as they arrive in shared memory."""
        values = self.bits[in_tensor]
        if not self.map.tf32:
            return values
        bits = values.view(np.int32)
        nearest = bits + (0xFFF + (bits >> 13 & 1)) & -(1 << 13)  # ties go to even
        return np.where(np.isnan(values), np.float32("nan"), nearest.view(np.float32))

    def offsets(self, in_tensor: Slices) -> np.ndarray:
        axes = zip(in_tensor, self.map.strides, strict=True)
        return sum(np.ix_(*(np.arange(axis.start, axis.stop) * stride for axis, stride in axes)), np.array(0))


@models(compat.tma_load)
def load(
    tensor_desc: Descriptor,
    coord: Any,
    barrier: Shared,
    result: Shared,
    pred: Any = True,
    multicast: bool = False,
) -> None:
    role, alike = current_role(), result.spread.alike if multicast else 0
    if multicast:
        role.require("multicast")
    if not pred or role.block.rank & alike:  # the first block of a multicast loads for all
        return
    if barrier.spread.alike & ~int(role.block.paired):
        raise SimulationError("invalid", "a TMA load signals a barrier in the block it fills, or in its pair")
    in_tensor, in_box = tensor_desc.clip("TMA load", coord, result)
    if tensor_desc.memory.written:
        tensor_desc.memory.follow_writes(role, "TMA load", tensor_desc.offsets(in_tensor))

    def land(buffer: Shared, signal: Barrier, access: Access) -> None:
        box = np.zeros(tensor_desc.map.block, tensor_desc.bits.dtype)
        box[in_box] = tensor_desc.fetch(in_tensor)
        buffer.bits[...] = box.view(buffer.bits.dtype).reshape(buffer.bits.shape)
        signal.deliver(access, box.nbytes)  # zero fill counts too

    for block in role.block.alike(alike):
        buffer, signal = result.within(block), barrier_at(in_leader(barrier.within(block)))
        access = role.start("TMA load")
        buffer.write(access)
        role.grid.later(partial(land, buffer, signal, access))


@models(compat.tma_store)
def store(tensor_desc: Descriptor, coord: Any, src: Shared) -> None:
    role = current_role()
    if role.block.rank & src.spread.alike:
        return
    in_tensor, in_box = tensor_desc.clip("TMA store", coord, src)
    access = role.start("TMA store")
    src.read(access)
    role.in_flight["TMA store"].append(access)
    # `store_wait` says only that the source is free. Nothing in this launch can wait for the write itself.
    write = Access("TMA store", role.name, Timeline())
    tensor_desc.memory.write(role, tensor_desc.offsets(in_tensor), write)
    box = src.bits.copy().view(tensor_desc.bits.dtype).reshape(tensor_desc.map.block)

    def land() -> None:
        tensor_desc.bits[in_tensor] = box[in_box]

    role.grid.later(land)


@models(tma.store_wait)
def store_wait(pendings: int) -> None:
    current_role().retire("TMA store", pendings)
