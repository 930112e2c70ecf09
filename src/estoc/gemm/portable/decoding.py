"""The portable kernel's K loops for narrow operands.

Tensor cores that take the codes get them as they are, and others get them decoded into 16 bits. A block's
scale goes into the decoded values where that is exact, and otherwise multiplies the float32 sums.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.formats import codes
from estoc.gemm import encoded, scheduler, strided
from estoc.gemm.encoded import Encoded, Lines
from estoc.gemm.portable.kernel import Mainloop


class Method(NamedTuple):
    dtype: Any  # that the codes are decoded to; uint8 leaves them alone
    sum_dtype: Any
    depth: Any  # of one product
    wide_a: Any  # a is a plain matrix of `dtype`
    apart: Any  # each product starts from zero, and is added outside the tensor cores


@triton.jit
def multiply(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    sums = tl.zeros((rows.shape[0], cols.shape[1]), mainloop.format.sum_dtype)
    for k in range(work.k_begin, work.k_end):
        for part in tl.static_range(mainloop.tile_k // mainloop.format.depth):
            start = k * mainloop.tile_k + part * mainloop.format.depth
            sums = _add(mainloop.a, mainloop.b, mainloop.format, work, start, rows, cols, sums)
    return sums


@triton.jit
def _add(
    a: tl.tuple,
    b: Encoded,
    method: Method,
    work: scheduler.Work,
    start: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    if method.wide_a:
        depth = tl.arange(0, method.depth)[None, :]
        left = strided.load(a, strided.Block(work.batch, work.row, start, rows, depth))
    else:
        left = _tile(a, Lines(work.batch, work.row, rows), start, method)
    right = tl.trans(_tile(b, Lines(work.batch, work.col, tl.trans(cols)), start, method))
    if not method.apart:
        return tl.dot(left, right, sums, input_precision="ieee", out_dtype=sums.dtype)
    elif sums.dtype == tl.int32:  # so few products of bytes stay below 2^24, so their float32 sum is exact
        return sums + tl.dot(left, right).to(tl.int32)
    else:
        product = tl.dot(left, right, input_precision="ieee")
        if not method.wide_a:
            product *= _scales(a, Lines(work.batch, work.row, rows), start)
        # Triton would move a plain addition back into the tensor cores.
        return tl.fma(product, _scales(b, Lines(work.batch, work.col, cols), start), sums)


@triton.jit
def _tile(operand: Encoded, lines: Lines, start: tl.tensor, method: Method) -> tl.tensor:
    if method.dtype == tl.uint8:
        return codes.as_operand(encoded.load_bytes(operand, lines, start, method.depth), operand.coding)
    else:
        return encoded.values(operand, lines, start, method.depth).to(method.dtype)


@triton.jit
def _scales(operand: Encoded, lines: Lines, start: tl.tensor) -> tl.tensor:
    """Those that are left for the sums, in the shape of the lines' indices."""
    if operand.block_cols > 0 and not operand.folded:
        return codes.decode_scales(
            encoded.load_scales(operand, lines, start, tl.zeros_like(lines.rows)), False
        )
    else:
        return 1.0


@triton.jit
def multiply_scaled(mainloop: Mainloop, work: scheduler.Work, rows: tl.tensor, cols: tl.tensor) -> tl.tensor:
    """On block-scaled tensor cores. The format says of each operand whether they take it as it is stored."""
    sums = tl.zeros((rows.shape[0], cols.shape[1]), tl.float32)
    a_name: tl.constexpr = _name(
        mainloop.format[0], mainloop.a.coding.exponent_bits, mainloop.a.coding.mantissa_bits
    )
    b_name: tl.constexpr = _name(
        mainloop.format[1], mainloop.b.coding.exponent_bits, mainloop.b.coding.mantissa_bits
    )
    a_lines = Lines(work.batch, work.row, rows)
    b_lines = Lines(work.batch, work.col, tl.trans(cols))
    for k in range(work.k_begin, work.k_end):
        a, a_scales = _scaled_tile(
            mainloop.a, a_lines, k * mainloop.tile_k, mainloop.tile_k, mainloop.format[0]
        )
        b, b_scales = _scaled_tile(
            mainloop.b, b_lines, k * mainloop.tile_k, mainloop.tile_k, mainloop.format[1]
        )
        sums = tl.dot_scaled(a, a_scales, a_name, tl.trans(b), b_scales, b_name, sums)
    return sums


@triton.constexpr_function
def _name(as_stored: bool, exponent_bits: int, mantissa_bits: int) -> str:
    return f"e{exponent_bits}m{mantissa_bits}" if as_stored else "e4m3"


@triton.jit
def _scaled_tile(
    operand: Encoded, lines: Lines, start: tl.tensor, depth: tl.constexpr, as_stored: tl.constexpr
) -> tl.tuple:
    if not as_stored:  # e4m3 holds every value of FP6 and FP4
        tile = encoded.values(operand, lines, start, depth).to(tl.float8e4nv)
    elif operand.coding.bits == 8:
        tile = codes.as_operand(encoded.load_bytes(operand, lines, start, depth), operand.coding)
    else:
        tile = encoded.load_bytes(operand, lines, start, depth)
    scales = encoded.load_scales(operand, lines, start, tl.arange(0, depth // operand.block_cols)[None, :])
    if operand.e4m3_scales:
        scales = scales.to(tl.float8e4nv, bitcast=True)
    return tile, scales
