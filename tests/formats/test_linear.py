"""A product with a quantised weight equals dequantise-then-multiply."""

import gc
import weakref
from dataclasses import replace

import pytest
import torch
from formats.exact import exact_weight, expected
from support import assert_exact, column_major

import estoc
from estoc import UnsupportedError, arch
from estoc.formats.catalog import E8M0, FORMATS, find
from estoc.runtime import cache

BF16, F16, F32, F64 = torch.bfloat16, torch.float16, torch.float32, torch.float64
# One output type, so that tests share their binaries.
SHARED = {"out_dtype": F32}
CASES = [(format, BF16) for format in FORMATS] + [(find(name), F16) for name in ("mxfp8", "nvfp4")]
every_case = pytest.mark.parametrize(("format", "dtype"), CASES, ids=str)


@every_case
def test_every_code_under_every_scale(site, format, dtype):
    """Each row holds one code, and x picks it out, so the result is its one rounding to float32."""
    n, k, element = 256, 256, format.element
    codes = torch.zeros(n, k, dtype=torch.uint8)
    codes.diagonal().copy_(torch.arange(n) % (1 << element.bits))
    shape = format.scale_shape((n, k))
    if format.scale_dtype == F32:
        scales = torch.randn(shape).exp() * 1e-7  # out of float16's range, and too fine for bfloat16
    else:
        count = 255 if format.scale_dtype == E8M0 else 127
        scales = torch.randint(count, shape, dtype=torch.uint8)
        scales[1], scales[2], scales[3] = 0, count - 1, count  # the least, the greatest and NaN
        scales = scales.view(format.scale_dtype)
    factor = torch.tensor(0.0137) if format.has_global_scale else None
    weight = estoc.Quantized(format, torch.Size((n, k)), element.pack(codes), scales, factor).to(site.device)
    x = torch.ones(3, k, dtype=dtype, device=site.device)
    result = estoc.linear(x, weight, decomposition="data_parallel", **SHARED)
    wanted = weight.dequantize(F64).sum(1)
    if (format.name, dtype) == ("mxfp8", BF16) and site.target.has("wgmma"):
        wanted = wanted.to(BF16).double()  # scaled in bfloat16, which has no bits below 2^-133
    assert_exact(result, wanted.expand(3, n))


@every_case
def test_every_format_with_k_split(site, format, dtype):
    x, weight = site.integers(40, 320, dtype=dtype), exact_weight(site, format, 144, 320)
    for how in ({"decomposition": "stream_k"}, {"splits": 2}):
        assert_exact(estoc.linear(x, weight, **SHARED, **how), expected(x, weight))


@pytest.mark.parametrize(
    ("name", "tile"), [("fp8_block", (128, 128, 64)), ("mxfp4", (16, 64, 128)), ("nvfp4", (32, 64, 128))]
)
def test_other_tiles_with_batches_bias_and_residual(site, name, tile):
    x, weight = site.integers(2, 37, 416), exact_weight(site, find(name), 264, 416)
    bias, residual = site.integers(264), site.integers(2, 37, 264)
    result = estoc.linear(x, weight, bias, residual=residual, tile=tile, backend="portable")
    assert_exact(result, expected(x, weight) + bias + residual)
    if name == "mxfp4":  # batch axes that cannot be merged, so x is copied
        x = site.integers(2, 3, 2, 3, 416).permute(3, 2, 1, 0, 4)
        result = estoc.linear(x, weight, bias, residual=residual[0, :2], tile=tile, backend="portable")
        assert_exact(result, expected(x, weight) + bias + residual[0, :2])


@pytest.mark.parametrize("name", ["mxfp6", "nvfp4"])
def test_odd_sizes_and_strides(site, name):
    x, weight = site.integers(5, 203), exact_weight(site, find(name), 77, 203)
    if name == "nvfp4":  # as a fused layer from compressed-tensors has them
        divisors = 2.0 ** torch.randint(-2, 3, (77,), device=site.device)
        weight = replace(weight, data=column_major(weight.data), global_scale=divisors, global_divides=True)
    assert_exact(estoc.linear(x, weight, **SHARED), expected(x, weight))


def test_block_scales_that_are_no_powers_of_two(site):
    m, n, k = (64, 2112, 7168) if site.device == "cuda" else (64, 192, 1792)
    x, weight = site.normal(m, k), estoc.quantize(site.normal(n, k), "fp8_block")
    error = estoc.linear(x, weight, **SHARED) - expected(x, weight)
    # Scales rounded even to float16's 11 bits would be over this.
    assert (error.abs() <= 2**-21 * (x.double().abs() @ weight.dequantize(F64).abs().T)).all()


@pytest.mark.parametrize("name", ["fp8_block", "int8_row", "mxfp8", "nvfp4"])
def test_float32_activations_keep_every_bit(site, name):
    weight = exact_weight(site, find(name), 72, 200)
    x = torch.zeros(24, 200).scatter(1, torch.randint(200, (24, 1)), torch.randn(24, 1)).to(site.device)
    assert_exact(estoc.linear(x, weight, splits=2), expected(x, weight))


def test_empty_products(site):
    weight = exact_weight(site, find("nvfp4"), 64, 64)
    assert estoc.linear(site.integers(0, 64), weight).shape == (0, 64)
    assert estoc.linear(site.integers(4, 64), exact_weight(site, find("nvfp4"), 0, 64)).shape == (4, 0)
    assert not estoc.linear(site.integers(4, 0), exact_weight(site, find("nvfp4"), 64, 0), **SHARED).any()


def test_what_has_no_kernel_is_refused(site):
    x, weight = site.integers(4, 64), exact_weight(site, find("mxfp4"), 64, 64)
    for message, attempt in {
        "b is Quantized": lambda: estoc.matmul(x, weight),
        "Hopper kernels (do not multiply|need wgmma).*backend='portable'": lambda: estoc.linear(
            x.float(), weight, backend="hopper"
        ),
        "swap=False": lambda: estoc.linear(x, weight, swap=True, backend="portable"),
    }.items():
        with pytest.raises(UnsupportedError, match=message):
            attempt()
    with pytest.raises(ValueError, match="K is 32 in x and 64 in weight"):
        estoc.linear(x[:, :32], weight)
    with pytest.raises(ValueError, match="weight is on meta"):
        estoc.linear(x, weight.to("meta"))
    with pytest.raises(ValueError, match=r"x is torch\.int32"):
        estoc.linear(x.int(), weight)
    report = str(estoc.explain(estoc.linear, x, weight))
    assert "x mxfp4" in report


def test_the_cpu_with_autocast_and_gradients():
    weight = estoc.quantize(torch.randn(24, 64), "fp8_row")
    dense = weight.dequantize()
    x, bias = torch.randn(2, 5, 64).bfloat16().requires_grad_(), torch.randn(24).bfloat16().requires_grad_()
    ours, theirs = estoc.linear(x, weight, bias), (x.float() @ dense.T + bias).bfloat16()
    grad = torch.randint(-4, 5, ours.shape).bfloat16()
    assert torch.equal(ours, theirs)
    found, wanted = (torch.autograd.grad(each, (x, bias), grad) for each in (ours, theirs))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    with torch.autocast("cpu", BF16), torch.no_grad():
        assert torch.equal(estoc.linear(x.float(), weight, bias.float()), theirs)
    assert estoc.linear(x[0, 0], weight).shape == (24,)


def test_a_call_keeps_no_weight_alive():
    weight = estoc.quantize(torch.randn(9, 33), "mxfp4")
    estoc.linear(torch.ones(33), weight)
    data = weakref.ref(weight.data)
    del weight
    gc.collect()
    assert data() is None


@pytest.mark.compiles
@pytest.mark.parametrize(("name", "format"), [("sm_86", "mxfp8"), ("sm_100a", "nvfp4")])
def test_it_compiles_and_fits_on_other_chips(name, format):
    target, x = arch.resolve(name), torch.empty(4096, 4096, dtype=BF16, device="meta")
    report = estoc.explain(estoc.linear, x, estoc.quantize(x, format), arch=target, tile=(32, 64, 128))
    binary = cache.binary_for(report.choice.launch(target))
    assert "mma" in binary.ptx and binary.resources.shared_bytes <= target.chip.shared_bytes
