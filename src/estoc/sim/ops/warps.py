"""Models of `estoc.device.warps`. A role is one thread here, so its warps act and vote as one."""

from typing import Any

import triton.language as tl

from estoc.device import warps
from estoc.sim.ops.mbarrier import barrier_at
from estoc.sim.ops.team import item
from estoc.sim.ops.tiles import where
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor, to_tensor
from estoc.sim.translate import Steps, models


@models(warps.arrive)
def arrive(barrier: Any) -> Steps:
    barrier_at(item(barrier)).arrive(current_role().warps)
    yield


@models(warps.any_past)
def any_past(values: Tensor, limit: float, each: int) -> Tensor:
    return to_tensor(not (values.array <= limit).all())


@models(warps.pack)
def pack(low: Tensor, high: Tensor, dtype: Any) -> Tensor:
    low, high = (each.to(dtype).to(tl.uint16, bitcast=True).to(tl.int32) for each in (low, high))
    return low | high << 16


@models(warps.where_set)
def where_set(word: Tensor, bit: Tensor, value: Tensor, other: float) -> Tensor:
    return where((word & bit) != 0, value, other)


@models(warps.peek)
def peek(pointers: Any) -> Tensor:
    """Any value must do, so this is undefined data."""
    return to_tensor(-1).broadcast_to(pointers.shape)
