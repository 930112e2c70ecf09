"""Where each sequence's queries and keys lie, and which keys a query sees.

Every value read from the caller's index tensors is clamped, so a wrong one cannot lead out of bounds.
Rows before the first packed sequence and after the last form two more, numbered -1 and `count`, whose
other side is empty. So they get their zeros like any row that sees nothing.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device import warps
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.fmha import views
from estoc.fmha.problem import Problem
from estoc.runtime.launch import Int


class Sequences(NamedTuple):
    number: Any
    queries: Any
    keys: Any
    heads: Any
    group: Divisor  # query heads for each key head
    left: Any
    right: Any
    bottom_right: Any
    q_starts: Any
    k_starts: Any
    k_lengths: Any
    page_table: Any
    table_stride: Any
    page_size: Divisor
    pages: Any
    has_q_starts: Any
    has_k_starts: Any
    has_k_lengths: Any
    paged: Any


class Sequence(NamedTuple):
    """Its query i sees its key j when low <= j - i <= high."""

    number: Any
    q_batch: Any
    q_start: Any
    queries: Any
    k_batch: Any
    k_start: Any
    keys: Any
    low: Any
    high: Any


def argument(problem: Problem) -> Sequences:
    indices = (problem.q_starts, problem.k_starts, problem.k_lengths, problem.page_table)
    fields = (
        *map(Int, (problem.sequences, problem.queries, problem.keys, problem.heads)),
        divisor(problem.group),
        *map(Int, problem.reach),
        Int(int(problem.settings.align == "bottom_right")),
        *map(views.pointer, indices),
        Int(problem.page_table.strides[0] if problem.page_table else 0, bits=64),
        divisor(problem.k.shape[1]),
        Int(problem.k.shape[0]),
        *map(bool, indices),
    )
    return Sequences._make(fields)


@triton.jit
def clamp(value: tl.tensor, low: tl.tensor, high: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(value, low), high).to(tl.int32)


@triton.jit
def boundary(starts: tl.tensor, number: tl.tensor, count: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The first row of packed sequence `number`, from -1 to count + 1."""
    start = clamp(tl.load(starts + clamp(number, 0, count)), 0, rows)
    return tl.where(number < 0, 0, tl.where(number > count, rows, start))


@triton.jit
def _read(pointer: tl.tensor, guess: tl.constexpr) -> tl.tensor:
    return warps.peek(pointer) if guess else tl.load(pointer)


@triton.jit
def find(all: Sequences, number: tl.tensor, guess: tl.constexpr = False) -> Sequence:
    """A `guess` may be made before the previous kernel has ended, unless sequences are packed."""
    own = clamp(number, 0, all.number - 1)
    q_batch, q_start, queries = own, 0, all.queries
    if all.has_q_starts:
        q_batch, q_start = 0, boundary(all.q_starts, number, all.number, all.queries)
        queries = tl.maximum(boundary(all.q_starts, number + 1, all.number, all.queries) - q_start, 0)
    k_batch, k_start, keys = own, 0, all.keys
    if all.has_k_lengths:
        if all.has_k_starts:
            k_batch, k_start = 0, clamp(_read(all.k_starts + own, guess), 0, all.keys)
        keys = clamp(_read(all.k_lengths + own, guess), 0, all.keys - k_start)
    elif all.has_k_starts:
        k_batch, k_start = 0, boundary(all.k_starts, number, all.number, all.keys)
        keys = tl.maximum(boundary(all.k_starts, number + 1, all.number, all.keys) - k_start, 0)
    shift = (keys - queries) * all.bottom_right
    # The rows outside the sequences see nothing: their band lies past all keys.
    low = tl.where(number == own, shift - all.left, all.keys)
    high = tl.where(number == own, shift + all.right, -all.queries)
    return Sequence(own, q_batch, q_start, queries, k_batch, k_start, keys, low, high)


@triton.jit
def locate_keys(all: Sequences, sequence: Sequence, keys: tl.tensor, guess: tl.constexpr = False) -> tl.tuple:
    """The batch entry and row of k that hold each of the sequence's `keys`."""
    if all.paged:
        entry, rows = divide_with_rest(sequence.k_start + keys, all.page_size)
        table, valid = all.page_table + sequence.number * all.table_stride, keys < sequence.keys
        page = warps.peek(table + tl.where(valid, entry, 0)) if guess else tl.load(table + entry, valid, 0)
        return clamp(page, 0, all.pages - 1), rows
    else:
        return sequence.k_batch, sequence.k_start + keys


@triton.jit
def row_number(all: Sequences, sequence: Sequence, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """The place of a query in a [batch, head, row] tensor such as lse."""
    return (sequence.q_batch.to(tl.int64) * all.heads + heads) * all.queries + (sequence.q_start + rows)


@triton.jit
def _blocks(begin: tl.tensor, end: tl.tensor, any: tl.tensor, size: tl.constexpr) -> tl.tuple:
    first = begin // size
    return first, tl.where(any & (begin < end), (end + size - 1) // size, first)


@triton.jit
def key_blocks(sequence: Sequence, row: tl.tensor, rows: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    """The range of blocks of `size` keys that `rows` queries from `row` on can see."""
    stop = tl.minimum(row + rows, sequence.queries)
    begin, end = tl.maximum(row + sequence.low, 0), tl.minimum(stop + sequence.high, sequence.keys)
    return _blocks(begin, end, row < stop, size)


@triton.jit
def query_blocks(sequence: Sequence, key: tl.tensor, keys: tl.constexpr, size: tl.constexpr) -> tl.tuple:
    """The range of blocks of `size` queries that can see `keys` keys from `key` on."""
    stop = tl.minimum(key + keys, sequence.keys)
    begin, end = tl.maximum(key - sequence.high, 0), tl.minimum(stop - sequence.low, sequence.queries)
    return _blocks(begin, end, key < stop, size)


@triton.jit
def crosses_edge(
    sequence: Sequence, row: tl.tensor, rows: tl.constexpr, key: tl.tensor, keys: tl.constexpr
) -> tl.tensor:
    """Whether a tile holds any pair that `visible` rejects. Most do not, and skip the test."""
    last = key + keys - 1
    return (key - (row + rows - 1) < sequence.low) | (last - row > sequence.high) | (last >= sequence.keys)


@triton.jit
def keys_seen(sequence: Sequence, rows: tl.tensor) -> tl.tuple:
    """For each query, the first key that it sees and the one after its last."""
    return rows + sequence.low, tl.minimum(rows + sequence.high + 1, sequence.keys)


@triton.jit
def seen_by(sequence: Sequence, keys: tl.tensor) -> tl.tuple:
    """For each key, the first query that sees it and the one after the last."""
    begin = keys - sequence.high
    return begin, tl.where(keys < sequence.keys, keys - sequence.low + 1, begin)


@triton.jit
def visible(sequence: Sequence, rows: tl.tensor, keys: tl.tensor) -> tl.tensor:
    """One unsigned comparison for each pair. The bounds go with the index of which a thread holds fewest."""
    if rows.shape[1] == 1:
        index = keys
        begin, end = keys_seen(sequence, rows)
    else:
        index = rows
        begin, end = seen_by(sequence, keys)
    return (index - begin).to(tl.uint32) < tl.maximum(end - begin, 0).to(tl.uint32)
