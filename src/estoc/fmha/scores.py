"""From products q . k to masked logits, and back. Also dropout.

Indices come as a column and a row, in either order, so the same code serves transposed tiles.
"""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.device import ptx
from estoc.device.reciprocal import reciprocal
from estoc.fmha import sequences, views
from estoc.fmha.problem import Problem
from estoc.fmha.sequences import Sequence, Sequences
from estoc.runtime.launch import Float

LOG2_E = tl.constexpr(1.4426950408889634)
HIDDEN = tl.constexpr(float("-inf"))
_SMALL_CAP = 256


class Scoring(NamedTuple):
    scale: Any
    softcap: Any
    dropout: Any
    kept_scale: Any
    seed: Any
    bias: Any
    has_bias: Any
    additive: Any  # or else the bias is a mask
    capped: Any
    small_cap: Any  # so that tanh's absolute error, times the cap, is lost in 16-bit weights
    drops: Any
    fused: Any  # logits stay unscaled, and the scale joins the multiply-add before the exponential


def argument(problem: Problem) -> Scoring:
    settings = problem.settings
    plain = not problem.additive and not settings.softcap and 1e-30 < problem.floats[0] < 1e30
    return Scoring(
        scale=Float(0),
        softcap=Float(1),
        dropout=Float(2),
        kept_scale=Float(3),
        seed=views.pointer(problem.seed if settings.dropout else None),
        bias=views.argument(problem.bias, scores=True) if problem.bias else False,
        has_bias=bool(problem.bias),
        additive=problem.additive,
        capped=bool(settings.softcap),
        small_cap=0 < (settings.softcap or 0) <= _SMALL_CAP and problem.q.dtype != torch.float32,
        drops=bool(settings.dropout),
        fused=plain and problem.q.dtype != torch.float32,
    )


@triton.jit
def load_bias(
    scoring: Scoring, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    if scoring.has_bias:
        at = views.lines(
            scoring.bias, sequence.q_batch, sequence.q_start + rows, heads, rows < sequence.queries
        )
        return views.load(scoring.bias, at, sequence.k_start + keys)
    else:
        return 0.0


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """To float32's precision, which the hardware's tanh lacks. Near zero, 1 - e would cancel."""
    e = tl.exp2(tl.abs(x) * (-2 * LOG2_E))
    square = x * x
    near = square < 0.5
    above = tl.where(near, x * tl.fma(square + 105.0, square, 945.0), tl.where(x < 0, e - 1.0, 1.0 - e))
    return above / tl.where(near, tl.fma(tl.fma(square, 15.0, 420.0), square, 945.0), 1.0 + e)


@triton.jit
def unmasked(scoring: Scoring, products: tl.tensor, bias: tl.tensor) -> tl.tuple:
    """The logits as if the band and the sequence had no edge, and the soft cap's derivative."""
    x, gain, slope = products, scoring.scale, 1.0
    if scoring.capped:
        gain, ratio = scoring.softcap, scoring.scale / scoring.softcap
        if scoring.small_cap:
            x = tl.fma(reciprocal(1.0 + tl.exp2(products * (ratio * (2 * LOG2_E)))), -2.0, 1.0)
        else:
            x = _tanh(products * ratio)
        # A hidden NaN must not come back through the derivative. A visible one reaches it by the weight.
        slope = tl.maximum(tl.fma(-x, x, 1.0), 0.0)
    if scoring.additive:
        x = tl.fma(x, gain, bias.to(tl.float32))
    else:
        if not scoring.fused:
            x *= gain
        if scoring.has_bias:
            x = tl.where(bias != 0, x, HIDDEN)
    return x, slope


@triton.jit
def logits(
    scoring: Scoring,
    sequence: Sequence,
    products: tl.tensor,
    bias: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
    on_edge: tl.tensor,
) -> tl.tuple:
    """The logits, and the soft cap's derivative."""
    x, slope = unmasked(scoring, products, bias)
    masked = x
    if on_edge:
        ptx.rejoin_warp()  # keeps the branch; ptxas would predicate it, and compare in every step
        masked = tl.where(sequences.visible(sequence, rows, keys), x, HIDDEN)
    # Never x, as LLVM sees. Triton gives each warp whole rows only if it can trace one product to the next,
    # and it does not look through a branch.
    return tl.where((sequence.keys & 1) > 1, x, masked), slope


@triton.jit
def _mix(bits: tl.tensor) -> tl.tensor:
    """A 32-bit hash with low bias, from Chris Wellons's hash-prospector."""
    bits = (bits ^ (bits >> 16)) * 0x21F0AAAD
    bits = (bits ^ (bits >> 15)) * 0x735A2D97
    return bits ^ (bits >> 15)


@triton.jit
def kept(
    scoring: Scoring, all: Sequences, sequence: Sequence, heads: tl.tensor, rows: tl.tensor, keys: tl.tensor
) -> tl.tensor:
    """Which weights dropout leaves. It hashes the position, so every kernel and tile shape agrees.

    The hash folds a product whose factors are linear in the position, and so cheap in transposed tiles too.
    """
    seed = tl.load(scoring.seed)
    low, high = seed.to(tl.uint32), (~seed >> 32).to(tl.uint32)  # a seed of 0 must not mix to 0
    lane = _mix(_mix(low ^ _mix(high)) + (sequence.q_batch * all.heads + heads).to(tl.uint32))
    row, key = (sequence.q_start + rows).to(tl.uint32), (sequence.k_start + keys).to(tl.uint32)
    x = lane + row * 0x61C88647 + key * 0x6A09E667
    y = _mix(lane + low) + row * 0x4498517B + key * 0x3C6EF373
    product = x.to(tl.uint64) * y.to(tl.uint64)
    bits = ((product >> 32).to(tl.uint32) ^ product.to(tl.uint32)) * 0x735A2D97
    return bits >= (tl.minimum(scoring.dropout, 1 - 2**-24) * 2.0**32).to(tl.uint32)


@triton.jit
def gradients(
    scoring: Scoring,
    all: Sequences,
    sequence: Sequence,
    weights: tl.tensor,
    dweights: tl.tensor,
    delta: tl.tensor,
    heads: tl.tensor,
    rows: tl.tensor,
    keys: tl.tensor,
) -> tl.tuple:
    """The weights that dropout leaves, not yet scaled up, and the gradient of the logits."""
    if scoring.drops:
        keep = kept(scoring, all, sequence, heads, rows, keys)
        return tl.where(keep, weights, 0.0), weights * (
            tl.where(keep, dweights * scoring.kept_scale, 0.0) - delta
        )
    else:
        return weights, weights * (dweights - delta)
