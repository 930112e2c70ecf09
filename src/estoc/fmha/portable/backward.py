"""The portable backward kernels. One makes dk and dv and another dq, so that blocks share no sum."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device.divide import divide
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax, views
from estoc.fmha.portable import tiles
from estoc.fmha.views import View


class KeyGradients(NamedTuple):
    dk: View
    dv: View
    added: Any  # to zeros, because sequences may share keys


class QueryGradients(NamedTuple):
    dq: View
    dbias: Any
    has_dbias: Any
    added: Any  # to zeros, because the bias is broadcast
    refines: Any  # correct delta, and make no gradient


CLEARED = tl.constexpr(512)  # floats at a time


class Zeros(NamedTuple):
    """Sums that the next kernel adds to. Clearing them here saves a launch."""

    base: Any
    begin: Any
    end: Any
    each: Any  # for one block
    wanted: Any


@triton.jit
def _rows(all: sequences.Sequences, count: tl.tensor, height: tl.constexpr) -> tl.tuple:
    """For a block's share of all rows: batch entry, row and head, whether it exists, and its place in lse."""
    # Heads are the fast index, because they usually lie side by side in memory.
    index = tl.program_id(0) * height + tl.arange(0, height)
    heads, token = index % all.heads, index // all.heads
    batch, rows = token // all.queries, token % all.queries
    return batch, rows, heads, index < count, (batch * all.heads + heads) * all.queries + rows


@triton.jit
def attention_absorb(
    grad: View,
    absorbed: View,
    lse_rest: tl.tensor,
    all: sequences.Sequences,
    count: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    dependent: tl.constexpr,
) -> None:
    """Weights rebuilt from the rounded lse are off by one factor a row, which the gradient absorbs."""
    schedules.enter(dependent)
    batch, rows, heads, valid, at = _rows(all, count, height)
    grad_at = views.lines(grad, batch[:, None], rows[:, None], heads[:, None], valid[:, None])
    absorbed_at = views.lines(absorbed, batch[:, None], rows[:, None], heads[:, None], valid[:, None])
    rest = tl.load(lse_rest + at, valid, 0.0)
    # The hardware's exponential is a few bits short of float32.
    factor = tl.exp(-rest.to(tl.float64 if grad.base.dtype.element_ty == tl.float32 else tl.float32))
    for first in range(0, grad.size, width):
        dims = first + tl.arange(0, width)[None, :]
        views.store(
            absorbed, absorbed_at, dims, views.load(grad, grad_at, dims) * factor.to(tl.float32)[:, None]
        )


@triton.jit
def attention_delta(
    out: View,
    grad: View,
    grad_lse: tl.tensor,
    delta: tl.tensor,
    all: sequences.Sequences,
    count: tl.tensor,
    zeros: Zeros,
    has_grad_lse: tl.constexpr,
    height: tl.constexpr,
    width: tl.constexpr,
    dependent: tl.constexpr,
) -> None:
    """delta = out . grad - grad_lse, for each of `count` rows."""
    schedules.enter(dependent)
    batch, rows, heads, valid, at = _rows(all, count, height)
    out_at = views.lines(out, batch[:, None], rows[:, None], heads[:, None], valid[:, None])
    grad_at = views.lines(grad, batch[:, None], rows[:, None], heads[:, None], valid[:, None])
    if zeros.wanted:
        start = zeros.begin + tl.program_id(0).to(tl.int64) * zeros.each
        for done in range(0, zeros.each, CLEARED):
            place = start + done + tl.arange(0, CLEARED)
            tl.store(zeros.base + place, 0.0, place < zeros.end)
    sums = tl.zeros((height, width), tl.float32)
    for first in range(0, out.size, width):
        dims = first + tl.arange(0, width)[None, :]
        sums = tl.fma(
            views.load(out, out_at, dims).to(tl.float32), views.load(grad, grad_at, dims).to(tl.float32), sums
        )
    total = tl.sum(sums, 1)
    if has_grad_lse:
        total -= tl.load(grad_lse + at, valid, 0.0)
    tl.store(delta + at, total, valid)


@triton.jit
def attention_dk_dv(
    inputs: tiles.Inputs,
    grad: View,
    saved: softmax.Saved,
    result: KeyGradients,
    scoring: scores.Scoring,
    all: sequences.Sequences,
    schedule: schedules.Schedule,
) -> None:
    """Tiles are transposed here, [keys, queries], so the weights are the left operand as they stand."""
    work = schedules.start(schedule, all, tl.program_id(0))
    sequence = work.sequence
    keys = work.first + tl.arange(0, inputs.tile_n)[:, None]
    k_dims, v_dims = tiles.columns(work.part, inputs.k_width), tiles.columns(work.part, inputs.v_width)
    k_at, v_at = tiles.key_lines(inputs.k, inputs.v, all, sequence, work.head, keys)
    k, v = views.load(inputs.k, k_at, k_dims), views.load(inputs.v, v_at, v_dims)

    dk = tl.zeros((inputs.tile_n, inputs.k_width), tl.float32)
    dv = tl.zeros((inputs.tile_n, inputs.v_width), tl.float32)
    begin, end = schedules.query_blocks(schedule, work, inputs.tile_m)
    for head in range(work.head * all.group.value, (work.head + 1) * all.group.value):
        for block in range(begin, end):
            row = block * inputs.tile_m
            rows = row + tl.arange(0, inputs.tile_m)
            q_at = tiles.query_lines(inputs.q, sequence, head, rows[:, None])
            grad_at = tiles.query_lines(grad, sequence, head, rows[:, None])
            q, dout = views.load(inputs.q, q_at, k_dims), views.load(grad, grad_at, v_dims)
            shift, delta = softmax.load_saved(scoring, saved, all, sequence, head, rows)

            products = tiles.scores(inputs.chunk, inputs.k, k_at, k, inputs.q, q_at, q)
            bias = scores.load_bias(scoring, sequence, head, rows[None, :], keys)
            on_edge = sequences.crosses_edge(sequence, row, inputs.tile_m, work.first, inputs.tile_n)
            logits, slope = scores.logits(scoring, sequence, products, bias, rows[None, :], keys, on_edge)
            weights = softmax.weights(scoring, logits, shift[None, :])
            dweights = tiles.scores(inputs.chunk, inputs.v, v_at, v, grad, grad_at, dout)
            weights, dlogits = scores.gradients(
                scoring, all, sequence, weights, dweights, delta[None, :], head, rows[None, :], keys
            )
            dv = tiles.dot(weights, dout, dv)
            dk = tiles.dot(dlogits * slope, q, dk)

    dk_at, dv_at = tiles.key_lines(result.dk, result.dv, all, sequence, work.head, keys)
    views.store(result.dk, dk_at, k_dims, dk * scoring.scale, result.added)
    views.store(result.dv, dv_at, v_dims, dv * scoring.kept_scale, result.added)


@triton.jit
def store_dbias(
    result: QueryGradients, work: schedules.Work, rows: tl.tensor, keys: tl.tensor, dlogits: tl.tensor
) -> None:
    if result.has_dbias:
        sequence = work.sequence
        own = (rows < sequence.queries) & (keys < sequence.keys) & (work.part == 0)
        at = views.Lines(tiles.query_lines(result.dbias, sequence, work.head, rows).starts, own)
        views.store(result.dbias, at, sequence.k_start + keys, dlogits, result.added)


@triton.jit
def attention_dq(
    inputs: tiles.Inputs,
    grad: View,
    saved: softmax.Saved,
    result: QueryGradients,
    scoring: scores.Scoring,
    all: sequences.Sequences,
    schedule: schedules.Schedule,
) -> None:
    """delta inherits the output's rounding errors, which would dominate a float32 dq. Where the gradients of
    a row's logits must sum to zero, a first pass that `refines` measures that sum and takes it out.
    """
    work = schedules.start(schedule, all, tl.program_id(0))
    sequence, head = work.sequence, work.head
    rows = work.first + tl.arange(0, inputs.tile_m)[:, None]
    k_dims, v_dims = tiles.columns(work.part, inputs.k_width), tiles.columns(0, inputs.v_width)
    q_at, grad_at = (
        tiles.query_lines(inputs.q, sequence, head, rows),
        tiles.query_lines(grad, sequence, head, rows),
    )
    q, dout = views.load(inputs.q, q_at, k_dims), views.load(grad, grad_at, v_dims)
    shift, delta = softmax.load_saved(scoring, saved, all, sequence, head, rows)
    k_head = divide(head, all.group)

    dq, excess = tl.zeros((inputs.tile_m, inputs.k_width), tl.float32), tl.zeros_like(delta)
    mass = tl.zeros_like(delta)
    begin, end = schedules.key_blocks(schedule, work, inputs.tile_n)
    for block in range(begin, end):
        key = block * inputs.tile_n
        numbers = key + tl.arange(0, inputs.tile_n)
        keys = numbers[None, :]
        k_at, v_at = tiles.key_lines(inputs.k, inputs.v, all, sequence, k_head, numbers[:, None])
        k, v = views.load(inputs.k, k_at, k_dims), views.load(inputs.v, v_at, v_dims)

        products = tiles.scores(inputs.chunk, inputs.q, q_at, q, inputs.k, k_at, k)
        bias = scores.load_bias(scoring, sequence, head, rows, keys)
        on_edge = sequences.crosses_edge(sequence, work.first, inputs.tile_m, key, inputs.tile_n)
        logits, slope = scores.logits(scoring, sequence, products, bias, rows, keys, on_edge)
        weights = softmax.weights(scoring, logits, shift)
        dweights = tiles.scores(inputs.chunk, grad, grad_at, dout, inputs.v, v_at, v)
        dlogits = scores.gradients(scoring, all, sequence, weights, dweights, delta, head, rows, keys)[1]
        store_dbias(result, work, rows, keys, dlogits)
        if result.refines:
            excess += tl.sum(dlogits, 1, keep_dims=True)
            mass += tl.sum(weights, 1, keep_dims=True)
        else:
            dq = tiles.dot(dlogits * slope, k, dq)
    if result.refines:
        if scoring.additive:  # under a huge bias, the weights from a rounded lse sum to far more than one
            excess /= tl.maximum(mass, 1.0)
        tl.debug_barrier()  # other threads hold copies of delta, and must have read them
        tl.store(
            saved.delta + sequences.row_number(all, sequence, head, rows),
            delta + excess,
            rows < sequence.queries,
        )
    else:
        views.store(result.dq, tiles.query_lines(result.dq, sequence, head, rows), k_dims, dq * scoring.scale)
