"""2:4 products on Hopper, from the host: tiles, rules, feeds and their price."""

from dataclasses import replace
from typing import Any

from estoc.arch import Machine
from estoc.device.sparse_wgmma import Tile
from estoc.gemm import mapped, transpose
from estoc.gemm.config import Config
from estoc.gemm.hopper import backend, estimate, geometry
from estoc.gemm.hopper.ring import Feed
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.sparse import hopper_step, operands

# Rows of the weight, rows of x, and the bytes of x's lines in one step.
_LARGE = ((256, 192, 128), (128, 256, 128), (256, 128, 128), (128, 128, 256))
_LARGE_PROMOTED = ((128, 192, 128), (128, 128, 256))
_SMALL = ((64, 128, 256), (64, 96, 128), (128, 64, 256), (64, 64, 256), (64, 32, 256), (64, 16, 256))
_DEEP = ((64, 32, 512), (64, 16, 512))  # longer runs from memory, for a weight that takes long to read
_DEEP_FROM = 60_000_000  # bytes
_PROMOTION = 256  # of K: as many terms as a dense FP8 product leaves in the tensor cores


def _promotes(problem: Problem) -> bool:
    return problem.a.dtype.itemsize == 1 and problem.a.dtype.is_floating_point and not problem.fast_accum


class HopperSparse(backend.Hopper):
    kinds: tuple[Kind, ...] = ("sparse",)

    def format_refusal(self, problem: Problem) -> str | None:
        return operands.tensor_core_rule(problem)

    def reading(self, problem: Problem) -> Reading:
        return transpose.reading(problem)

    def tiles(self, problem: Problem) -> tuple[backend.Entry, ...]:
        shapes = (_LARGE_PROMOTED if _promotes(problem) else _LARGE) + _SMALL
        size = problem.a.dtype.itemsize
        if size > 1 and problem.bytes_of(problem.b) >= _DEEP_FROM:
            shapes = shapes[: -len(_DEEP)] + _DEEP
        return tuple(
            ((m, n, line // size), "swap light" if m == 64 and n <= 64 and line < 512 else "swap")
            for m, n, line in shapes
        )

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        (_, n, k), size = config.tile, problem.a.dtype.itemsize
        lines = (128,) if n & (n - 1) else (128, 256) if size == 1 else (128, 256, 512)
        if k * size not in lines:
            depths = " or ".join(str(line // size) for line in lines)
            return f"a sparse {problem.a.dtype} tile {n} wide has a K of {depths}, not {k}"
        if _promotes(problem) and geometry.rows(config) > 64:
            return "sparse FP8 sums are held twice, so without fast_accum a warpgroup takes only 64 rows"
        return operands.frame_rule(config)

    def most_sums(self, problem: Problem) -> int:
        return 64 * 192 if _promotes(problem) else 128 * 192

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        return operands.stage_bytes(config, problem)

    def load(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> Any:
        load = super().load(config, problem, partition, machine)
        m, n, k = config.tile
        depth = k * problem.a.dtype.itemsize / 128
        # Shared memory sets the pace: an MMA reads its 64 kept rows as well as x's.
        return load._replace(mmas=m * (n + 32) * depth / 64**2 * 0.55, narrow_mmas=0)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        load = self.priced_load(config, problem, partition, machine)
        # At the power limit, the SMs that a large cluster strands are not made up for by the clock.
        stranding = 1 + 0.05 * load.long * (config.blocks > 2)
        return stranding * estimate.microseconds(load, estimate.RATES)

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        assert problem.a.metadata
        _, n, k = config.tile
        words = k // (32 if problem.a.dtype.itemsize == 4 else 64)
        metadata = mapped.argument(problem, problem.a.metadata, (geometry.rows(config), words))
        metadata = metadata._replace(tma=replace(metadata.tma, form="plain"))
        # One instruction reads all of x's rows, so they lie end to end.
        lines = min(geometry.widths(n))
        dense = mapped.argument(problem, problem.b, (lines, k), parts=config.cluster[0])
        a = (*backend.a_feeds(config, problem, problem.a, k // 2), Feed(metadata, 0, words))
        return a, (Feed(dense, 0, k, n // lines),)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        _, n, k = config.tile
        types = map(operands.element, (problem.a, problem.b))
        tile = Tile(*types, geometry.rows(config), n, k * problem.a.dtype.itemsize)  # type: ignore[call-arg]
        if _promotes(problem):
            return hopper_step.multiply_promoting, hopper_step.Format(tile, _PROMOTION // k)
        return hopper_step.multiply, hopper_step.Format(tile, 0)
