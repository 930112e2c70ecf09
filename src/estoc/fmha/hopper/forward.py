"""The Hopper forward kernel: one warp feeds rings by TMA, and two consumer warpgroups each own 64 queries.

A consumer starts one block's q k^T and the previous block's p v together. Its softmax then runs under
the other consumer's products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import channel, ptx, tiles
from estoc.device.divide import divide
from estoc.fmha import output as outputs
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax
from estoc.fmha.hopper import layouts, mapped, tickets
from estoc.fmha.hopper.layouts import ROWS
from estoc.fmha.output import Output
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.scores import Scoring
from estoc.fmha.sequences import Sequences

_CONSUMERS = gl.constexpr(2)


class Inputs(NamedTuple):
    q: mapped.Mapped  # one consumer's rows
    k: mapped.Mapped
    v: mapped.Mapped
    bias: Any
    out: Any
    counter: Any
    staged_out: Any  # it leaves by TMA
    staged_bias: Any  # it comes by TMA; otherwise consumers read it themselves
    stages: Any
    q_stages: Any
    q_in_registers: Any


class Ring(NamedTuple):
    tiles: Any
    channel: channel.Channel


class Rings(NamedTuple):
    q: Ring
    k: Ring
    v: Ring
    bias: Ring
    out: Any
    tickets: tickets.Tickets


@gluon.jit
def _ring(tensor: mapped.Mapped, stages: gl.constexpr, per_stage: gl.constexpr) -> Ring:
    ptx.prefetch_map(tensor.tma.symbol)
    return Ring(mapped.allocate(tensor, stages * per_stage), channel.allocate(stages, _CONSUMERS))


@gluon.jit
def hopper_attention_forward(
    inputs: Inputs, output: Output, scoring: Scoring, all: Sequences, schedule: Schedule
) -> None:
    k, v = _ring(inputs.k, inputs.stages, 1), _ring(inputs.v, inputs.stages, 1)
    bias = _ring(inputs.bias, inputs.stages, _CONSUMERS) if inputs.staged_bias else k
    q = _ring(inputs.q, inputs.q_stages, _CONSUMERS)
    out = mapped.allocate(inputs.out, _CONSUMERS) if inputs.staged_out else q.tiles
    rings = Rings(q, k, v, bias, out, tickets.allocate(inputs.counter, _CONSUMERS))
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    ptx.wait_for_previous_kernel()
    gl.warp_specialize(
        [
            (_consume, (inputs, output, scoring, all, rings, gl.constexpr(0))),
            (_consume, (inputs, output, scoring, all, rings, gl.constexpr(1))),
            (_produce, (inputs, all, schedule, rings)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _produce(inputs: Inputs, all: Sequences, schedule: Schedule, rings: Rings) -> None:
    work, served, step = tickets.redeem(rings.tickets, schedule, all, gl.program_id(0)), 0, 0
    while work.exists:
        begin, end = schedules.key_blocks(schedule, work, inputs.k.rows)
        tickets.send(rings.tickets, served, work, begin, end)
        if begin == end:
            _load_queries(inputs.q, rings.q, served, work, 0)
        for block in range(begin, end):
            _load_keys(inputs.k, rings.k, step, all, work, block, 0)
            if block == begin:  # after k, since the last tile may still hold q's buffer
                _load_queries(inputs.q, rings.q, served, work, 0)
            if inputs.staged_bias:
                _load_queries(inputs.bias, rings.bias, step, work, block * inputs.k.rows)
            if block + 1 < end:
                _load_keys(inputs.v, rings.v, step, all, work, block, work.part * inputs.v.width)
            step += 1
        # The last v has to wait for its buffer anyway, so this is the time to look ahead.
        following = tickets.redeem(rings.tickets, schedule, all, tickets.draw(rings.tickets, schedule))
        if begin < end:
            _load_keys(inputs.v, rings.v, step - 1, all, work, end - 1, work.part * inputs.v.width)
        work, served = following, served + 1
    tickets.send(rings.tickets, served, work, 0, 0)
    ptx.let_next_kernel_start()


@gluon.jit
def _load_queries(tensor: mapped.Mapped, ring: Ring, step: gl.tensor, work: Work, col: gl.tensor) -> None:
    full = channel.acquire(ring.channel, step, _CONSUMERS * tensor.size)
    for consumer in gl.static_range(_CONSUMERS):
        row, sequence = work.first + consumer * ROWS, work.sequence
        buffer = _own(ring, step, consumer)
        mapped.load(
            tensor,
            sequence.q_batch,
            work.head,
            sequence.q_start + row,
            col,
            sequence.queries - row,
            full,
            buffer,
        )


@gluon.jit
def _load_keys(
    tensor: mapped.Mapped,
    ring: Ring,
    step: gl.tensor,
    all: Sequences,
    work: Work,
    block: gl.tensor,
    col: gl.tensor,
) -> None:
    key, head = block * tensor.rows, divide(work.head, all.group)
    batch, row = sequences.locate_keys(all, work.sequence, key)
    full = channel.acquire(ring.channel, step, tensor.size)
    mapped.load(tensor, batch, head, row, col, work.sequence.keys - key, full, _own(ring, step, 0))


@gluon.jit
def _own(ring: Ring, step: gl.tensor, consumer: gl.constexpr) -> gl.shared_memory_descriptor:
    per_stage: gl.constexpr = ring.tiles.shape[0] // ring.channel.full.shape[0]
    return ring.tiles.index(channel.stage(ring.channel, step) * per_stage + consumer)


@gluon.jit
def _consume(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    consumer: gl.constexpr,
) -> None:
    served, step = 0, 0
    work, begin, end = tickets.receive(rings.tickets, all, served)
    while work.exists:
        # The ring brings what any consumer needs. At the edge of a band, this one may need less.
        first, stop = sequences.key_blocks(work.sequence, work.first + consumer * ROWS, ROWS, inputs.k.rows)
        first, stop = sequences.clamp(first, begin, end), sequences.clamp(stop, begin, end)
        origin = step - begin

        channel.wait(rings.q.channel, served)
        top = gl.full([ROWS], scores.HIDDEN, gl.float32, gl.SliceLayout(1, tiles.wgmma_sums(inputs.k.rows)))
        sums, total = layouts.zeros(inputs.v.width), gl.zeros_like(top)
        if first < stop:
            _skip(inputs, rings, step, origin + first)
            sums, top, total = _attend(
                inputs, scoring, all, rings, work, served, origin, first, stop, top, total, consumer
            )
            step = origin + stop
        else:
            channel.release(rings.q.channel, served)
        _skip(inputs, rings, step, origin + end)
        _finish(
            inputs, output, scoring, all, rings, work, sums, softmax.scaled_top(scoring, top), total, consumer
        )
        served, step = served + 1, origin + end
        work, begin, end = tickets.receive(rings.tickets, all, served)
    if inputs.staged_out:
        hopper.tma.store_wait(0)


@gluon.jit
def _skip(inputs: Inputs, rings: Rings, begin: gl.tensor, end: gl.tensor) -> None:
    for step in range(begin, end):
        channel.wait(rings.k.channel, step)
        channel.release(rings.k.channel, step)
        if inputs.staged_bias:
            channel.wait(rings.bias.channel, step)
            channel.release(rings.bias.channel, step)
        channel.wait(rings.v.channel, step)
        channel.release(rings.v.channel, step)


@gluon.jit
def _attend(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    work: Work,
    served: gl.tensor,
    origin: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    consumer: gl.constexpr,
) -> gl.tuple:
    """Key blocks `first` to `stop`, which are at least one. Block b comes at step `origin + b`."""
    dtype: gl.constexpr = rings.v.tiles.dtype
    operand: gl.constexpr = layouts.left_operand(inputs.v.width)
    by_row: gl.constexpr = gl.SliceLayout(1, tiles.wgmma_sums(inputs.v.width))
    if inputs.q_in_registers:
        q = _own(rings.q, served, consumer).load(layouts.left_operand(inputs.k.rows))
        channel.release(rings.q.channel, served)
    else:
        q = _own(rings.q, served, consumer)

    started = _start_scores(q, rings.k, origin + first)
    weights, decay, top, total = _softmax(
        inputs, scoring, all, rings, work, origin, first, started, 0, top, total, consumer
    )
    p, sums = gl.convert_layout(weights.to(dtype), operand), layouts.zeros(inputs.v.width)
    for block in range(first + 1, stop):
        step = origin + block
        started = _start_scores(q, rings.k, step)
        channel.wait(rings.v.channel, step - 1)
        summing = hopper.warpgroup_mma(p, _own(rings.v, step - 1, 0), sums, is_async=True)
        weights, decay, top, total = _softmax(
            inputs, scoring, all, rings, work, origin, block, started, 1, top, total, consumer
        )
        sums, p = hopper.warpgroup_mma_wait(0, (summing, p))
        channel.release(rings.v.channel, step - 1)
        p = gl.convert_layout(weights.to(dtype), operand)
        sums *= gl.convert_layout(decay, by_row, assert_trivial=True)[:, None]
    if not inputs.q_in_registers:
        channel.release(rings.q.channel, served)
    last = origin + stop - 1
    channel.wait(rings.v.channel, last)
    summing = hopper.warpgroup_mma(p, _own(rings.v, last, 0), sums, is_async=True)
    sums, p = hopper.warpgroup_mma_wait(0, (summing, p))
    channel.release(rings.v.channel, last)
    return sums, top, total


@gluon.jit
def _start_scores(q: gl.tensor, ring: Ring, step: gl.tensor) -> gl.tensor:
    channel.wait(ring.channel, step)
    k = _own(ring, step, 0).permute((1, 0))
    return hopper.warpgroup_mma(q, k, layouts.zeros(k.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _softmax(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    work: Work,
    origin: gl.tensor,
    block: gl.tensor,
    started: gl.tensor,
    later: gl.constexpr,
    top: gl.tensor,
    total: gl.tensor,
    consumer: gl.constexpr,
) -> gl.tuple:
    """Take in the block whose product is `started`. `later` MMAs have been started since."""
    layout: gl.constexpr = tiles.wgmma_sums(inputs.k.rows)
    step, sequence = origin + block, work.sequence
    row, key = work.first + consumer * ROWS, block * inputs.k.rows
    down, across = tiles.indices(ROWS, inputs.k.rows, layout)
    rows, keys = row + down, key + across
    if inputs.staged_bias:
        channel.wait(rings.bias.channel, step)
        bias = _own(rings.bias, step, consumer).load(layout)
    else:
        bias = scores.load_bias(scoring, sequence, work.head, rows, keys)
    on_edge = sequences.crosses_edge(sequence, row, ROWS, key, inputs.k.rows)
    products = hopper.warpgroup_mma_wait(later, (started,))
    channel.release(rings.k.channel, step)
    if inputs.staged_bias:
        channel.release(rings.bias.channel, step)
    logits = scores.logits(scoring, sequence, products, bias, rows, keys, on_edge)[0]
    weights, decay, top, total = softmax.step(scoring, logits, top, total)
    if scoring.drops:
        weights = gl.where(scores.kept(scoring, all, sequence, work.head, rows, keys), weights, 0.0)
    return weights, decay, top, total


@gluon.jit
def _finish(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    work: Work,
    sums: gl.tensor,
    top: gl.tensor,
    total: gl.tensor,
    consumer: gl.constexpr,
) -> None:
    layout: gl.constexpr = tiles.wgmma_sums(output.width)
    by_row: gl.constexpr = gl.SliceLayout(1, layout)
    top, total = gl.convert_layout(top, by_row, True), gl.convert_layout(total, by_row, True)
    rows = outputs.tile_rows(output, work, consumer * ROWS + gl.arange(0, ROWS, by_row))
    if work.partial >= 0:
        dims = gl.arange(0, output.width, gl.SliceLayout(0, layout))[None, :]
        outputs.store_partial(output, work, rows, dims, sums, top, total)
    else:
        values = sums * outputs.finish(output, scoring, all, work, rows, top, total)[:, None]
        first, sequence = work.first + consumer * ROWS, work.sequence
        row, col, left = sequence.q_start + first, work.part * output.width, sequence.queries - first
        if not inputs.staged_out:
            layouts.store(output.out, sequence.q_batch, work.head, row, col, left, values)
        elif left > 0:
            buffer = rings.out.index(consumer)
            chunks = tiles.column_chunks(values, inputs.out.width, tiles.wgmma_sums(inputs.out.width))
            for index in gl.static_range(len(chunks)):
                mapped.store(
                    inputs.out,
                    sequence.q_batch,
                    work.head,
                    row,
                    col + index * inputs.out.width,
                    left,
                    buffer,
                    chunks[index],
                )
