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

from estoc.device import channel, compat, ptx, tiles
from estoc.device import team as teams
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import mapped, scheduler
from estoc.gemm import output as outputs


class Mainloop(NamedTuple):
    a: mapped.Mapped  # one consumer's rows
    b: tuple[mapped.Mapped, ...]
    team: teams.Team
    rows: Any  # for each consumer
    cols: Any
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
    channel: teams.Channel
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
    b: gl.tuple = ()
    for piece in gl.static_range(len(mainloop.b)):
        ptx.prefetch_map(mainloop.b[piece].tma.symbol)
        b += (mapped.allocate(mainloop.b[piece], mainloop.stages),)
    a = mapped.allocate(mainloop.a, mainloop.stages * mainloop.sharers)
    addresses = (compat.shared_address(a), [compat.shared_address(buffers) for buffers in b])
    turns = channel.barriers(2, 1) if mainloop.consumers > mainloop.sharers else a
    ring = Ring(a, b, teams.allocate(mainloop.stages, mainloop.sharers), turns)

    # The producer goes on in the warps that start the kernel, since everything waits for its first load.
    first = outputs.allocate(output, mainloop.rows, epilogue)
    if mainloop.consumers == 1:
        gl.warp_specialize(
            [
                (_produce, (mainloop, schedule, ring, addresses)),
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, first, gl.constexpr(0))),
            ],
            [4],
            [mainloop.registers],
        )
    else:
        second = outputs.allocate(output, mainloop.rows, epilogue)
        gl.warp_specialize(
            [
                (_produce, (mainloop, schedule, ring, addresses)),
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, first, gl.constexpr(0))),
                (_consume, (mainloop, output, schedule, fixup, epilogue, ring, second, gl.constexpr(1))),
            ],
            [4, 4],
            [mainloop.registers, mainloop.registers],
        )
    teams.keep(ring.channel)


@gluon.jit
def _own_work(
    mainloop: Mainloop, schedule: scheduler.Schedule, index: gl.tensor, role: gl.constexpr
) -> scheduler.Work:
    """The scheduler's tile is the whole team's. Move its corner to that of one role in this block."""
    work = scheduler.work(schedule, ptx.cluster_index(), index)
    down, across = teams.place(mainloop.team)
    row, col = work.row + (down * mainloop.sharers + role) * mainloop.rows, work.col + across * mainloop.cols
    return scheduler.Work(work.batch, row, col, work.k_begin, work.k_end, work.tile, work.block)


@gluon.jit
def _produce(mainloop: Mainloop, schedule: scheduler.Schedule, ring: Ring, addresses: gl.tuple) -> None:
    """Keep the ring full for every K step that this block owns."""
    teams.join(mainloop.team)
    if ptx.is_leader():
        along_row, along_column = teams.turns(mainloop.team)
        step = 0
        for index in range(scheduler.count(schedule, ptx.cluster_index())):
            work = _own_work(mainloop, schedule, index, 0)
            ptx.wait_for_previous_kernel()
            for k in range(work.k_begin, work.k_end):
                full = teams.acquire(ring.channel, step, mainloop.stage_bytes)
                stage, depth = channel.stage(ring.channel.barriers, step), k * mainloop.tile_k
                for role in gl.static_range(mainloop.sharers):
                    row, slot = work.row + role * mainloop.rows, stage * mainloop.sharers + role
                    mapped.load_for_team(
                        mainloop.a, work.batch, row, depth, full, addresses[0], slot, along_row
                    )
                col = work.col
                for piece in gl.static_range(len(mainloop.b)):
                    b = addresses[1][piece]
                    mapped.load_for_team(
                        mainloop.b[piece], work.batch, col, depth, full, b, stage, along_column
                    )
                    col += mainloop.widths[piece]
                step += 1
        ptx.let_next_kernel_start()
        teams.leave(mainloop.team, ring.channel, step)
    ptx.retire()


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
    layout: gl.constexpr = tiles.wgmma_sums(output.chunk_cols)
    if output.by_tma:
        ptx.prefetch_map(output.matrix.tma.symbol)
    teams.join(mainloop.team)
    member = ptx.cluster_rank() * mainloop.sharers + role
    step = 0
    for index in range(scheduler.count(schedule, ptx.cluster_index())):
        work = _own_work(mainloop, schedule, index, role)
        if not takes_turns or index % 2 == consumer:
            ptx.wait_for_previous_kernel()
            if takes_turns:
                mbarrier.wait(ring.turns.index(consumer), (index // 2 + 1 - consumer) & 1)
            chunks = _multiply(mainloop, ring, step, work.k_end - work.k_begin, consumer, output.chunk_cols)
            outputs.finish(output, schedule, fixup, epilogue, work, staging, chunks, layout, member)
        step += work.k_end - work.k_begin
    if output.by_tma:
        tma.store_wait(0)
    ptx.retire()


@gluon.jit
def _zeros(rows: gl.constexpr, cols: gl.constexpr) -> gl.tensor:
    return gl.zeros([rows, cols], gl.float32, tiles.wgmma_sums(cols))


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
    sums: gl.tuple = ()
    for piece in gl.static_range(pieces):
        sums += (hopper.warpgroup_mma_init(_zeros(mainloop.rows, mainloop.widths[piece])),)
    for step in range(first, first + steps):
        channel.wait(ring.channel.barriers, step)
        stage = channel.stage(ring.channel.barriers, step)
        a = ring.a.index(stage * mainloop.sharers + consumer % mainloop.sharers)
        a = mapped.view(a, mainloop.a.transposed)
        issued: gl.tuple = ()
        for piece in gl.static_range(pieces):
            b = mapped.view(ring.b[piece].index(stage), not mainloop.b[piece].transposed)
            issued += (hopper.warpgroup_mma(a, b, sums[piece], is_async=True),)
        sums = issued
        hopper.warpgroup_mma_wait(pieces, sums)
        teams.release(mainloop.team, ring.channel, step - 1, step > first)
    if mainloop.consumers > mainloop.sharers:
        mbarrier.arrive(ring.turns.index(1 - consumer))
    chunks: gl.tuple = ()
    for piece in gl.static_range(pieces):
        done = hopper.warpgroup_mma_wait(0, (sums[piece],))
        chunks += tiles.column_chunks(done, chunk_cols, tiles.wgmma_sums(chunk_cols))
    teams.release(mainloop.team, ring.channel, first + steps - 1)
    return chunks
