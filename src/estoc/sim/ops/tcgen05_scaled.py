"""Blackwell's block-scaled MMAs, and the copy that takes their scales to tensor memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.sim.formats import FP32, FP64, format_of
from estoc.sim.ops import tcgen05
from estoc.sim.ops.mma import check_contiguous_in_k
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Linear, Shared
from estoc.sim.tensor import Tensor
from estoc.sim.translate import Steps, models

_STORED = {"e2m1": tl.uint8, "e4m3": tl.float8e4nv, "e5m2": tl.float8e5}
_E2M1 = np.array([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])
_E8M0 = np.append(2.0 ** np.arange(-127, 128), np.nan)

# One instruction copies 32 lines of 16 bytes. Line r goes to lane r of each quarter, so it must hold the
# scales of rows r, r + 32, r + 64 and r + 96.
_ATOM = [[0, 1], [0, 2], [32, 0], [64, 0], [1, 0], [2, 0], [4, 0], [8, 0], [16, 0]]


def _holds_scales(view: Any) -> bool:
    return isinstance(view.layout, blackwell.TensorMemoryScalesLayout)


@models(blackwell.tcgen05_copy)
def tcgen05_copy(src: Linear, dst: tcgen05.TensorMemory) -> None:
    """The first block of a pair issues it, and each block's own shared memory fills its tensor memory."""
    role = current_role()
    if not isinstance(src, Linear) or not _holds_scales(dst):
        raise SimulationError("unsupported", "tcgen05_copy has a model only for scales in a linear layout")
    if [list(basis) for basis in src.layout.offset_bases[: len(_ATOM)]] != _ATOM:
        raise SimulationError("invalid", f"scales are copied in atoms of {_ATOM}, not from {src.layout}")
    if (src.format, src.shape, src.spread) != (dst.format, dst.shape, dst.spread):
        sides = (f"{each.format}{list(each.shape)} spread as {each.spread}" for each in (src, dst))
        raise SimulationError("invalid", " is copied to ".join(sides))
    if tcgen05.issues(role):
        copy = tcgen05.start(role, "copy")
        for block in role.block.alike(int(role.block.paired)):
            dst.within(block).write(copy)
            dst.within(block).bits[...] = src.gather(block, copy)


def _check_codes(a: Shared, b: Shared, types: tuple[str, str]) -> None:
    for operand, name in zip((a, b), types, strict=True):
        if operand.dtype != _STORED.get(name):
            raise SimulationError("invalid", f"{operand.format} does not hold {name}")
        # Beside FP8 the tensor cores step through FP4 at a byte for each code, and Triton does not check.
        if getattr(operand.layout, "fp4_padded", False) != (name == "e2m1" and types[0] != types[1]):
            raise SimulationError(
                "invalid", "FP4 is padded in shared memory if, and only if, it multiplies FP8"
            )
    check_contiguous_in_k(
        *(side if name == "e2m1" else None for side, name in zip((a, b), types, strict=True))
    )


def _check_scales(scales: Sequence[Shared], acc: Shared, depth: int, types: tuple[str, str]) -> None:
    """The scales' type alone picks the instruction, and with it the length of a block."""
    e4m3 = [each.dtype == tl.float8e4nv for each in scales]
    if any(e4m3) and not (all(e4m3) and types == ("e2m1", "e2m1")):
        raise SimulationError("invalid", "e4m3 scales need FP4 codes and such scales on both sides")
    if acc.format is not FP32 or acc.layout.block[0] != 128:
        raise SimulationError("invalid", "a block-scaled MMA sums 128 rows of float32 in each SM")
    # Unlike B itself, its scales are needed whole in both SMs of a pair.
    block = current_role().block
    for rank in (each.rank for each in block.alike(int(block.paired))):
        corner = acc.spread.corner(rank, acc.bits.shape)
        for axis, each in enumerate(scales):
            wanted = (acc.bits.shape[axis], depth // (16 if e4m3[0] else 32)), (corner[axis], 0)
            held = each.bits.shape, each.spread.corner(rank, each.bits.shape)
            if held != wanted or each.format.size != 1 or not _holds_scales(each):
                needs = (
                    f"this MMA needs the (shape, corner) {wanted} of {'AB'[axis]}'s scales in block {rank}"
                )
                raise SimulationError("invalid", f"{needs}, not {held} of {each.format} in {each.layout}")


def _values(codes: np.ndarray, name: str, scales: np.ndarray, dtype: Any) -> np.ndarray:
    """Rows x K."""
    if name == "e2m1":
        values = _E2M1[np.stack([codes & 15, codes >> 4], -1)]
    else:
        values = format_of(_STORED[name]).decode(codes)
    scales = scales.view(np.uint8)
    if dtype == tl.float8e4nv:  # PTX wants the sign bit clear, and does not say what happens otherwise
        factors = np.where(scales < 0x80, format_of(dtype).decode(scales), np.nan).astype(np.float64)
    else:
        factors = _E8M0[scales]
    return (values.reshape(*scales.shape, -1) * factors[..., None]).reshape(len(codes), -1)


@models(blackwell.tcgen05_mma_scaled)
def tcgen05_mma_scaled(
    a: Shared,
    b: Shared,
    acc: tcgen05.TensorMemory,
    a_scale: tcgen05.TensorMemory,
    b_scale: tcgen05.TensorMemory,
    a_type: str,
    b_type: str,
    *,
    use_acc: Any = True,
    pred: Any = True,
    multicast: bool = False,
    mbarriers: Sequence[Shared] | None = None,
    mbarrier_preds: Sequence[Any] | None = None,
) -> Steps:
    role = current_role()
    role.require("block_scale")
    if not pred or not tcgen05.issues(role):
        return
    pair = role.block.alike(int(role.block.paired))
    tcgen05.check_shapes(a, b, acc, len(pair))
    _check_codes(a, b, (a_type, b_type))
    _check_scales((a_scale, b_scale), acc, a.shape[1] * (2 if a_type == "e2m1" else 1), (a_type, b_type))
    mma = tcgen05.start(role, "MMA")
    codes = np.vstack([tcgen05.read(b, block, mma).T for block in pair])
    for block in pair:
        left = _values(tcgen05.read(a, block, mma), a_type, tcgen05.read(a_scale, block, mma), a_scale.dtype)
        right = _values(codes, b_type, tcgen05.read(b_scale, block, mma), b_scale.dtype)
        tcgen05.add_product(Tensor(left, FP64), Tensor(right.T, FP64), acc.within(block), use_acc, mma)
    shared = (a, b, a_scale, b_scale) if multicast else ()
    yield from tcgen05.commit_each(mbarriers, mbarrier_preds, shared)
