"""Which problems the multistage kernels take, and tiles that fit a chip's registers and shared memory."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

from estoc.arch import Target
from estoc.fmha.config import Config
from estoc.fmha.problem import Problem
from estoc.fmha.schedule import Grid

WIDEST = 256
SHORT = 512  # lengths up to which whole tiles can be a poor fit
_ROWS = 16  # of one MMA
_MOST_LIVE = 224  # registers of tiles that leave enough for addresses and operands in flight
_ENOUGH_WARPS = 8  # on an SM, for one's softmax to hide behind another's products
_RESERVED_BYTES = 1024  # of shared memory, for each block
_ROW_BYTES = 512  # through which each row's delta and log-sum-exp change hands
_TALL_WAVES = 4  # tiles of 128 rows for each SM, from which they are worth having
_WASTE = 1.6  # in tiles of several warps, from which those of one warp are faster

# Rows that stay, rows that stream past, warps, and how many of the tiles that stay are held in registers.
_Shape = tuple[int, int, int, int]
# From a shape but its warps: the registers for 16 rows, and the bytes of shared memory.
_Needs = Callable[[int, int, int], tuple[int, int]]


def takes(problem: Problem) -> bool:
    return all(
        each.dtype.itemsize == 2 and each.vectorised and each.shape[3] % 8 == 0 and each.shape[3] <= WIDEST
        for each in (problem.q, problem.k, problem.v)
    )


def _widths(problem: Problem) -> tuple[int, int]:
    return -(-problem.k.shape[3] // 32) * 32, -(-problem.v.shape[3] // 32) * 32


def work(problem: Problem, tile_m: int, tile_n: int) -> int:
    """The scores in one head's tiles, those past the sequence's end included."""
    queries, keys = problem.typical_lengths
    return -(-queries // tile_m) * tile_m * -(-keys // tile_n) * tile_n


def is_short(problem: Problem) -> bool:
    """The lengths of packed sequences are a guess, and one long one among them would suffer."""
    return max(problem.typical_lengths) <= (SHORT // 4 if problem.q_starts or problem.k_starts else SHORT)


def _choose(
    problem: Problem, target: Target, menu: list[_Shape], needs: _Needs, over_keys: bool = False
) -> Config:
    """The first shape that fits and keeps an SM busy, or the nearest."""
    k_width, v_width = _widths(problem)
    piece = 32 if k_width % 64 or v_width % 64 else 64
    merits = {}
    for stays, streams, warps, held in menu:
        live, needed = needs(stays, streams, held)
        live = (live + streams // 2 * problem.has_extras) * stays // (_ROWS * warps)
        needed += _ROW_BYTES
        registers = next((each for each in (96, 128, 168) if live + 40 <= each), 255)
        room = (target.chip.shared_bytes + _RESERVED_BYTES) // (needed + _RESERVED_BYTES)
        resident = min(room, 2048 // registers // warps)
        tile = (streams, stays) if over_keys else (stays, streams)
        config = Config("portable", *tile, k_width, v_width, 2, needed, warps=warps, resident=resident)
        if resident:
            merit = -max(live, _MOST_LIVE), min(_ENOUGH_WARPS, resident * warps)
            merits[replace(config, piece=piece, held=held, registers=registers)] = merit
    return max(merits, key=merits.__getitem__)


def forward_config(problem: Problem, target: Target) -> Config:
    k_width, v_width = _widths(problem)

    def needs(stays: int, streams: int, held: int) -> tuple[int, int]:
        live = v_width // 2 + held * k_width // 4 + streams // 2 + 16
        return live, 2 * (stays * k_width + streams * (k_width + v_width))

    # With 32 rows to a warp, each operand from shared memory serves two MMAs. Narrow heads do not gain.
    menu = [(64, 128, 4, 1) if k_width + v_width <= 128 else (128, 64, 4, 0)]
    menu += [
        (_ROWS * warps, streams, warps, held) for streams, warps, held in product((64, 32), (4, 8), (1, 0))
    ]
    return _choose(problem, target, menu, needs)


def _backward_config(problem: Problem, target: Target, sums: int, over_keys: bool) -> Config:
    """`sums` is the columns of the results."""
    columns = sum(_widths(problem))

    def needs(stays: int, streams: int, held: int) -> tuple[int, int]:
        return sums // 2 + held * columns // 8 + streams, 2 * columns * (stays + 2 * streams)

    # With 32 rows to a warp a step is faster, but there must be blocks enough to share out.
    tall = Grid(problem, over_keys, 128).items >= _TALL_WAVES * target.chip.sms and not is_short(problem)
    menu = [(128, 32, 4, 2), (128, 32, 4, 0)] if tall else []
    depths = ((64, 2), (32, 2), (32, 1), (32, 0))
    menu += [(_ROWS * warps, streams, warps, held) for warps in (4, 8) for streams, held in depths]
    menu.append((64, 16, 4, 0))
    if is_short(problem) and work(problem, 64, 64) > _WASTE * work(problem, _ROWS, _ROWS):
        menu = [(16, 16, 1, 2), (16, 16, 1, 0)]
    return _choose(problem, target, menu, needs, over_keys)


def in_two(problem: Problem) -> bool:
    """Whether dk and dv need a launch each, because a warp's registers cannot hold both."""
    return sum(_widths(problem)) // 2 + 32 > _MOST_LIVE


def dk_dv_config(problem: Problem, target: Target) -> Config:
    widths = _widths(problem)
    return _backward_config(problem, target, max(widths) if in_two(problem) else sum(widths), True)


def dq_config(problem: Problem, target: Target) -> Config:
    return _backward_config(problem, target, _widths(problem)[0], False)
