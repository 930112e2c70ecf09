"""Hopper's mainloop for a quantised weight that is decoded in registers."""

from dataclasses import replace
from typing import Any

import torch
import triton

from estoc.gemm import encoded, transpose, widen
from estoc.gemm.config import Config
from estoc.gemm.hopper import backend, decoded, geometry, scales, unpack
from estoc.gemm.hopper.backend import Entry
from estoc.gemm.hopper.ring import Feed
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading

# Only operand a can come from registers, so the weight lies along the tile's M.
_MENU = (
    ((128, 256, 64), "swap"),
    ((128, 192, 64), "swap"),
    ((128, 128, 128), "swap"),
    ((128, 96, 128), "swap"),
    ((128, 64, 256), "swap"),
    ((128, 32, 256), "swap"),
    ((128, 16, 256), "swap"),
)


def _scales_sums(problem: Problem) -> bool:
    """Whether a weight times its block's scale could be rounded, or out of range, in 16 bits."""
    return not widen.holds(problem.a, problem.b.dtype)


class WeightOnly(backend.Hopper):
    """It also serves pairs of narrow operands that the tensor cores lack, by widening the first."""

    kinds: tuple[Kind, ...] = ("weight_only", "narrow")
    prefetch = True
    regs = None
    by_byte = False
    chunk = 64

    def format_refusal(self, problem: Problem) -> str | None:
        a, b = problem.a, problem.b
        fits = widen.holds(a, torch.bfloat16) if problem.kind == "narrow" else a.dtype.itemsize == 2
        if not fits or (b.dtype == torch.uint8 and not b.encoding):
            return f"the Hopper kernels do not multiply {a.type_name} by {b.type_name}"
        return None

    def tiles(self, problem: Problem) -> tuple[Entry, ...]:
        return _MENU

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        _, n, k = config.tile
        if problem.a.dtype.itemsize != 1:
            return "a quantised weight is decoded as the kernel's first operand, which takes swap=True"
        least = max(64, problem.a.encoding.format.block[1] if problem.a.encoding else 0)
        if k not in (64, 128, 256, 512) or k < least:
            return f"tile K is a power of two from {least} to 512, not {k}"
        if _scales_sums(problem) and geometry.rows(config) * n > 64 * 128:
            return f"registers cannot hold both the sums of a {config.tile} tile and those of one block"
        return None

    def reading(self, problem: Problem) -> Reading:
        result = widen.reading(problem, 0, torch.bfloat16) if problem.kind == "narrow" else Reading(problem)
        return result.then(transpose.reading(result.problem, "b"))

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        m, n, k = config.tile
        return m * triton.next_power_of_2(problem.a.line_bytes(k)) + n * problem.b.line_bytes(k)

    def registers(self, config: Config, problem: Problem) -> tuple[int, int]:
        return self.regs or geometry.registers(config)

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        # A tile of FP6 is a third wider than its step, since Gluon's shapes are powers of two.
        k, depth = config.tile[2], problem.a.line_bytes(config.tile[2])
        (a,) = backend.a_feeds(
            config, problem, replace(problem.a, dtype=torch.uint8), triton.next_power_of_2(depth)
        )
        return (a._replace(depth=depth),), backend.b_feeds(config, problem, problem.b, k)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        element, encoding = encoded.element_of(problem.a), problem.a.encoding
        scales_sums = _scales_sums(problem)
        return decoded.multiply, decoded.Weight(
            code=unpack.argument(element, problem.b.dtype),
            scales=scales.argument(encoding, config.tile[2]) if encoding else False,
            chunk=min(self.chunk, encoding.format.block[1]) if encoding and scales_sums else self.chunk,
            scaled=bool(encoding),
            scales_sums=scales_sums,
            e4m3_scales=bool(encoding and encoding.format.has_global_scale),
            prefetch=self.prefetch,
            by_byte=self.by_byte,
        )
