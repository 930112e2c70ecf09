"""The portable kernel for the sparse tensor cores. Threads copy several K steps ahead, and all multiply.

Triton's `dot` has no sparse form, so this is Gluon, which gives the layouts that the instruction needs.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from estoc.device import compat, ptx, sparse_mma, tiles
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import output as outputs
from estoc.gemm import scheduler, strided

LINE_WORDS = gl.constexpr(32)  # of the dense operand, in one step


class Mainloop(NamedTuple):
    kept: strided.Strided  # all three as int32
    dense: strided.Strided
    metadata: strided.Strided  # a line for each of its own words
    dtype: Any
    stages: Any
    dependent: Any


class Ring(NamedTuple):
    kept: Any
    dense: Any
    metadata: Any


@gluon.jit
def sparse_gemm(
    mainloop: Mainloop,
    output: outputs.Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
) -> None:
    if mainloop.dependent:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()
    for index in range(scheduler.count(schedule, gl.program_id(0))):
        work = scheduler.work(schedule, gl.program_id(0), index)
        sums = _multiply(mainloop, work, fixup.rows, fixup.cols)
        chunks = tiles.column_chunks(sums, output.chunk_cols, sparse_mma.SUMS)
        staging = outputs.allocate(output, fixup.rows, epilogue)  # in the ring's room
        outputs.finish(output, schedule, fixup, epilogue, work, staging, chunks, sparse_mma.SUMS, 0)


@gluon.jit
def _multiply(mainloop: Mainloop, work: scheduler.Work, rows: gl.constexpr, cols: gl.constexpr) -> gl.tensor:
    stages: gl.constexpr = mainloop.stages
    words: gl.constexpr = 2 if mainloop.dtype == gl.int8 else 1
    ring = Ring(
        gl.allocate_shared_memory(
            gl.int32, [stages, rows, LINE_WORDS // 2], gl.SwizzledSharedLayout(4, 2, 4, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.int32, [stages, cols, LINE_WORDS], gl.SwizzledSharedLayout(4, 1, 8, [1, 0])
        ),
        gl.allocate_shared_memory(
            gl.int32, [stages * words, 2 * rows], gl.SwizzledSharedLayout(1, 1, 1, [0])
        ),
    )
    for ahead in gl.static_range(stages - 1):
        _fetch(mainloop, ring, work, work.k_begin + ahead, ahead, words)
    sums = gl.zeros([rows, cols], gl.int32 if mainloop.dtype == gl.int8 else gl.float32, sparse_mma.SUMS)
    for k in range(work.k_begin, work.k_end):
        stage = (k - work.k_begin) % stages
        async_copy.wait_group(stages - 2)
        kept = tiles.column_chunks(ring.kept.index(stage).load(sparse_mma.KEPT), 8, sparse_mma.KEPT)
        lines = ring.dense.index(stage).permute((1, 0)).load(sparse_mma.DENSE)
        dense = gl.split(gl.permute(gl.reshape(lines, [2, 16, cols]), [1, 2, 0]))
        metadata: gl.tuple = ()
        for word in gl.static_range(words):
            codes = ring.metadata.index(stage * words + word).load(sparse_mma.metadata_layout(rows))
            metadata += (
                gl.where(codes == 0, 0x44444444, codes),
            )  # the zeros past the edge are no legal code
        _fetch(mainloop, ring, work, k + stages - 1, (stage + stages - 1) % stages, words)
        for half in gl.static_range(2):
            sums = sparse_mma.multiply(
                kept[half], dense[half], metadata[half % words], sums, mainloop.dtype, half
            )
    async_copy.wait_group(0)
    ring.kept._keep_alive()  # until the last copies have landed
    ring.dense._keep_alive()
    ring.metadata._keep_alive()
    return sums


@gluon.jit
def _fetch(
    mainloop: Mainloop, ring: Ring, work: scheduler.Work, k: gl.tensor, stage: gl.tensor, words: gl.constexpr
) -> None:
    """Start the copies of step `k`. What lies outside, or past the work's end, becomes zeros."""
    wanted = k < work.k_end
    _fetch_lines(mainloop.kept, ring.kept.index(stage), work.batch, work.row, k, wanted)
    _fetch_lines(mainloop.dense, ring.dense.index(stage), work.batch, work.col, k, wanted)
    across = gl.arange(0, ring.metadata.shape[1], gl.BlockedLayout([4], [32], [4], [0]))
    for word in gl.static_range(words):
        block = strided.Block(work.batch, k * words + word, 2 * work.row, k * 0, across)
        pointers, inside = strided.locate(mainloop.metadata, block)
        compat.start_copy(ring.metadata.index(stage * words + word), pointers, inside & wanted)
    async_copy.commit_group()


@gluon.jit
def _fetch_lines(
    matrix: strided.Strided,
    buffer: gl.shared_memory_descriptor,
    batch: gl.tuple,
    top: gl.tensor,
    k: gl.tensor,
    wanted: gl.tensor,
) -> None:
    rows, cols = tiles.indices(buffer.shape[0], buffer.shape[1], tiles.coalesced(buffer.shape, 1, 4, 4))
    pointers, inside = strided.locate(matrix, strided.Block(batch, top, k * buffer.shape[1], rows, cols))
    compat.start_copy(buffer, pointers, inside & wanted)
