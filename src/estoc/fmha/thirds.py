"""Float32 as the sum of three bfloat16 pieces, whose six largest products are as exact as float32's own."""

from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl

from estoc.arch import Machine
from estoc.fmha import schedule as schedules
from estoc.fmha import views
from estoc.fmha.config import padded
from estoc.fmha.problem import Array, Problem, Slot
from estoc.runtime.launch import Int, Launch

_SLOTS = (Slot.q_thirds, Slot.k_thirds, Slot.v_thirds)
_LARGEST = tl.constexpr(torch.finfo(torch.bfloat16).max)


def arrays(problem: Problem) -> list[Array]:
    """The pieces of q, k and v, as [3 * batch + piece, row, head, dim] with rows that start on 16 bytes."""
    found = []
    for slot, array in zip(_SLOTS, (problem.q, problem.k, problem.v), strict=True):
        batch, rows, heads, size = array.shape
        blank = torch.empty(3 * batch, rows, heads, size + -size % 8, dtype=torch.bfloat16, device="meta")
        found.append(Array.of(slot, blank[..., :size]))
    return found


def as_pieces(problem: Problem) -> Problem:
    q, k, v = arrays(problem)
    return replace(problem, q=q, k=k, v=v)


def launches(problem: Problem, machine: Machine) -> list[Launch]:
    found, dependent = [], machine.target.has("pdl")
    for source, target in zip((problem.q, problem.k, problem.v), arrays(problem), strict=True):
        batch, rows, heads, size = source.shape
        width = padded(size, 16)
        height, count = 2048 // width, batch * rows * heads
        sizes = (Int(rows), Int(heads), Int(count))
        args: tuple[Any, ...] = (*map(views.argument, (source, target)), *sizes, height, width, dependent)
        found.append(Launch(attention_thirds, args, machine.target, -(-count // height), dependent=dependent))
    return found


@triton.constexpr_function
def total_type(pieces: int) -> tl.dtype:
    """An error in the total is common to a whole row, so float32 inputs cannot afford a long float32 sum."""
    return tl.float32 if pieces == 1 else tl.float64


@triton.jit
def attention_thirds(
    source: views.View,
    target: views.View,
    rows: tl.tensor,
    heads: tl.tensor,
    count: tl.tensor,
    height: tl.constexpr,
    width: tl.constexpr,
    dependent: tl.constexpr,
) -> None:
    lines = tl.program_id(0) * height + tl.arange(0, height)[:, None]
    batch, row, head = lines // heads // rows, lines // heads % rows, lines % heads
    dims = tl.arange(0, width)[None, :]
    schedules.enter(dependent)
    x = views.load(source, views.lines(source, batch, row, head, lines < count), dims)
    # The very largest floats would round to infinity.
    high = tl.minimum(tl.maximum(x, -_LARGEST), _LARGEST).to(tl.bfloat16)
    rest = x - high.to(tl.float32)
    middle = rest.to(tl.bfloat16)
    pieces = (high, middle, rest - middle.to(tl.float32))
    for piece in tl.static_range(3):
        views.store(
            target, views.lines(target, 3 * batch + piece, row, head, lines < count), dims, pieces[piece]
        )
