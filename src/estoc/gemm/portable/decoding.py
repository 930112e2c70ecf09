"""Quantised weights for the portable kernel: their loads, their decoding in registers, and their K step.

Every element type fits float16 and bfloat16 exactly, and so does an NVFP4 element times its block's scale.
Other scales would be rounded there, or out of range, so they multiply the float32 sums instead.
"""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.formats.elements import BY_DTYPE
from estoc.gemm import scheduler, strided
from estoc.gemm.problem import Matrix


class Encoded(NamedTuple):
    data: strided.Strided  # N x bytes
    block_scales: strided.Strided
    exponent_bits: Any  # none in an integer
    mantissa_bits: Any
    block_rows: Any
    block_cols: Any  # zero if there are no block scales
    scales_weights: Any  # whether the block scales, which are then e4m3, go into the weights


def argument(weight: Matrix) -> Encoded:
    encoding = weight.encoding
    element = encoding.format.element if encoding else BY_DTYPE[weight.dtype]
    data = strided.argument(replace(weight, dtype=torch.uint8))  # sm_80 has no fp8 types
    return Encoded(
        data=data,
        block_scales=strided.argument(encoding.scales, vectors=False) if encoding else data,
        exponent_bits=element.exponent_bits,
        mantissa_bits=element.mantissa_bits,
        block_rows=encoding.format.block[0] if encoding else 0,
        block_cols=encoding.format.block[1] if encoding else 0,
        scales_weights=bool(encoding and encoding.format.has_global_scale),
    )


@triton.jit
def step(
    a: strided.Strided,
    b: Encoded,
    work: scheduler.Work,
    k: tl.tensor,
    tile_k: tl.constexpr,
    rows: tl.tensor,
    cols: tl.tensor,
    sums: tl.tensor,
) -> tl.tensor:
    """Add K step number `k` to `sums`."""
    scales_sums: tl.constexpr = b.block_cols > 0 and not b.scales_weights
    depth: tl.constexpr = b.block_cols if scales_sums and b.block_cols < tile_k else tile_k
    lines = tl.arange(0, cols.shape[1])[:, None]
    for part in tl.static_range(tile_k // depth):
        start = k * tile_k + part * depth
        x = strided.load(a, strided.Block(work.batch, work.row, start, rows, tl.arange(0, depth)[None, :]))
        weights = _decode(_codes(b, work, start, lines, depth), b.exponent_bits, b.mantissa_bits)
        if b.scales_weights:
            weights = _scaled(b, work, start, lines, weights)
        weights = tl.trans(weights.to(x.dtype))
        if scales_sums:
            scales = _column_of(
                b.block_scales, work, (work.col + cols) // b.block_rows, start // b.block_cols
            )
            if scales.dtype == tl.uint8:
                scales = _power_of_two(scales)
            sums = tl.fma(tl.dot(x, weights), scales, sums)
        else:
            sums = tl.dot(x, weights, sums)
    return sums


@triton.jit
def _column_of(
    matrix: strided.Strided, work: scheduler.Work, lines: tl.tensor, column: tl.tensor
) -> tl.tensor:
    """The elements of one column at `lines`, in the shape of `lines`."""
    return strided.load(matrix, strided.Block(work.batch, column * 0, column, lines, tl.zeros_like(lines)))


@triton.jit
def _codes(
    b: Encoded, work: scheduler.Work, start: tl.tensor, lines: tl.tensor, depth: tl.constexpr
) -> tl.tensor:
    """`depth` codes from each line. Bits above a code's own are left for `_decode` to ignore."""
    bits: tl.constexpr = 1 + b.exponent_bits + b.mantissa_bits
    left = start // depth * (depth * bits // 8)  # in this order the compiler sees that it is aligned
    if bits == 6:
        across = 3 * tl.arange(0, depth // 4)[None, :]
        words = tl.zeros((lines.shape[0], depth // 4), tl.int32)
        for byte in tl.static_range(3):
            block = strided.Block(work.batch, work.col, left, lines, across + byte)
            words |= strided.load(b.data, block).to(tl.int32) << 8 * byte
        codes = tl.join(tl.join(words, words >> 12), tl.join(words >> 6, words >> 18))
    else:
        across = tl.arange(0, depth * bits // 8)[None, :]
        codes = strided.load(b.data, strided.Block(work.batch, work.col, left, lines, across))
        if bits == 4:
            codes = tl.join(codes, codes >> 4)
    return tl.reshape(codes, (lines.shape[0], depth))


@triton.jit
def _decode(codes: tl.tensor, exponent_bits: tl.constexpr, mantissa_bits: tl.constexpr) -> tl.tensor:
    """To float32, by way of float16's bits, which keep a subnormal's meaning."""
    if exponent_bits == 0:
        values = codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        width: tl.constexpr = exponent_bits + mantissa_bits
        wide = codes.to(tl.uint16)
        magnitude = wide & ((1 << width) - 1)
        half = (wide >> width << 15) | (magnitude << (10 - mantissa_bits))
        if exponent_bits == 4:  # e4m3's one NaN would read as 480
            half = tl.where(magnitude == 0x7F, half | 0x7E00, half)
        values = half.to(tl.float16, bitcast=True).to(tl.float32) * (1 << (16 - (1 << (exponent_bits - 1))))
    return values


@triton.jit
def _scaled(
    b: Encoded, work: scheduler.Work, start: tl.tensor, lines: tl.tensor, weights: tl.tensor
) -> tl.tensor:
    count: tl.constexpr = weights.shape[1] // b.block_cols
    block = strided.Block(work.batch, work.col, start // b.block_cols, lines, tl.arange(0, count)[None, :])
    scales = _decode(strided.load(b.block_scales, block), 4, 3)
    blocks = tl.reshape(weights, (weights.shape[0], count, b.block_cols))
    return tl.reshape(blocks * scales[:, :, None], weights.shape)


@triton.jit
def _power_of_two(codes: tl.tensor) -> tl.tensor:
    """e8m0 is float32's exponent, except that 0 is 2^-127 and 255 is NaN: both set the mantissa's top bit."""
    bits = codes.to(tl.int32) << 23
    return tl.where((codes == 0) | (codes == 255), bits | 0x400000, bits).to(tl.float32, bitcast=True)
