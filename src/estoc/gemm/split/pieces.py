"""A float32 as a sum of bfloat16 pieces, and which products of pieces a precision adds up.

Values are first multiplied by 2^23. That makes the smallest subnormal a normal number, so three pieces are
exact for every value that stays finite, and no product that matters underflows. What overflows instead
makes its sums infinite or NaN, as infinities and NaNs do, and `repair` computes those again.
"""

import triton
import triton.language as tl

from estoc.device import rounding
from estoc.gemm.problem import Problem

_SCALE = tl.constexpr(2.0**23)
UNSCALE = tl.constexpr(2.0**-46)  # of a product

# Products of pieces i and j are 2^(8 * (i + j)) times smaller than the first. A band has one i + j.
_PIECES_AND_BANDS = {"bf16x3": (2, 2), "bf16x6": (3, 3), "bf16x9": (3, 5)}


def refusal(problem: Problem, kernels: str) -> str | None:
    if problem.precision in _PIECES_AND_BANDS:
        return None
    return f"{kernels} take float32 as bfloat16 pieces, and this product is by {problem.precision or 'FMA'}"


def count(precision: str | None) -> int:
    return _PIECES_AND_BANDS[str(precision)][0]


def products(precision: str | None, swapped: bool = False) -> tuple[tuple[int, int], ...]:
    """Pieces of `a` with pieces of `b`, smallest first. A swapped product adds them in the same order."""
    pieces, bands = _PIECES_AND_BANDS[str(precision)]
    pairs = [
        (i, band - i) for band in reversed(range(bands)) for i in range(pieces) if 0 <= band - i < pieces
    ]
    return tuple((j, i) if swapped else (i, j) for i, j in pairs)


@triton.jit
def split(values: tl.tensor, count: tl.constexpr) -> tl.tuple:
    """The largest piece first."""
    rest = values * _SCALE
    pieces: tl.tuple = ()
    for _index in tl.static_range(count):
        piece, rest = rounding.round_off(rest)
        pieces += (piece,)
    return pieces


@triton.jit
def promote(total: tl.tensor, part: tl.tensor) -> tl.tuple:
    """Add a step's sum, and return what rounding left out, for the next step to start from.

    Tensor cores truncate their sums, so each holds only one step. With the remainder carried, the error
    does not grow with K.
    """
    rounded = total + part
    return rounded, part - (rounded - total)
