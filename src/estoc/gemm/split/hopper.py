"""Split float32 on Hopper, from the host. A pass cuts the smaller operand, and the kernel the other."""

from typing import Any

from estoc.arch import Machine
from estoc.gemm import align
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.hopper import backend, estimate
from estoc.gemm.hopper import ring as rings
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.split import cut, format, hopper_step, pieces

_TILES = ((128, 128, 32), (128, 64, 32), (128, 32, 32), (128, 16, 32), (64, 32, 32))


class HopperSplit(backend.Hopper):
    kinds: tuple[Kind, ...] = ("fp32",)

    def format_refusal(self, problem: Problem) -> str | None:
        return pieces.refusal(problem, "the Hopper kernels")

    def reading(self, problem: Problem) -> Reading:
        swap = (
            problem.bytes_of(problem.a) < problem.bytes_of(problem.b)
            if problem.swap is None
            else problem.swap
        )
        side = 0 if swap else 1
        copied = align.reading(problem, lambda operand: operand.slot == side or operand.mappable)
        return copied.then(cut.reading(copied.problem, (side,)))

    def tiles(self, problem: Problem) -> tuple[backend.Entry, ...]:
        return tuple((tile, "swap" if problem.a.pieces else "") for tile in _TILES)

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("cooperative",)

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        m, n, k = config.tile
        if m not in (64, 128) or n not in (16, 32, 64, 128) or k not in (32, 64):
            sides = "an M of 64 or 128, an N of 16, 32, 64 or 128 and a K of 32 or 64"
            return f"a split float32 tile has {sides}, not {config.tile}"
        return None if problem.b.pieces else "the operand that is cut into pieces lies along tile N"

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        m, n, k = config.tile
        return (4 * m + 2 * pieces.count(problem.precision) * n) * k

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """Measured: cutting a step's operand and multiplying hardly overlap, whatever the clock does."""
        load, (m, n, k) = estimate.load_of(config, problem, partition, machine), config.tile
        products = len(pieces.products(problem.precision))
        step = k / 32 * (0.17 + m / 64 * (0.08 + 0.00052 * products * n))
        load = load._replace(mmas=step / estimate.RATES.mma, narrow_mmas=0, heavy=True)
        return estimate.microseconds(load, estimate.RATES._replace(throttle=0))

    def feeds(
        self, config: Config, problem: Problem
    ) -> tuple[tuple[rings.Feed, ...], tuple[rings.Feed, ...]]:
        k = config.tile[2]
        b = tuple(feed for piece in problem.b.pieces for feed in backend.b_feeds(config, problem, piece, k))
        return backend.a_feeds(config, problem, problem.a, k), b

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        return hopper_step.multiply, format.argument(config, problem)
