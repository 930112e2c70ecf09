"""Blackwell's tensor memory, and the MMAs that one thread starts and a commit reports."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.sim.ops.mbarrier import barrier_at
from estoc.sim.ops.mma import as_tf32, check_contiguous_in_k, check_depth, multiply
from estoc.sim.ordering import Access, Clock
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Block, Role, current_role
from estoc.sim.shared_memory import Allocation, Shared
from estoc.sim.tensor import Tensor, from_bits
from estoc.sim.translate import Steps, models


class _Columns(Allocation):
    memory = "tensor memory"
    needs_fence = False  # Triton waits for each load and store, and that orders them before later MMAs

    def in_order(self, write: Access, access: Access) -> bool:
        """PTX puts an MMA after the copies that its thread has issued. It promises nothing the other way."""
        return (write.what, access.what) == ("copy", "MMA") and write.timeline is access.timeline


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
    paired = getattr(layout, "two_ctas", role.block.paired)  # scales go with the sums
    if others and role.block.paired != paired:
        raise SimulationError("invalid", "a kernel's tensor memory is all for one SM, or all for two")
    if paired and role.grid.launch.cluster % 2:
        raise SimulationError("invalid", "two SMs can pair up only in a cluster of even size")
    role.block.paired = paired
    memory = TensorMemory.allocate(element_ty, shape, layout)
    if value is not None:
        memory.store(value)
    return memory


def issues(role: Role) -> bool:
    """In a pair, Triton has the first block issue for both."""
    role.require("tcgen05")
    return not (role.block.paired and role.block.rank & 1)


def start(role: Role, what: str) -> Access:
    """Work for the tensor core, which stays in flight until a commit is seen."""
    role.mmas += 1
    return Access(what, role.name, role.tensor_core, role.mmas, asynchronous=True)


def check_shapes(a: Shared, b: Shared, acc: Shared, sms: int) -> None:
    rows, cols = acc.layout.block[0], min(acc.layout.block[1], acc.bits.shape[1])
    step = 8 * sms * (2 if b.format.size == 1 and b.fast_axis == 1 else 1)
    if rows not in (64, 128) or cols > 256 or cols % step:
        message = f"an MMA has 64 or 128 rows for each SM, and up to 256 columns in steps of {step}"
        raise SimulationError("invalid", f"{message}, not {rows}x{cols}")
    check_depth(a)
    # An SM has its rows of A whole. Of B, each SM of a pair has half the columns.
    rank = current_role().block.rank
    top, left = acc.spread.corner(rank, acc.bits.shape)
    height, width = acc.bits.shape[0], acc.bits.shape[1] // sms
    for half in range(sms):
        wanted = (
            ((height, a.shape[1]), (top + half * height, 0)),
            ((b.shape[0], width), (0, left + half * width)),
        )
        held = tuple((side.bits.shape, side.spread.corner(rank + half, side.bits.shape)) for side in (a, b))
        if held != wanted:
            message = (
                f"this MMA needs the (shape, corner) {wanted} of A and B in block {rank + half}, not {held}"
            )
            raise SimulationError("invalid", message)


def read(view: Shared, block: Block, access: Access) -> np.ndarray:
    view = view.within(block)
    view.read(access)
    return view.bits


def add_product(left: Tensor, right: Tensor, sums: Shared, use_acc: Any, mma: Access) -> None:
    if left.shape[1] != right.shape[0]:
        raise SimulationError("invalid", f"A has a K of {left.shape[1]}, and B of {right.shape[0]}")
    # PTX orders two MMAs only if one thread issues both, with the same sums and shape.
    sums.allocation.forget_write(sums.region, mma.timeline)
    sums.write(mma)
    earlier = from_bits(sums.bits, sums.format) if use_acc else None
    sums.bits[...] = sums.format.encode(multiply(left, right, earlier, sums.format, "ieee").data)


def commit_each(
    barriers: Sequence[Shared] | None, preds: Sequence[Any] | None, descs: Sequence[Shared]
) -> Steps:
    for index, barrier in enumerate(barriers or ()):
        yield from tcgen05_commit(barrier, preds is None or preds[index], descs)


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
    if not pred or not issues(role):
        return
    pair = role.block.alike(int(role.block.paired))
    check_shapes(a, b, acc, len(pair))
    if b.format.size == 4:  # the hardware can transpose tf32, but only in a swizzle that Triton lacks
        check_contiguous_in_k(a, b)
    if not b.format.is_float:
        role.require("tcgen05_int8")
    mma = start(role, "MMA")
    right = as_tf32(from_bits(np.hstack([read(b, block, mma) for block in pair]), b.format))
    for block in pair:
        add_product(as_tf32(from_bits(read(a, block, mma), a.format)), right, acc.within(block), use_acc, mma)
    yield from commit_each(mbarriers, mbarrier_preds, (a, b) if multicast else ())


@models(blackwell.tcgen05_commit)
def tcgen05_commit(barrier: Shared, pred: Any = True, descs: Sequence[Shared] = ()) -> Steps:
    """Arrive once this role's MMAs so far have ended: in its pair, and wherever `descs` are multicast."""
    role = current_role()
    if not pred or not issues(role):
        return
    known = Clock({role.tensor_core: role.mmas})
    role.release(known)
    masks = [int(role.block.paired) | view.spread.alike for view in descs] or [int(role.block.paired)]
    for block in dict.fromkeys(block for mask in masks for block in role.block.alike(mask)):
        commit = role.start("commit")
        role.grid.later(partial(barrier_at(barrier.within(block), commit).arrive_late, commit, known))
    yield
