"""The Hopper backward kernel. A block keeps a tile of k and v, and streams the queries that see it.

Scores are transposed, [keys, queries]. With narrow heads each of the two consumers owns 64 keys, and feeds
dk and dv from its registers. With wide heads those sums would not fit, so the consumers share 64 keys: each
scores half the queries, and sums half the columns.

dq needs both consumers' score gradients, so these pass through shared memory. Each consumer adds half of
the tile's dq to the sums in global memory.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import channel, compat, ptx, tiles
from estoc.fmha import schedule as schedules
from estoc.fmha import scores, sequences, softmax
from estoc.fmha.feeding import mapped, tickets
from estoc.fmha.hopper import dq as dqs
from estoc.fmha.hopper import layouts, ports
from estoc.fmha.hopper.dq import QuerySums
from estoc.fmha.hopper.layouts import ROWS
from estoc.fmha.portable.backward import KeyGradients
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.scores import Scoring
from estoc.fmha.sequences import Sequence, Sequences


class Inputs(NamedTuple):
    q: mapped.Mapped
    k: mapped.Mapped
    v: mapped.Mapped
    grad: mapped.Mapped
    bias: Any
    saved: softmax.Saved
    counter: Any
    staged_bias: Any  # it comes by TMA; otherwise consumers read it themselves
    stages: Any
    exchanges: Any  # buffers for score gradients
    wide: Any
    with_dq: Any
    lag: Any  # steps by which dq trails, so that neither consumer waits for the other


class Shared(NamedTuple):
    k: Any
    v: Any
    keys: channel.Channel
    q: Any
    grad: Any
    bias: Any
    saved: Any
    queries: channel.Channel
    dscores: Any
    weights: Any
    exchange: channel.Channel
    tickets: tickets.Tickets


class Ports(NamedTuple):
    queries: ports.Port
    exchange: ports.Port


@gluon.jit
def hopper_attention_backward(
    inputs: Inputs, result: KeyGradients, dq: QuerySums, scoring: Scoring, all: Sequences, schedule: Schedule
) -> None:
    q, grad = mapped.allocate(inputs.q, inputs.stages), mapped.allocate(inputs.grad, inputs.stages)
    # Some consumers take 32 queries each, and a slice may not cut through a swizzle.
    queries: gl.constexpr = 32 if inputs.wide or dq.cols < ROWS else 64
    layout: gl.constexpr = tiles.swizzled([inputs.k.rows, queries], q.dtype)
    shape: gl.constexpr = [inputs.exchanges, inputs.k.rows, inputs.q.rows]
    shared = Shared(
        mapped.allocate(inputs.k, 1),
        mapped.allocate(inputs.v, 1),
        channel.allocate(1, 2),
        q,
        grad,
        mapped.allocate(inputs.bias, inputs.stages) if inputs.staged_bias else q,
        gl.allocate_shared_memory(gl.float32, [2 * inputs.stages, inputs.q.rows], tickets.VECTOR),
        channel.allocate(inputs.stages, 8),
        gl.allocate_shared_memory(q.dtype, shape, layout) if inputs.with_dq or inputs.wide else q,
        gl.allocate_shared_memory(q.dtype, shape, layout) if inputs.wide else q,
        channel.Channel(channel.barriers(inputs.exchanges, 8), channel.barriers(inputs.exchanges, 8)),
        tickets.allocate(inputs.counter, 3),
    )
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised
    gl.warp_specialize(
        [
            (_consume, (inputs, result, dq, scoring, all, shared, gl.constexpr(0))),
            (_consume, (inputs, result, dq, scoring, all, shared, gl.constexpr(1))),
            (_deal, (inputs, dq, all, schedule, shared)),
            (_stream, (inputs, scoring, all, shared)),
            (_clear, (inputs, dq)),
        ],
        [4, 1, 1, 2],
        [240, 24, 24, 24],
    )


@gluon.jit
def _deal(inputs: Inputs, dq: QuerySums, all: Sequences, schedule: Schedule, shared: Shared) -> None:
    work, served = tickets.first(shared.tickets, schedule, all), 0
    ptx.wait_for_previous_kernel()
    while work.exists:
        begin, end = schedules.query_blocks(schedule, work, inputs.q.rows)
        if inputs.with_dq:
            dqs.wait_until_clear(dq, dqs.place(dq, all, work.sequence, work.head * all.group.value, 0))
        tickets.send(shared.tickets, served, work, begin, end)
        _load_keys(inputs, shared, served, work)
        work = tickets.following(shared.tickets, schedule, all, served)
        served += 1
    tickets.send(shared.tickets, served, work, 0, 0)
    ptx.let_next_kernel_start()
    ptx.retire()


@gluon.jit
def _clear(inputs: Inputs, dq: QuerySums) -> None:
    if inputs.with_dq:
        ptx.wait_for_previous_kernel()
        dqs.clear(dq)
    ptx.retire()


@gluon.jit
def _stream(inputs: Inputs, scoring: Scoring, all: Sequences, shared: Shared) -> None:
    ptx.wait_for_previous_kernel()
    served, step = 0, 0
    work, begin, end = tickets.receive(shared.tickets, all, served)
    while work.exists:
        head, block, steps = work.head * all.group.value, begin, (end - begin) * all.group.value
        tickets.want(shared.tickets, steps == 0)
        for index in range(steps):
            _load_queries(inputs, scoring, all, shared, step, work, head, block * inputs.q.rows)
            tickets.want(shared.tickets, index + 1 == steps)
            head, block = schedules.advance(head, block, begin, end)
            step += 1
        served += 1
        work, begin, end = tickets.receive(shared.tickets, all, served)
    ptx.retire()


@gluon.jit
def _load_keys(inputs: Inputs, shared: Shared, served: gl.tensor, work: Work) -> None:
    sequence = work.sequence
    row, left = sequence.k_start + work.first, sequence.keys - work.first
    full = channel.acquire(shared.keys, served, inputs.k.size + inputs.v.size)
    mapped.load(inputs.k, sequence.k_batch, work.head, row, 0, left, full, shared.k.index(0))
    mapped.load(inputs.v, sequence.k_batch, work.head, row, 0, left, full, shared.v.index(0))


@gluon.jit
def _load_queries(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    shared: Shared,
    step: gl.tensor,
    work: Work,
    head: gl.tensor,
    first: gl.tensor,
) -> None:
    sequence, stage = work.sequence, channel.stage(shared.queries, step)
    rows = first + gl.arange(0, inputs.q.rows, gl.BlockedLayout([1], [32], [1], [0]))
    shift, delta = softmax.load_saved(scoring, inputs.saved, all, sequence, head, rows)
    channel.wait_until_free(shared.queries, step)
    shared.saved.index(2 * stage).store(shift)
    shared.saved.index(2 * stage + 1).store(delta)
    compat.barrier()  # one lane's arrival must cover every lane's stores
    full = shared.queries.full.index(stage)
    mbarrier.expect(full, inputs.q.size + inputs.grad.size + (inputs.bias.size if inputs.staged_bias else 0))
    batch, row, left = sequence.q_batch, sequence.q_start + first, sequence.queries - first
    mapped.load(inputs.q, batch, head, row, 0, left, full, shared.q.index(stage))
    mapped.load(inputs.grad, batch, head, row, 0, left, full, shared.grad.index(stage))
    if inputs.staged_bias:
        mapped.load(inputs.bias, batch, head, row, work.first, left, full, shared.bias.index(stage))


@gluon.jit
def _half(
    buffer: gl.shared_memory_descriptor, consumer: gl.constexpr, dim: gl.constexpr, halved: gl.constexpr
) -> gl.shared_memory_descriptor:
    if halved:
        return buffer.slice(consumer * (buffer.shape[dim] // 2), buffer.shape[dim] // 2, dim)
    else:
        return buffer


@gluon.jit
def _held(buffers: gl.shared_memory_descriptor, step: gl.tensor) -> gl.shared_memory_descriptor:
    """The one buffer. If its index looked constant, its MMA descriptors would be hoisted, and spill."""
    return buffers.index(step >> 31)


@gluon.jit
def _start(a: gl.tensor, b: gl.shared_memory_descriptor) -> gl.tensor:
    return hopper.warpgroup_mma(a, b, layouts.zeros(b.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _consume(
    inputs: Inputs,
    result: KeyGradients,
    dq: QuerySums,
    scoring: Scoring,
    all: Sequences,
    shared: Shared,
    consumer: gl.constexpr,
) -> None:
    wide: gl.constexpr = inputs.wide
    k_cols: gl.constexpr = inputs.k.width // 2 if wide else inputs.k.width
    v_cols: gl.constexpr = inputs.v.width // 2 if wide else inputs.v.width
    ptx.wait_for_previous_kernel()
    own = Ports(ports.of(shared.queries), ports.of(shared.exchange))
    served, origin = 0, 0
    work, begin, end = tickets.receive(shared.tickets, all, served)
    while work.exists:
        sequence = work.sequence
        stop = origin + (end - begin) * all.group.value
        key = work.first + (0 if wide else consumer * ROWS)
        dk, dv = layouts.zeros(k_cols), layouts.zeros(v_cols)
        head, block = work.head * all.group.value, begin
        place = dqs.place(dq, all, sequence, head, block)
        channel.wait(shared.keys, served)
        first, last = sequences.query_blocks(sequence, key, ROWS, inputs.q.rows)
        for step in range(origin, stop):
            earlier, place = place, dqs.place(dq, all, sequence, head, block)
            target = earlier if inputs.lag else place
            if inputs.q.rows < inputs.k.rows and (block < first) | (block >= last):
                _pass(inputs, dq, shared, own, step, origin, target, consumer)
            else:
                weights, dscores = _score(
                    inputs, scoring, all, shared, own, sequence, step, head, block, key, consumer
                )
                dk, dv = _sum(
                    inputs, dq, shared, own, step, origin, target, weights, dscores, dk, dv, consumer
                )
            head, block = schedules.advance(head, block, begin, end)
        if inputs.lag:
            if origin < stop:
                _dq_alone(dq, shared, own, stop - 1, place, consumer)
        channel.release(shared.keys, served)

        batch, row, left = sequence.k_batch, sequence.k_start + key, sequence.keys - key
        layouts.store(
            result.dv, batch, work.head, row, consumer * v_cols * wide, left, dv * scoring.kept_scale
        )
        layouts.store(result.dk, batch, work.head, row, consumer * k_cols * wide, left, dk * scoring.scale)
        served, origin = served + 1, stop
        work, begin, end = tickets.receive(shared.tickets, all, served)
    ptx.retire()


@gluon.jit
def _score(
    inputs: Inputs,
    scoring: Scoring,
    all: Sequences,
    shared: Shared,
    own: Ports,
    sequence: Sequence,
    step: gl.tensor,
    head: gl.tensor,
    block: gl.tensor,
    key: gl.tensor,
    consumer: gl.constexpr,
) -> gl.tuple:
    """This consumer's weights, and the gradient of its scores, both rounded for the tensor cores."""
    wide: gl.constexpr = inputs.wide
    count: gl.constexpr = inputs.q.rows // 2 if wide else inputs.q.rows
    layout: gl.constexpr = tiles.wgmma_sums(count)
    stage = channel.stage(shared.queries, step)
    ports.wait(own.queries, step)
    q, grad = (
        _half(shared.q.index(stage), consumer, 0, wide),
        _half(shared.grad.index(stage), consumer, 0, wide),
    )
    first = _start(_half(_held(shared.k, step), consumer, 0, not wide), q.permute((1, 0)))
    second = _start(_half(_held(shared.v, step), consumer, 0, not wide), grad.permute((1, 0)))

    row = block * inputs.q.rows + consumer * count * wide
    down, across = tiles.indices(ROWS, count, layout)
    keys, rows = key + down, row + across
    products = hopper.warpgroup_mma_wait(1, (first,))
    if inputs.staged_bias:
        bias = _half(shared.bias.index(stage), consumer, 0 if wide else 1, True).permute((1, 0)).load(layout)
    else:
        bias = scores.load_bias(scoring, sequence, head, rows, keys)
    logits, slope = scores.unmasked(scoring, products, bias)
    if sequences.crosses_edge(sequence, row, count, key, ROWS):
        begin, end = sequences.seen_by(sequence, keys)
        logits = layouts.hide_outside(logits, across, begin - row, end - row)
    shift = _half(shared.saved.index(2 * stage), consumer, 0, wide).load(gl.SliceLayout(0, layout))
    weights = softmax.weights(scoring, logits, shift[None, :])
    if count > ROWS:  # this has passed, but its branch keeps ptxas from holding shift and delta at once
        ports.wait(own.queries, step)
    delta = _half(shared.saved.index(2 * stage + 1), consumer, 0, wide).load(gl.SliceLayout(0, layout))
    dweights = hopper.warpgroup_mma_wait(0, (second,))
    weights, dlogits = scores.gradients(
        scoring, all, sequence, weights, dweights, delta[None, :], head, rows, keys
    )
    return weights.to(q.dtype), (dlogits * slope).to(q.dtype)


@gluon.jit
def _sum(
    inputs: Inputs,
    dq: QuerySums,
    shared: Shared,
    own: Ports,
    step: gl.tensor,
    origin: gl.tensor,
    place: gl.tensor,
    weights: gl.tensor,
    dscores: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    consumer: gl.constexpr,
) -> gl.tuple:
    """One step's share of dv, dq and dk. dq leaves while dk is being summed."""
    wide: gl.constexpr = inputs.wide
    stage, swap = channel.stage(shared.queries, step), channel.stage(shared.exchange, step)
    q, grad = (
        _half(shared.q.index(stage), consumer, 1, wide),
        _half(shared.grad.index(stage), consumer, 1, wide),
    )
    if wide:
        ports.wait_until_free(own.exchange, step)
        _half(shared.weights.index(swap), consumer, 1, True).store(weights)
        _publish(shared, own, step, dscores, consumer, 1)
        ports.wait(own.exchange, step)
        p, ds = shared.weights.index(swap), shared.dscores.index(swap)
        dv = hopper.warpgroup_mma(p, grad, dv, is_async=True)
    else:
        p = gl.convert_layout(weights, tiles.wgmma_operand(dv.shape[1]))
        ds = gl.convert_layout(dscores, tiles.wgmma_operand(dk.shape[1]))
        dv = hopper.warpgroup_mma(p, grad, dv, is_async=True)
        if inputs.with_dq:
            ports.wait_until_free(own.exchange, step)
            _publish(shared, own, step, dscores, consumer, 0)
    # A tile's first step has none to trail. It multiplies its own and drops that, as a branch would
    # make the assembler serialise the MMAs.
    due = step - inputs.lag >= origin
    if inputs.with_dq:
        part = _start_dq(dq, shared, own, gl.maximum(step - inputs.lag, origin), consumer)
    dk = hopper.warpgroup_mma(ds, q, dk, is_async=True)
    if inputs.with_dq:
        dqs.add(dq, place, hopper.warpgroup_mma_wait(1, (part,)), due, consumer)
    dk, dv, p, ds = hopper.warpgroup_mma_wait(0, (dk, dv, p, ds))
    ports.release(own.queries, step)
    if inputs.with_dq or wide:
        if due:
            ports.release(own.exchange, step - inputs.lag)
    return dk, dv


@gluon.jit
def _pass(
    inputs: Inputs,
    dq: QuerySums,
    shared: Shared,
    own: Ports,
    step: gl.tensor,
    origin: gl.tensor,
    place: gl.tensor,
    consumer: gl.constexpr,
) -> None:
    """A step whose queries see only the other consumer's keys. Just the share of dq is left."""
    ports.wait(own.queries, step)
    ports.release(own.queries, step)
    if inputs.with_dq:
        ports.wait_until_free(own.exchange, step)
        _publish(shared, own, step, layouts.zeros(inputs.q.rows).to(shared.dscores.dtype), consumer, 0)
        if step - inputs.lag >= origin:
            _dq_alone(dq, shared, own, step - inputs.lag, place, consumer)


@gluon.jit
def _dq_alone(
    dq: QuerySums, shared: Shared, own: Ports, step: gl.tensor, place: gl.tensor, consumer: gl.constexpr
) -> None:
    part = hopper.warpgroup_mma_wait(0, (_start_dq(dq, shared, own, step, consumer),))
    ports.release(own.exchange, step)
    dqs.add(dq, place, part, True, consumer)


@gluon.jit
def _publish(
    shared: Shared, own: Ports, step: gl.tensor, dscores: gl.tensor, consumer: gl.constexpr, dim: gl.constexpr
) -> None:
    _half(shared.dscores.index(channel.stage(shared.exchange, step)), consumer, dim, True).store(dscores)
    hopper.fence_async_shared()
    ports.publish(own.exchange, step)


@gluon.jit
def _start_dq(
    dq: QuerySums, shared: Shared, own: Ports, step: gl.tensor, consumer: gl.constexpr
) -> gl.tensor:
    ports.wait(own.exchange, step)
    dscores, k = shared.dscores.index(channel.stage(shared.exchange, step)), _held(shared.k, step)
    if dq.cols < ROWS:
        return _start(k.permute((1, 0)), _half(dscores, consumer, 1, True))
    else:
        half = _half(dscores, consumer, 1, dq.tile > ROWS)
        return _start(half.permute((1, 0)), _half(k, consumer, 1, dq.tile == ROWS))
