"""One model for each wrapper in `estoc.device.ptx`."""

from typing import Any

from estoc.device import ptx
from estoc.sim.formats import INT32
from estoc.sim.scheduler import current_role
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models


@models(ptx.wait_for_previous_kernel)
def wait_for_previous_kernel() -> None:
    role = current_role()
    role.require("pdl")
    role.may_touch_global = True


@models(ptx.let_next_kernel_start)
def let_next_kernel_start() -> None:
    current_role().require("pdl")


@models(ptx.retire)
def retire() -> None:
    """The role returns next, which comes to the same."""


@models(ptx.unknown_zero)
def unknown_zero() -> Tensor:
    return Tensor(0, INT32)


@models(ptx.cluster_rank)
def cluster_rank() -> Tensor:
    role = current_role()
    role.require("cluster")
    return Tensor(role.block.rank, INT32)


@models(ptx.prefetch_map)
def prefetch_map(symbol: int) -> None:
    current_role().require("tma")


@models(ptx.prefetch)
def prefetch(pointers: Any, mask: Any) -> None:
    """A hint, which has no effect on results."""


@models(ptx.prefetch_tile)
def prefetch_tile(tma: Any, at: Any) -> None:
    current_role().require("tma")


@models(ptx.prefetch_span)
def prefetch_span(first: Any, last: Any) -> None:
    current_role().require("tma")
