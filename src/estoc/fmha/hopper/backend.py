"""The Hopper kernels from the host: what they take, their tiles, and their launches."""

import math
from dataclasses import replace
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.fmha import schedule, scores, sequences, thirds, views
from estoc.fmha.config import SAVED, BackwardArrays, Config, padded
from estoc.fmha.feeding import host, mapped
from estoc.fmha.hopper import backward, dq, forward
from estoc.fmha.output import Output
from estoc.fmha.portable import backend as portable
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.schedule import Grid
from estoc.runtime.launch import Int, Launch, Pointer

NAME = "hopper"
_CLEARED_FIRST = 1 << 22  # floats, at least


def refusal(problem: Problem, target: Target, backward: bool) -> str | None:
    if not target.has("wgmma"):
        return f"the Hopper kernels need wgmma, which sm_90a has and {target} lacks"
    if problem.q.dtype == torch.float32 and not backward:
        if max(problem.k.shape[3], problem.v.shape[3]) > 128:
            return "three pieces of a float32 head over 128 do not fit in shared memory"
        if problem.page_table or problem.k_lengths or problem.k.broadcast or problem.v.broadcast:
            return "float32 is cut into pieces beforehand, which would copy a whole cache or a broadcast"
        if math.prod(problem.k.shape[:3]) > 1 << 30:
            return "the pass that cuts float32 into pieces takes at most 2**30 rows"
        problem = thirds.as_pieces(problem)
    if problem.q.dtype not in (torch.float16, torch.bfloat16):
        return f"this Hopper kernel does not multiply {problem.q.dtype}"
    size, most = max(problem.k.shape[3], problem.v.shape[3]), 256 if backward else 512
    if size > most:
        return (
            f"the Hopper {'backward' if backward else 'forward'} kernel takes heads up to {most}, not {size}"
        )
    if backward and problem.shared_keys:
        return "the Hopper backward kernel does not sum over sequences that may share keys"
    return host.refusal(problem) or portable.refusal(problem, target, backward)


def _staged_bias_bytes(problem: Problem) -> int:
    """For each score, or 0 if TMA cannot bring the bias: a tile must start on 16 bytes."""
    bias = problem.bias
    staged = bias and bias.mappable and bias.strides[1] and not problem.k_starts
    return bias.dtype.itemsize if bias and staged else 0


def forward_configs(problem: Problem, target: Target) -> list[Config]:
    """With narrow heads the softmax takes longer than the products, and a third consumer fills the gaps."""
    two = _forward_config(problem, target)
    if two.k_width + two.v_width > 128 or two.q_held < two.pieces:
        return [two]
    more = 64 * 2 * (two.q_stages * two.k_width + two.out_width)
    three = replace(
        two, tile_m=192, q_held=0, registers=160, share=0.65, shared_bytes=two.shared_bytes + more
    )
    return [replace(two, share=0.48), three]


def _forward_config(problem: Problem, target: Target) -> Config:
    k_width, v_width = padded(problem.k.shape[3], 64), min(256, padded(problem.v.shape[3], 64))
    tile_m, bias = 128, _staged_bias_bytes(problem)
    pieces = 3 if problem.q.dtype == torch.float32 else 1
    # Registers must hold the sums, two blocks of scores, and a bias that threads fetch themselves.
    narrow = v_width == 256 or (problem.bias and not bias and problem.bias.strides[1])
    most_n = 64 if narrow or (problem.page_table and problem.k.shape[1] % 128) else 128
    held = int(k_width <= 128 and v_width <= 128 and not problem.has_extras)
    stages = 4 if k_width + v_width == 128 and not bias and pieces == 1 else 2
    if pieces > 1:
        most_n = 64 if v_width == 64 else 32

    def config(tile_n: int, q_stages: int, bias: int) -> Config:
        stage = tile_n * (2 * pieces * (k_width + v_width) + tile_m * bias)
        needed = q_stages * tile_m * k_width * 2 * pieces + stages * stage + host.BOOKKEEPING_BYTES
        parts = -(-problem.v.shape[3] // v_width)
        return Config(
            NAME,
            tile_m,
            tile_n,
            k_width,
            v_width,
            stages,
            needed,
            share=0.7,
            parts=parts,
            staged_bias=bias > 0,
            q_stages=q_stages,
            q_held=held,
            pieces=pieces,
            registers=240 if pieces > 1 or problem.has_extras else 232,
        )

    menu = (
        config(tile_n, q_stages, staged)
        for staged in (bias, 0)
        for tile_n in (128, 64, 32)
        for q_stages in ((1,) if held == pieces and k_width > 64 else (2, 1))
        if tile_n <= most_n
    )
    best = next(each for each in menu if each.shared_bytes <= target.chip.shared_bytes)
    # What room is left stages the output, so that consumers need not wait for their stores.
    room = (target.chip.shared_bytes - best.shared_bytes) // (2 * tile_m)
    mappable = host.stages_output(problem)
    width = next((cols for cols in (v_width, v_width // 2) if mappable and 64 <= cols <= room), 0)
    return replace(best, out_width=width, shared_bytes=best.shared_bytes + 2 * tile_m * width)


def backward_config(problem: Problem, target: Target, with_dq: bool) -> Config:
    wide = max(problem.k.shape[3], problem.v.shape[3]) > 128
    k_width, v_width = (padded(array.shape[3], 128 if wide else 64) for array in (problem.k, problem.v))
    tile_m, tile_n = (
        128 if max(k_width, v_width) == 64 and not problem.has_extras else 64,
        64 if wide else 128,
    )
    line, lag = 2 * (k_width + v_width), int(with_dq and not wide and tile_m == 64)

    def config(stages: int, exchanges: int, bias: int) -> Config:
        exchange = tile_m * tile_n * (4 if wide else 2 * with_dq)
        needed = tile_n * line + stages * tile_m * (line + tile_n * bias + 8) + exchanges * exchange
        needed += host.BOOKKEEPING_BYTES
        return Config(
            NAME,
            tile_m,
            tile_n,
            k_width,
            v_width,
            stages,
            needed,
            staged_bias=bias > 0,
            exchanges=exchanges,
            lag=lag,
        )

    # A consumer's half of a bias tile must not cut through a swizzle of 128 bytes.
    bias = _staged_bias_bytes(problem)
    menu = (
        config(*depths, staged) for staged in (bias * (bias > 1), 0) for depths in ((3, 3), (2, 3), (2, 2))
    )
    return next(each for each in menu if each.shared_bytes <= target.chip.shared_bytes)


def forward_launch(config: Config, grid: Grid, out: Array, output: Output, machine: Machine) -> Launch:
    inputs = forward.Inputs(
        *host.forward_inputs(grid.problem, config, out, 64), config.q_held, config.registers
    )
    return host.launch(
        forward.hopper_attention_forward,
        (inputs, output),
        config,
        grid,
        machine,
        168 if config.tile_m == 128 else 128,
    )


def _query_grid(problem: Problem, config: Config) -> Grid:
    return Grid(problem, False, config.tile_m, parts=2)


def _places(problem: Problem, config: Config) -> tuple[int, int, int]:
    """How many tiles of dq are summed, how many of those the main kernel clears, and the floats in each."""
    heads, tiles = problem.q.shape[0] * problem.heads, _query_grid(problem, config).tiles
    floats = config.tile_m * config.k_width
    early = max(heads // 8, -(-_CLEARED_FIRST // (tiles * floats)))
    return heads * tiles, max(0, heads - early) * tiles, floats


def dq_sums(problem: Problem, config: Config) -> int:
    """How many float32 the backward kernel needs. Two counters follow the sums."""
    places, _, floats = _places(problem, config)
    return places * floats + 16


def cleared_first(problem: Problem, config: Config) -> range:
    """Those that must be zero before it starts."""
    _, late, floats = _places(problem, config)
    return range(late * floats, dq_sums(problem, config))


def backward_launches(
    config: Config, problem: Problem, arrays: BackwardArrays, machine: Machine, with_dq: bool
) -> list[Launch]:
    inputs = backward.Inputs(
        **host.maps(problem, config, config.tile_m),
        grad=mapped.argument(arrays.grad, config.tile_m, config.v_width, bool(problem.q_starts)),
        saved=SAVED,
        counter=host.COUNTER,
        staged_bias=config.staged_bias,
        stages=config.stages,
        exchanges=config.exchanges,
        wide=config.tile_n == 64,
        with_dq=with_dq,
        lag=config.lag,
    )
    queries = _query_grid(problem, config)
    cols = config.tile_m * config.k_width // 128
    places, late, _ = _places(problem, config)
    sizes = Int(queries.tiles), Int(places), Int(late)
    sums = dq.QuerySums(Pointer(Slot.dq_sums, torch.float32), *sizes, config.tile_m, cols)
    args: tuple[Any, ...] = (inputs, portable.key_gradients(problem, arrays), sums)
    launches = [
        host.launch(
            backward.hopper_attention_backward, args, config, Grid(problem, True, config.tile_n), machine, 168
        )
    ]
    if with_dq:
        args = (sums, views.argument(arrays.dq), scores.argument(problem).scale, sequences.argument(problem))
        args += (schedule.argument(queries, machine),)
        launches.append(Launch(dq.attention_round_dq, args, machine.target, queries.tickets, dependent=True))
    return launches
