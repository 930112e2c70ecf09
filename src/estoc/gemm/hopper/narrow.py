"""Hopper's mainloops for FP8, 8-bit integers and TF32, which the tensor cores read only along K."""

from typing import Any

import torch

from estoc.gemm import transpose
from estoc.gemm.config import Config
from estoc.gemm.hopper import backend, direct, geometry, promoted, scales
from estoc.gemm.hopper.backend import Entry
from estoc.gemm.problem import Kind, Matrix, Problem
from estoc.gemm.reading import Reading

# Tile K is in bytes here.
_MENU = (
    ((128, 256, 128), ""),
    ((128, 192, 128), ""),
    ((128, 128, 128), "pingpong"),
    ((128, 128, 128), ""),
    ((128, 64, 256), ""),
    ((64, 128, 256), ""),
    ((64, 64, 256), ""),
    ((64, 32, 512), "swap"),
    ((64, 16, 512), "swap"),
)


def _promotes(problem: Problem) -> bool:
    """Scales that change along K need promotion anyway."""
    fp8 = problem.a.dtype.is_floating_point and problem.a.dtype.itemsize == 1
    return fp8 and bool(not problem.fast_accum or problem.a.encoding or problem.b.encoding)


def _is_native(operand: Matrix) -> bool:
    return not operand.encoding or operand.encoding.format.block[1] == promoted.INTERVAL.value


class Narrow(backend.Hopper):
    kinds: tuple[Kind, ...] = ("narrow",)
    clusters = ((1, 1), (2, 1), (1, 2))

    def format_refusal(self, problem: Problem) -> str | None:
        a, b = problem.a, problem.b
        if a.dtype.is_floating_point != b.dtype.is_floating_point or not (_is_native(a) and _is_native(b)):
            return f"Hopper's tensor cores do not multiply {a.type_name} by {b.type_name}"
        return None

    def tiles(self, problem: Problem) -> tuple[Entry, ...]:
        size = problem.a.dtype.itemsize
        return tuple(((m, n, k // size), kind) for (m, n, k), kind in _MENU)

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        (_, n, k), size = config.tile, problem.a.dtype.itemsize
        if k * size not in (128, 256, 512):
            return f"tile K is {128 // size}, {256 // size} or {512 // size}, not {k}"
        if _promotes(problem) and geometry.rows(config) > 64:
            return "promoted FP8 sums take twice the registers, so a warpgroup holds 64 rows of them"
        if encoding := problem.b.encoding:
            if encoding.format.block[0] > 1 and n.bit_count() > 1:
                return f"tile N must be a power of two to line up with blocks of scales, not {n}"
            if encoding.format.block[0] == 1 and n * k > 128 * 128:
                return f"registers cannot hold a scale for each column of a {config.tile} tile"
        return None

    def reading(self, problem: Problem) -> Reading:
        return transpose.reading(problem)

    def registers(self, config: Config, problem: Problem) -> tuple[int, int]:
        return (168, 240) if _promotes(problem) and config.tile[1] > 128 else geometry.registers(config)

    def widths(self, config: Config, problem: Problem) -> tuple[int, ...]:
        # A promoted piece needs registers of its own, and Triton has no wider integer instruction.
        halved = _promotes(problem) or problem.sum_dtype == torch.int32
        return geometry.widths(config.tile[1], 128 if halved else 256)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        if not _promotes(problem):
            return direct.multiply, ()
        a, b = (
            side.encoding and scales.argument(side.encoding, config.tile[2])
            for side in (problem.a, problem.b)
        )
        return promoted.multiply, promoted.Blocks(a or False, b or False, bool(a), bool(b))


class Tf32(Narrow):
    """One operand may lie across K, and then passes through registers as the kernel's first."""

    kinds: tuple[Kind, ...] = ("fp32",)

    def format_refusal(self, problem: Problem) -> str | None:
        asked = problem.precision == "tf32"
        return None if asked else "Hopper's tensor cores read float32 as TF32, which was not asked for"

    def reading(self, problem: Problem) -> Reading:
        if problem.groups:
            return transpose.reading(problem)
        both = problem.a.fast_axis == problem.b.fast_axis == 0
        return transpose.reading(problem, "" if not both else "a" if problem.m < problem.n else "b")

    def tiles(self, problem: Problem) -> tuple[Entry, ...]:
        entries = super().tiles(problem)
        if problem.a.fast_axis and problem.b.fast_axis:
            return entries
        # In ping-pong the tensor cores would idle while the one busy consumer turns its operand.
        swap = "" if problem.b.fast_axis else " swap"
        return tuple((tile, kind + swap) for tile, kind in entries if kind != "pingpong")

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        if problem.b.fast_axis == 0:
            return f"an operand that lies across K must come first, which takes swap={not config.swap}"
        return super().tile_rule(config, problem)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        return direct.multiply if problem.a.fast_axis else direct.through_registers, ()
