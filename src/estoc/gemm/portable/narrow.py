"""The portable kernel for narrow operands, from the host: which tensor cores each pair of formats gets."""

from typing import Any

import torch
import triton.language as tl

from estoc.arch import Target, triton_version
from estoc.formats.catalog import E8M0
from estoc.gemm import encoded, strided
from estoc.gemm.config import Config
from estoc.gemm.partition import cdiv
from estoc.gemm.portable import decoding
from estoc.gemm.portable.kernel import Mainloop
from estoc.gemm.problem import Matrix, Problem

_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}
_TILES_8_BIT = ((128, 128, 128), (128, 64, 128), (64, 64, 128), (32, 64, 128), (16, 64, 128))
_TILES_32_BIT = ((64, 64, 16), (32, 32, 32))
_SCALED_TILE = (128, 128, 128)  # Triton emulates `tl.dot_scaled` for some others
_DECODED_DEPTH = 64  # of two operands at once
_SATURATING_K = 2**17  # from here int8 sums can overflow, and Triton's would saturate instead of wrapping
_PROMOTION = 128  # of K, after which FP8 sums leave the tensor cores


def refusal(problem: Problem) -> str | None:
    if problem.kind == "weight_only" and problem.a.dtype not in _TYPES:
        return f"there is no GPU kernel for {problem.a.type_name} times {problem.b.type_name}"
    if problem.out.dtype not in (*_TYPES, problem.sum_dtype):
        return f"there is no GPU kernel for {problem.out.dtype} output"
    return None


def tiles(problem: Problem, target: Target) -> tuple[tuple[int, int, int], ...]:
    """Empty if the codes are decoded to 16 bits, which suits the tiles of a dense product."""
    if _is_block_scaled(problem, target):
        return (_SCALED_TILE,)
    if problem.a.dtype == torch.float32:
        return _TILES_32_BIT
    return _TILES_8_BIT if _is_native(problem, target) else ()


def decoded_bytes(config: Config, problem: Problem) -> int:
    """Decoded operands may pass through shared memory on their way to the tensor cores."""
    m, n, k = config.tile
    return (
        n * problem.a.line_bytes(k) if problem.kind == "weight_only" else 2 * (m + n) * min(k, _DECODED_DEPTH)
    )


def scale_bytes(config: Config, problem: Problem) -> int:
    """Of one stage."""
    return sum(
        rows * cdiv(config.tile[2], side.encoding.format.block[1]) * side.encoding.scales.dtype.itemsize
        for rows, side in zip(config.tile, (problem.a, problem.b), strict=False)
        if side.encoding
    )


def mainloop(config: Config, problem: Problem, target: Target) -> Mainloop:
    scaled = config.tile == _SCALED_TILE and _is_block_scaled(problem, target)

    def argument(operand: Matrix) -> strided.Strided | encoded.Encoded:
        if operand.dtype.itemsize > 1:
            return strided.argument(operand)
        return encoded.argument(operand, target, _folds(operand, problem) and not scaled)

    step: tuple[Any, Any] = _method(config, problem, target), decoding.multiply
    if scaled:
        # Triton takes no FP6, and FP4 beside FP8 only on tcgen05.
        bits = [encoded.element_of(side).bits for side in (problem.a, problem.b)]
        packs = target.has("tcgen05") or bits == [4, 4]
        step = tuple(each == 8 or (each == 4 and packs) for each in bits), decoding.multiply_scaled
    return Mainloop(argument(problem.a), argument(problem.b), *step, config.tile[2], target.has("pdl"))


def _scale_dtype(operand: Matrix) -> torch.dtype | None:
    return operand.encoding.format.scale_dtype if operand.encoding else None


def _is_block_scaled(problem: Problem, target: Target) -> bool:
    """Whether `tl.dot_scaled` reaches block-scaled tensor cores."""
    scales = {_scale_dtype(problem.a), _scale_dtype(problem.b)}
    known = target.sm != 121 or triton_version() >= (3, 9)
    return target.has("block_scale") and known and scales in ({E8M0}, {torch.float8_e4m3fn})


def _is_native(problem: Problem, target: Target) -> bool:
    """Whether the tensor cores take both operands' bytes. Triton's take no uint8."""
    sides = (problem.a, problem.b)
    if problem.kind != "narrow" or any(_folds(side, problem) for side in sides):
        return False
    if all(side.dtype == torch.int8 for side in sides):
        return problem.k < _SATURATING_K and (target.has("tcgen05_int8") or not target.has("tcgen05"))
    return all(side.dtype.is_floating_point for side in sides) and target.has("fp8")


def _folds(operand: Matrix, problem: Problem) -> bool:
    """Whether its block scales go into its decoded values. Float16 lacks the range for e8m0."""
    if _scale_dtype(operand) == E8M0:
        return problem.kind == "narrow" or problem.a.dtype == torch.float32
    return _scale_dtype(operand) == torch.float8_e4m3fn


def _method(config: Config, problem: Problem, target: Target) -> decoding.Method:
    sides, exact = (problem.a, problem.b), problem.sum_dtype == torch.int32
    runs = [side.encoding.format.block[1] for side in sides if side.encoding and not _folds(side, problem)]
    depth = config.tile[2]
    if native := depth >= 32 and _is_native(problem, target):
        dtype = tl.uint8
        runs += [] if exact or problem.fast_accum else [_PROMOTION]
    elif problem.kind == "weight_only":
        dtype = _TYPES[problem.a.dtype]
    else:
        dtype = tl.bfloat16 if E8M0 in map(_scale_dtype, sides) else tl.float16
        depth = min(depth, _DECODED_DEPTH)
    return decoding.Method(
        dtype=dtype,
        sum_dtype=tl.int32 if exact else tl.float32,
        depth=min([depth, *runs]),
        wide_a=problem.kind == "weight_only",
        apart=bool(runs) or (exact and not native),
    )
