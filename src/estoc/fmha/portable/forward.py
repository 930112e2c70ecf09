"""The portable forward kernel. With few queries, a group's heads share a tile, and read k and v once."""

import triton
import triton.language as tl

from estoc.device import ptx
from estoc.device.divide import divide
from estoc.fmha import output as outputs
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax, views
from estoc.fmha.portable import tiles


@triton.jit
def _prefetch(
    inputs: tiles.Inputs, all: sequences.Sequences, schedule: schedules.Schedule, pack: tl.constexpr
) -> None:
    """Keep memory busy while the previous kernel ends."""
    work = schedules.work(schedule, all, tl.program_id(0), True)
    begin, end = schedules.key_blocks(schedule, work, inputs.tile_n)
    keys, head = begin * inputs.tile_n + tl.arange(0, inputs.ahead), divide(work.head * pack, all.group)
    batch, rows = sequences.locate_keys(all, work.sequence, keys, True)
    valid = keys < tl.minimum(work.sequence.keys, end * inputs.tile_n)
    line: tl.constexpr = 1024 // inputs.k.base.dtype.element_ty.primitive_bitwidth  # of the cache
    for dim in tl.static_range(0, min(inputs.k.size, inputs.k_width), line):
        ptx.prefetch(views.lines(inputs.k, batch, rows, head, valid).starts + dim, valid)
    for dim in tl.static_range(0, min(inputs.v.size, inputs.v_width), line):
        ptx.prefetch(views.lines(inputs.v, batch, rows, head, valid).starts + dim, valid)


@triton.jit
def attention_forward(
    inputs: tiles.Inputs,
    output: outputs.Output,
    scoring: scores.Scoring,
    all: sequences.Sequences,
    schedule: schedules.Schedule,
) -> None:
    if inputs.ahead:
        _prefetch(inputs, all, schedule, output.pack)
    work = schedules.start(schedule, all, tl.program_id(0))
    sequence = work.sequence
    rows = outputs.tile_rows(output, work, tl.arange(0, inputs.tile_m))
    queries = rows.queries[:, None]
    heads = work.head if output.pack == 1 else rows.heads[:, None]
    k_head = divide(work.head * output.pack, all.group)
    k_dims, v_dims = tiles.columns(0, inputs.k_width), tiles.columns(work.part, inputs.v_width)
    q_at = outputs.lines(inputs.q, work, rows)
    q = views.load(inputs.q, q_at, k_dims)

    top = tl.full((inputs.tile_m,), scores.HIDDEN, tl.float32)
    # An error in the total is common to a whole row, so float32 inputs cannot afford a long float32 sum.
    total = tl.zeros((inputs.tile_m,), tl.float64 if q.dtype == tl.float32 else tl.float32)
    sums = tl.zeros((inputs.tile_m, inputs.v_width), tl.float32)
    begin, end = schedules.key_blocks(schedule, work, inputs.tile_n)
    for block in range(begin, end):
        key = block * inputs.tile_n
        keys = key + tl.arange(0, inputs.tile_n)
        k_at, v_at = tiles.key_lines(inputs.k, inputs.v, all, sequence, k_head, keys[:, None])
        products = tiles.scores(
            inputs.chunk, inputs.q, q_at, q, inputs.k, k_at, views.load(inputs.k, k_at, k_dims)
        )
        bias = scores.load_bias(scoring, sequence, heads, queries, keys[None, :])
        on_edge = sequences.crosses_edge(sequence, work.first, schedule.tile, key, inputs.tile_n)
        logits = scores.logits(scoring, sequence, products, bias, queries, keys[None, :], on_edge)[0]
        weights, decay, top, total = softmax.step(scoring, logits, top, total)
        if scoring.drops:
            weights = tl.where(
                scores.kept(scoring, all, sequence, heads, queries, keys[None, :]), weights, 0.0
            )
        sums = tiles.dot(weights, views.load(inputs.v, v_at, v_dims), sums * decay[:, None])

    top = softmax.scaled_top(scoring, top)
    if work.partial >= 0:
        outputs.store_partial(output, work, rows, tiles.columns(0, inputs.v_width), sums, top, total)
    else:
        factor = outputs.finish(output, scoring, all, work, rows, top, total)
        views.store(output.out, outputs.lines(output.out, work, rows), v_dims, sums * factor[:, None])
