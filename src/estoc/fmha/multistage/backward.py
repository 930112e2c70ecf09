"""The backward kernels. One makes dk and dv and another dq, so that blocks share no sum."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import compat
from estoc.device.divide import divide
from estoc.device.tiles import indices
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax
from estoc.fmha.multistage import pieces
from estoc.fmha.portable import backward, tiles
from estoc.fmha.schedule import Schedule
from estoc.fmha.scores import Scoring
from estoc.fmha.sequences import Sequence, Sequences
from estoc.fmha.views import View


class Ends(NamedTuple):
    """What delta is made from, beside the output's gradient."""

    out: View
    grad_lse: Any
    has_grad_lse: Any


@gluon.jit
def _fetch_queries(
    inputs: tiles.Inputs,
    grad: View,
    rings: gl.tuple,
    stage: gl.tensor,
    sequence: Sequence,
    head: gl.tensor,
    first: gl.tensor,
) -> None:
    rows = first + pieces.lines(inputs.tile_m, inputs.piece)
    pieces.fetch(rings[0], stage, inputs.q, tiles.query_lines(inputs.q, sequence, head, rows))
    pieces.fetch(rings[1], stage, grad, tiles.query_lines(grad, sequence, head, rows))


@gluon.jit
def _fetch_keys(
    inputs: tiles.Inputs,
    rings: gl.tuple,
    stage: gl.tensor,
    all: Sequences,
    sequence: Sequence,
    head: gl.tensor,
    first: gl.tensor,
) -> None:
    keys = first + pieces.lines(inputs.tile_n, inputs.piece)
    k_at, v_at = tiles.key_lines(inputs.k, inputs.v, all, sequence, head, keys)
    pieces.fetch(rings[0], stage, inputs.k, k_at)
    pieces.fetch(rings[1], stage, inputs.v, v_at)


@gluon.jit
def _allocate(inputs: tiles.Inputs, stages: gl.constexpr, rows: gl.constexpr) -> gl.tuple:
    """For k and v, or for q and the output's gradient."""
    first = pieces.allocate(inputs.k, stages, rows, inputs.k_width, inputs.piece)
    return first, pieces.allocate(inputs.v, stages, rows, inputs.v_width, inputs.piece)


@gluon.jit
def multistage_attention_dk_dv(
    inputs: tiles.Inputs,
    grad: View,
    saved: softmax.Saved,
    result: backward.KeyGradients,
    with_dk: gl.constexpr,
    with_dv: gl.constexpr,
    scoring: Scoring,
    all: Sequences,
    schedule: Schedule,
) -> None:
    """Scores are transposed here, [keys, queries]. Steps run through the blocks of each head of a group."""
    layout: gl.constexpr = pieces.sums_layout(gl.num_warps())
    tile: gl.constexpr = inputs.tile_m
    own, rings = _allocate(inputs, 1, inputs.tile_n), _allocate(inputs, 2, tile)
    shifts = gl.allocate_shared_memory(gl.float32, [tile], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    deltas = gl.allocate_shared_memory(gl.float32, [tile], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    work = schedules.start(schedule, all, gl.program_id(0))
    sequence = work.sequence
    begin, end = schedules.query_blocks(schedule, work, tile)
    head, block, steps = work.head * all.group.value, begin, (end - begin) * all.group.value
    _fetch_keys(inputs, own, 0, all, sequence, work.head, work.first)
    _fetch_queries(inputs, grad, rings, 0, sequence, head, block * tile)
    lanes = gl.arange(0, tile, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    lse, delta = softmax.read_saved(saved, all, sequence, head, block * tile + lanes)
    pieces.wait()
    k, v = pieces.hold(own[0], inputs.held > 0), pieces.hold(own[1], inputs.held > 1)

    down, across = indices(inputs.tile_n, tile, layout)
    keys = work.first + down
    dk = pieces.zeros(inputs.tile_n, inputs.k_width, inputs.piece)
    dv = pieces.zeros(inputs.tile_n, inputs.v_width, inputs.piece)
    for step in range(steps):
        stage, rows = step & 1, block * tile + across
        bias = scores.load_bias(scoring, sequence, head, rows, keys)
        pieces.wait()
        shifts.store(softmax.shift_of(scoring, lse))
        deltas.store(delta)
        next_head, next_block = schedules.advance(head, block, begin, end)
        if step + 1 < steps:
            _fetch_queries(inputs, grad, rings, stage ^ 1, sequence, next_head, next_block * tile)
            lse, delta = softmax.read_saved(saved, all, sequence, next_head, next_block * tile + lanes)
        compat.barrier()

        products = pieces.scores(k, inputs.held > 0, rings[0], stage)
        on_edge = sequences.crosses_edge(sequence, block * tile, tile, work.first, inputs.tile_n)
        logits, slope = scores.logits(scoring, sequence, products, bias, rows, keys, on_edge)
        weights = softmax.weights(scoring, logits, shifts.load(gl.SliceLayout(0, layout))[None, :])
        dweights = pieces.scores(v, inputs.held > 1, rings[1], stage) if with_dk else weights
        sums = deltas.load(gl.SliceLayout(0, layout))[None, :]
        weights, dlogits = scores.gradients(scoring, all, sequence, weights, dweights, sums, head, rows, keys)
        if with_dv:
            dv = pieces.add_product(dv, weights, rings[1], stage)
        if with_dk:
            dk = pieces.add_product(dk, dlogits * slope, rings[0], stage)
        head, block = next_head, next_block

    lines = work.first + pieces.lines(inputs.tile_n, inputs.piece)
    dk_at, dv_at = tiles.key_lines(result.dk, result.dv, all, sequence, work.head, lines)
    if with_dk:
        pieces.store(result.dk, dk_at, pieces.scaled(dk, scoring.scale), result.added)
    if with_dv:
        pieces.store(result.dv, dv_at, pieces.scaled(dv, scoring.kept_scale), result.added)


@gluon.jit
def multistage_attention_dq(
    inputs: tiles.Inputs,
    grad: View,
    saved: softmax.Saved,
    result: backward.QueryGradients,
    ends: Ends,
    scoring: Scoring,
    all: Sequences,
    schedule: Schedule,
) -> None:
    """It runs first, and makes delta = out . grad - grad_lse on the way."""
    layout: gl.constexpr = pieces.sums_layout(gl.num_warps())
    tile: gl.constexpr = inputs.tile_n
    own, rings = _allocate(inputs, 1, inputs.tile_m), _allocate(inputs, 2, tile)
    work = schedules.start(schedule, all, gl.program_id(0))
    sequence, head, k_head = work.sequence, work.head, divide(work.head, all.group)
    begin, end = schedules.key_blocks(schedule, work, tile)
    _fetch_queries(inputs, grad, own, 0, sequence, head, work.first)
    _fetch_keys(inputs, rings, 0, all, sequence, k_head, begin * tile)
    down, across = indices(inputs.tile_m, tile, layout)
    rows, lines = work.first + down, work.first + pieces.lines(inputs.tile_m, inputs.piece)
    at, valid = sequences.row_number(all, sequence, head, rows), rows < sequence.queries
    lse = gl.load(saved.lse + at, valid, scores.HIDDEN)
    delta = pieces.row_products(own[1], ends.out, tiles.query_lines(ends.out, sequence, head, lines))
    delta = gl.convert_layout(delta, layout)
    if ends.has_grad_lse:
        delta -= gl.load(ends.grad_lse + at, valid, 0.0)
    gl.store(saved.delta + at, delta, valid)
    shift = softmax.shift_of(scoring, lse)
    q, dout = pieces.hold(own[0], inputs.held > 0), pieces.hold(own[1], inputs.held > 1)

    dq = pieces.zeros(inputs.tile_m, inputs.k_width, inputs.piece)
    for block in range(begin, end):
        stage, keys = (block - begin) & 1, block * tile + across
        bias = scores.load_bias(scoring, sequence, head, rows, keys)
        pieces.wait()
        if block + 1 < end:
            _fetch_keys(inputs, rings, stage ^ 1, all, sequence, k_head, (block + 1) * tile)
        products = pieces.scores(q, inputs.held > 0, rings[0], stage)
        on_edge = sequences.crosses_edge(sequence, work.first, inputs.tile_m, block * tile, tile)
        logits, slope = scores.logits(scoring, sequence, products, bias, rows, keys, on_edge)
        weights = softmax.weights(scoring, logits, shift)
        dweights = pieces.scores(dout, inputs.held > 1, rings[1], stage)
        dlogits = scores.gradients(scoring, all, sequence, weights, dweights, delta, head, rows, keys)[1]
        backward.store_dbias(result, work, rows, keys, dlogits)
        dq = pieces.add_product(dq, dlogits * slope, rings[0], stage)

    pieces.store(
        result.dq, tiles.query_lines(result.dq, sequence, head, lines), pieces.scaled(dq, scoring.scale)
    )
