"""The portable kernel. Triton pipelines its loads and lowers `tl.dot` to each chip's tensor cores."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device import ptx
from estoc.gemm import epilogue as epilogues
from estoc.gemm import fixup as fixups
from estoc.gemm import gates, groups, scheduler, strided


class Mainloop(NamedTuple):
    a: Any  # Strided, or Encoded if it is narrow
    b: Any  # the same; K x N if it is Strided
    format: Any  # whatever else `multiply` needs
    multiply: Any  # (mainloop, work, rows, cols) -> the sums
    tile_k: Any
    dependent: Any
    splits: Any = True  # whether the kernel has the fix-up


@triton.jit
def portable_gemm(
    mainloop: Mainloop, schedule: scheduler.Schedule, fixup: fixups.Fixup, epilogue: epilogues.Epilogue
) -> None:
    if mainloop.dependent:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()
    rows, cols = tl.arange(0, fixup.rows)[:, None], tl.arange(0, fixup.cols)[None, :]
    if len(schedule.groups):
        schedule = scheduler.surveyed(schedule)
        groups.clear_spare_rows(
            schedule.survey, epilogue.out, tl.arange(0, 4)[:, None], tl.arange(0, 256)[None, :]
        )
    for index in range(scheduler.count(schedule, tl.program_id(0))):
        work = scheduler.work(schedule, tl.program_id(0), index)
        at = gates.stored(epilogue.gate, strided.Block(work.batch, work.row, work.col, rows, cols))
        moved = scheduler.moved(work, at.top, at.left)
        sums = mainloop.multiply(mainloop, moved, at.rows, at.cols)
        whole = ~scheduler.is_split(schedule, work) if mainloop.splits else True
        if mainloop.splits and not whole:
            share = scheduler.share(schedule, work)
            whole, slices = fixups.arrive(fixup, share, 0, (sums,), rows, cols)
            if whole:
                sums = fixups.add_others(fixup, share, 0, (sums,), rows, cols)[0]
            else:
                slice_cols = tl.arange(0, fixup.slice_cols)[None, :]
                fixups.finish_slices(fixup, share, 0, slices, epilogue, work, rows, slice_cols)
                sums = tl.zeros_like(sums)  # frees their registers for the slices
        if whole:
            epilogues.store(epilogue, strided.Block(work.batch, work.row, work.col, rows, cols), sums)


@triton.jit
def load_step(
    mainloop: Mainloop, work: scheduler.Work, k: tl.tensor, rows: tl.tensor, cols: tl.tensor
) -> tl.tuple:
    start, depth = k * mainloop.tile_k, tl.arange(0, mainloop.tile_k)
    a = strided.load(mainloop.a, strided.Block(work.batch, work.row, start, rows, depth[None, :]))
    return a, strided.load(mainloop.b, strided.Block(work.batch, start, work.col, depth[:, None], cols))


@triton.jit
def multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    sums = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    for k in range(work.k_begin, work.k_end):
        a, b = load_step(mainloop, work, k, rows, cols)
        sums = tl.dot(a, b, sums, input_precision="ieee")  # float32 is never rounded to TF32
    return sums
