"""Products of two narrow operands equal dequantise-then-multiply, on every family of kernels."""

import functools
import itertools
import re
from dataclasses import dataclass, replace

import pytest
import torch
from conftest import visit
from formats.exact import PLAIN, expected, in_layout, operand, values
from support import Site, assert_exact, column_major

import estoc
from estoc import arch
from estoc.formats.catalog import E8M0, FORMATS
from estoc.runtime import cache

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
NAMES = list(dict.fromkeys(format.name for format in FORMATS))
# One for each way of multiplying.
PAIRS = [
    "e4m3 e5m2",
    "fp8 fp8",
    "fp8_row:e5m2 fp8_row",
    "fp8_group fp8_block",
    "fp8_block fp8_group:e5m2",
    "int8_row int8_row",
    "mxfp8 mxfp8:e5m2",
    "mxfp8 mxfp4",
    "mxfp6 mxfp6:e3m2",
    "mxfp4 mxfp4",
    "nvfp4 nvfp4",
    "fp8_group nvfp4",
]


@dataclass(frozen=True)
class Family(Site):
    backend: str | None

    def __getattr__(self, product):
        return functools.partial(getattr(estoc, product), backend=self.backend)


@pytest.fixture(params=["sm_90a", "sm_80+PTX", "sm_90a portable", "sm_120a"])
def family(request):
    """Tuned; decoding everything; with FP8 tensor cores; with block-scaled ones."""
    name, *backend = request.param.split()
    with visit(name) as site:
        yield Family(site.device, site.target, backend[0] if backend else None)


def operands(site, pair, m, n, k):
    return (operand(site, name, rows, k) for name, rows in zip(pair.split(), (m, n), strict=True))


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("first", NAMES)
def test_every_pair_of_formats(target, first):
    site = Site("cpu", arch.resolve(target))
    with estoc.simulate(target, sms=2):
        for second in NAMES:
            x, weight = operands(site, f"{first} {second}", 9, 24, 192)
            assert_exact(estoc.linear(x, weight, out_dtype=F32), expected(x, weight))


@pytest.mark.parametrize("pair", PAIRS)
def test_several_tiles_with_k_split_and_a_bias(family, pair):
    x, weight = operands(family, pair, 136, 144, 576)
    bias = family.integers(144)
    for how in ({"decomposition": "data_parallel"}, {"decomposition": "stream_k"}):
        assert_exact(family.linear(x, weight, bias, out_dtype=F32, **how), expected(x, weight) + bias)


@pytest.mark.parametrize("pair", ["fp8_group fp8_block", "mxfp4 mxfp4", "mxfp6 mxfp4", "nvfp4 nvfp4"])
def test_odd_sizes_and_strides(family, pair):
    x, weight = operands(family, pair, 5, 77, 203)
    weight = replace(weight, data=column_major(weight.data), scales=column_major(weight.scales))
    if weight.global_scale is not None:
        divisors = 2.0 ** torch.randint(-2, 3, (77,), device=family.device)
        weight = replace(weight, global_scale=divisors, global_divides=True)
    residual = family.integers(5, 77, dtype=F16)
    result = family.linear(x, weight, residual=residual, out_dtype=F16, splits=2)
    assert_exact(result, expected(x, weight) + residual)


@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
def test_plain_operands_in_every_layout(family, layout):
    for m in (17, 1):
        a, b = (torch.randint(-128, 128, (rows, 16), dtype=torch.int8).to(family.device) for rows in (m, 16))
        assert_exact(family.matmul(*in_layout(a, b, layout)), a.double() @ b.double())
    a, b = operand(family, "e5m2", 2, 48, 160), operand(family, "e4m3", 160, 80)
    c = family.integers(48, 80)
    assert_exact(family.matmul(*in_layout(a, b, layout)), a.double() @ b.double())
    result = family.addmm(c, *in_layout(a[0], b, layout), alpha=2, beta=-3)
    assert_exact(result, 2 * a[0].double() @ b.double() - 3 * c.double())


@pytest.mark.parametrize("pair", list(itertools.product(["int8", "uint8"], repeat=2)), ids=" ".join)
def test_integer_sums_are_exact_beyond_float32(family, pair):
    a, b = (torch.randint(256, (rows, 2064), dtype=torch.uint8) for rows in (24, 40))
    a[0], b[0], a[1], b[1] = 255, 255, 127, 127
    a, b = (each.view(PLAIN[name]).to(family.device) for each, name in zip((a, b), pair, strict=True))
    for splits in (1, 3):
        result = family.matmul(a, b.T, splits=splits)
        assert result.dtype == torch.int32
        assert torch.equal(result.double(), expected(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", [None, "portable"])
def test_integer_sums_wrap(backend):
    a = torch.full((64, 2**17 + 128), -128, dtype=torch.int8, device="cuda")
    result = estoc.matmul(a, a.T, decomposition="data_parallel", backend=backend)
    assert (result == 2**14 * a.shape[1] - 2**32).all()


def test_fp8_sums_are_promoted_unless_asked_not_to_be(family):
    """Left in the tensor cores, each 1 is lost beside 65536."""
    a = torch.ones(64, 16384)
    a[:, 0] = 256
    a = a.to(family.device, PLAIN["e4m3"])
    result = family.matmul(a, a.T, out_dtype=F32, decomposition="data_parallel")
    assert (result - 81919).abs().max() <= 128
    x, weight = operands(family, "fp8_row fp8_row", 40, 72, 320)
    assert_exact(family.linear(x, weight, out_dtype=F32, fast_accum=True), expected(x, weight))


def test_block_scales_that_are_no_powers_of_two(family):
    m, n, k = (64, 2112, 7168) if family.device == "cuda" else (64, 192, 896)
    x, weight = (
        replace(each, scales=torch.rand_like(each.scales) + 0.5)
        for each in operands(family, "fp8_group fp8_block", m, n, k)
    )
    error = family.linear(x, weight, out_dtype=F32) - expected(x, weight)
    # Scales rounded even to float16's 11 bits would be over this.
    assert (error.abs() <= 2**-21 * (values(x).abs() @ values(weight).abs().T)).all()


@pytest.mark.parametrize("pair", ["fp8_group fp8_block", "mxfp8 mxfp4", "mxfp6 mxfp6:e3m2", "nvfp4 nvfp4"])
def test_huge_scales_meet_tiny_ones(family, pair):
    def shifted(q, power):
        if q.global_scale is not None:
            return replace(q, global_scale=q.global_scale * 2.0**power)
        return replace(q, scales=(q.scales.float() * 2.0**power).to(q.scales.dtype))

    x, weight = operands(family, pair, 136, 144, 576)
    power = 120 if x.format.scale_dtype == E8M0 else 100
    for sign, dtype in ((1, F16), (-1, BF16)):
        left, right = shifted(x, sign * power), shifted(weight, -sign * power)
        assert_exact(family.linear(left, right, out_dtype=dtype), expected(x, weight))


@pytest.mark.parametrize(
    "pair", ["fp8_row:e5m2 fp8_row", "fp8_group fp8_block", "mxfp8 mxfp8:e5m2", "nvfp4 nvfp4"]
)
def test_a_nan_code_or_scale_spoils_only_what_it_touches(family, pair):
    x, weight = operands(family, pair, 136, 144, 576)
    for each, row in ((x, 3), (weight, -1)):
        each.scales[row, -1:] = torch.tensor([torch.nan]).to(each.scales.dtype)
        if each.format.element.bits == 8:
            each.data[7, 130] = 0xFF
    wanted = expected(x, weight)
    assert 0 < wanted.isnan().sum() < wanted.numel() // 2
    assert_exact(family.linear(x, weight, family.integers(144) * 0, out_dtype=F32), wanted)


def test_the_padding_of_swizzled_scales_has_no_effect(family):
    def round_trip(q):
        rows, cols = q.scales.shape
        swizzled = estoc.swizzle_scales(q.scales).view(torch.uint8)
        swizzled[swizzled == 0] = 0x7F
        return replace(q, scales=estoc.unswizzle_scales(swizzled.view(q.scales.dtype), rows, cols))

    x, weight = operands(family, "nvfp4 nvfp4", 24, 72, 512)
    assert_exact(family.linear(round_trip(x), round_trip(weight), out_dtype=F32), expected(x, weight))


@pytest.mark.parametrize("pair", ["int8_row int8_row", "mxfp4 mxfp4"])
def test_empty_products(family, pair):
    for m, n, k in ((0, 8, 64), (8, 0, 64), (8, 8, 0)):
        x, weight = operands(family, pair, m, n, k)
        assert_exact(family.linear(x, weight), expected(x, weight))


def portable_binary(target, pair, **options):
    empty = torch.empty(4096, 4096, device="meta")
    x, weight = (
        empty.to(PLAIN[name]) if name in PLAIN else estoc.quantize(empty, name) for name in pair.split()
    )
    choice = estoc.explain(estoc.linear, x, weight, arch=target, backend="portable", **options).choice
    binary = cache.binary_for(choice.launch(target))
    assert binary.resources.shared_bytes <= target.chip.shared_bytes
    assert binary.resources.tensor_memory_columns <= 512
    return binary


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("name", "pair", "instruction"),
    [
        ("sm_86", "fp8_group fp8_block", r"mma\.sync\S*f16\.f16"),
        ("sm_86", "int8 int8", r"mma\.sync\S*s8\.s8"),
        ("sm_89", "e4m3 e5m2", r"mma\.sync\S*e4m3\.e5m2"),
        ("sm_100a", "mxfp6 mxfp4", r"tcgen05\.mma\S*mxf8f6f4\.block_scale"),
        ("sm_100a", "nvfp4 nvfp4", r"tcgen05\.mma\S*mxf4nvf4\.block_scale"),
        ("sm_103a", "int8 int8", r"tcgen05\.mma\S*kind::f16"),
        ("sm_120a", "mxfp8 mxfp4", r"mma\.sync\S*mxf8f6f4\.block_scale"),
        ("sm_120a", "mxfp4 mxfp4", r"mma\.sync\S*mxf4nvf4\.block_scale"),
        (
            "sm_121a",
            "nvfp4 nvfp4",
            r"mxf4nvf4\.block_scale" if arch.triton_version() >= (3, 9) else r"f16\.f16",
        ),
    ],
)
def test_each_chip_gets_its_instruction(name, pair, instruction):
    ptx = portable_binary(arch.resolve(name), pair).ptx
    assert re.search(instruction, ptx)
    if name == "sm_89":  # the compiler must keep the promotion of each of a thread's 64 sums
        fast = portable_binary(arch.resolve(name), pair, fast_accum=True).ptx
        assert ptx.count("add.rn.f32") >= fast.count("add.rn.f32") + 64
