"""Models of `estoc.device.lanes`. A value that differs by lane is a tile of 32 here."""

import numpy as np

from estoc.device import lanes
from estoc.sim.formats import INT32
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models

_COUNT = lanes.COUNT.value


@models(lanes.index)
def index() -> Tensor:
    return Tensor(np.arange(_COUNT, dtype=np.int32), INT32)


@models(lanes.from_below)
def from_below(value: Tensor, distance: int) -> Tensor:
    return Tensor.of(np.pad(value.broadcast_to(_COUNT).array, (distance, 0))[:_COUNT], INT32)


@models(lanes.greatest)
def greatest(value: Tensor) -> Tensor:
    return Tensor.of(value.array.max(), INT32)
