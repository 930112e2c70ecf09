"""The Blackwell kernel: one warp loads by TMA, one issues the MMAs, and four write the output.

A format brings its feeds and its MMA step. The sums lie in tensor memory, in several buffers where they
fit, so one tile's epilogue runs under the next one's mainloop.
A program is a whole cluster, and to the scheduler and the fix-up it is one block with one large tile.
Where two SMs share an MMA, the first issues it, and the second skips the MMA warp's waits and commits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import tma

from estoc.device import channel, ptx, tiles
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import mapped, scheduler
from estoc.gemm import output as outputs
from estoc.gemm.blackwell import geometry, takeover
from estoc.gemm.blackwell.ring import Mainloop, Ring


class Buffers(NamedTuple):
    ring: Ring
    sums: Any
    finished: channel.Channel
    replies: takeover.Replies


@gluon.jit
def blackwell_gemm(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
) -> None:
    buffers = _allocate(mainloop, fixup.partials.dtype.element_ty)
    staging = outputs.allocate(output, fixup.rows, epilogue)
    blackwell.fence_async_shared()  # the copy engine must see the barriers initialised
    gl.barrier(cluster=True)  # and so must the other blocks
    gl.warp_specialize(
        [
            (_write, (mainloop, output, schedule, fixup, epilogue, buffers, staging)),
            (_multiply, (mainloop, schedule, buffers)),
            (_load, (mainloop, schedule, buffers)),
        ],
        [1, 1],
    )
    gl.barrier(cluster=True)  # a block must outlive all that the others send it


@gluon.jit
def _allocate(mainloop: Mainloop, sum_dtype: gl.constexpr) -> Buffers:
    a, b = _allocate_feeds(mainloop.a, mainloop.stages), _allocate_feeds(mainloop.b, mainloop.stages)
    # A stage is free once every MMA of the cluster has read it. Counting only those that share a multicast
    # would let a fast one arrive twice, in place of a slow one that it does not depend on.
    readers: gl.constexpr = gl.num_ctas() // mainloop.sms
    operands = channel.Channel(
        channel.barriers(mainloop.stages, 1, mainloop.sms), channel.barriers(mainloop.stages, readers)
    )
    sums = blackwell.allocate_tensor_memory(
        sum_dtype,
        [mainloop.sum_buffers, mainloop.down * geometry.LANES, mainloop.across * mainloop.cols],
        geometry.sums_layout(mainloop.cols, mainloop.down, mainloop.across, mainloop.sms),
    )
    finished = channel.Channel(
        channel.barriers(mainloop.sum_buffers, 1), channel.barriers(mainloop.sum_buffers, 1, mainloop.sms)
    )
    ring = Ring(a, b, operands, mainloop.step.allocate(mainloop))
    return Buffers(ring, sums, finished, takeover.allocate(readers=3))


@gluon.jit
def _allocate_feeds(feeds: gl.tuple, count: gl.constexpr) -> gl.tuple:
    buffers: gl.tuple = ()
    for index in gl.static_range(len(feeds)):
        ptx.prefetch_map(feeds[index].matrix.tma.symbol)
        buffers += (mapped.allocate(feeds[index].matrix, count),)
    return buffers


@gluon.jit
def _load(mainloop: Mainloop, schedule: scheduler.Schedule, buffers: Buffers) -> None:
    """Keep the ring full, and ask for more work."""
    ptx.wait_for_previous_kernel()
    block, turn, step = gl.program_id(0), 0, 0
    while block >= 0:
        count = scheduler.count(schedule, block)
        for index in range(count):
            work = scheduler.work(schedule, block, index)
            # Asking any sooner than the reply needs would take work from clusters that are about to be free.
            ask_at = gl.where(index == count - 1, gl.maximum(work.k_begin, work.k_end - mainloop.stages), -1)
            for k in range(work.k_begin, work.k_end):
                if k == ask_at:
                    takeover.ask(buffers.replies, turn)
                full = channel.acquire(buffers.ring.channel, step, mainloop.stage_bytes)
                stage = channel.stage(buffers.ring.channel, step)
                _fetch(mainloop.a, work.batch, work.row, k, full, buffers.ring.a, stage)
                _fetch(mainloop.b, work.batch, work.col, k, full, buffers.ring.b, stage)
                step += 1
        block = takeover.next_block(buffers.replies, turn)
        turn += 1
    ptx.let_next_kernel_start()
    # The last commits from other blocks are on their way, and no cluster barrier waits for those.
    for last in range(step, step + mainloop.stages):
        channel.wait_until_free(buffers.ring.channel, last)


@gluon.jit
def _fetch(
    feeds: gl.tuple,
    batch: gl.tuple,
    row: gl.tensor,
    k: gl.tensor,
    full: gl.shared_memory_descriptor,
    buffers: gl.tuple,
    stage: gl.tensor,
) -> None:
    for index in gl.static_range(len(feeds)):
        top, left, buffer = row // feeds[index].rows, k * feeds[index].depth, buffers[index].index(stage)
        mapped.load(feeds[index].matrix, batch, top, left, full, buffer, feeds[index].multicast)


@gluon.jit
def _multiply(mainloop: Mainloop, schedule: scheduler.Schedule, buffers: Buffers) -> None:
    """Issue the MMAs. Nothing here waits for one: each commit arrives at its barrier when they are done."""
    block, turn, step, handed = gl.program_id(0), 0, 0, 0
    while block >= 0:
        for index in range(scheduler.count(schedule, block)):
            work = scheduler.work(schedule, block, index)
            steps = work.k_end - work.k_begin
            if mainloop.step.promotes:
                for done in range(0, steps, mainloop.step.promotes):
                    _sum(
                        mainloop,
                        buffers,
                        step + done,
                        gl.minimum(steps - done, mainloop.step.promotes),
                        handed,
                    )
                    handed += 1
            else:
                _sum(mainloop, buffers, step, steps, handed)
                handed += 1
            step += steps
        block = takeover.next_block(buffers.replies, turn)
        turn += 1


@gluon.jit
def _sum(mainloop: Mainloop, buffers: Buffers, first: gl.tensor, steps: gl.tensor, handed: gl.tensor) -> None:
    """Fill the next buffer of sums from so many K steps, and hand it over."""
    channel.wait_until_free(buffers.finished, handed)
    buffer = channel.stage(buffers.finished, handed)
    for step in range(first, first + steps):
        channel.wait(buffers.ring.channel, step)
        stage = channel.stage(buffers.ring.channel, step)
        mainloop.step.multiply(mainloop, buffers.ring, stage, buffers.sums.index(buffer), step > first)
        # A commit goes to the blocks that share `descs`, and all share the replies.
        blackwell.tcgen05_commit(buffers.ring.channel.empty.index(stage), descs=[buffers.replies.slots])
    blackwell.tcgen05_commit(buffers.finished.full.index(buffer))


@gluon.jit
def _write(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
    buffers: Buffers,
    staging: gl.shared_memory_descriptor,
) -> None:
    """Take each tile's sums into registers and write them out, a strip of columns at a time."""
    layout: gl.constexpr = geometry.chunk_layout(output.chunk_cols, gl.num_ctas())
    if output.by_tma:
        ptx.prefetch_map(output.matrix.tma.symbol)
    ptx.wait_for_previous_kernel()
    block, turn, taken = gl.program_id(0), 0, 0
    while block >= 0:
        for index in range(scheduler.count(schedule, block)):
            work = scheduler.work(schedule, block, index)
            if mainloop.step.promotes:
                earlier = (work.k_end - work.k_begin - 1) // mainloop.step.promotes
                _promote(mainloop, buffers, taken, earlier)
                taken += earlier
            sums = _take(mainloop, buffers, taken)
            for strip in gl.static_range(fixup.roles):
                chunks: gl.tuple = ()
                for left in gl.static_range(strip * fixup.cols, (strip + 1) * fixup.cols, output.chunk_cols):
                    chunks += (sums.slice(left, output.chunk_cols).load(layout),)
                if strip == fixup.roles - 1:
                    channel.release(buffers.finished, taken)
                shifted = _shifted(mainloop, fixup, work, strip)
                rows, cols = tiles.indices(fixup.rows, output.chunk_cols, layout)
                chunks = mainloop.step.amend(mainloop.step.format, shifted, chunks, rows, cols)
                outputs.finish(output, schedule, fixup, epilogue, shifted, staging, chunks, layout, strip)
            taken += 1
        block = takeover.next_block(buffers.replies, turn)
        turn += 1
    if output.by_tma:
        tma.store_wait(0)


@gluon.jit
def _promote(mainloop: Mainloop, buffers: Buffers, first: gl.tensor, earlier: gl.tensor) -> None:
    """Add up a tile's `earlier` buffers of sums and its last one, and leave the total in the last."""
    width: gl.constexpr = min(mainloop.cols, 32)
    layout: gl.constexpr = geometry.chunk_layout(width, gl.num_ctas())
    totals: gl.tuple = ()
    for _ in gl.static_range(mainloop.cols // width):
        totals += (gl.zeros([gl.num_ctas() * geometry.LANES, width], gl.float32, layout),)
    for taken in range(first, first + earlier + 1):
        sums = _take(mainloop, buffers, taken)
        added: gl.tuple = ()
        for index in gl.static_range(len(totals)):
            added += (totals[index] + sums.slice(index * width, width).load(layout),)
        totals = added
        channel.release(buffers.finished, taken, taken < first + earlier)
    last = _take(mainloop, buffers, first + earlier)
    for index in gl.static_range(len(totals)):
        last.slice(index * width, width).store(totals[index])


@gluon.jit
def _take(mainloop: Mainloop, buffers: Buffers, taken: gl.tensor) -> blackwell.tensor_memory_descriptor:
    """The next sums. Blocks side by side are seen stacked, so that each has a part of every chunk."""
    channel.wait(buffers.finished, taken)
    sums = buffers.sums.index(channel.stage(buffers.finished, taken))
    layout: gl.constexpr = geometry.sums_layout(mainloop.cols, gl.num_ctas(), 1, mainloop.sms)
    return sums.reinterpret(sums.dtype, [gl.num_ctas() * geometry.LANES, mainloop.cols], layout)


@gluon.jit
def _shifted(
    mainloop: Mainloop, fixup: fixups.Fixup, work: scheduler.Work, strip: gl.constexpr
) -> scheduler.Work:
    """The way out takes blocks to lie one above the other. Move the corner to make up for that."""
    row, col = work.row, work.col + strip * fixup.cols
    if mainloop.across > 1:
        column = ptx.cluster_rank() // mainloop.down
        row -= column * (mainloop.down * geometry.LANES)
        col += column * mainloop.cols
    return scheduler.moved(work, row, col)
