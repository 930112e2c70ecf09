"""Copies that threads start from global to shared memory, and wait for in groups."""

from typing import Any

from triton.experimental.gluon.language.nvidia.ampere import async_copy

from estoc.device import compat
from estoc.sim.ops import memory
from estoc.sim.pointers import Pointers
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor
from estoc.sim.translate import models

_OPEN = "copies that are not yet a group"


@models(compat.start_copy)
def copy(smem: Shared, pointer: Pointers, mask: Any = None) -> None:
    """Masked elements become zeros. The buffer counts as being written until a wait covers the group."""
    role, values = current_role(), memory.load(pointer, mask, 0)
    assert isinstance(values, Tensor)
    if not role.in_flight[_OPEN]:
        role.in_flight[_OPEN].append(role.start("copy"))
    smem.write(role.in_flight[_OPEN][0])
    smem.bits[...] = smem.format.encode(values.data)


@models(async_copy.commit_group)
def commit_group() -> None:
    role = current_role()
    role.in_flight["copy"].append(
        role.in_flight[_OPEN].pop() if role.in_flight[_OPEN] else role.start("copy")
    )


@models(async_copy.wait_group)
def wait_group(num_outstanding: int = 0) -> None:
    current_role().retire("copy", num_outstanding)
