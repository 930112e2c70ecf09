"""The portable kernels from the host: tiles that fit each target's shared memory, and their launches."""

from collections.abc import Callable
from dataclasses import replace

import torch

from estoc.arch import Machine, Target
from estoc.fmha import schedule, scores, sequences, views
from estoc.fmha.config import SAVED, BackwardArrays, Config, padded
from estoc.fmha.multistage import shapes as multistage
from estoc.fmha.multistage.backward import Ends, multistage_attention_dk_dv, multistage_attention_dq
from estoc.fmha.multistage.forward import multistage_attention_forward
from estoc.fmha.output import Output
from estoc.fmha.portable import backward, forward, tiles
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.schedule import Grid
from estoc.runtime.launch import Int, Launch, Pointer

NAME = "portable"
FEW_QUERIES = 32  # up to here, attention is bound by reading the keys
_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_WIDEST_BYTES = 512  # of a head that tiles hold whole
_SPARE_BYTES = 2048
_GRAD_LSE = Pointer(Slot.grad_lse, torch.float32, aligned=False)

# Rows of the tile that stays, rows of the tiles that stream past it, warps, stages.
_Shape = tuple[int, int, int, int]
_LAST_RESORTS = [(32, 32, 4, 2), (32, 16, 4, 2), (16, 16, 4, 2), (16, 16, 4, 1)]


def refusal(problem: Problem, target: Target, backward: bool) -> str | None:
    for name, dtype in (("inputs", problem.q.dtype), ("output", problem.settings.out_dtype)):
        if dtype not in (None, *_TYPES):
            return f"there is no GPU kernel for {dtype} {name}"
    return None


def _start(problem: Problem, backward: bool) -> Config:
    """The widths. A head too wide to hold is scored in chunks, and its results are made in parts."""
    k_size, v_size = problem.k.shape[3], problem.v.shape[3]
    widest = _WIDEST_BYTES // problem.q.dtype.itemsize
    wide = max(k_size, v_size) > widest
    most = widest // 2 if wide and backward else widest
    k_width, v_width = min(padded(k_size, 16), most), min(padded(v_size, 16), most)
    parts = max(-(-v_size // v_width), -(-k_size // k_width) if backward else 1)
    return Config(NAME, 0, 0, k_width, v_width, 0, 0, parts=parts, chunk=widest // 4 if wide else 0)


def _suits_wgmma(problem: Problem, start: Config) -> bool:
    """Operands that Triton does not pipeline take turns in one buffer. If their swizzles differ, ptxas 12.8
    can derive a wgmma descriptor from that buffer's address before it has computed the address.
    """
    inputs = (problem.q, problem.k, problem.v)
    if not all(each.vectorised and each.shape[3] % each.vector == 0 for each in inputs):
        return False
    pipelined = problem.q.dtype != torch.float32 and not start.chunk
    return pipelined or min(start.k_width, start.v_width, start.chunk or 64) >= 64


def _first_fit(
    problem: Problem,
    target: Target,
    start: Config,
    shapes: list[_Shape],
    held: int,
    place: Callable[..., Config],
) -> Config:
    """`held` is the columns in a row of the tile that stays."""
    size = problem.q.dtype.itemsize
    thirds = 1.5 if size == 4 else 0  # float32 tiles are also kept as three of bfloat16
    bias = max(2, problem.bias.dtype.itemsize) if problem.bias else 0
    # Under 64 rows, Triton uses mma.sync. On tcgen05, six products' sums would not fit in tensor memory.
    if (target.has("wgmma") and not _suits_wgmma(problem, start)) or (target.has("tcgen05") and size == 4):
        shapes = [shape for shape in shapes if shape[0] < 64]
    for shape in shapes + _LAST_RESORTS:
        stays, streams, warps, stages = shape
        streamed = streams * (start.k_width + start.v_width) * size
        if start.chunk:
            streamed += (stays + streams) * start.chunk * size
        needed = stays * held * size * max(1, thirds) * (not start.chunk) + streamed * (stages + thirds)
        needed += stays * streams * (bias * stages + 4) + _SPARE_BYTES
        if needed <= target.chip.shared_bytes:
            break
    resident = max(1, min(int(target.chip.shared_bytes // needed), 8 // warps))  # at 255 registers a thread
    return place(
        replace(
            start, stages=stages, warps=warps, registers=255, shared_bytes=int(needed), resident=resident
        ),
        stays,
        streams,
    )


def _over_queries(config: Config, stays: int, streams: int) -> Config:
    return replace(config, tile_m=stays, tile_n=streams)


def _over_keys(config: Config, stays: int, streams: int) -> Config:
    return replace(config, tile_m=streams, tile_n=stays)


def _by_hand(problem: Problem, target: Target, short: bool = False) -> bool:
    """Whether the multistage kernels serve. On long sequences, Triton's use of newer MMAs is worth more."""
    return multistage.takes(problem) and (short or not (target.has("wgmma") or target.has("tcgen05")))


def forward_configs(problem: Problem, target: Target) -> list[Config]:
    start, queries = _start(problem, False), problem.typical_lengths[0]
    # Triton brings a bias through its pipeline.
    if queries > FEW_QUERIES and _by_hand(problem, target) and not problem.bias:
        return [multistage.forward_config(problem, target)]
    line = max(start.k_width, start.v_width) * problem.q.dtype.itemsize
    keys = 64 if line <= 256 else 32
    shapes = [(64, keys, 4, 2), (64, 32, 4, 2)]
    if queries * problem.group <= 16:
        shapes = [(16, keys, 4, 3), (16, keys, 4, 2), (16, 16, 4, 2), (16, 16, 4, 1)]
        if problem.sequences * problem.k.shape[2] <= target.chip.sms:  # a block has an SM to itself
            shapes.insert(0, (16, 2 * keys, 4, 3))
    elif queries > FEW_QUERIES:
        warps = 4 if line <= 128 and problem.q.dtype != torch.float32 else 8
        shapes = [(128, keys, warps, 3), (128, keys, warps, 2), (128, 32, warps, 2), *shapes]
    config = _first_fit(problem, target, start, shapes, start.k_width, _over_queries)
    if queries > FEW_QUERIES:
        return [config]
    pack = max(heads for heads in range(1, config.tile_m + 1) if problem.group % heads == 0)
    lined = problem.k.strides[3] == problem.v.strides[3] == 1
    guessable = target.has("pdl") and lined and not problem.q_starts and not problem.packed_keys
    guessable &= not problem.bias or problem.additive
    return [replace(config, pack=pack, ahead=128 * guessable)]


def backward_config(problem: Problem, target: Target, with_dq: bool = False) -> Config:
    """For dk and dv."""
    if _by_hand(problem, target, multistage.is_short(problem)):
        return multistage.dk_dv_config(problem, target)
    start = _start(problem, True)
    line = (start.k_width + start.v_width) * problem.q.dtype.itemsize
    shapes = [(128, 32, 8, 3), (128, 32, 8, 2), (64, 32, 4, 2)] if line <= 512 else []
    return _first_fit(problem, target, start, shapes, start.k_width + start.v_width, _over_keys)


def dq_config(problem: Problem, target: Target) -> Config:
    if _by_hand(problem, target, multistage.is_short(problem)):
        return multistage.dq_config(problem, target)
    start = _start(problem, True)
    line = (start.k_width + start.v_width) * problem.q.dtype.itemsize
    shapes = [(128, 64, 8, 3)] if line <= 512 and problem.q.dtype != torch.float32 else []
    shapes += [(128, 32, 8, 2), (64, 32, 4, 2)]
    return _first_fit(problem, target, start, shapes, start.k_width + start.v_width, _over_queries)


def _inputs(problem: Problem, config: Config) -> tiles.Inputs:
    q = views.argument(problem.q, narrow=config.piece > 0)
    k, v = (
        views.argument(each, narrow=bool(problem.page_table or config.piece))
        for each in (problem.k, problem.v)
    )
    sizes = (config.tile_m, config.tile_n, config.k_width, config.v_width)
    return tiles.Inputs(q, k, v, *sizes, config.ahead, config.chunk, config.piece, config.held)


def _launch(kernel: object, args: tuple[object, ...], config: Config, grid: Grid, machine: Machine) -> Launch:
    problem, dependent = grid.problem, machine.target.has("pdl")
    shared = (scores.argument(problem), sequences.argument(problem), schedule.argument(grid, machine))
    # Triton spends half its stages on fetching page numbers.
    stages = (
        2 * config.stages - 1
        if problem.page_table and not grid.over_keys and not config.chunk
        else config.stages
    )
    args = (_inputs(problem, config), *args, *shared)
    return Launch(
        kernel,
        args,
        machine.target,
        grid.tickets,
        config.warps,
        stages,
        config.registers,
        dependent,
    )


def forward_launch(config: Config, grid: Grid, out: Array, output: Output, machine: Machine) -> Launch:
    kernel = multistage_attention_forward if config.piece else forward.attention_forward
    return _launch(kernel, (output,), config, grid, machine)


def _by_rows(problem: Problem) -> tuple[int, int, int]:
    """For a pass over the output's rows: how many there are, and the height and width of a block's tile."""
    width = min(128, padded(problem.v.shape[3], 16))
    return problem.q.shape[0] * problem.queries * problem.heads, 4096 // width, width


def absorb_launch(problem: Problem, grad: Array, absorbed: Array, machine: Machine) -> Launch:
    (count, height, width), dependent = _by_rows(problem), machine.target.has("pdl")
    args = (
        *map(views.argument, (grad, absorbed)),
        Pointer(Slot.lse_rest, torch.float32, aligned=False),
        sequences.argument(problem),
        Int(count),
        height,
        width,
        dependent,
    )
    return Launch(backward.attention_absorb, args, machine.target, -(-count // height), dependent=dependent)


def delta_launch(problem: Problem, arrays: BackwardArrays, machine: Machine, cleared: range) -> Launch:
    (count, height, width), dependent = _by_rows(problem), machine.target.has("pdl")
    blocks, step = -(-count // height), backward.CLEARED.value
    each = Int(-(-len(cleared) // (blocks * step)) * step, 16)
    zeros = backward.Zeros(
        Pointer(Slot.dq_sums, torch.float32),
        Int(cleared.start, 16, 64),
        Int(cleared.stop, 16, 64),
        each,
        bool(cleared),
    )
    args = (
        *map(views.argument, (arrays.out, arrays.grad)),
        _GRAD_LSE,
        SAVED.delta,
        sequences.argument(problem),
        Int(count),
        zeros,
        arrays.grad_lse,
        height,
        width,
        dependent,
    )
    return Launch(backward.attention_delta, args, machine.target, blocks, dependent=dependent)


def key_gradients(problem: Problem, arrays: BackwardArrays) -> backward.KeyGradients:
    return backward.KeyGradients(views.argument(arrays.dk), views.argument(arrays.dv), problem.shared_keys)


def backward_launches(
    config: Config, problem: Problem, arrays: BackwardArrays, machine: Machine, with_dq: bool = False
) -> list[Launch]:
    args = (views.argument(arrays.grad, narrow=config.piece > 0), SAVED, key_gradients(problem, arrays))
    grid = Grid(problem, True, config.tile_n, parts=config.parts)
    if not config.piece:
        return [_launch(backward.attention_dk_dv, args, config, grid, machine)]
    results = [(True, False), (False, True)] if multistage.in_two(problem) else [(True, True)]
    return [_launch(multistage_attention_dk_dv, (*args, *each), config, grid, machine) for each in results]


def dq_launch(
    config: Config, problem: Problem, arrays: BackwardArrays, machine: Machine, refines: bool = False
) -> Launch:
    dbias = arrays.dbias
    result = backward.QueryGradients(
        dq=views.argument(arrays.dq),
        dbias=views.argument(dbias, scores=True)._replace(by_row=True) if dbias else False,
        has_dbias=bool(dbias),
        added=bool(dbias and dbias.broadcast),
        refines=refines,
    )
    grid = Grid(
        problem, False, config.tile_m, parts=1 if refines else -(-problem.k.shape[3] // config.k_width)
    )
    args = (views.argument(arrays.grad), SAVED, result)
    if config.piece:
        ends = Ends(views.argument(arrays.out), _GRAD_LSE, arrays.grad_lse)
        return _launch(multistage_attention_dq, (*args, ends), config, grid, machine)
    return _launch(backward.attention_dq, args, config, grid, machine)
