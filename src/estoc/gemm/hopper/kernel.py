"""The Hopper kernel: one warp feeds a ring by TMA, and one or two warpgroups multiply from it.

Cooperative consumers each take half the rows of a tile. Ping-pong consumers take whole tiles in turn, so
that one's epilogue runs under the other's mainloop. A format brings its feeds and its MMA step.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from estoc.device import channel, compat, ptx, tiles
from estoc.device import team as teams
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import groups, mapped, scheduler, strided
from estoc.gemm import output as outputs
from estoc.gemm.hopper import gather as gathers
from estoc.gemm.hopper import weaving
from estoc.gemm.hopper.ring import Mainloop, Ring, await_turn


@gluon.jit
def hopper_gemm(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
    gather: gathers.Gather,
) -> None:
    a = _allocate(mainloop.a, mainloop.stages * mainloop.sharers)
    b = _allocate(mainloop.b, mainloop.stages)
    addresses = ([compat.shared_address(each) for each in a], [compat.shared_address(each) for each in b])
    turns = channel.barriers(2, 1) if mainloop.alternates or mainloop.consumers > mainloop.sharers else a[0]
    ring = Ring(a, b, teams.allocate(mainloop.stages, mainloop.sharers), turns)
    inbox = gathers.allocate(gather, mainloop, addresses) if gather.slots else ()
    staging = [outputs.allocate(output, mainloop.rows, epilogue) for _ in (0, 1)[: mainloop.consumers]]

    # The producer goes on in the warps that start the kernel, since everything waits for its first load.
    gl.warp_specialize(
        [
            (_produce, (mainloop, schedule, epilogue, ring, addresses))
            if i < 0
            else (_consume, (mainloop, output, schedule, fixup, epilogue, gather, ring, inbox, staging[i], i))
            for i in (-1, 0, 1)[: 1 + mainloop.consumers]
        ],
        [4] * mainloop.consumers,
        [mainloop.registers] * mainloop.consumers,
    )
    teams.keep(ring.channel)
    if gather.slots:
        inbox.barriers._keep_alive()  # type: ignore[union-attr]


@gluon.jit
def _allocate(feeds: gl.tuple, count: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for index in gl.static_range(len(feeds)):
        ptx.prefetch_map(feeds[index].matrix.tma.symbol)
        buffers += (mapped.allocate(feeds[index].matrix, count * feeds[index].repeats),)
    return buffers


@gluon.jit
def _load(
    feeds: gl.tuple,
    batch: gl.tuple,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.tensor,
    addresses: gl.tuple,
    slot: gl.tensor,
    turn: teams.Turn,
) -> None:
    for index in gl.static_range(len(feeds)):
        for repeat in gl.static_range(feeds[index].repeats):
            below = repeat * feeds[index].matrix.tma.descriptor.block_type.shape[2]
            top, left = row + feeds[index].offset + below, k * feeds[index].depth
            place = slot * feeds[index].repeats + repeat
            if feeds[index].woven:
                weaving.load_for_team(feeds[index], batch, top, left, full, addresses[index], place, turn)
            else:
                mapped.load_for_team(
                    feeds[index].matrix, batch, top, left, full, addresses[index], place, turn
                )


@gluon.jit
def _own_work(
    mainloop: Mainloop, schedule: scheduler.Schedule, index: gl.tensor, role: gl.constexpr
) -> scheduler.Work:
    """The scheduler's tile is the whole team's. Move its corner to that of one role in this block."""
    work = scheduler.work(schedule, teams.number(mainloop.team), index)
    down, across = teams.place(mainloop.team)
    row, col = work.row + (down * mainloop.sharers + role) * mainloop.rows, work.col + across * mainloop.cols
    return scheduler.moved(work, row, col)


@gluon.jit
def _prefetch(mainloop: Mainloop, epilogue: epilogues.Epilogue, work: scheduler.Work) -> None:
    """For a block's first work. The L2 is coherent, so this need not wait for the previous kernel."""
    for k in range(work.k_begin, gl.minimum(work.k_end, work.k_begin + mainloop.lead)):
        for role in gl.static_range(mainloop.sharers):
            row = work.row + role * mainloop.rows
            if mainloop.a[0].woven:
                weaving.prefetch(mainloop.a[0], row, k * mainloop.a[0].depth)
            else:
                mapped.prefetch(mainloop.a[0].matrix, work.batch, row, k * mainloop.a[0].depth)
    rows: gl.constexpr = mainloop.rows * mainloop.sharers
    for index in gl.static_range(len(epilogue.factors)):
        strided.prefetch(epilogue.factors[index].matrix, work.batch, work.row, work.col, rows, mainloop.cols)


@gluon.jit
def _produce(
    mainloop: Mainloop,
    schedule: scheduler.Schedule,
    epilogue: epilogues.Epilogue,
    ring: Ring,
    addresses: gl.tuple,
) -> None:
    """Keep the ring full for every K step that this block owns."""
    teams.join(mainloop.team)
    # Finding a group's tile takes a whole warp, so there the leader acts alone only within a tile.
    grouped: gl.constexpr = len(schedule.groups) > 0
    if grouped:
        ptx.wait_for_previous_kernel()
        schedule = scheduler.surveyed(schedule)
    if grouped or ptx.is_leader():
        along_row, along_column = teams.turns(mainloop.team)
        step = 0
        for index in range(scheduler.count(schedule, teams.number(mainloop.team))):
            work = _own_work(mainloop, schedule, index, 0)
            following = step + (work.k_end - work.k_begin)
            if not grouped or ptx.is_leader():
                if not grouped and index == 0:
                    _prefetch(mainloop, epilogue, work)
                ptx.wait_for_previous_kernel()
                for k in range(work.k_begin, work.k_end):
                    full = teams.acquire(ring.channel, step, mainloop.stage_bytes)
                    stage = channel.stage(ring.channel.barriers, step)
                    for role in gl.static_range(mainloop.sharers):
                        row, slot = work.row + role * mainloop.rows, stage * mainloop.sharers + role
                        _load(mainloop.a, work.batch, row, k, full, addresses[0], slot, along_row)
                    _load(mainloop.b, work.batch, work.col, k, full, addresses[1], stage, along_column)
                    step += 1
            if grouped:
                step = following
                ptx.rejoin_warp()
        if not grouped or ptx.is_leader():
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
    gather: gathers.Gather,
    ring: Ring,
    inbox: gathers.Inbox,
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
    if len(schedule.groups):
        ptx.wait_for_previous_kernel()
        schedule = scheduler.surveyed(schedule)
        if consumer == mainloop.consumers - 1:  # while it waits for the first stage
            lines, across = tiles.indices(4, 256, tiles.coalesced([4, 256], 1, 8, 4))
            groups.clear_spare_rows(schedule.survey, epilogue.out, lines, across)
    member = ptx.cluster_rank() * mainloop.sharers + role
    step = 0
    for index in range(scheduler.count(schedule, teams.number(mainloop.team))):
        work = _own_work(mainloop, schedule, index, role)
        if not takes_turns or index % 2 == consumer:
            ptx.wait_for_previous_kernel()
            if takes_turns:
                await_turn(ring, index // 2, consumer)
            chunks = mainloop.multiply(mainloop, ring, work, step, consumer, output.chunk_cols)
            if gather.slots and mainloop.team.parts > 1:
                gathers.finish(gather, mainloop, ring, inbox, epilogue, work, chunks, role, output.fast_axis)
            else:
                outputs.finish(output, schedule, fixup, epilogue, work, staging, chunks, layout, member)
        step += work.k_end - work.k_begin
    if output.by_tma:
        tma.store_wait(0)
    ptx.retire()
