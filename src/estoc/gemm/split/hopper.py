"""Split float32 on Hopper. A pass cuts the smaller operand; the kernel cuts the other in registers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.arch import Machine
from estoc.device import tiles
from estoc.gemm import align, scheduler
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.hopper import backend, estimate
from estoc.gemm.hopper import ring as rings
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.split import cut, pieces, repair

_TILES = ((128, 128, 32), (128, 64, 32), (128, 32, 32), (128, 16, 32), (64, 32, 32))
_PARKING = gl.constexpr(512)  # of K


class Format(NamedTuple):
    repair: repair.Repair
    products: Any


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
        products = pieces.products(problem.precision, config.swap)
        return multiply, Format(repair.argument(problem, config.tile[2]), products)


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    work: scheduler.Work,
    first: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """The tensor cores truncate their sums, so they hold only one step's, and registers hold the total."""
    half: gl.constexpr = mainloop.cols // 2
    layout: gl.constexpr = tiles.wgmma_sums(half)
    part = rings.zeros(mainloop)[0]
    left, right = tiles.column_chunks(part, half, layout)
    parked = left.to(gl.int32)
    for k in range(work.k_begin, work.k_end):
        step = first + (k - work.k_begin)
        stage = rings.wait(ring, step)
        values = rings.a_tile(mainloop, ring, 0, stage, consumer).load(tiles.wgmma_operand(mainloop.cols))
        a = pieces.split(values, len(mainloop.b))
        issued = hopper.warpgroup_mma_init(part)
        for index in gl.static_range(len(mainloop.format.products)):
            b = rings.b_tile(mainloop, ring, mainloop.format.products[index][1], stage)
            issued = hopper.warpgroup_mma(
                a[mainloop.format.products[index][0]], b, issued, use_acc=index > 0, is_async=True
            )
        part = hopper.warpgroup_mma_wait(0, (issued,) + a)[0]
        rings.release(mainloop, ring, step)
        parts = tiles.column_chunks(part, half, layout)
        left, right = left + parts[0], right + parts[1]
        if (k + 1) & (_PARKING // mainloop.tile_k - 1) == 0:
            left, right, parked = _park(left, right, parked)
    high = _unpark(parked)
    total = tiles.side_by_side((left + high[0], right + high[1]), tiles.wgmma_sums(mainloop.cols))
    chunks = tiles.column_chunks(total, chunk_cols, tiles.wgmma_sums(chunk_cols))
    rows, cols = tiles.indices(mainloop.rows, chunk_cols, tiles.wgmma_sums(chunk_cols))
    return repair.finish(mainloop.format.repair, work, chunks, rows, cols)


@gluon.jit
def _park(left: gl.tensor, right: gl.tensor, parked: gl.tensor) -> gl.tuple:
    """Move the leading 8 bits of two totals into one register.

    What stays is small, so adding to it rounds little, however long K is. Carrying the remainder of each
    step, as `pieces.promote` does, costs a fifth of the speed here.
    """
    old = _unpark(parked)
    upper = (left + old[0]).to(gl.uint32, bitcast=True) & 0xFFFF0000
    parked = (upper | ((right + old[1]).to(gl.uint32, bitcast=True) >> 16)).to(gl.int32)
    new = _unpark(parked)
    return old[0] - new[0] + left, old[1] - new[1] + right, parked


@gluon.jit
def _unpark(parked: gl.tensor) -> gl.tuple:
    return (parked & -0x10000).to(gl.float32, bitcast=True), (parked << 16).to(gl.float32, bitcast=True)
