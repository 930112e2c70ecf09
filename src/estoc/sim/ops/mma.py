"""Tensor cores: `tl.dot`, the warp-level MMA, and Hopper's asynchronous warpgroup MMA."""

import math
from typing import Any

import numpy as np
import triton.language as tl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.sim.formats import FP16, FP32, FP64, INT32, Format, format_of
from estoc.sim.ordering import UNFINISHED, Access
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.shared_memory import Shared
from estoc.sim.tensor import Tensor, from_bits
from estoc.sim.translate import models


def _product(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """In strips too small for BLAS to use threads, which make it up to 30 times slower on a busy machine."""
    *batch, rows, depth = left.shape
    strip = math.gcd(rows, max(1, (1 << 18) // (depth * right.shape[-1])))
    strips = left.astype(np.float64, order="C").reshape(*batch, -1, strip, depth)
    return (strips @ right.astype(np.float64, order="C")[..., None, :, :]).reshape(*batch, rows, -1)


def check_types(a: Format, b: Format, result: Format) -> None:
    if a is not b and not (a.size == b.size == 1 and a.is_float == b.is_float):
        raise SimulationError("invalid", f"cannot multiply {a} by {b}")
    if not a.is_float and not a.dtype == b.dtype == tl.int8:
        message = f"Triton's MMAs take all integers for int8, so they cannot multiply {a} by {b}"
        raise SimulationError("invalid", message)
    if result not in ((FP16, FP32, FP64) if a.is_float else (INT32,)):
        raise SimulationError("invalid", f"products of {a} cannot be summed in {result}")


def check_depth(a: Tensor | Shared) -> None:
    if a.shape[1] * a.format.size % 32:
        raise SimulationError("invalid", f"an MMA takes 32 bytes of K, not {a.shape[1]} of {a.format}")


def check_contiguous_in_k(a: Tensor | Shared | None, b: Shared | None) -> None:
    for name, operand, axis in (("A", a, 1), ("B", b, 0)):
        if isinstance(operand, Shared) and operand.fast_axis != axis:
            message = f"this MMA cannot transpose {operand.format}, so {name} must be contiguous in K"
            raise SimulationError("invalid", message)


def as_tf32(operand: Tensor) -> Tensor:
    """The tensor cores ignore the low 13 bits of float32."""
    if operand.format is not FP32:
        return operand
    return Tensor((operand.data.view(np.int32) & -(1 << 13)).view(np.float32), FP32)


def multiply(a: Tensor, b: Tensor, acc: Tensor | None, result: Format, precision: str | None) -> Tensor:
    """Sums in FP64 and rounds after every 64 of K, so that neither the tile nor the host's BLAS matters."""
    check_types(a.format, b.format, result)
    left, right = a.data, b.data
    # Six products of bfloat16 thirds leave out less than float32's own rounding.
    if a.format is FP32 and precision not in ("ieee", "bf16x6"):
        if precision not in (None, "tf32"):
            raise SimulationError("unsupported", f"precision {precision!r} has no model")
        left, right = as_tf32(a).data, as_tf32(b).data
    for k in range(0, left.shape[-1], 64):
        total = _product(left[..., k : k + 64], right[..., k : k + 64, :])
        if acc is not None:
            if acc.shape != total.shape:
                raise SimulationError("invalid", f"a product of shape {total.shape} is added to {acc.shape}")
            total += acc.data
        acc = Tensor.of(total if result.is_float else total.astype(np.int64), result)
    assert acc is not None
    return acc


@models(tl.dot)
def dot(
    input: Tensor,
    other: Tensor,
    acc: Tensor | None = None,
    input_precision: str | None = None,
    *,
    max_num_imprecise_acc: int | None = None,
    out_dtype: Any = tl.float32,
) -> Tensor:
    result = format_of(out_dtype) if input.format.is_float else INT32
    return multiply(input, other, acc, result if acc is None else acc.format, input_precision)


@models(hopper.mma_v2)
def mma_v2(a: Tensor, b: Tensor, acc: Tensor) -> Tensor:
    return multiply(a, b, acc, acc.format, None)


class Accumulator(Tensor):
    """Registers that an MMA may still be writing. They can feed the next MMA, and nothing else."""

    __slots__ = ("mma", "value")

    def __init__(self, value: Tensor, mma: Access | None) -> None:
        self.format = value.format
        self.value = value
        self.mma = mma

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def data(self) -> Any:
        source = self.mma or "warpgroup_mma_init"
        raise SimulationError("in flight", f"an accumulator is read, but no wait has covered {source}")


@models(hopper.warpgroup_mma_init)
def warpgroup_mma_init(value: Tensor) -> Accumulator:
    return value if isinstance(value, Accumulator) else Accumulator(value, None)


def _operand(operand: Tensor | Shared, mma: Access) -> Tensor:
    if isinstance(operand, Tensor):
        return operand
    operand.read(mma)
    return from_bits(operand.bits, operand.format)


@models(hopper.warpgroup_mma)
def warpgroup_mma(
    a: Tensor | Shared,
    b: Shared,
    acc: Tensor,
    *,
    use_acc: Any = True,
    precision: str | None = None,
    max_num_imprecise_acc: int | None = None,
    is_async: bool = False,
) -> Tensor:
    """The operands count as in use until a wait covers the MMA, so the product can be taken at once."""
    role = current_role()
    role.require("wgmma")
    if role.warps % 4:
        raise SimulationError("invalid", f"a warpgroup MMA takes a multiple of 4 warps, not {role.warps}")
    check_depth(a)
    if b.format.size != 2:
        check_contiguous_in_k(a, b)
    if b.format is FP32 and precision not in (None, "tf32"):
        raise SimulationError("invalid", f"a warpgroup MMA reads float32 as tf32, not as {precision!r}")
    mma = role.start("MMA")
    role.in_flight["MMA"].append(mma)
    addend = acc.value if isinstance(acc, Accumulator) else acc
    result = multiply(_operand(a, mma), _operand(b, mma), addend if use_acc else None, acc.format, precision)
    if is_async:
        return Accumulator(result, mma)
    role.retire("MMA", 0)
    return result


@models(hopper.warpgroup_mma_wait)
def warpgroup_mma_wait(num_outstanding: int = 0, deps: Any = None) -> Any:
    current_role().retire("MMA", num_outstanding)
    results = tuple(
        each.value
        if isinstance(each, Accumulator) and not (each.mma and each.mma.time == UNFINISHED)
        else each
        for each in deps
    )
    return results[0] if len(results) == 1 else results
