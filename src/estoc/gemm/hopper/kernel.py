"""The Hopper kernel: one warp feeds a ring by TMA, and one or two warpgroups multiply from it.

Cooperative consumers each take half the rows of a tile. Ping-pong consumers take whole tiles in turn, so
that one's epilogue runs under the other's mainloop. Gluon's tensors are powers of two, so a tile 192 wide
is a tuple of column pieces, 128 and 64, each with its own map, ring and accumulator.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from estoc.device import channel, ptx, tiles
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import mapped, scheduler
from estoc.gemm import output as outputs


class Mainloop(NamedTuple):
    a: mapped.Mapped  # one consumer's rows
    b: tuple[mapped.Mapped, ...]
    prefetch_steps: Any
    rows: Any  # for each consumer
    widths: Any
    tile_k: Any
    stages: Any
    stage_bytes: Any
    consumers: Any
    sharers: Any  # consumers that work on the same tile
    registers: Any  # for each consumer thread


class Ring(NamedTuple):
    a: Any
    b: Any
    channel: channel.Channel
    turns: Any


@gluon.jit
def hopper_gemm(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
) -> None:
    ptx.prefetch_map(mainloop.a.tma.symbol)
    b = ()
    for piece in gl.static_range(len(mainloop.b)):
        ptx.prefetch_map(mainloop.b[piece].tma.symbol)
        b += (mapped.allocate(mainloop.b[piece], mainloop.stages),)
    a = mapped.allocate(mainloop.a, mainloop.stages * mainloop.sharers)
    ring = Ring(a, b, channel.allocate(mainloop.stages, mainloop.sharers), channel.barriers(2, 1))
    hopper.fence_async_shared()  # the copy engine must see the barriers initialised

    first = outputs.allocate(output, mainloop.rows, epilogue)
    if mainloop.consumers == 1:
        gl.warp_specialize(
            [
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, first, gl.constexpr(0))),
                (_produce, (mainloop, schedule, ring)),
            ],
            [1],
            [40],
        )
    else:
        second = outputs.allocate(output, mainloop.rows, epilogue)
        gl.warp_specialize(
            [
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, first, gl.constexpr(0))),
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, second, gl.constexpr(1))),
                (_produce, (mainloop, schedule, ring)),
            ],
            [4, 1],
            [mainloop.registers, 40],
        )


@gluon.jit
def _produce(mainloop: Mainloop, schedule: scheduler.Schedule, ring: Ring) -> None:
    """Keep the ring full for every K step that this block owns."""
    step = 0
    for index in range(scheduler.count(schedule, gl.program_id(0))):
        work = scheduler.work(schedule, gl.program_id(0), index)
        if index == 0:
            # The previous kernel may still be running. Nothing may be read yet, but the L2 can be warmed.
            for k in range(work.k_begin, gl.minimum(work.k_end, work.k_begin + mainloop.prefetch_steps)):
                _fetch(mainloop, work, k, ring, None)
            ptx.wait_for_previous_kernel()
        for k in range(work.k_begin, work.k_end):
            _fetch(mainloop, work, k, ring, step)
            step += 1
    ptx.let_next_kernel_start()


@gluon.jit
def _fetch(mainloop: Mainloop, work: scheduler.Work, k: gl.tensor, ring: Ring, step: gl.tensor) -> None:
    """Start one K step's copies: into the ring, or only into the L2 if `step` is None."""
    depth = k * mainloop.tile_k
    if step is not None:
        full = channel.acquire(ring.channel, step, mainloop.stage_bytes)
        stage = channel.stage(ring.channel, step)
    for role in gl.static_range(mainloop.sharers):
        row = work.row + role * mainloop.rows
        if step is None:
            mapped.prefetch(mainloop.a, work.batch, row, depth)
        else:
            mapped.load(
                mainloop.a, work.batch, row, depth, full, ring.a.index(stage * mainloop.sharers + role)
            )
    col = work.col
    for piece in gl.static_range(len(mainloop.b)):
        if step is None:
            mapped.prefetch(mainloop.b[piece], work.batch, col, depth)
        else:
            mapped.load(mainloop.b[piece], work.batch, col, depth, full, ring.b[piece].index(stage))
        col += mainloop.widths[piece]


@gluon.jit
def _consume(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
    ring: Ring,
    staging: gl.shared_memory_descriptor,
    consumer: gl.constexpr,
) -> None:
    """Multiply this consumer's share of the block's work, and write it out."""
    role: gl.constexpr = consumer % mainloop.sharers
    takes_turns: gl.constexpr = mainloop.consumers > mainloop.sharers
    layout: gl.constexpr = _accumulator_layout(output.chunk_cols)
    if output.by_tma:
        ptx.prefetch_map(output.matrix.tma.symbol)
    step = 0
    for index in range(scheduler.count(schedule, gl.program_id(0))):
        work = scheduler.work(schedule, gl.program_id(0), index)
        if not takes_turns or index % 2 == consumer:
            ptx.wait_for_previous_kernel()
            if takes_turns:
                mbarrier.wait(ring.turns.index(consumer), (index // 2 + 1 - consumer) & 1)
            chunks = _multiply(mainloop, ring, step, work.k_end - work.k_begin, consumer, output.chunk_cols)
            outputs.finish(output, schedule, fixup, epilogue, work, staging, chunks, layout, role)
        step += work.k_end - work.k_begin
    if output.by_tma:
        tma.store_wait(0)


@gluon.constexpr_function
def _accumulator_layout(cols: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, cols, 16])


@gluon.jit
def _zeros(rows: gl.constexpr, cols: gl.constexpr) -> gl.tensor:
    return gl.zeros([rows, cols], gl.float32, _accumulator_layout(cols))


@gluon.jit
def _multiply(
    mainloop: Mainloop,
    ring: Ring,
    first: gl.tensor,
    steps: gl.tensor,
    consumer: gl.constexpr,
    chunk_cols: gl.constexpr,
) -> gl.tuple:
    """The sums over `steps` stages of the ring, as column chunks. One step's MMAs stay in flight."""
    pieces: gl.constexpr = len(mainloop.b)
    sums = ()
    for piece in gl.static_range(pieces):
        sums += (hopper.warpgroup_mma_init(_zeros(mainloop.rows, mainloop.widths[piece])),)
    for step in range(first, first + steps):
        channel.wait(ring.channel, step)
        stage = channel.stage(ring.channel, step)
        a = ring.a.index(stage * mainloop.sharers + consumer % mainloop.sharers)
        a = mapped.view(a, mainloop.a.transposed)
        issued = ()
        for piece in gl.static_range(pieces):
            b = mapped.view(ring.b[piece].index(stage), not mainloop.b[piece].transposed)
            issued += (hopper.warpgroup_mma(a, b, sums[piece], is_async=True),)
        sums = issued
        hopper.warpgroup_mma_wait(pieces, sums)
        channel.release(ring.channel, step - 1, step > first)
    if mainloop.consumers > mainloop.sharers:
        mbarrier.arrive(ring.turns.index(1 - consumer))
    chunks = ()
    for piece in gl.static_range(pieces):
        done = hopper.warpgroup_mma_wait(0, (sums[piece],))
        chunks += tiles.column_chunks(done, chunk_cols, _accumulator_layout(chunk_cols))
    channel.release(ring.channel, first + steps - 1)
    return chunks
