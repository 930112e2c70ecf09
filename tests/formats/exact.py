"""Operands whose products are exact in any order of summing."""

import torch
from support import column_major

import estoc
from estoc.formats.catalog import find

PLAIN = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2, "int8": torch.int8, "uint8": torch.uint8}


def exact_weight(site, format, *shape):
    """Small integers under a few powers of two. The bits after a row's end are ones."""
    data = format.element.pack(format.element.encode(torch.randint(-4, 5, shape).float())).contiguous()
    if used := shape[-1] * format.element.bits % 8:
        data[..., -1] |= 256 - (1 << used)
    scales = (2.0 ** torch.randint(-2, 3, format.scale_shape(shape))).to(format.scale_dtype)
    factor = torch.tensor(0.5) if format.has_global_scale else None
    return estoc.Quantized(format, torch.Size(shape), data, scales, factor).to(site.device)


def operand(site, name, *shape):
    """`name` is a plain type, or a format with its element after a colon."""
    if name in PLAIN:
        return site.integers(*shape, dtype=PLAIN[name])
    return exact_weight(site, find(*name.split(":")), *shape)


def values(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, estoc.Quantized) else operand.double()


def expected(x, weight):
    return values(x) @ values(weight).mT


def in_layout(a, b, layout):
    """Two row-major matrices in a BLAS layout, whose T is row-major."""
    return (
        each if letter == "T" else column_major(each) for each, letter in zip((a, b), layout, strict=True)
    )
