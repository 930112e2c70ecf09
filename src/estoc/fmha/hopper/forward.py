"""The Hopper forward kernel: consumer warpgroups each own 64 queries, and share the keys that `feed` brings.

A consumer starts one block's q k^T and the previous block's p v together. Its softmax then runs under
the others' products.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import channel, compat, ptx, tiles, warps
from estoc.fmha import output as outputs
from estoc.fmha import scores, sequences, softmax, thirds
from estoc.fmha.feeding import feed as feeds
from estoc.fmha.feeding import mapped, tickets
from estoc.fmha.feeding.feed import Feed, Rings
from estoc.fmha.hopper import layouts, ports
from estoc.fmha.hopper.layouts import ROWS
from estoc.fmha.hopper.ports import Port
from estoc.fmha.output import Output
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.scores import Scoring
from estoc.fmha.sequences import Sequences


class Inputs(NamedTuple):
    feed: Feed
    out: Any
    staged_out: Any  # it leaves by TMA
    q_held: Any  # how many of q's pieces stay in registers
    registers: Any


class Consumer(NamedTuple):
    rings: Rings
    q: Port
    k: Port
    v: Port
    bias: Port
    turns: Any


@gluon.jit
def hopper_attention_forward(
    inputs: Inputs, output: Output, scoring: Scoring, all: Sequences, schedule: Schedule
) -> None:
    count: gl.constexpr = inputs.feed.consumers
    rings = feeds.allocate(inputs.feed, 4, count)
    out = mapped.allocate(inputs.out, count) if inputs.staged_out else rings.q.tiles
    turns = channel.barriers(count, 4)
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    rest: gl.constexpr = (504 if count == 2 else 512) - count * inputs.registers
    if count == 2:
        gl.warp_specialize(
            [
                (_consume, (inputs, output, scoring, all, rings, out, turns, gl.constexpr(0))),
                (_consume, (inputs, output, scoring, all, rings, out, turns, gl.constexpr(1))),
                (_deal, (inputs, all, schedule, rings)),
                (_stream, (inputs, all, rings)),
                (layouts.idle, ()),
            ],
            [4, 1, 1, 2],
            [inputs.registers, rest, rest, rest],
        )
    else:
        gl.warp_specialize(
            [
                (_consume, (inputs, output, scoring, all, rings, out, turns, gl.constexpr(0))),
                (_consume, (inputs, output, scoring, all, rings, out, turns, gl.constexpr(1))),
                (_consume, (inputs, output, scoring, all, rings, out, turns, gl.constexpr(2))),
                (_deal, (inputs, all, schedule, rings)),
                (_stream, (inputs, all, rings)),
                (layouts.idle, ()),
            ],
            [4, 4, 1, 1, 2],
            [inputs.registers, inputs.registers, rest, rest, rest],
        )


@gluon.jit
def _deal(inputs: Inputs, all: Sequences, schedule: Schedule, rings: Rings) -> None:
    feeds.deal(inputs.feed, all, schedule, rings)
    ptx.retire()


@gluon.jit
def _stream(inputs: Inputs, all: Sequences, rings: Rings) -> None:
    feeds.stream(inputs.feed, all, rings)
    ptx.retire()


@gluon.jit
def _await_turn(inputs: Inputs, own: Consumer, step: gl.tensor, consumer: gl.constexpr) -> None:
    """Three consumers would bunch up, so they start their products in order. Two alternate by themselves."""
    if inputs.feed.consumers > 2:
        ptx.wait(own.turns + 8 * consumer, (step + (consumer == 0)) & 1)


@gluon.jit
def _pass_turn(inputs: Inputs, own: Consumer, consumer: gl.constexpr) -> None:
    if inputs.feed.consumers > 2:
        warps.arrive(own.turns + 8 * ((consumer + 1) % inputs.feed.consumers))


@gluon.jit
def _consume(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    rings: Rings,
    out: gl.shared_memory_descriptor,
    turns: gl.shared_memory_descriptor,
    consumer: gl.constexpr,
) -> None:
    size: gl.constexpr = inputs.feed.k.rows
    own = Consumer(
        rings,
        ports.of(rings.q.channel),
        ports.of(rings.k.channel),
        ports.of(rings.v.channel),
        ports.of(rings.bias.channel),
        compat.shared_address(turns),
    )
    if inputs.staged_out:
        ptx.prefetch_map(inputs.out.tma.symbol)
    ptx.wait_for_previous_kernel()
    served, step = 0, 0
    work, begin, end = tickets.receive(rings.tickets, all, served)
    while work.exists:
        # The ring brings what any consumer needs. At the edge of a band, this one may need less.
        first, stop = sequences.key_blocks(work.sequence, work.first + consumer * ROWS, ROWS, size)
        first, stop = sequences.clamp(first, begin, end), sequences.clamp(stop, begin, end)
        origin = step - begin

        turn = served * inputs.feed.consumers + consumer
        ports.wait(own.q, turn)
        if first < stop:
            _skip(inputs, own, step, origin + first, consumer)
            sums, top, total = _attend(inputs, scoring, all, own, work, turn, origin, first, stop, consumer)
            step = origin + stop
        else:
            ports.release(own.q, turn)
            sums = layouts.zeros(inputs.feed.v.width)
            top = gl.full([ROWS], scores.HIDDEN, gl.float32, gl.SliceLayout(1, tiles.wgmma_sums(size)))
            total = gl.zeros_like(top).to(thirds.total_type(inputs.feed.k.pieces))
        _skip(inputs, own, step, origin + end, consumer)
        top = softmax.scaled_top(scoring, top)
        _finish(inputs, output, scoring, all, out.index(consumer), work, sums, top, total, consumer)
        served, step = served + 1, origin + end
        work, begin, end = tickets.receive(rings.tickets, all, served)
    if inputs.staged_out:
        hopper.tma.store_wait(0)
    ptx.retire()


@gluon.jit
def _skip(inputs: Inputs, own: Consumer, begin: gl.tensor, end: gl.tensor, consumer: gl.constexpr) -> None:
    for step in range(begin, end):
        _await_turn(inputs, own, step, consumer)
        _pass_turn(inputs, own, consumer)
        ports.wait(own.k, step)
        ports.release(own.k, step)
        if inputs.feed.staged_bias:
            ports.wait(own.bias, step * inputs.feed.consumers + consumer)
            ports.release(own.bias, step * inputs.feed.consumers + consumer)
        ports.wait(own.v, step)
        ports.release(own.v, step)


@gluon.jit
def _attend(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    own: Consumer,
    work: Work,
    turn: gl.tensor,
    origin: gl.tensor,
    first: gl.tensor,
    stop: gl.tensor,
    consumer: gl.constexpr,
) -> gl.tuple:
    """Key blocks `first` to `stop`, which are at least one. Block b comes at step `origin + b`."""
    size: gl.constexpr = inputs.feed.k.rows
    pieces: gl.constexpr = inputs.feed.k.pieces
    row = work.first + consumer * ROWS
    q: gl.tuple = ()
    for piece in gl.static_range(pieces):
        buffer = feeds.tile(own.rings.q, turn, piece)
        q += (buffer.load(tiles.wgmma_operand(size)) if piece < inputs.q_held else buffer,)

    ports.wait(own.k, origin + first)
    _await_turn(inputs, own, origin + first, consumer)
    started = _start(q, own.rings.k, origin + first, layouts.zeros(size), True, False)
    _pass_turn(inputs, own, consumer)
    logits = _logits(inputs, scoring, own, work, origin, first, started, 0, consumer)
    if inputs.q_held == pieces or first + 1 == stop:
        ports.release(own.q, turn)
    top = gl.max(logits, 1)
    words, shares = _weigh(inputs, scoring, logits, softmax.or_zero(top))
    total, sums = shares.to(thirds.total_type(pieces)), layouts.zeros(inputs.feed.v.width)

    for block in range(first + 1, stop):
        step, p = origin + block, _operand(inputs, scoring, all, work, row, block - 1, words)
        ports.wait(own.k, step)
        _await_turn(inputs, own, step, consumer)
        started = _start(q, own.rings.k, step, layouts.zeros(size), True, False)
        ports.wait(own.v, step - 1)
        summing = _start(p, own.rings.v, step - 1, sums, False, pieces == 1)
        _pass_turn(inputs, own, consumer)
        later: gl.constexpr = pieces * (pieces + 1) // 2
        logits = _logits(inputs, scoring, own, work, origin, block, started, later, consumer)
        if inputs.q_held < pieces and block + 1 == stop:
            ports.release(own.q, turn)
        sums = _add(own, step - 1, sums, summing, p)
        # Most blocks fit under the old top, which spares the search for a new one, and the rescaling.
        # Float32 would feel the rounding of the larger exponents.
        if pieces == 1:
            words, shares = _weigh(inputs, scoring, logits, top)
            if warps.any_past(shares, softmax.HEADROOM, 2):
                top, decay = softmax.lift(scoring, logits, top, layouts.any_in_row(shares, size))
                words, shares = _weigh(inputs, scoring, logits, softmax.or_zero(top))
                sums, total = layouts.scale_rows(sums, total, decay)
        else:
            top, decay = softmax.lift(scoring, logits, top, True)
            words, shares = _weigh(inputs, scoring, logits, softmax.or_zero(top))
            sums, total = layouts.scale_rows(sums, total, decay)
        total += shares
    last, p = origin + stop - 1, _operand(inputs, scoring, all, work, row, stop - 1, words)
    ports.wait(own.v, last)
    summing = _start(p, own.rings.v, last, sums, False, pieces == 1)
    total = gl.convert_layout(gl.sum(total, 1), gl.SliceLayout(1, tiles.wgmma_sums(size)), True)
    return _add(own, last, sums, summing, p), top, total


@gluon.jit
def _start(
    a: gl.tuple, ring: feeds.Ring, step: gl.tensor, sums: gl.tensor, turned: gl.constexpr, add: gl.constexpr
) -> gl.tensor:
    """Start a product with this step's tile. Of pieces, it takes those that matter, the smallest first."""
    for order in gl.static_range(len(a) - 1, -1, -1):
        for piece in gl.static_range(order + 1):
            b = feeds.tile(ring, step, order - piece)
            b = b.permute((1, 0)) if turned else b
            sums = hopper.warpgroup_mma(
                a[piece], b, sums, use_acc=add or order < len(a) - 1 or piece > 0, is_async=True
            )
    return sums


@gluon.jit
def _add(own: Consumer, step: gl.tensor, sums: gl.tensor, summing: gl.tensor, p: gl.tuple) -> gl.tensor:
    """End p v. Tensor cores truncate as they add, which float32 inputs can afford only within one block."""
    result = hopper.warpgroup_mma_wait(0, (summing,) + p)[0]
    ports.release(own.v, step)
    return result if len(p) == 1 else sums + result


@gluon.jit
def _logits(
    inputs: Inputs,
    scoring: Scoring,
    own: Consumer,
    work: Work,
    origin: gl.tensor,
    block: gl.tensor,
    started: gl.tensor,
    later: gl.constexpr,
    consumer: gl.constexpr,
) -> gl.tensor:
    """Of the block whose product is `started`. `later` MMAs have been started since."""
    size: gl.constexpr = inputs.feed.k.rows
    layout: gl.constexpr = tiles.wgmma_sums(size)
    step, sequence = origin + block, work.sequence
    row, key = work.first + consumer * ROWS, block * size
    down, across = tiles.indices(ROWS, size, layout)
    if inputs.feed.staged_bias:
        ports.wait(own.bias, step * inputs.feed.consumers + consumer)
        bias = feeds.tile(own.rings.bias, step * inputs.feed.consumers + consumer).load(layout)
    else:
        bias = scores.load_bias(scoring, sequence, work.head, row + down, key + across)
    on_edge = sequences.crosses_edge(sequence, row, ROWS, key, size)
    if inputs.feed.staged_bias:
        compat.barrier()  # waits for the loads
        ports.release(own.bias, step * inputs.feed.consumers + consumer)
    products = hopper.warpgroup_mma_wait(later, (started,))
    ports.release(own.k, step)
    logits = scores.unmasked(scoring, products, bias)[0]
    if on_edge:
        begin, end = sequences.keys_seen(sequence, row + down)
        logits = layouts.hide_outside(logits, across, begin - key, end - key)
    return logits


@gluon.jit
def _weigh(inputs: Inputs, scoring: Scoring, logits: gl.tensor, top: gl.tensor) -> gl.tuple:
    """The packed pieces of the weights, and each thread's share of their rows' sums."""
    dtype: gl.constexpr = inputs.feed.v.tma.descriptor.dtype
    weights = softmax.relative(scoring, logits, top)
    words: gl.tuple = ()
    rest = weights
    for piece in gl.static_range(inputs.feed.k.pieces):
        words += (layouts.pack(rest, dtype),)
        rest -= layouts.unpack(words[piece], dtype, tiles.wgmma_sums(logits.shape[1])).to(gl.float32)
    return words, layouts.thread_sums(weights)


@gluon.jit
def _operand(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    work: Work,
    row: gl.tensor,
    block: gl.tensor,
    words: gl.tuple,
) -> gl.tuple:
    """The weights that dropout leaves, as the tensor cores take them."""
    size: gl.constexpr = inputs.feed.k.rows
    layout: gl.constexpr = tiles.wgmma_operand(inputs.feed.v.width)
    p = [layouts.unpack(each, inputs.feed.v.tma.descriptor.dtype, layout) for each in words]
    if scoring.drops:
        down, across = tiles.indices(ROWS, size, layout)
        keep = scores.kept(scoring, all, work.sequence, work.head, row + down, block * size + across)
        p = [gl.where(keep, each, 0.0) for each in p]
    return p


@gluon.jit
def _finish(
    inputs: Inputs,
    output: Output,
    scoring: Scoring,
    all: Sequences,
    buffer: gl.shared_memory_descriptor,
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
        factor, top, total = outputs.close(output, scoring, rows, top, total)
        values = sums * factor[:, None]
        first, sequence = work.first + consumer * ROWS, work.sequence
        row, col, left = sequence.q_start + first, work.part * output.width, sequence.queries - first
        if not inputs.staged_out:
            layouts.store(output.out, sequence.q_batch, work.head, row, col, left, values)
        elif left > 0:
            chunks = tiles.column_chunks(values, inputs.out.width, tiles.wgmma_sums(inputs.out.width))
            for index in gl.static_range(len(chunks)):
                at = col + index * inputs.out.width
                mapped.store(inputs.out, sequence.q_batch, work.head, row, at, left, buffer, chunks[index])
        outputs.store_lse(output, all, work, rows, top, total)  # last, or the fence would wait for it
