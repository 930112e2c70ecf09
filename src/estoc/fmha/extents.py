"""Skip the blocks that a boolean mask hides at either end of a tile's range.

A first launch scans the mask inwards from both ends, for each strip of queries (or of keys), and stops at
the first visible pair. So it reads about as much as is then skipped. A strip's extent covers all heads.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.arch import Machine
from estoc.device import ptx
from estoc.fmha import views
from estoc.fmha.problem import MAX_LENGTH, Problem, Slot
from estoc.runtime.launch import Int, Launch, Pointer

_STRIP = tl.constexpr(64)
_NOWHERE = tl.constexpr(MAX_LENGTH)
_SHORTEST = 1024  # keys; on fewer, the launch costs more than it can save


class Extents(NamedTuple):
    base: Any  # [batch, strip, 2]: the first index that is visible, and one past the last
    batch_stride: Any
    strips: Any  # zero if the mask was not scanned


def _shape(problem: Problem, over_keys: bool) -> tuple[int, int]:
    mask = problem.bias
    if not mask or problem.additive or problem.typical_lengths[1] < _SHORTEST:
        return 0, 0
    length = problem.keys if over_keys else problem.queries if mask.strides[1] else 1
    return mask.shape[0] if mask.strides[0] else 1, -(-length // _STRIP.value)


def size(problem: Problem, over_keys: bool) -> int:
    batch, strips = _shape(problem, over_keys)
    return 2 * batch * strips


def argument(problem: Problem, over_keys: bool) -> Extents:
    batch, strips = _shape(problem, over_keys)
    base = Pointer(Slot.key_extents if over_keys else Slot.query_extents, torch.int32)
    return Extents(base, Int(2 * strips * (batch > 1)), Int(strips))


def launches(problem: Problem, over_keys: bool, machine: Machine) -> list[Launch]:
    """With no blocks if the mask is too small to be worth it."""
    mask, dependent = problem.bias, machine.target.has("pdl")
    if not mask or problem.additive:
        return []
    reach = 512 if mask.strides[1] else 1 if over_keys else 8192
    sizes = (Int(problem.queries), Int(problem.heads if mask.strides[2] else 1))
    args = (
        views.argument(mask, scores=True),
        argument(problem, over_keys),
        *sizes,
        over_keys,
        reach,
        dependent,
    )
    blocks = size(problem, over_keys) // 2
    return [Launch(attention_extents, args, machine.target, blocks, warps=8, dependent=dependent)]


@triton.jit
def _scan(
    mask: views.View,
    batch: tl.tensor,
    strip: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    start: tl.tensor,
    over_keys: tl.constexpr,
    reach: tl.constexpr,
) -> tl.tuple:
    """The extent of what is visible among `reach` indices from `start`."""
    across, along = strip * _STRIP + tl.arange(0, _STRIP), start + tl.arange(0, reach)
    rows, keys = along if over_keys else across, across if over_keys else along
    seen = tl.zeros((reach,), tl.int32)
    for head in range(heads):
        at = views.lines(mask, batch, rows[:, None], head, rows[:, None] < queries)
        seen |= tl.max((views.load(mask, at, keys[None, :]) != 0).to(tl.int32), 1 if over_keys else 0)
    return tl.min(tl.where(seen != 0, along, _NOWHERE), 0), tl.max(tl.where(seen != 0, along + 1, 0), 0)


@triton.jit
def attention_extents(
    mask: views.View,
    extents: Extents,
    queries: tl.tensor,
    heads: tl.tensor,
    over_keys: tl.constexpr,
    reach: tl.constexpr,
    dependent: tl.constexpr,
) -> None:
    if dependent:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()
    batch, strip = tl.program_id(0) // extents.strips, tl.program_id(0) % extents.strips
    length = (queries if mask.by_row else 1) if over_keys else mask.size
    low, high, done = _NOWHERE, 0, 0
    while (done < length) & (high == 0):
        low, high = _scan(mask, batch, strip, queries, heads, done, over_keys, reach)
        done += reach
    start = (length - 1) // reach * reach
    while start >= done:
        last = _scan(mask, batch, strip, queries, heads, start, over_keys, reach)[1]
        high, start = tl.maximum(high, last), tl.where(last > 0, 0, start - reach)
    if over_keys and not mask.by_row:
        high *= queries
    tl.store(extents.base + 2 * tl.program_id(0), low)
    tl.store(extents.base + 2 * tl.program_id(0) + 1, high)


@triton.jit
def narrow(
    extents: Extents,
    batch: tl.tensor,
    first: tl.tensor,
    tile: tl.constexpr,
    origin: tl.tensor,
    size: tl.constexpr,
    begin: tl.tensor,
    end: tl.tensor,
) -> tl.tuple:
    """Of blocks `begin` to `end`, which lie from index `origin`, those that the tile at `first` may see."""
    if extents.strips > 0:
        low, high = _NOWHERE, 0
        for index in tl.static_range((tile + 2 * _STRIP - 2) // _STRIP):
            strip = tl.minimum((first + min(index * _STRIP, tile - 1)) // _STRIP, extents.strips - 1)
            at = extents.base + batch * extents.batch_stride + 2 * strip
            low, high = tl.minimum(low, tl.load(at)), tl.maximum(high, tl.load(at + 1))
        begin = tl.minimum(tl.maximum(begin, (low - origin) // size), end)
        end = tl.maximum(tl.minimum(end, (high - origin + size - 1) // size), begin)
    return begin, end
