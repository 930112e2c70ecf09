"""Blackwell's tensor memory, and the MMAs that one thread starts and a commit reports."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.sim.ops.mbarrier import barrier_at
from estoc.sim.ops.mma import check_contiguous_in_k, check_depth, multiply
from estoc.sim.ordering import Access, Clock
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Role, current_role
from estoc.sim.shared_memory import Allocation, Shared
from estoc.sim.tensor import Tensor, from_bits
from estoc.sim.translate import Steps, models


class _Columns(Allocation):
    memory = "tensor memory"
    needs_fence = False  # Triton waits for each load and store, and that orders them before later MMAs


class TensorMemory(Shared):
    """Gluon's `tensor_memory_descriptor`."""

    allocation_type = _Columns

    def slice(self, start: int, length: int, dim: int = 1) -> Shared:
        return super().slice(start, length, dim)

    def reinterpret(self, dtype: Any = None, shape: Any = None, layout: Any = None) -> Shared:
        view = super().reinterpret(dtype, shape, layout)
        if view.bits.shape != self.bits.shape or view.format.size != self.format.size:
            raise SimulationError(
                "unsupported", "moving tensor memory between lanes and columns has no model"
            )
        return view

    _reinterpret = reinterpret

    def load(self, layout: Any = None) -> Tensor:
        _need_warpgroup()
        return super().load(layout)

    def store(self, value: Tensor, pred: Any = True) -> None:
        _need_warpgroup()
        if pred:
            super().store(value)


def _need_warpgroup() -> None:
    if (warps := current_role().warps) % 4:
        message = f"a warp reaches a quarter of tensor memory's lanes, so it takes 4 or 8, not {warps}"
        raise SimulationError("invalid", message)


@models(blackwell.allocate_tensor_memory)
def allocate_tensor_memory(element_ty: Any, shape: Any, layout: Any, value: Tensor | None = None) -> Shared:
    role = current_role()
    role.require("tcgen05")
    others = [each for each in role.block.allocations if isinstance(each, _Columns)]
    if others and role.block.paired != layout.two_ctas:
        raise SimulationError("invalid", "a kernel's tensor memory is all for one SM, or all for two")
    if layout.two_ctas and role.grid.launch.cluster % 2:
        raise SimulationError("invalid", "two SMs can pair up only in a cluster of even size")
    role.block.paired = layout.two_ctas
    memory = TensorMemory.allocate(element_ty, shape, layout)
    if value is not None:
        memory.store(value)
    return memory


def _issues(role: Role) -> bool:
    """In a pair, Triton has the first block issue for both."""
    role.require("tcgen05")
    return not (role.block.paired and role.block.rank & 1)


def _check_shapes(a: Shared, b: Shared, acc: Shared, sms: int) -> None:
    rows, cols = acc.layout.block[0], min(acc.layout.block[1], acc.bits.shape[1])
    if rows not in (64, 128) or cols > 256 or cols % (8 * sms):
        message = f"an MMA has 64 or 128 rows for each SM, and up to 256 columns in steps of {8 * sms}"
        raise SimulationError("invalid", f"{message}, not {rows}x{cols}")
    # An SM has its rows of A whole. Of B, each SM of a pair has half the columns.
    rank = current_role().block.rank
    top, left = acc.spread.corner(rank, acc.bits.shape)
    depth, height, width = a.shape[1], acc.bits.shape[0], acc.bits.shape[1] // sms
    for half in range(sms):
        wanted = ((height, depth), (top + half * height, 0)), ((depth, width), (0, left + half * width))
        held = tuple((side.bits.shape, side.spread.corner(rank + half, side.bits.shape)) for side in (a, b))
        if held != wanted:
            message = (
                f"this MMA needs the (shape, corner) {wanted} of A and B in block {rank + half}, not {held}"
            )
            raise SimulationError("invalid", message)


@models(blackwell.tcgen05_mma)
def tcgen05_mma(
    a: Shared,
    b: Shared,
    acc: TensorMemory,
    *,
    use_acc: Any = True,
    pred: Any = True,
    multicast: bool = False,
    mbarriers: Sequence[Shared] | None = None,
    mbarrier_preds: Sequence[Any] | None = None,
) -> Steps:
    """Operands and sums count as in use until a commit is seen, so the product can be taken at once."""
    role = current_role()
    if not pred or not _issues(role):
        return
    pair = role.block.alike(int(role.block.paired))
    _check_shapes(a, b, acc, len(pair))
    check_depth(a)
    if b.format.size == 4:  # the hardware can transpose tf32, but only in a swizzle that Triton lacks
        check_contiguous_in_k(a, b)
    role.mmas += 1
    mma = Access("MMA", role.name, role.tensor_core, role.mmas, asynchronous=True)

    def operand(view: Shared) -> np.ndarray:
        view.read(mma)
        return view.bits

    right = from_bits(np.hstack([operand(b.within(block)) for block in pair]), b.format)
    for block in pair:
        left, sums = from_bits(operand(a.within(block)), a.format), acc.within(block)
        # PTX orders two MMAs only if one thread issues both, with the same sums and shape.
        sums.allocation.forget_write(sums.region, role.tensor_core)
        sums.write(mma)
        earlier = from_bits(sums.bits, sums.format) if use_acc else None
        sums.bits[...] = sums.format.encode(multiply(left, right, earlier, sums.format, None).data)

    for index, barrier in enumerate(mbarriers or ()):
        wanted = mbarrier_preds is None or mbarrier_preds[index]
        yield from tcgen05_commit(barrier, wanted, (a, b) if multicast else ())


@models(blackwell.tcgen05_commit)
def tcgen05_commit(barrier: Shared, pred: Any = True, descs: Sequence[Shared] = ()) -> Steps:
    """Arrive once this role's MMAs so far have ended: in its pair, and wherever `descs` are multicast."""
    role = current_role()
    if not pred or not _issues(role):
        return
    known = Clock({role.tensor_core: role.mmas})
    role.release(known)
    masks = [int(role.block.paired) | view.spread.alike for view in descs] or [int(role.block.paired)]
    for block in dict.fromkeys(block for mask in masks for block in role.block.alike(mask)):
        commit = role.start("commit")
        role.grid.later(partial(barrier_at(barrier.within(block), commit).arrive_late, commit, known))
    yield
