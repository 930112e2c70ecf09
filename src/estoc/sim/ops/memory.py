"""Loads, stores and atomics on global memory, and the allocation and fencing of shared memory."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import compat
from estoc.sim.ordering import Access, Clock
from estoc.sim.pointers import Lanes, Pointers
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import POLLED, Role, current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor, convert
from estoc.sim.translate import Steps, models


def _access(role: Role, what: str, shape: tuple[int, ...]) -> Access:
    if not shape:  # the thread that signals makes the scalar stores itself
        return role.access(what)
    return Access(what, role.name, role.threads, role.clock.get(role.threads, 0) + 1)


def _after_polling(value: Tensor) -> Steps:
    yield POLLED
    return value


@models(tl.load, gl.load)
def load(
    pointer: Pointers,
    mask: Any = None,
    other: Any = None,
    *,
    cache_modifier: str = "",
    eviction_policy: str = "",
    volatile: bool = False,
) -> Tensor | Steps:
    role, lanes = current_role(), Lanes("load", pointer, mask)
    if lanes.empty:
        return lanes.spread(None, other)
    value = lanes.spread(lanes.bits[lanes.offsets], other)
    if volatile:
        return _after_polling(value)
    if lanes.memory.written:
        lanes.memory.read(role, lanes.elements, _access(role, "load", lanes.shape))
    return value


@models(tl.store, gl.store)
def store(
    pointer: Pointers, value: Any, mask: Any = None, *, cache_modifier: str = "", eviction_policy: str = ""
) -> None:
    role, lanes = current_role(), Lanes("store", pointer, mask, value)
    if lanes.empty or (role.block.rank and role.grid.launch.cluster > 1 and not lanes.shape):
        return  # a cluster's first block stores its scalars
    memory, format = lanes.memory, lanes.format
    memory.write(role, lanes.elements, _access(role, "store", lanes.shape))
    lanes.bits[lanes.offsets] = lanes.pick(format.encode(convert(value, format).data))
    if memory.released:  # a plain store ends a release sequence
        for element in lanes.elements.flat:
            memory.released.pop(element, None)


def _atomic(combine: Callable[[Any, Any], Any]) -> Callable[..., Steps]:
    def model(pointer: Pointers, val: Any, mask: Any = None, sem: Any = None, scope: Any = None) -> Steps:
        if scope == "cta":
            raise SimulationError("unsupported", "atomics of block scope have no model")
        role, lanes = current_role(), Lanes("atomic", pointer, mask, val)
        if lanes.empty:
            return lanes.spread(None)
        lanes.memory.follow_writes(role, "atomic", lanes.elements)
        bits, format, offsets = lanes.bits, lanes.format, lanes.offsets.ravel()
        operands = lanes.pick(convert(val, format).array).ravel()
        before = bits[offsets]
        distinct = offsets.size == 1 or np.diff(np.sort(offsets)).all()
        for turn in [slice(None)] if distinct else range(offsets.size):
            before[turn] = bits[offsets[turn]]
            bits[offsets[turn]] = format.encode(combine(format.decode(before[turn]), operands[turn]))
        # A tile's lanes belong to different threads, so only a scalar orders the role as a whole.
        if not lanes.shape and sem != "relaxed":
            released = lanes.memory.released.setdefault(int(lanes.elements.flat[0]), Clock())
            if sem != "release":
                role.clock.join(released)
            if sem != "acquire":
                role.release(released)
        yield POLLED if (bits[offsets] == before).all() else None
        return lanes.spread(before)

    return functools.partial(_once_per_cluster, model)


def _once_per_cluster(
    atomic: Callable[..., Steps],
    pointer: Pointers,
    val: Any,
    mask: Any = None,
    sem: Any = None,
    scope: Any = None,
) -> Steps:
    """The first block makes it for all. Triton has them meet before a release, and to share the result."""
    role, value = current_role(), None
    if role.grid.launch.cluster == 1:
        return (yield from atomic(pointer, val, mask, sem, scope))
    if pointer.shape:
        raise SimulationError("unsupported", "in a cluster, only scalar atomics have a model")
    if sem not in ("relaxed", "acquire"):
        yield from role.meet()
    if not role.block.rank:
        value = yield from atomic(pointer, val, mask, sem, scope)
    return (yield from role.meet(value, orders=sem not in ("relaxed", "release")))


models(tl.atomic_add)(_atomic(np.add))
models(tl.atomic_max)(_atomic(np.maximum))
models(tl.atomic_min)(_atomic(np.minimum))
models(tl.atomic_and)(_atomic(np.bitwise_and))
models(tl.atomic_or)(_atomic(np.bitwise_or))
models(tl.atomic_xchg)(_atomic(lambda old, new: new))


@models(tl.atomic_cas)
def atomic_cas(pointer: Pointers, cmp: Any, val: Any, sem: Any = None, scope: Any = None) -> Steps:
    return _atomic(lambda old, new: np.where(old == int(cmp), new, old))(pointer, val, None, sem, scope)


@models(gl.allocate_shared_memory)
def allocate_shared_memory(element_ty: Any, shape: Any, layout: Any, value: Tensor | None = None) -> Shared:
    shared = Shared.allocate(element_ty, shape, layout)
    if value is not None:
        shared.store(value)
    return shared


models(compat.reinterpret)(Shared.reinterpret)


@models(hopper.fence_async_shared)
def fence_async_shared(cluster: bool = False) -> None:
    role = current_role()
    fence = role.access("fence")
    for allocation in role.block.allocations:
        allocation.fence(role, fence)
