"""A tile's way out of a Gluon kernel: from sums in registers, by the fix-up and epilogue, to the output.

In a cluster a tile is the rows of all its blocks, stacked in order of rank.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import tma

from estoc.device import ptx, tiles
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import mapped, scheduler, strided
from estoc.gemm.problem import Problem


class Output(NamedTuple):
    by_tma: Any  # or else by threads
    matrix: Any  # mapped, if by TMA
    fast_axis: Any
    run: Any  # elements that a thread stores at once
    chunk_cols: Any  # of the sums
    down_bits: Any  # one along the axis that a gate halves
    across_bits: Any
    batch: Any  # chunks that registers can hold with their addends
    buffers: Any  # for each consumer
    crowded: Any = False  # the mainloop has no registers for what the way out could compute once


def argument(problem: Problem, chunk: tuple[int, int], buffers: int, blocks: int = 1) -> Output:
    """`chunk` is what one of a cluster's `blocks` writes at a time."""
    out = problem.out
    by_tma, (down, across) = out.vectorised, map(problem.pairing, (0, 1))
    written = (chunk[0] // down, chunk[1] // across)
    return Output(
        by_tma=by_tma,
        matrix=by_tma and mapped.argument(problem, out, written, tiles.stacked(blocks)),
        fast_axis=out.fast_axis,
        run=out.run,
        chunk_cols=chunk[1],
        down_bits=down - 1,
        across_bits=across - 1,
        batch=1 if any(all(addend.strides) for addend in problem.addends) else 4,
        buffers=buffers,
    )


@gluon.constexpr_function
def _staging_layout(rows: int, cols: int, fast_axis: int, dtype: gl.dtype, blocks: int) -> Any:
    order = 1 if fast_axis else -1
    spread = [bit[::order] for bit in tiles.stacked(blocks)]
    return tiles.swizzled([rows // blocks, cols][::order], dtype, spread)


@gluon.jit
def allocate(output: Output, rows: gl.constexpr, epilogue: epilogues.Epilogue) -> gl.shared_memory_descriptor:
    """One consumer's buffers for chunks on their way out, in the output's order."""
    dtype: gl.constexpr = epilogue.out.base.dtype.element_ty
    height: gl.constexpr = rows >> output.down_bits
    width: gl.constexpr = output.chunk_cols >> output.across_bits
    slow: gl.constexpr = height if output.fast_axis else width
    fast: gl.constexpr = width if output.fast_axis else height
    layout: gl.constexpr = _staging_layout(height, width, output.fast_axis, dtype, gl.num_ctas())
    return gl.allocate_shared_memory(dtype, [output.buffers, slow, fast], layout)


@gluon.jit
def finish(
    output: Output,
    schedule: scheduler.Schedule,
    fixup: fixups.Fixup,
    epilogue: epilogues.Epilogue,
    work: scheduler.Work,
    staging: gl.shared_memory_descriptor,
    chunks: gl.tuple,
    chunk_layout: gl.constexpr,
    role: gl.tensor,
) -> None:
    """`work` gives the corner of this role's own sums."""
    rows, cols = tiles.indices(fixup.rows, output.chunk_cols, chunk_layout)
    if output.crowded:
        zero = ptx.unknown_zero()
        rows, role = rows + zero, role + zero
    whole = ~scheduler.is_split(schedule, work)
    if not whole:
        share = scheduler.share(schedule, work)
        whole, slices = fixups.arrive(fixup, share, role, chunks, rows, cols)
        if whole:
            chunks = fixups.add_others(fixup, share, role, chunks, rows, cols)
        else:
            layout: gl.constexpr = tiles.coalesced([fixup.rows, 8], 1, 4, gl.num_warps(), gl.num_ctas())
            slice_rows, slice_cols = tiles.indices(fixup.rows, fixup.slice_cols, layout)
            fixups.finish_slices(fixup, share, role, slices, epilogue, work, slice_rows, slice_cols)
            chunks = [gl.zeros_like(chunk) for chunk in chunks]  # frees their registers for the slices
    if whole:
        # Chunks of a batch are all computed before any is written, so that the addends' loads overlap.
        for first in gl.static_range(0, len(chunks), output.batch):
            values: gl.tuple = ()
            for index in gl.static_range(first, min(first + output.batch, len(chunks))):
                block = strided.Block(work.batch, work.row, work.col + index * output.chunk_cols, rows, cols)
                values += (epilogues.apply(epilogue, block, chunks[index]),)
            for index in gl.static_range(len(values)):
                _write(output, epilogue, staging, first + index, work, values[index])


@gluon.jit
def _write(
    output: Output,
    epilogue: epilogues.Epilogue,
    staging: gl.shared_memory_descriptor,
    index: gl.constexpr,
    work: scheduler.Work,
    values: gl.tensor,
) -> None:
    """Pass a tile's chunk number `index` through shared memory, so that it leaves in whole lines."""
    buffer = staging.index(index % output.buffers)
    tile = mapped.view(buffer, output.fast_axis == 0)
    if not output.by_tma:
        tile.store(values)
        _store_by_threads(output, epilogue, tile, work.batch, *_corner(output, work, index))
    else:
        if index == 0:
            tma.store_wait(0)
        elif index >= output.buffers:
            tma.store_wait(output.buffers - 1)
        tile.store(values)
        hopper.fence_async_shared()
        mapped.store(output.matrix, work.batch, *_corner(output, work, index), buffer)


@gluon.jit
def _corner(output: Output, work: scheduler.Work, index: gl.constexpr) -> gl.tuple:
    """Of a chunk, in the output."""
    return work.row >> output.down_bits, (work.col + index * output.chunk_cols) >> output.across_bits


@gluon.jit
def _store_by_threads(
    output: Output,
    epilogue: epilogues.Epilogue,
    tile: gl.shared_memory_descriptor,
    batch: gl.tuple,
    top: gl.tensor,
    left: gl.tensor,
) -> None:
    """Eight lines at a time where the tile can be cut, so that a thread needs few addresses."""
    slow: gl.constexpr = 1 - output.fast_axis
    lines: gl.constexpr = 8 if gl.num_ctas() == 1 else tile.shape[slow]
    height: gl.constexpr = lines if output.fast_axis else tile.shape[0]
    width: gl.constexpr = tile.shape[1] if output.fast_axis else lines
    layout: gl.constexpr = tiles.coalesced(
        [height // gl.num_ctas(), width], output.fast_axis, output.run, gl.num_warps(), gl.num_ctas()
    )
    rows, cols = tiles.indices(height, width, layout)
    pointers, _ = strided.locate(epilogue.out, strided.Block(batch, top, left, rows, cols))
    # How many lines each thread may still write. One comparison for each store keeps the stores flowing.
    bottom, right = strided.extents(epilogue.out, batch)
    if output.fast_axis:
        room = gl.where(cols < right - left, bottom - top, 0) - rows
    else:
        room = gl.where(rows < bottom - top, right - left, 0) - cols
    for part in gl.static_range(tile.shape[slow] // lines):
        values = (tile.slice(part * lines, lines, slow) if lines < tile.shape[slow] else tile).load(layout)
        gl.store(pointers, values, room > part * lines)
        pointers += lines * (epilogue.out.row_stride if output.fast_axis else epilogue.out.col_stride)
