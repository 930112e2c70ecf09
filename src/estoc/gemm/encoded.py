"""Narrow operands that threads read directly: tiles of their codes, scales and values."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from estoc.arch import Target
from estoc.formats import codes
from estoc.formats.elements import BY_DTYPE, UINT8, Element
from estoc.gemm import strided
from estoc.gemm.problem import Matrix
from estoc.runtime.launch import Int


class Encoded(NamedTuple):
    data: strided.Strided  # rows x bytes
    scales: strided.Strided
    coding: codes.Coding
    k: Any
    spare_bits: Any  # whether a row ends inside a byte, whose other bits may hold anything
    block_rows: Any
    block_cols: Any  # zero if there are no block scales
    e4m3_scales: Any
    folded: Any  # whether `values` applies the block scales


class Lines(NamedTuple):
    """Some rows of an operand."""

    batch: Any
    top: Any
    rows: Any  # indices from `top`


def element_of(operand: Matrix) -> Element:
    return operand.encoding.format.element if operand.encoding else BY_DTYPE.get(operand.dtype, UINT8)


def argument(operand: Matrix, target: Target, folded: bool) -> Encoded:
    encoding, element = operand.encoding, element_of(operand)
    data = strided.argument(replace(operand, dtype=torch.uint8))  # sm_80 has no fp8 types
    return Encoded(
        data=data,
        scales=strided.argument(encoding.scales, vectors=False) if encoding else data,
        coding=codes.coding(element, target),
        k=Int(operand.depth),
        spare_bits=operand.depth * element.bits % 8 != 0,
        block_rows=encoding.format.block[0] if encoding else 0,
        block_cols=encoding.format.block[1] if encoding else 0,
        e4m3_scales=bool(encoding and encoding.format.has_global_scale),
        folded=bool(encoding and folded),
    )


@triton.jit
def load_bytes(operand: Encoded, lines: Lines, start: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    """The bytes that hold `depth` codes of 4 or 8 bits, from a multiple of `depth` on. Zeros follow K."""
    width: tl.constexpr = depth * operand.coding.bits // 8
    across = tl.arange(0, width)[None, :]
    left = start // depth * width  # in this order the compiler sees that it is aligned
    found = strided.load(operand.data, strided.Block(lines.batch, lines.top, left, lines.rows, across))
    if operand.spare_bits:
        found = tl.where(start + 2 * across + 1 < operand.k, found, found & 15)
    return found


@triton.jit
def load_codes(operand: Encoded, lines: Lines, start: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    if operand.coding.bits == 6:
        across = 3 * tl.arange(0, depth // 4)[None, :]
        words = tl.zeros((lines.rows.shape[0], depth // 4), tl.int32)
        for byte in tl.static_range(3):
            left = start // 4 * 3
            block = strided.Block(lines.batch, lines.top, left, lines.rows, across + byte)
            words |= strided.load(operand.data, block).to(tl.int32) << 8 * byte
        found = codes.unpack(words, 6, 4)
        if operand.spare_bits:
            found = tl.where(start + tl.arange(0, depth)[None, :] < operand.k, found, 0)
    else:
        found = codes.unpack(load_bytes(operand, lines, start, depth), 4, 8 // operand.coding.bits)
    return found


@triton.jit
def load_scales(operand: Encoded, lines: Lines, start: tl.tensor, across: tl.tensor) -> tl.tensor:
    """As stored, for each line, and for each block that is `across` from the one with K index `start`."""
    rows = (lines.top + lines.rows) // operand.block_rows
    block = strided.Block(lines.batch, start * 0, start // operand.block_cols, rows, across)
    return strided.load(operand.scales, block)


@triton.jit
def values(operand: Encoded, lines: Lines, start: tl.tensor, depth: tl.constexpr) -> tl.tensor:
    """In float32, lines x `depth`."""
    found = codes.decode(load_codes(operand, lines, start, depth), operand.coding)
    if operand.folded:
        count: tl.constexpr = (depth + operand.block_cols - 1) // operand.block_cols
        stored = load_scales(operand, lines, start, tl.arange(0, count)[None, :])
        blocks = tl.reshape(found, (found.shape[0], count, depth // count))
        scales = codes.decode_scales(stored, operand.e4m3_scales)
        found = tl.reshape(blocks * scales[:, :, None], found.shape)
    return found
