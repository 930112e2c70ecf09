"""Softmax over blocks of keys, and its weights again from the log-sum-exp."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.fmha import sequences
from estoc.fmha.scores import HIDDEN, LOG2_E, Scoring
from estoc.fmha.sequences import Sequence, Sequences

# A fused multiply-add keeps the rounding error of top * gain. Below this, that error is under a half.
_HUGE = tl.constexpr(float(1 << 23))
# Softmax needs no true maximum, only a top that keeps the weights in range. The tuned kernels keep a row's
# top until its weights add up to more than this, which float16 still holds.
HEADROOM = tl.constexpr(float(1 << 14))


class Saved(NamedTuple):
    """For each query, as [batch, head, row]."""

    lse: Any
    delta: Any  # the sum of weight times gradient of weight


@triton.jit
def or_zero(top: tl.tensor) -> tl.tensor:
    """What to subtract from a row's logits. A row that has seen nothing would give inf - inf."""
    return tl.where(top == HIDDEN, 0.0, top)


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    return tl.exp2(x * LOG2_E)


@triton.jit
def _gain(scoring: Scoring, top: tl.tensor) -> tl.tensor:
    """From unscaled logits to powers of two.

    For huge logits it is rounded up to a power of two, so that products are exact. Float32 spaces those
    logits too widely for the difference to matter.
    """
    gain = scoring.scale * LOG2_E
    rounded = ((gain.to(tl.int32, bitcast=True) + 0x7FFFFF) & 0x7F800000).to(tl.float32, bitcast=True)
    return tl.where(tl.abs(top) < _HUGE / gain, gain, rounded)


@triton.jit
def relative(scoring: Scoring, logits: tl.tensor, top: tl.tensor) -> tl.tensor:
    """Weights, on a scale where a logit of `top` has 1. With a hidden top they are infinite, or NaN."""
    if scoring.fused:
        gain = _gain(scoring, top)
        return tl.exp2(tl.fma(logits, gain[:, None], (top * gain * -1.0)[:, None]))
    else:
        # Subtracting first keeps a bias near the type's minimum finite, and float32 inputs exact.
        return exp(logits - top[:, None])


@triton.jit
def lift(scoring: Scoring, logits: tl.tensor, top: tl.tensor, rows: tl.tensor) -> tl.tuple:
    """Raise the top of the `rows` that are true to cover a block. Also gives the factor on earlier sums."""
    new_top = tl.where(rows, tl.maximum(top, tl.max(logits, 1)), top)
    if scoring.fused:
        base = or_zero(new_top)
        return new_top, tl.exp2(top * _gain(scoring, top) - base * _gain(scoring, base))
    else:
        return new_top, exp(top - or_zero(new_top))


@triton.jit
def step(scoring: Scoring, logits: tl.tensor, top: tl.tensor, total: tl.tensor) -> tl.tuple:
    """Take in one block. Returns its weights, the factor on earlier sums, and the new top and total."""
    top, decay = lift(scoring, logits, top, True)
    weights = relative(scoring, logits, or_zero(top))
    return weights, decay, top, tl.fma(total, decay, tl.sum(weights, 1))


@triton.jit
def scaled_top(scoring: Scoring, top: tl.tensor) -> tl.tensor:
    """The running top as a true logit."""
    if scoring.fused:
        return top * scoring.scale
    else:
        return top


@triton.jit
def read_saved(
    saved: Saved, all: Sequences, sequence: Sequence, head: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    at, valid = sequences.row_number(all, sequence, head, rows), rows < sequence.queries
    return tl.load(saved.lse + at, valid, HIDDEN), tl.load(saved.delta + at, valid, 0.0)


@triton.jit
def shift_of(scoring: Scoring, lse: tl.tensor) -> tl.tensor:
    return tl.where(lse == HIDDEN, HIDDEN, lse * (-LOG2_E if scoring.fused else -1.0))


@triton.jit
def load_saved(
    scoring: Scoring, saved: Saved, all: Sequences, sequence: Sequence, head: tl.tensor, rows: tl.tensor
) -> tl.tuple:
    """The shift that `weights` takes, and delta. Rows that are absent or saw nothing get no weight."""
    lse, delta = read_saved(saved, all, sequence, head, rows)
    return shift_of(scoring, lse), delta


@triton.jit
def weights(scoring: Scoring, logits: tl.tensor, shift: tl.tensor) -> tl.tensor:
    if scoring.fused:
        return tl.exp2(tl.fma(logits, scoring.scale * LOG2_E, shift))
    else:
        return exp(logits + shift)
