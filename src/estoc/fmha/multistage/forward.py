"""The forward kernel. k and v have one buffer each, and either is refilled while the other is multiplied."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device.divide import divide
from estoc.fmha import output as outputs
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax
from estoc.fmha.multistage import pieces
from estoc.fmha.portable import tiles


@gluon.jit
def multistage_attention_forward(
    inputs: tiles.Inputs,
    output: outputs.Output,
    scoring: scores.Scoring,
    all: sequences.Sequences,
    schedule: schedules.Schedule,
) -> None:
    layout: gl.constexpr = pieces.sums_layout(gl.num_warps())
    q_buffer = pieces.allocate(inputs.q, 1, inputs.tile_m, inputs.k_width, inputs.piece)
    k = pieces.allocate(inputs.k, 1, inputs.tile_n, inputs.k_width, inputs.piece)
    v = pieces.allocate(inputs.v, 1, inputs.tile_n, inputs.v_width, inputs.piece)
    work = schedules.start(schedule, all, gl.program_id(0))
    sequence, head, k_head = work.sequence, work.head, divide(work.head, all.group)
    begin, end = schedules.key_blocks(schedule, work, inputs.tile_n)
    q_lines = work.first + pieces.lines(inputs.tile_m, inputs.piece)
    k_lines = pieces.lines(inputs.tile_n, inputs.piece)
    pieces.fetch(q_buffer, 0, inputs.q, tiles.query_lines(inputs.q, sequence, head, q_lines))
    k_at = tiles.key_lines(inputs.k, inputs.v, all, sequence, k_head, begin * inputs.tile_n + k_lines)[0]
    pieces.fetch(k, 0, inputs.k, k_at)
    pieces.wait()
    q = pieces.hold(q_buffer, inputs.held)

    rows = outputs.tile_rows(output, work, gl.arange(0, inputs.tile_m, gl.SliceLayout(1, layout)))
    queries = rows.queries[:, None]
    top = gl.full([inputs.tile_m], scores.HIDDEN, gl.float32, gl.SliceLayout(1, layout))
    total = gl.zeros([inputs.tile_m], gl.float32, gl.SliceLayout(1, layout))
    sums = pieces.zeros(inputs.tile_m, inputs.v_width, inputs.piece)
    for block in range(begin, end):
        key = block * inputs.tile_n
        keys = key + gl.arange(0, inputs.tile_n, gl.SliceLayout(0, layout))[None, :]
        bias = scores.load_bias(scoring, sequence, head, queries, keys)
        pieces.wait()
        pieces.fetch(
            v, 0, inputs.v, tiles.key_lines(inputs.k, inputs.v, all, sequence, k_head, key + k_lines)[1]
        )
        products = pieces.scores(q, inputs.held, k, 0)
        on_edge = sequences.crosses_edge(sequence, work.first, inputs.tile_m, key, inputs.tile_n)
        logits = scores.logits(scoring, sequence, products, bias, queries, keys, on_edge)[0]
        pieces.wait()
        if block + 1 < end:
            following = key + inputs.tile_n + k_lines
            pieces.fetch(
                k, 0, inputs.k, tiles.key_lines(inputs.k, inputs.v, all, sequence, k_head, following)[0]
            )
        weights, decay, top, total = softmax.step(scoring, logits, top, total)
        if scoring.drops:
            weights = gl.where(scores.kept(scoring, all, sequence, head, queries, keys), weights, 0.0)
        sums = pieces.add_product(pieces.scaled(sums, decay[:, None]), weights, v, 0)

    top = softmax.scaled_top(scoring, top)
    if work.partial >= 0:
        for index in gl.static_range(len(sums)):
            dims = index * inputs.piece + gl.arange(0, inputs.piece, gl.SliceLayout(0, layout))[None, :]
            outputs.store_partial(output, work, rows, dims, sums[index], top, total)
    else:
        factor = outputs.finish(output, scoring, all, work, rows, top, total)
        out_at = tiles.query_lines(output.out, sequence, head, q_lines)
        pieces.store(output.out, out_at, pieces.scaled(sums, factor[:, None]))
