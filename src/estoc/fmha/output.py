"""The end of a row's forward pass: sinks, normalising, the log-sum-exp, and the merging of split rows."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.device.divide import Divisor, divide_with_rest
from estoc.fmha import schedule as schedules
from estoc.fmha import sequences, softmax, views
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.request import needs_lse_rest
from estoc.fmha.schedule import Schedule, Work
from estoc.fmha.scores import HIDDEN, Scoring
from estoc.fmha.sequences import Sequences
from estoc.runtime.launch import Int, Pointer


class Output(NamedTuple):
    out: views.View
    lse: Any
    lse_rest: Any
    with_lse: Any
    partials: Any  # for each split ticket: unnormalised sums [rows, width], then tops, then totals
    sinks: Any
    sinks_stride: Any
    has_sinks: Any
    has_rest: Any
    rows: Any  # of a tile
    width: Any  # of a part
    pack: Any  # query heads in a tile


class Rows(NamedTuple):
    """The rows of a tile, and the query and head that each stands for."""

    local: Any
    queries: Any
    heads: Any
    valid: Any


def argument(problem: Problem, out: Array, with_lse: bool, rows: int, width: int, pack: int) -> Output:
    has_rest = needs_lse_rest(problem.additive, problem.q.dtype)
    return Output(
        out=views.argument(out),
        lse=Pointer(Slot.lse, torch.float32),
        lse_rest=has_rest and Pointer(Slot.lse_rest, torch.float32),
        with_lse=Int(int(with_lse)),
        partials=Pointer(Slot.partials, torch.float32),
        sinks=views.pointer(problem.sinks),
        sinks_stride=Int(problem.sinks.strides[0] if problem.sinks else 0, bits=64),
        has_sinks=bool(problem.sinks),
        has_rest=has_rest,
        rows=rows,
        width=width,
        pack=pack,
    )


def partial_floats(rows: int, width: int) -> int:
    return rows * (width + 2)


@triton.jit
def tile_rows(output: Output, work: Work, local: tl.tensor) -> Rows:
    queries = work.first + local // output.pack
    valid = (queries < work.sequence.queries) & (local < output.rows // output.pack * output.pack)
    return Rows(local, queries, work.head * output.pack + local % output.pack, valid)


@triton.jit
def lines(view: views.View, work: Work, rows: Rows) -> views.Lines:
    at = work.sequence.q_start + rows.queries
    return views.lines(view, work.sequence.q_batch, at[:, None], rows.heads[:, None], rows.valid[:, None])


@triton.jit
def _partial(output: Output, index: tl.tensor) -> tl.tensor:
    return output.partials + index.to(tl.int64) * (output.rows * (output.width + 2))


@triton.jit
def store_partial(
    output: Output, work: Work, rows: Rows, dims: tl.tensor, sums: tl.tensor, top: tl.tensor, total: tl.tensor
) -> None:
    base = _partial(output, work.partial)
    tl.store(base + rows.local[:, None] * output.width + dims, sums, rows.valid[:, None])
    tl.store(base + output.rows * output.width + rows.local, top, rows.valid)
    tl.store(base + output.rows * (output.width + 1) + rows.local, total, rows.valid)


@triton.jit
def close(output: Output, scoring: Scoring, rows: Rows, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """The factor that turns each row's sums into its output, and the top and total with the sinks in."""
    factor = scoring.kept_scale
    if output.has_sinks:
        sink = tl.load(output.sinks + rows.heads * output.sinks_stride).to(tl.float32)
        earlier, top = top, tl.maximum(top, sink)
        decay = softmax.exp(earlier - softmax.or_zero(top))
        total = tl.fma(total, decay, softmax.exp(sink - softmax.or_zero(top)))
        factor = factor * decay
    return tl.where(total == 0, 0.0, factor / total).to(tl.float32), top, total


@triton.jit
def store_lse(
    output: Output, all: Sequences, work: Work, rows: Rows, top: tl.tensor, total: tl.tensor
) -> None:
    if (output.with_lse != 0) & (work.part == 0):
        at = sequences.row_number(all, work.sequence, rows.heads, rows.queries)
        log = tl.log(total)
        lse = (top + log).to(tl.float32)
        tl.store(output.lse + at, lse, rows.valid)
        if output.has_rest:
            rest = tl.where(total == 0, 0.0, (top.to(log.dtype) - lse) + log)
            tl.store(output.lse_rest + at, rest, rows.valid)


@triton.jit
def finish(
    output: Output, scoring: Scoring, all: Sequences, work: Work, rows: Rows, top: tl.tensor, total: tl.tensor
) -> tl.tensor:
    """Store the log-sum-exp, and return the factor that turns each row's sums into its output."""
    factor, top, total = close(output, scoring, rows, top, total)
    store_lse(output, all, work, rows, top, total)
    return factor


@triton.jit
def attention_merge(
    output: Output,
    scoring: Scoring,
    all: Sequences,
    schedule: Schedule,
    strips: Divisor,
    height: tl.constexpr,
    depth: tl.constexpr,
) -> None:
    """Each block finishes a strip of `height` rows of a split item, `depth` partial results at a time."""
    item, strip = divide_with_rest(tl.program_id(0), strips)
    splits = schedule.splits.value
    first = item * splits
    work = schedules.start(schedule, all, schedule.whole + first)
    rows = tile_rows(output, work, strip * height + tl.arange(0, height))
    dims = tl.arange(0, output.width)

    top, total = tl.full((height,), HIDDEN, tl.float32), tl.zeros((height,), tl.float32)
    sums = tl.zeros((height, output.width), tl.float32)
    for done in range(0, splits, depth):
        index = done + tl.arange(0, depth)[None, :]
        base, valid = _partial(output, first + index), rows.valid[:, None] & (index < splits)
        tops = tl.load(base + output.rows * output.width + rows.local[:, None], valid, HIDDEN)
        totals = tl.load(base + output.rows * (output.width + 1) + rows.local[:, None], valid, 0.0)
        starts = base + rows.local[:, None] * output.width
        parts = tl.load(
            starts[:, :, None] + dims[None, None, :],
            valid[:, :, None] & (dims[None, None, :] < output.out.size),
            0.0,
        )
        earlier, top = top, tl.maximum(top, tl.max(tops, 1))
        decay = softmax.exp(earlier - softmax.or_zero(top))
        shares = softmax.exp(tops - softmax.or_zero(top)[:, None])
        total = total * decay + tl.sum(totals * shares, 1)
        sums = sums * decay[:, None] + tl.sum(parts * shares[:, :, None], 1)
    sums *= finish(output, scoring, all, work, rows, top, total)[:, None]
    views.store(output.out, lines(output.out, work, rows), work.part * output.width + dims[None, :], sums)
