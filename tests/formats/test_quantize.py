"""Quantising gives the bits that ml_dtypes and the OCP Microscaling rules give, on every device."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import torch
from support import has_gpu

import estoc
from estoc.formats import catalog
from estoc.formats.catalog import FORMATS

TYPES = {
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e2m1": ml_dtypes.float4_e2m1fn,
    "int8": np.int8,
}
ELEMENTS = list(dict.fromkeys(format.element for format in FORMATS))
DEVICE = "cuda" if has_gpu() else "cpu"
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def quantize(tensor, format):
    return estoc.quantize(tensor, format.name, element=format.element.name)


def nearest(values, name):
    if name == "int8":
        return np.rint(values.clip(-127, 127)).astype(np.int8)
    largest = float(ml_dtypes.finfo(TYPES[name]).max)
    return values.clip(-largest, largest).astype(TYPES[name])


def reference(matrix, format):
    """Codes, scales and values, a block at a time."""
    name, (n, k) = format.element.name, matrix.shape
    largest = np.float32(127 if name == "int8" else ml_dtypes.finfo(TYPES[name]).max)
    rows, cols = format.block[0] or n, format.block[1] or k
    factor = np.abs(matrix).max() / np.float32(2688) if format.name == "nvfp4" else np.float32(1)
    codes, values, scales = np.zeros((n, k), np.uint8), np.zeros((n, k), np.float32), []
    for top, left in itertools.product(range(0, n, rows), range(0, k, cols)):
        at = np.s_[top : top + rows, left : left + cols]
        peak = np.abs(matrix[at]).max()
        if format.name.startswith("mx"):
            exponent = np.floor(np.log2(float(peak))) - np.floor(np.log2(largest)) if peak else -127
            scale = np.float32(2.0 ** max(float(exponent), -127))
        elif not peak:
            scale = np.float32(1)
        elif format.name == "nvfp4":
            scale = np.float32(nearest(np.maximum(peak / (6 * factor), np.float32(2**-9)), "e4m3"))
        else:
            scale = max(peak / largest, np.float32(2**-126))
        elements = nearest(matrix[at] / (scale * factor), name)
        codes[at], values[at] = elements.view(np.uint8), elements.astype(np.float32) * scale * factor
        scales.append(scale)
    return codes, np.array(scales), values


@pytest.mark.parametrize("element", ELEMENTS, ids=lambda element: element.name)
def test_every_code_and_every_tie(element):
    codes = np.arange(1 << element.bits, dtype=np.uint8)
    values = codes.view(TYPES[element.name]).astype(np.float32)
    np.testing.assert_array_equal(element.decode(torch.from_numpy(codes).to(DEVICE)).cpu(), values)
    steps = np.unique(values[np.isfinite(values)])
    ties = (steps[1:] + steps[:-1]) / 2
    extremes = np.float32([0, -0.0, 1e-45, -1e-30, 3e38, -3e38])
    probes = np.concatenate([steps, ties, np.nextafter(ties, 1e9), np.nextafter(ties, -1e9), extremes])
    found = element.encode(torch.from_numpy(probes).to(DEVICE)).cpu()
    np.testing.assert_array_equal(found, nearest(probes, element.name).view(np.uint8))


@every_format
@pytest.mark.parametrize("size", [1, 2.0**-130, 2.0**110])
def test_bits_match_the_reference(format, size):
    size = max(size, 2.0**-100) if format.name == "nvfp4" else size
    matrix = torch.randn(131, 139) * 2.0 ** torch.randint(-12, 12, (131, 1)) * size
    matrix[3], matrix[5, :32] = 0, -0.0
    codes, scales, values = reference(matrix.numpy(), format)
    q = quantize(matrix.to(DEVICE), format)
    bits = np.unpackbits(codes[..., None], axis=-1, count=format.element.bits, bitorder="little")
    np.testing.assert_array_equal(q.data.cpu(), np.packbits(bits.reshape(131, -1), 1, bitorder="little"))
    np.testing.assert_array_equal(q.scales.float().flatten().cpu(), scales)
    np.testing.assert_array_equal(q.dequantize().cpu(), values)
    assert torch.equal(q.dequantize(torch.bfloat16).cpu(), torch.from_numpy(values).bfloat16())


@every_format
def test_batches_strides_and_slabs_change_nothing(format, monkeypatch):
    tensor = torch.randn(2, 70, 260, device=DEVICE).bfloat16().mT
    whole = quantize(tensor.float().contiguous(), format)
    values = whole.dequantize()
    if format.name not in ("fp8", "nvfp4"):  # whose one scale covers the batch
        assert torch.equal(values[1], quantize(tensor[1], format).dequantize())
    monkeypatch.setattr(catalog, "_SLAB", 70 * 100)
    pieces = quantize(tensor, format)
    assert torch.equal(pieces.data, whole.data) and torch.equal(pieces.dequantize(), values)


@every_format
def test_zeros_empties_and_non_finite_values(format):
    for shape in ((4, 40), (0, 40), (4, 0), (0, 4, 40)):
        zeros = torch.zeros(shape, device=DEVICE)
        q = quantize(zeros, format)
        q.check_scales()
        assert torch.equal(q.dequantize(), zeros)
    for bad in (torch.nan, torch.inf, -torch.inf):
        tensor = torch.ones(4, 40, device=DEVICE)
        tensor[1, 3] = bad
        assert quantize(tensor, format).dequantize()[1, :16].isnan().all()


@pytest.mark.parametrize("name", ["mxfp8", "mxfp4"])
def test_torchao_gives_the_same_bits(name):
    peer = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    tensor = torch.randn(64, 256)
    scales, data = peer.to_mx(tensor, torch.float8_e4m3fn if name == "mxfp8" else torch.float4_e2m1fn_x2, 32)
    q = estoc.quantize(tensor, name)
    assert torch.equal(q.data, data.view(torch.uint8)) and torch.equal(q.scales.float(), scales.float())


@every_format
def test_one_of_a_batch(format):
    q = quantize(torch.randn(3, 130, 40), format)
    assert torch.equal(q[-1].dequantize(), q.dequantize()[-1]) and q[0].data.data_ptr() == q.data.data_ptr()
    with pytest.raises(TypeError, match="leading axes"):
        q[0][0]


def test_moving():
    q = estoc.quantize(torch.randn(8, 64), "nvfp4")
    assert q.nbytes == 8 * 32 + 8 * 4 + 4
    assert torch.equal(q.to(DEVICE).dequantize().cpu(), q.dequantize())
    assert {part.device.type for part in q.to("meta").parts.values()} == {"meta"}
    with pytest.raises(TypeError, match="dequantize"):
        q.to(torch.bfloat16)


@pytest.mark.parametrize(("rows", "cols"), [(128, 4), (300, 90), (1, 1)])
def test_the_swizzle_follows_its_formula_both_ways(rows, cols):
    scales = torch.randint(1, 127, (2, rows, cols), dtype=torch.uint8, device=DEVICE)
    swizzled = estoc.swizzle_scales(scales.view(torch.float8_e4m3fn))
    r, c = torch.arange(rows)[:, None], torch.arange(cols)
    offsets = 512 * (r // 128 * -(-cols // 4) + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
    flat = swizzled.view(torch.uint8).flatten(1)
    assert torch.equal(flat[:, offsets], scales) and flat.count_nonzero() == scales.numel()
    assert torch.equal(estoc.unswizzle_scales(swizzled, rows, cols).view(torch.uint8), scales)
    with pytest.raises(ValueError, match="swizzled scales have shape"):
        estoc.unswizzle_scales(swizzled, rows + 128, cols)


def test_bad_arguments_are_named():
    ones, q = torch.ones(4, 32), estoc.quantize(torch.ones(4, 32), "mxfp4")
    wrap = estoc.Quantized.from_parts
    for message, attempt in {
        "format must be one of.*'nvfp4'": lambda: estoc.quantize(ones, "fp4"),
        "element must be 'e2m1'": lambda: estoc.quantize(ones, "mxfp4", element="e4m3"),
        "not torch.float64": lambda: estoc.quantize(ones.double(), "fp8"),
        "at least 2 dimensions": lambda: estoc.quantize(ones[0], "fp8"),
        "not torch.int8": lambda: q.dequantize(torch.int8),
        "needs data of": lambda: wrap("mxfp4", (4, 64), q.data, q.scales),
        "needs scales of": lambda: wrap("mxfp4", (4, 32), q.data, q.scales.float()),
        "scales is on meta": lambda: wrap("mxfp4", (4, 32), q.data, q.scales.to("meta")),
        "no global scale": lambda: wrap("mxfp4", (4, 32), q.data, q.scales, torch.ones(())),
        "one byte each": lambda: estoc.swizzle_scales(ones),
    }.items():
        with pytest.raises(ValueError, match=message):
            attempt()
