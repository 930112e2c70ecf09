"""The Hopper kernels from the host: what they take, their tiles, and their launches."""

import math
from dataclasses import replace
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.fmha import schedule, scores, sequences, views
from estoc.fmha.config import SAVED, BackwardArrays, Config, padded
from estoc.fmha.hopper import backward, forward, mapped
from estoc.fmha.output import Output
from estoc.fmha.portable import backend as portable
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.schedule import Grid
from estoc.runtime.launch import Int, Launch, Pointer

NAME = "hopper"
_BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes to the roles
_COUNTER = Pointer(Slot.counters, torch.int32)


def refusal(problem: Problem, target: Target, backward: bool) -> str | None:
    if not target.has("wgmma"):
        return f"the Hopper kernels need wgmma, which sm_90a has and {target} lacks"
    if problem.q.dtype not in (torch.float16, torch.bfloat16):
        return f"the Hopper kernels multiply float16 and bfloat16, not {problem.q.dtype}"
    size, most = max(problem.k.shape[3], problem.v.shape[3]), 256 if backward else 512
    if size > most:
        return (
            f"the Hopper {'backward' if backward else 'forward'} kernel takes heads up to {most}, not {size}"
        )
    for name, array in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if not array.mappable:
            return f"TMA needs distinct, contiguous rows that start on 16 bytes, and those of {name} are not"
    ragged = [problem.q] if problem.q_starts else []
    ragged += [problem.k, problem.v] if problem.k_starts or problem.k_lengths else []
    if not all(map(mapped.can_be_ragged, ragged)):
        return "TMA can clip at a sequence's end only if batch entries lie a whole number of rows apart"
    if backward and problem.shared_keys:
        return "the Hopper backward kernel does not sum over sequences that may share keys"
    if problem.page_table and (problem.k_starts or problem.k.shape[1] % 64):
        return "the Hopper kernels read pages of a multiple of 64 rows, from their first row"
    return portable.refusal(problem, target, backward)


def _staged_bias_bytes(problem: Problem) -> int:
    """For each score, or 0 if TMA cannot bring the bias: a tile must start on 16 bytes."""
    bias = problem.bias
    staged = bias and bias.mappable and bias.strides[1] and not problem.k_starts
    return bias.dtype.itemsize if bias and staged else 0


def forward_config(problem: Problem, target: Target) -> Config:
    k_width, v_width = padded(problem.k.shape[3], 64), min(256, padded(problem.v.shape[3], 64))
    tile_m, bias = 128, _staged_bias_bytes(problem)
    extras = bool(problem.bias or problem.settings.softcap or problem.settings.dropout)
    # Registers must hold the sums, two blocks of scores, and a bias that threads fetch themselves.
    narrow = v_width == 256 or (problem.bias and not bias and problem.bias.strides[1])
    most_n = 64 if narrow or (problem.page_table and problem.k.shape[1] % 128) else 128
    in_registers = k_width <= 128 and v_width <= 128 and not extras
    stages = 4 if k_width + v_width == 128 and not bias else 2

    def config(tile_n: int, q_stages: int, bias: int) -> Config:
        stage = tile_n * (2 * (k_width + v_width) + tile_m * bias)
        needed = q_stages * tile_m * k_width * 2 + stages * stage + _BOOKKEEPING_BYTES
        parts = -(-problem.v.shape[3] // v_width)
        return Config(
            NAME,
            tile_m,
            tile_n,
            k_width,
            v_width,
            stages,
            needed,
            parts=parts,
            staged_bias=bias > 0,
            q_stages=q_stages,
            q_in_registers=in_registers,
        )

    menu = (
        config(tile_n, q_stages, staged)
        for staged in (bias, 0)
        for tile_n in (128, 64, 32)
        for q_stages in ((1,) if in_registers else (2, 1))
        if tile_n <= most_n
    )
    best = next(each for each in menu if each.shared_bytes <= target.chip.shared_bytes)
    # What room is left stages the output, so that consumers need not wait for their stores.
    room = (target.chip.shared_bytes - best.shared_bytes) // (2 * tile_m)
    mappable = problem.settings.out_dtype in (None, problem.q.dtype) and problem.v.shape[3] % 8 == 0
    width = next((cols for cols in (v_width, v_width // 2) if mappable and 64 <= cols <= room), 0)
    return replace(best, out_width=width, shared_bytes=best.shared_bytes + 2 * tile_m * width)


def backward_config(problem: Problem, target: Target, with_dq: bool) -> Config:
    wide = max(problem.k.shape[3], problem.v.shape[3]) > 128
    k_width, v_width = (padded(array.shape[3], 128 if wide else 64) for array in (problem.k, problem.v))
    extras = bool(problem.bias or problem.settings.softcap or problem.settings.dropout)
    # A 64 x 64 tile of dq cannot be halved, so narrow heads take 128 queries, or else are padded.
    tile_m, tile_n = 128 if max(k_width, v_width) == 64 and not extras else 64, 64 if wide else 128
    k_width = max(k_width, 128) if tile_m == 64 and with_dq else k_width
    line, lag = 2 * (k_width + v_width), int(with_dq and not wide and tile_m == 64)

    def config(stages: int, exchanges: int, bias: int) -> Config:
        exchange = tile_m * tile_n * (4 if wide else 2 * with_dq)
        needed = tile_n * line + stages * tile_m * (line + tile_n * bias + 8) + exchanges * exchange
        needed += _BOOKKEEPING_BYTES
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


def _maps(problem: Problem, config: Config, q_rows: int) -> dict[str, Any]:
    ragged_queries, ragged_keys = bool(problem.q_starts), bool(problem.k_starts or problem.k_lengths)
    bias = problem.bias if config.staged_bias else None
    return {
        "q": mapped.argument(problem.q, q_rows, config.k_width, ragged_queries),
        "k": mapped.argument(problem.k, config.tile_n, config.k_width, ragged_keys),
        "v": mapped.argument(problem.v, config.tile_n, config.v_width, ragged_keys),
        "bias": mapped.argument(bias, q_rows, config.tile_n, ragged_queries) if bias else False,
    }


def _scoring(problem: Problem, config: Config) -> scores.Scoring:
    scoring = scores.argument(problem)
    return scoring._replace(bias=False) if config.staged_bias else scoring


def _launch(kernel: Any, args: tuple[Any, ...], config: Config, grid: Grid, machine: Machine) -> Launch:
    problem = grid.problem
    shared = (_scoring(problem, config), sequences.argument(problem), schedule.argument(grid, machine))
    blocks = min(machine.sms, grid.tickets)
    return Launch(kernel, (*args, *shared), machine.target, blocks, registers=168, dependent=True)


def forward_launch(config: Config, grid: Grid, out: Array, output: Output, machine: Machine) -> Launch:
    ragged = bool(grid.problem.q_starts)
    inputs = forward.Inputs(
        **_maps(grid.problem, config, 64),
        out=mapped.argument(out, 64, config.out_width, ragged) if config.out_width else False,
        counter=_COUNTER,
        staged_out=config.out_width > 0,
        staged_bias=config.staged_bias,
        stages=config.stages,
        q_stages=config.q_stages,
        q_in_registers=config.q_in_registers,
    )
    return _launch(forward.hopper_attention_forward, (inputs, output), config, grid, machine)


def _query_grid(problem: Problem, config: Config) -> Grid:
    return Grid(problem, False, config.tile_m, parts=2)


def dq_sums(problem: Problem, config: Config) -> int:
    """How many float32 zeros the backward kernel needs."""
    tiles = _query_grid(problem, config).tiles
    return math.prod((problem.q.shape[0], problem.heads, tiles, config.tile_m, config.k_width))


def backward_launches(
    config: Config, problem: Problem, arrays: BackwardArrays, machine: Machine, with_dq: bool
) -> list[Launch]:
    inputs = backward.Inputs(
        **_maps(problem, config, config.tile_m),
        grad=mapped.argument(arrays.grad, config.tile_m, config.v_width, bool(problem.q_starts)),
        saved=SAVED,
        counter=_COUNTER,
        staged_bias=config.staged_bias,
        stages=config.stages,
        exchanges=config.exchanges,
        wide=config.tile_n == 64,
        with_dq=with_dq,
        lag=config.lag,
    )
    queries = _query_grid(problem, config)
    cols = config.tile_m * config.k_width // 128
    sums = backward.QuerySums(Pointer(Slot.dq_sums, torch.float32), Int(queries.tiles), config.tile_m, cols)
    args: tuple[Any, ...] = (inputs, portable.key_gradients(problem, arrays), sums)
    launches = [
        _launch(backward.hopper_attention_backward, args, config, Grid(problem, True, config.tile_n), machine)
    ]
    if with_dq:
        args = (sums, views.argument(arrays.dq), scores.argument(problem).scale, sequences.argument(problem))
        args += (schedule.argument(queries, machine),)
        launches.append(
            Launch(backward.attention_round_dq, args, machine.target, queries.tickets, dependent=True)
        )
    return launches
