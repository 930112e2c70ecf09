"""Hopper's mainloop for a quantised weight that is decoded in registers."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
import triton

from estoc.arch import Machine, Target
from estoc.gemm import encoded, gates, transpose, widen
from estoc.gemm.config import Config
from estoc.gemm.hopper import backend, decoded, decoded_estimate, few_rows, geometry, scales, unpack
from estoc.gemm.hopper.backend import Entry
from estoc.gemm.hopper.ring import Feed
from estoc.gemm.partition import Partition
from estoc.gemm.problem import ALIGNMENT, Kind, Matrix, Problem
from estoc.gemm.reading import Reading

# Only operand a can come from registers, so the weight lies along the tile's M.
_MENU = (
    ((128, 256, 64), "swap"),
    ((128, 192, 64), "swap"),
    ((128, 128, 128), "swap"),
    ((128, 96, 128), "swap"),
    ((128, 64, 256), "swap"),
    ((64, 64, 256), "swap"),
    ((64, 32, 256), "swap light"),
)
_FEW_COLUMNS = (8, 16)


def _has_few_rows(config: Config, problem: Problem) -> bool:
    fp4 = encoded.element_of(problem.a).bits == 4
    return fp4 and not _scales_sums(problem) and config.tile[1] in _FEW_COLUMNS and config.tile[2] >= 128


def _fed_scales(config: Config, problem: Problem) -> tuple[Matrix, int] | None:
    """The block scales and a row's words in one step, if TMA can fetch them."""
    encoding = problem.a.encoding
    if not encoding or encoding.format.block[0] > 1:
        return None
    matrix, count = scales.as_words(encoding, config.tile[2])
    fits = matrix.mappable and matrix.fast_axis == 1 and count * matrix.dtype.itemsize >= ALIGNMENT
    return (matrix, count) if fits else None


def _scales_sums(problem: Problem) -> bool:
    """Whether a weight times its block's scale could be rounded, or out of range, in 16 bits."""
    return not widen.holds(problem.a, problem.b.dtype)


def _chunk(config: Config, problem: Problem) -> int:
    """How much of K is decoded at a time: all that registers allow, for long runs of MMAs are fastest."""
    (_, n, k), rows = config.tile, geometry.rows(config)
    if problem.a.encoding and _scales_sums(problem):
        return min(64, problem.a.encoding.format.block[1])
    return min(k, 64 * (256 if k <= 256 and rows * n <= 64 * 64 else 128) // rows)


class WeightOnly(backend.Hopper):
    """It also serves pairs of narrow operands that the tensor cores lack, by widening the first."""

    kinds: tuple[Kind, ...] = ("weight_only", "narrow")
    model = decoded_estimate
    narrow_widths = _FEW_COLUMNS
    clusters = ((1, 1),)  # a step moves too few bytes to gain from multicast

    def format_refusal(self, problem: Problem) -> str | None:
        a, b = problem.a, problem.b
        fits = widen.holds(a, torch.bfloat16) if problem.kind == "narrow" else a.dtype.itemsize == 2
        if not fits or (b.dtype == torch.uint8 and not b.encoding):
            return f"the Hopper kernels do not multiply {a.type_name} by {b.type_name}"
        return None

    def tiles(self, problem: Problem) -> tuple[Entry, ...]:
        # Memory is slow to give less than 256 bytes of a row at a time.
        depth = 512 if encoded.element_of(problem.b).bits == 4 else 256
        return _MENU + tuple(((64, n, depth), "swap light") for n in _FEW_COLUMNS)

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for config in super().menu(problem, target, batch_invariant):
            if not (batch_invariant and _has_few_rows(config, problem.swapped())):  # it sums in another order
                yield config

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        _, n, k = config.tile
        if problem.a.dtype.itemsize != 1:
            return "a quantised weight is decoded as the kernel's first operand, which takes swap=True"
        if n == 8 and problem.out.fast_axis:
            return "a tile 8 wide needs an output of more than one column"
        least = max(64, problem.a.encoding.format.block[1] if problem.a.encoding else 0)
        if k not in (64, 128, 256, 512) or k < least:
            return f"tile K is a power of two from {least} to 512, not {k}"
        if _scales_sums(problem) and geometry.rows(config) * n > 64 * 128:
            return f"registers cannot hold both the sums of a {config.tile} tile and those of one block"
        return None

    def reading(self, problem: Problem) -> Reading:
        result = widen.reading(problem, 0, torch.bfloat16) if problem.kind == "narrow" else Reading(problem)
        return result.then(transpose.reading(result.problem))

    def per_sm(self, config: Config, problem: Problem) -> int:
        """One warpgroup cannot keep an SM decoding, so two light blocks share each."""
        return 2 if geometry.is_light(config, problem) else 1

    def load(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> Any:
        manner = _has_few_rows(config, problem), _scales_sums(problem)
        return decoded_estimate.load_of(config, problem, partition, machine, *manner)

    def alternates(self, config: Config, problem: Problem) -> bool:
        """Left alone, two consumers may decode at the same time, while the tensor cores idle."""
        at_once = _chunk(config, problem) == config.tile[2] and not _has_few_rows(config, problem)
        return geometry.sharers(config) == 2 and at_once

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        (m, n, k), fed = config.tile, _fed_scales(config, problem)
        line = triton.next_power_of_2(problem.a.line_bytes(k)) + (
            fed[1] * fed[0].dtype.itemsize if fed else 0
        )
        return m * line + n * problem.b.line_bytes(k)

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        # A tile of FP6 is a third wider than its step, since Gluon's shapes are powers of two.
        k, depth = config.tile[2], problem.a.line_bytes(config.tile[2])
        codes = replace(problem.a, dtype=torch.uint8)
        a = tuple(
            feed._replace(depth=depth)
            for feed in backend.a_feeds(config, problem, codes, triton.next_power_of_2(depth))
        )
        if fed := _fed_scales(config, problem):
            a += backend.a_feeds(config, problem, *fed)
        b = backend.b_feeds(config, problem, problem.b, k)
        return a, tuple(backend.without_padding(config, feed) for feed in b)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        encoding, scales_sums = problem.a.encoding, _scales_sums(problem)
        return decoded.multiply, decoded.Weight(
            code=unpack.argument(encoded.element_of(problem.a), problem.b.dtype),
            scales=scales.argument(encoding, config.tile[2], gates.argument(problem)) if encoding else False,
            step=few_rows.by_mma if _has_few_rows(config, problem) else decoded.by_wgmma,
            chunk=_chunk(config, problem),
            scaled=bool(encoding),
            fed=bool(_fed_scales(config, problem)),
            scales_sums=scales_sums,
            e4m3_scales=bool(encoding and encoding.format.has_global_scale),
        )
