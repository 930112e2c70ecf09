"""The Blackwell kernel: one warp loads by TMA, one issues the MMAs, and four write the output.

The sums lie in tensor memory, in two buffers, so one tile's epilogue runs under the next one's mainloop.
A program is a whole cluster, and to the scheduler and the fix-up it is one block with one large tile.
Where two SMs share an MMA, the first issues it, and the second skips the MMA warp's waits and commits.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import tma

from estoc.device import channel, ptx
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import mapped, scheduler
from estoc.gemm import output as outputs
from estoc.gemm.blackwell import geometry, takeover

SUM_BUFFERS = gl.constexpr(2)


class Mainloop(NamedTuple):
    a: mapped.Mapped
    b: mapped.Mapped
    down: Any  # blocks of the cluster along M
    across: Any
    sms: Any  # that share one MMA
    cols: Any  # of the sums in each block
    tile_k: Any
    stages: Any
    stage_bytes: Any  # in each block


class Buffers(NamedTuple):
    a: Any
    b: Any
    operands: channel.Channel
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
    ptx.prefetch_map(mainloop.a.tma.symbol)
    ptx.prefetch_map(mainloop.b.tma.symbol)
    buffers = _allocate(mainloop)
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
def _allocate(mainloop: Mainloop) -> Buffers:
    a, b = mapped.allocate(mainloop.a, mainloop.stages), mapped.allocate(mainloop.b, mainloop.stages)
    # A stage is free once every MMA of the cluster has read it. Counting only those that share a multicast
    # would let a fast one arrive twice, in place of a slow one that it does not depend on.
    readers: gl.constexpr = gl.num_ctas() // mainloop.sms
    operands = channel.Channel(
        channel.barriers(mainloop.stages, 1, mainloop.sms), channel.barriers(mainloop.stages, readers)
    )
    sums = blackwell.allocate_tensor_memory(
        gl.float32,
        [SUM_BUFFERS, mainloop.down * geometry.LANES, mainloop.across * mainloop.cols],
        geometry.sums_layout(mainloop.cols, mainloop.down, mainloop.across, mainloop.sms),
    )
    finished = channel.Channel(
        channel.barriers(SUM_BUFFERS, 1), channel.barriers(SUM_BUFFERS, 1, mainloop.sms)
    )
    return Buffers(a, b, operands, sums, finished, takeover.allocate(readers=3))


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
                _fetch(mainloop, buffers, work, k * mainloop.tile_k, step)
                step += 1
        block = takeover.next_block(buffers.replies, turn)
        turn += 1
    ptx.let_next_kernel_start()
    # The last commits from other blocks are on their way, and no cluster barrier waits for those.
    for last in range(step, step + mainloop.stages):
        channel.wait_until_free(buffers.operands, last)


@gluon.jit
def _fetch(
    mainloop: Mainloop, buffers: Buffers, work: scheduler.Work, depth: gl.tensor, step: gl.tensor
) -> None:
    full = channel.acquire(buffers.operands, step, mainloop.stage_bytes)
    stage = channel.stage(buffers.operands, step)
    a, b = buffers.a.index(stage), buffers.b.index(stage)
    mapped.load(mainloop.a, work.batch, work.row, depth, full, a, multicast=mainloop.across > 1)
    mapped.load(mainloop.b, work.batch, work.col, depth, full, b, multicast=mainloop.down > mainloop.sms)


@gluon.jit
def _multiply(mainloop: Mainloop, schedule: scheduler.Schedule, buffers: Buffers) -> None:
    """Issue the MMAs. Nothing here waits for one: each commit arrives at its barrier when they are done."""
    block, turn, step, tile = gl.program_id(0), 0, 0, 0
    while block >= 0:
        for index in range(scheduler.count(schedule, block)):
            work = scheduler.work(schedule, block, index)
            channel.wait_until_free(buffers.finished, tile)
            buffer = channel.stage(buffers.finished, tile)
            for k in range(work.k_begin, work.k_end):
                channel.wait(buffers.operands, step)
                stage = channel.stage(buffers.operands, step)
                blackwell.tcgen05_mma(
                    mapped.view(buffers.a.index(stage), mainloop.a.transposed),
                    mapped.view(buffers.b.index(stage), not mainloop.b.transposed),
                    buffers.sums.index(buffer),
                    use_acc=k > work.k_begin,
                )
                # A commit goes to the blocks that share `descs`, and all share the replies.
                blackwell.tcgen05_commit(buffers.operands.empty.index(stage), descs=[buffers.replies.slots])
                step += 1
            blackwell.tcgen05_commit(buffers.finished.full.index(buffer))
            tile += 1
        block = takeover.next_block(buffers.replies, turn)
        turn += 1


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
    block, turn, tile = gl.program_id(0), 0, 0
    while block >= 0:
        for index in range(scheduler.count(schedule, block)):
            work = scheduler.work(schedule, block, index)
            channel.wait(buffers.finished, tile)
            sums = _stacked(mainloop, buffers.sums.index(channel.stage(buffers.finished, tile)))
            for strip in gl.static_range(fixup.roles):
                chunks: gl.tuple = ()
                for left in gl.static_range(strip * fixup.cols, (strip + 1) * fixup.cols, output.chunk_cols):
                    chunks += (sums.slice(left, output.chunk_cols).load(layout),)
                if strip == fixup.roles - 1:
                    channel.release(buffers.finished, tile)
                shifted = _shifted(mainloop, fixup, work, strip)
                outputs.finish(output, schedule, fixup, epilogue, shifted, staging, chunks, layout, strip)
            tile += 1
        block = takeover.next_block(buffers.replies, turn)
        turn += 1
    if output.by_tma:
        tma.store_wait(0)


@gluon.jit
def _stacked(
    mainloop: Mainloop, sums: blackwell.tensor_memory_descriptor
) -> blackwell.tensor_memory_descriptor:
    """See blocks that lie side by side as one above the other, so that each has a part of every chunk."""
    layout: gl.constexpr = geometry.sums_layout(mainloop.cols, gl.num_ctas(), 1, mainloop.sms)
    return sums.reinterpret(gl.float32, [gl.num_ctas() * geometry.LANES, mainloop.cols], layout)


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
    return scheduler.Work(work.batch, row, col, work.k_begin, work.k_end, work.tile, work.block)
