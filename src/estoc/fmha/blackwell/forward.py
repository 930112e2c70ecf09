"""The Blackwell forward kernel: one warp issues the MMAs, and two warpgroups each weigh 128 queries' scores.

Scores, weights and sums lie in tensor memory, and a thread has one row of each. A block's q k^T starts as
soon as the last block's scores are in registers, so it runs under their softmax.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.device import channel, ptx, tiles
from estoc.fmha import output as outputs
from estoc.fmha import scores, sequences, softmax, views
from estoc.fmha.feeding import feed as feeds
from estoc.fmha.feeding import mapped, tickets
from estoc.fmha.feeding.feed import Feed, Rings
from estoc.fmha.output import Output
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.scores import Scoring
from estoc.fmha.sequences import Sequences

ROWS = gl.constexpr(128)  # of one consumer, one for each lane of tensor memory
CONSUMERS = gl.constexpr(2)
CHUNK = gl.constexpr(32)  # columns of the sums that a thread holds at once


class Inputs(NamedTuple):
    feed: Feed
    out: Any
    staged_out: Any  # it leaves by TMA


class Held(NamedTuple):
    """Each consumer has one of every tile, which is a stage of the channel. So it takes every other step."""

    scores: Any
    scored: channel.Channel
    weights: Any
    weighed: channel.Channel  # its stage covers the sums too
    sums: Any


@gluon.constexpr_function
def _by_lane(cols: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, cols], [32, 1], [4, 1], [0, 1])


@gluon.jit
def _columns(dtype: gl.constexpr, cols: gl.constexpr) -> blackwell.tensor_memory_descriptor:
    layout: gl.constexpr = blackwell.TensorMemoryLayout((ROWS, cols), 1)
    return blackwell.allocate_tensor_memory(dtype, [CONSUMERS, ROWS, cols], layout)


@gluon.jit
def blackwell_attention_forward(
    inputs: Inputs, output: Output, scoring: Scoring, all: Sequences, schedule: Schedule
) -> None:
    rings = feeds.allocate(inputs.feed, 1, CONSUMERS + 1)
    out = mapped.allocate(inputs.out, CONSUMERS) if inputs.staged_out else rings.q.tiles
    held = Held(
        _columns(gl.float32, inputs.feed.k.rows),
        channel.allocate(CONSUMERS, 1),
        _columns(rings.v.tiles.dtype, inputs.feed.k.rows),
        channel.allocate(CONSUMERS, 1),
        _columns(gl.float32, inputs.feed.v.width),
    )
    blackwell.fence_async_shared()  # the copy engine must see the barriers initialised
    gl.warp_specialize(
        [
            (_consume, (inputs, output, scoring, all, rings, held, out, gl.constexpr(0))),
            (_consume, (inputs, output, scoring, all, rings, held, out, gl.constexpr(1))),
            (_multiply, (all, rings, held)),
            (_deal, (inputs, all, schedule, rings)),
            (_stream, (inputs, all, rings)),
        ],
        [4, 1, 1, 1],
    )


@gluon.jit
def _deal(inputs: Inputs, all: Sequences, schedule: Schedule, rings: Rings) -> None:
    feeds.deal(inputs.feed, all, schedule, rings)


@gluon.jit
def _stream(inputs: Inputs, all: Sequences, rings: Rings) -> None:
    feeds.stream(inputs.feed, all, rings)


@gluon.jit
def _free(ring: channel.Channel, step: gl.tensor) -> None:
    """Release a stage once the MMAs so far have ended."""
    blackwell.tcgen05_commit(ring.empty.index(channel.stage(ring, step)))


@gluon.jit
def _drain(ring: channel.Channel, steps: gl.tensor) -> None:
    """The block must outlive the commits that are still on their way."""
    for step in range(steps, steps + ring.full.shape[0]):
        channel.wait_until_free(ring, step)


@gluon.jit
def _multiply(all: Sequences, rings: Rings, held: Held) -> None:
    served, step = 0, 0
    work, begin, end = tickets.receive(rings.tickets, all, served)
    while work.exists:
        for consumer in gl.static_range(CONSUMERS):
            channel.wait(rings.q.channel, served * CONSUMERS + consumer)
        for index in range(end - begin):
            _score(rings, held, served, step + index)
            if index > 0:
                _sum(rings, held, step + index - 1, index > 1)
        for consumer in gl.static_range(CONSUMERS):
            _free(rings.q.channel, served * CONSUMERS + consumer)
        served, step = served + 1, step + end - begin
        if begin < end:
            _sum(rings, held, step - 1, end - begin > 1)
        work, begin, end = tickets.receive(rings.tickets, all, served)
    _drain(rings.q.channel, served * CONSUMERS)
    _drain(rings.k.channel, step)
    _drain(rings.v.channel, step)


@gluon.jit
def _score(rings: Rings, held: Held, served: gl.tensor, step: gl.tensor) -> None:
    channel.wait(rings.k.channel, step)
    k = feeds.tile(rings.k, step).permute((1, 0))
    for consumer in gl.static_range(CONSUMERS):
        channel.wait_until_free(held.scored, step * CONSUMERS + consumer)
        q = feeds.tile(rings.q, served * CONSUMERS + consumer)
        blackwell.tcgen05_mma(q, k, held.scores.index(consumer), use_acc=False)
        blackwell.tcgen05_commit(held.scored.full.index(consumer))
        _free(rings.k.channel, step)


@gluon.jit
def _sum(rings: Rings, held: Held, step: gl.tensor, add: gl.tensor) -> None:
    channel.wait(rings.v.channel, step)
    v = feeds.tile(rings.v, step)
    for consumer in gl.static_range(CONSUMERS):
        channel.wait(held.weighed, step * CONSUMERS + consumer)
        blackwell.tcgen05_mma(held.weights.index(consumer), v, held.sums.index(consumer), use_acc=add)
        _free(held.weighed, step * CONSUMERS + consumer)
        _free(rings.v.channel, step)


@gluon.jit
def _consume(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    held: Held,
    out: gl.shared_memory_descriptor,
    consumer: gl.constexpr,
) -> None:
    size: gl.constexpr = inputs.feed.k.rows
    sums = held.sums.index(consumer)
    ptx.wait_for_previous_kernel()
    served, turn = 0, consumer
    work, begin, end = tickets.receive(rings.tickets, all, served)
    while work.exists:
        sequence, row = work.sequence, work.first + consumer * ROWS
        down, across = tiles.indices(ROWS, size, _by_lane(size))
        top = gl.full([ROWS], scores.HIDDEN, gl.float32, gl.SliceLayout(1, _by_lane(size)))
        total = gl.zeros_like(top)
        for block in range(begin, end):
            rows, keys = row + down, block * size + across
            bias = scores.load_bias(scoring, sequence, work.head, rows, keys)
            channel.wait(held.scored, turn)
            products = held.scores.index(consumer).load(_by_lane(size))
            channel.release(held.scored, turn)
            logits = scores.unmasked(scoring, products, bias)[0]
            if sequences.crosses_edge(sequence, row, ROWS, block * size, size):
                # Counted from the block, a thread's columns are constants.
                first, stop = sequences.keys_seen(sequence, rows)
                seen = (across >= first - block * size) & (across < stop - block * size)
                logits = gl.where(seen, logits, scores.HIDDEN)

            # Rescaling means a trip to tensor memory, so a row keeps its top while its weights fit.
            largest = gl.max(logits, 1)[:, None]
            grown = ~(gl.sum(softmax.relative(scoring, largest, top), 1) <= softmax.HEADROOM)
            top, decay = softmax.lift(scoring, largest, top, grown)
            weights = softmax.relative(scoring, logits, softmax.or_zero(top))
            total = gl.fma(total, decay, gl.sum(weights, 1))
            if scoring.drops:
                weights = gl.where(scores.kept(scoring, all, sequence, work.head, rows, keys), weights, 0.0)
            rounded = weights.to(held.weights.dtype)

            channel.wait_until_free(held.weighed, turn)
            held.weights.index(consumer).store(rounded)
            if (block > begin) & (gl.max(grown.to(gl.int32), 0) != 0):
                for left in gl.static_range(0, output.width, CHUNK):
                    sums.slice(left, CHUNK).store(_scaled(sums, left, decay))
            channel.publish(held.weighed, turn)
            turn += CONSUMERS
        channel.wait_until_free(held.weighed, turn)
        top = softmax.scaled_top(scoring, top)
        _finish(
            inputs, output, scoring, all, out.index(consumer), work, sums, begin < end, top, total, consumer
        )
        served += 1
        work, begin, end = tickets.receive(rings.tickets, all, served)
    if inputs.staged_out:
        blackwell.tma.store_wait(0)


@gluon.jit
def _scaled(sums: blackwell.tensor_memory_descriptor, left: gl.constexpr, factor: gl.tensor) -> gl.tensor:
    factor = gl.convert_layout(factor, gl.SliceLayout(1, _by_lane(CHUNK)), assert_trivial=True)
    return sums.slice(left, CHUNK).load(_by_lane(CHUNK)) * factor[:, None]


@gluon.jit
def _finish(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    buffer: gl.shared_memory_descriptor,
    work: Work,
    sums: blackwell.tensor_memory_descriptor,
    summed: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    consumer: gl.constexpr,
) -> None:
    """Unless a block was `summed`, tensor memory holds an earlier tile's sums."""
    by_row: gl.constexpr = gl.SliceLayout(1, _by_lane(CHUNK))
    top, total = gl.convert_layout(top, by_row, True), gl.convert_layout(total, by_row, True)
    rows = outputs.tile_rows(output, work, consumer * ROWS + gl.arange(0, ROWS, by_row))
    sequence, first = work.sequence, work.first + consumer * ROWS
    factor = gl.zeros_like(top) + 1.0
    if work.partial < 0:
        factor = outputs.finish(output, scoring, all, work, rows, top, total)
    for left in gl.static_range(0, output.width, CHUNK):
        values = gl.where(summed, _scaled(sums, left, factor), 0.0)
        dims = left + gl.arange(0, CHUNK, gl.SliceLayout(0, _by_lane(CHUNK)))[None, :]
        if work.partial >= 0:
            outputs.store_partial(output, work, rows, dims, values, top, total)
        elif not inputs.staged_out:
            views.store(output.out, outputs.lines(output.out, work, rows), dims, values)
        elif first < sequence.queries:
            row, rest = sequence.q_start + first, sequence.queries - first
            mapped.store(inputs.out, sequence.q_batch, work.head, row, left, rest, buffer, values)
