"""Which piece of work each ticket stands for. Blocks take tickets in order.

An item is a tile of queries (or, for the gradients of k and v, of keys) in one lane: a sequence, a head and
a part of the output's columns. Lanes go in sections whose keys fit in the L2 together. Within a section the
tiles that a causal mask leaves longest go first, so the short ones fill the end. The last items may be split
along the keys, into several tickets each.

Packed sequence s owns the tile numbers from `start[s] // tile + s + 1` on. That leaves each enough tiles
without a prefix sum, so the host needs no lengths. The few spare numbers are empty work.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.arch import Machine
from estoc.device import ptx
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.errors import UnsupportedError
from estoc.fmha import extents, sequences
from estoc.fmha.problem import Problem
from estoc.fmha.sequences import Sequence, Sequences
from estoc.runtime.launch import Int

_MOST_TICKETS = 2**31 - 2**16  # each persistent block draws one past the last


@dataclass(frozen=True)
class Grid:
    problem: Problem
    over_keys: bool
    tile: int
    pack: int = 1  # query heads that share a tile
    parts: int = 1
    split_items: int = 0
    splits: int = 1

    @property
    def packed(self) -> bool:
        return self.problem.packed_keys if self.over_keys else bool(self.problem.q_starts)

    @property
    def tiles(self) -> int:
        rows = self.problem.keys if self.over_keys else self.problem.queries
        return rows // self.tile + self.problem.sequences + 2 if self.packed else -(-rows // self.tile)

    @property
    def heads(self) -> int:
        return self.problem.heads // (self.problem.group if self.over_keys else self.pack)

    @property
    def lanes(self) -> int:
        return (1 if self.packed else self.problem.sequences) * self.heads * self.parts

    @property
    def items(self) -> int:
        return self.lanes * self.tiles

    @property
    def tickets(self) -> int:
        return self.items + self.split_items * (self.splits - 1)


class Schedule(NamedTuple):
    tickets: Any
    items: Any
    whole: Any  # items that are not split
    splits: Divisor
    lanes: Any
    tiles: Any
    section_lanes: Any
    section_items: Divisor
    heads: Divisor
    extents: Any
    masked: Any
    tile: Any
    parts: Any
    over_keys: Any
    packed: Any
    dependent: Any


class Work(NamedTuple):
    sequence: Sequence
    head: Any
    part: Any
    first: Any  # the tile's first query or key, counted in the sequence
    partial: Any  # the place of its partial result; negative if it is not split
    exists: Any
    split: Any


def argument(grid: Grid, machine: Machine) -> Schedule:
    problem, l2_bytes = grid.problem, machine.l2_bytes
    if grid.tickets > _MOST_TICKETS:
        rule = f"tiles times splits must be at most {_MOST_TICKETS}, and {problem} has {grid.tickets}"
        raise UnsupportedError(rule, "the same attention in pieces, or with fewer splits")
    queries, keys = problem.typical_lengths
    line = (problem.k.shape[3] + problem.v.shape[3]) * problem.k.dtype.itemsize
    if grid.over_keys:  # these stream q, its gradient's float32 sums, and the output's gradient
        section = l2_bytes // 2 // (2 * queries * line * problem.group)
    else:
        section = max(1, l2_bytes // 2 // (keys * line)) * (problem.group // grid.pack)
    sections = -(-grid.lanes // (max(1, section) * grid.parts))
    section = -(-grid.lanes // sections)
    masked = bool(problem.bias) and not problem.additive
    return Schedule(
        tickets=Int(grid.tickets),
        items=Int(grid.items),
        whole=Int(grid.items - grid.split_items),
        splits=divisor(grid.splits),
        lanes=Int(grid.lanes),
        tiles=Int(grid.tiles),
        section_lanes=Int(section),
        section_items=divisor(section * grid.tiles),
        heads=divisor(grid.heads),
        extents=extents.argument(problem, grid.over_keys) if masked else False,
        masked=masked,
        tile=grid.tile,
        parts=grid.parts,
        over_keys=grid.over_keys,
        packed=grid.packed,
        dependent=machine.target.has("pdl"),
    )


@triton.jit
def enter(dependent: tl.constexpr) -> None:
    if dependent:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()


@triton.jit
def first_tile(start: tl.tensor, number: tl.tensor, tile: tl.constexpr) -> tl.tensor:
    return start // tile + number + 1


@triton.jit
def _search(
    starts: tl.tensor, count: tl.tensor, rows: tl.tensor, tile: tl.tensor, size: tl.constexpr
) -> tl.tuple:
    """The packed sequence that owns a tile number, and the tile's place in it."""
    low, high, base = -1, count, 0
    while low < high:
        middle = (low + high + 1) >> 1
        first = first_tile(sequences.boundary(starts, middle, count, rows), middle, size)
        reached = first <= tile
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
        base = tl.where(reached, first, base)
    return low, tile - base


@triton.jit
def work(schedule: Schedule, all: Sequences, ticket: tl.tensor, guess: tl.constexpr = False) -> Work:
    partial = ticket - schedule.whole
    later, split = divide_with_rest(tl.maximum(partial, 0), schedule.splits)
    # Counting from the end puts the one short section first, and each section's last tiles first.
    item = schedule.items - 1 - tl.minimum(ticket, schedule.whole) - later
    section, rest = divide_with_rest(item, schedule.section_items)
    width = tl.minimum(schedule.section_lanes, schedule.lanes - section * schedule.section_lanes)
    tile = rest // width
    lane = section * schedule.section_lanes + rest - tile * width
    number, head = divide_with_rest(lane // schedule.parts, schedule.heads)
    if schedule.over_keys:
        tile = schedule.tiles - 1 - tile
        if schedule.packed:
            number, tile = _search(all.k_starts, all.number, all.keys, tile, schedule.tile)
    elif schedule.packed:
        number, tile = _search(all.q_starts, all.number, all.queries, tile, schedule.tile)
    sequence = sequences.find(all, number, guess)
    first = tile * schedule.tile
    exists = first < (sequence.keys if schedule.over_keys else sequence.queries)
    return Work(sequence, head, lane % schedule.parts, first, partial, exists, split)


@triton.jit
def start(schedule: Schedule, all: Sequences, ticket: tl.tensor) -> Work:
    """For a kernel with one ticket to a block. Work that needs no memory is found before `enter`."""
    reads: tl.constexpr = all.has_q_starts or all.has_k_starts or all.has_k_lengths
    enter(schedule.dependent and reads)
    found = work(schedule, all, ticket)
    enter(schedule.dependent and not reads)
    return found


@triton.jit
def key_blocks(schedule: Schedule, work: Work, size: tl.constexpr) -> tl.tuple:
    """The range of key blocks that this ticket covers."""
    sequence = work.sequence
    begin, end = sequences.key_blocks(sequence, work.first, schedule.tile, size)
    if schedule.masked:
        first, origin = sequence.q_start + work.first, sequence.k_start
        begin, end = extents.narrow(
            schedule.extents, sequence.q_batch, first, schedule.tile, origin, size, begin, end
        )
    if work.partial >= 0:
        each, spare = divide_with_rest(end - begin, schedule.splits)
        begin += work.split * each + tl.minimum(work.split, spare)
        end = begin + each + (work.split < spare).to(tl.int32)
    return begin, end


@triton.jit
def query_blocks(schedule: Schedule, work: Work, size: tl.constexpr) -> tl.tuple:
    """The range of query blocks that see a tile of keys."""
    sequence = work.sequence
    begin, end = sequences.query_blocks(sequence, work.first, schedule.tile, size)
    if schedule.masked:
        first, origin = sequence.k_start + work.first, sequence.q_start
        begin, end = extents.narrow(
            schedule.extents, sequence.q_batch, first, schedule.tile, origin, size, begin, end
        )
    return begin, end


@triton.jit
def advance(head: tl.tensor, block: tl.tensor, begin: tl.tensor, end: tl.tensor) -> tl.tuple:
    """To the next block of queries, and from a head's last to the next head's first."""
    wraps = block + 1 == end
    return head + wraps.to(tl.int32), tl.where(wraps, begin, block + 1)
