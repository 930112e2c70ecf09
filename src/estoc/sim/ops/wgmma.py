"""The model of `estoc.device.wgmma`."""

import copy
from typing import Any

import numpy as np
import triton.language as tl

from estoc.device import wgmma
from estoc.sim.formats import INT32, format_of
from estoc.sim.ops import mma
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models


@models(wgmma.issue)
def issue(a: Shared, b: Shared, sums: Any) -> Tensor:
    if tl.uint8 not in (a.dtype, b.dtype):
        return mma.warpgroup_mma(a, b, sums, is_async=True)
    signed = copy.copy(a), copy.copy(b)  # the rules are those of int8
    for each in signed:
        each.format = format_of(tl.int8)
    result: Any = mma.warpgroup_mma(*signed, sums, is_async=True)
    product = a.bits.astype(np.float64) @ b.bits.astype(np.float64)
    result.value = Tensor.of(product.astype(np.int64) + mma.warpgroup_mma_init(sums).value.data, INT32)
    return result
