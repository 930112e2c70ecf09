"""The operand formats of the Blackwell kernel, from the host."""

from dataclasses import replace

import torch
from triton.experimental.gluon import language as gl

from estoc.arch import Target
from estoc.formats.catalog import E8M0
from estoc.gemm import align, transpose, widen
from estoc.gemm.blackwell import atoms, geometry, scaled, split
from estoc.gemm.blackwell.backend import Blackwell, a_feed, b_feed, feed
from estoc.gemm.blackwell.ring import Feed, Step
from estoc.gemm.config import Config
from estoc.gemm.problem import Kind, Matrix, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.split import cut, pieces
from estoc.gemm.split import format as formats

_PADDED_DEPTH = 128  # TMA spreads FP4 codes out for a mix with FP8 only in whole runs of so many
_PADDED_ALIGNMENT = 32


class Tf32(Blackwell):
    kinds: tuple[Kind, ...] = ("fp32",)

    def operands_rule(self, problem: Problem, target: Target) -> str | None:
        if problem.precision != "tf32":
            return pieces.refusal(problem, "the Blackwell kernels") or "pieces have a mainloop of their own"
        return None

    def reading(self, problem: Problem) -> Reading:
        return transpose.reading(problem)


class Split(Blackwell):
    """float32 in bfloat16 pieces. Tensor cores truncate their sums, so those hold only a short run of K."""

    kinds: tuple[Kind, ...] = ("fp32",)
    widest_chunk = 16  # the repair needs several registers for each column of a chunk

    def operands_rule(self, problem: Problem, target: Target) -> str | None:
        return pieces.refusal(problem, "the Blackwell kernels")

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        if config.tile[1] > 128 or config.tile[2] not in (32, 64):
            return f"registers hold the sums, so tile N is at most 128 and K is 32 or 64, not {config.tile}"
        return super().tile_rule(config, replace(problem, b=problem.b.pieces[0]))

    def reading(self, problem: Problem) -> Reading:
        return cut.reading(problem)

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        return config.stage_bytes(problem) // 2 * pieces.count(problem.precision)

    def passes(self, problem: Problem) -> float:
        return len(pieces.products(problem.precision))

    def sum_buffers(self, config: Config) -> int:
        return 4  # the MMAs get further ahead while a tile is written

    def strip_cols(self, config: Config, problem: Problem) -> int:
        return min(config.tile[1], 32)

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        a = tuple(a_feed(config, problem, piece) for piece in problem.a.pieces)
        return a, tuple(b_feed(config, problem, piece) for piece in problem.b.pieces)

    def step(self, config: Config, problem: Problem) -> Step:
        format = formats.argument(config, problem)
        # Half as many products would leave the adding no time, and they have fewer bits to lose.
        return Step(format, split.multiply, amend=split.amend, promotes=2 if len(format.products) < 6 else 1)


class Narrow(Blackwell):
    """FP8 and INT8. Unlike Hopper's, these tensor cores transpose them, and sum FP8 without promotion."""

    kinds: tuple[Kind, ...] = ("narrow",)

    def operands_rule(self, problem: Problem, target: Target) -> str | None:
        a, b = problem.a, problem.b
        if a.encoding or b.encoding:
            return _scales_rule(problem) or "block scales have a mainloop of their own"
        if a.dtype == b.dtype == torch.int8:
            return None if target.has("tcgen05_int8") else f"the tcgen05 of {target} has no INT8"
        if not a.dtype.is_floating_point or not b.dtype.is_floating_point:
            return f"these tensor cores take two FP8 or two int8 operands, not {a.type_name} by {b.type_name}"
        return None


class Scaled(Blackwell):
    """MX formats in any mix, and NVFP4."""

    kinds: tuple[Kind, ...] = ("narrow",)

    def operands_rule(self, problem: Problem, target: Target) -> str | None:
        return _scales_rule(problem)

    def tiles(self, problem: Problem) -> list[Config]:
        k = 256 if _bits(problem.a) == _bits(problem.b) == 4 else 128
        pairs = [Config(self.name, (256, n, k), 2, "two_sm", cluster=(2, 1)) for n in (256, 128)]
        return [*pairs, Config(self.name, (128, 128, k), 2, "one_sm")]

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        if not set(config.tile[1:]) <= {128, 256}:
            return f"scales come for 128 rows at a time, so tile N and K are 128 or 256, not {config.tile}"
        return None

    def reading(self, problem: Problem) -> Reading:
        result = Reading(problem)
        # Widening one side can leave the other in a mix, whose rules are stricter.
        for side in (0, 1, 0):
            a, b = result.problem.a, result.problem.b
            if _must_widen(*((b, a) if side else (a, b))):
                result = result.then(widen.reading(result.problem, side, torch.float8_e4m3fn))
        result = result.then(align.reading(result.problem, lambda operand: operand.mappable))
        return result.then(atoms.reading(result.problem))

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        m, n, k = config.tile
        codes = max(side.line_bytes(k) for side in (problem.a, problem.b)) * (m + n) // config.sms
        return codes + _scale_bytes(config, problem)

    def sum_buffers(self, config: Config) -> int:
        return 1 if config.tile[1] == 256 else 2  # the scales need room too

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        shared_bytes -= 256  # Triton passes the address of each stage's scales to the roles
        # Each quarter of the lanes has a copy of the scales, so a column holds 128 of them.
        spare = geometry.COLUMNS - self.sum_buffers(config) * config.tile[1]
        return min(
            super().most_stages(config, problem, shared_bytes), spare * 128 // _scale_bytes(config, problem)
        )

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        def scales(operand: Matrix, rows: int, spread: list[list[int]]) -> Feed:
            words = _scales_in_step(config, problem) // atoms.SCALES.value * atoms.WORDS.value
            tile = (rows // atoms.ROWS.value, words)
            found = feed(problem, atoms.encoding(operand).scales, tile, spread, form="plain")
            return found._replace(rows=atoms.ROWS.value)

        a, b = problem.a, problem.b
        a_form, b_form = (
            "padded_fp4" if _bits(one) < _bits(other) else "swizzled" for one, other in ((a, b), (b, a))
        )
        # Each SM of a pair has half of B, but needs the scales of both halves.
        a_scales = scales(a, geometry.LANES.value, geometry.a_spread(*config.cluster))
        b_scales = scales(b, config.tile[1], geometry.b_spread(*config.cluster, sms=1))
        return (
            (a_feed(config, problem, a, form=a_form), a_scales),
            (b_feed(config, problem, b, form=b_form), b_scales),
        )

    def step(self, config: Config, problem: Problem) -> Step:
        dtype = gl.uint8 if atoms.encoding(problem.a).format.scale_dtype == E8M0 else gl.float8e4nv
        return Step(scaled.Scales(_scales_in_step(config, problem), dtype), scaled.multiply, scaled.allocate)


def _scales_rule(problem: Problem) -> str | None:
    a, b = problem.a, problem.b
    types = {side.encoding and side.encoding.format.scale_dtype for side in (a, b)}
    if types not in ({E8M0}, {torch.float8_e4m3fn}):
        return f"block-scaled MMAs take two MX or two NVFP4 operands, not {a.type_name} and {b.type_name}"
    if types != {E8M0} and not (_in_whole_bytes(a) and _in_whole_bytes(b)):
        return "block-scaled MMAs take NVFP4 codes that are contiguous in K, and an even K"
    return None


def _bits(operand: Matrix) -> int:
    return operand.line_bytes(8)


def _in_whole_bytes(operand: Matrix) -> bool:
    """The other half of a row's last byte could hold anything."""
    return operand.fast_axis == 1 and operand.depth % 2 == 0


def _must_widen(operand: Matrix, other: Matrix) -> bool:
    if _bits(operand) != 4:
        return _bits(operand) == 6  # Gluon has no FP6
    if _bits(other) == 4:
        return not _in_whole_bytes(operand)
    # FP4 codes count as aligned only if they start on 32 bytes.
    steps = (operand.strides[0], *operand.batch_strides)
    aligned = operand.mappable and not any(step % _PADDED_ALIGNMENT for step in steps)
    return not (aligned and operand.fast_axis == 1 and operand.depth % _PADDED_DEPTH == 0)


def _scales_in_step(config: Config, problem: Problem) -> int:
    return config.tile[2] // atoms.encoding(problem.a).format.block[1]


def _scale_bytes(config: Config, problem: Problem) -> int:
    return (geometry.LANES.value + config.tile[1]) * _scales_in_step(config, problem)


MAINLOOPS = (Blackwell(), Tf32(), Split(), Narrow(), Scaled())
