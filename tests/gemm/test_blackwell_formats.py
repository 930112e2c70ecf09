"""The Blackwell kernel's operand formats. Values are chosen so that every sum is exact."""

from dataclasses import replace

import pytest
import torch
from gemm import test_blackwell
from support import assert_exact, assert_product, column_major

import estoc
from estoc import UnsupportedError
from estoc.formats.catalog import E8M0
from estoc.formats.quantized import Quantized
from estoc.ops import samples

pytestmark, site = test_blackwell.pytestmark, test_blackwell.site

F32, E4M3, E5M2 = torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
DIRECT = [((E4M3, E5M2), {}), ((torch.int8,) * 2, {}), ((F32,) * 2, {"precision": "tf32"})]


def scaled(site, name, rows, k, margin=0, offset=0):
    """Random codes and scales. With a margin they are cut from wider tensors, whose other bytes are NaNs."""
    format = samples.read_type("name", name)
    codes = format.element.encode(torch.randint(-4, 5, (rows, k + 3)).float())
    data = format.element.pack(codes)[:, : format.element.row_bytes(k)]  # spare bits hold the next codes
    shape = format.scale_shape((rows, k))
    scales = (
        2.0 ** torch.randint(-2, 2, shape) if format.scale_dtype == E8M0 else torch.randint(0, 6, shape) / 2
    )

    def embedded(part, offset):
        pitch = part.shape[1] + margin
        field = torch.full(((rows + 1) * pitch + offset,), 0xFF, dtype=torch.uint8, device=site.device)
        return field[offset:].view(-1, pitch)[:rows, : part.shape[1]].copy_(part.view(torch.uint8))

    scales = embedded(scales.to(format.scale_dtype), offset and 3).view(format.scale_dtype)
    factor = 2.0 ** torch.randint(-1, 2, (rows,), device=site.device) if format.has_global_scale else None
    return Quantized(format, torch.Size((rows, k)), embedded(data, offset), scales, factor)


def check(x, weight, **options):
    result = estoc.linear(x, weight, out_dtype=F32, backend="blackwell", **options)
    assert_exact(result, x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T)


def choice(a, b=None, shape=(4096, 4096, 4096), layout="TN", target="sm_100a", **options):
    types = (samples.read_type("a", a), samples.read_type("b", b or a), F32)
    x, weight, _ = samples.layer(shape, layout, types, "meta")
    return estoc.explain(estoc.linear, x, weight, arch=target, **options).choice


@pytest.mark.parametrize("layout", ["TN", "TT", "NN", "NT"])
@pytest.mark.parametrize(("types", "options"), DIRECT, ids=["fp8", "int8", "tf32"])
def test_each_layout_in_each_tile(site, types, options, layout):
    a, b = site.integers(272, 336, dtype=types[0]), site.integers(336, 144, dtype=types[1])
    a, b = (x if letter == "T" else column_major(x) for x, letter in zip((a, b), layout, strict=True))
    options = {"backend": "blackwell", "out_dtype": F32 if a.is_floating_point() else torch.int32, **options}
    configs = dict.fromkeys(each.config for each in estoc.explain(estoc.matmul, a, b, **options).choices)
    assert len(configs) >= 5
    for index, config in enumerate(configs):
        assert_product(estoc.matmul(a, b, **options | config.options(), splits=1 + index % 2), a, b)


@pytest.mark.parametrize(("types", "options"), DIRECT, ids=["fp8", "int8", "tf32"])
def test_unaligned_batches_in_a_cluster(site, types, options):
    a, b = site.integers(2, 259, 203, dtype=types[0]), site.integers(203, 141, dtype=types[1])
    assert_product(estoc.matmul(a, b, out_dtype=F32, backend="blackwell", cluster=(2, 2), **options), a, b)


def test_int32_sums_are_exact_beyond_float32(site):
    a, b = (torch.randint(100, 128, shape).to(site.device, torch.int8) for shape in ((40, 2304), (2304, 48)))
    result = estoc.matmul(a, b, backend="blackwell", splits=3)
    assert result.dtype == torch.int32 and result.min() > 2**24
    assert_product(result, a, b)


def test_tf32_is_rounded_and_not_cut(site):
    a, b = torch.full((8, 32), 1 + 3 * 2**-12, device=site.device), torch.eye(32, device=site.device)
    assert (estoc.matmul(a, b, precision="tf32", backend="blackwell") == 1 + 2**-10).all()


@pytest.mark.parametrize("names", [("fp8_row", "fp8"), ("fp8", "fp8_row:e5m2"), ("int8_row", "int8_row")])
@pytest.mark.parametrize("swap", [False, True])
def test_factors(site, names, swap):
    def operand(name, rows):
        found = samples.converted(site.integers(rows, 208, dtype=F32), samples.read_type("name", name))
        data = found.format.element.encode(site.integers(rows, 208, dtype=F32))
        return replace(found, data=data, scales=torch.randint_like(found.scales, -3, 3).exp2())

    check(operand(names[0], 72), operand(names[1], 200), swap=swap)


@pytest.mark.parametrize(
    ("a", "b", "k", "widened"),
    [
        ("mxfp8", "mxfp8:e5m2", 656, 0),
        ("mxfp4", "mxfp4", 672, 0),
        ("nvfp4", "nvfp4", 672, 0),
        ("mxfp8", "mxfp4", 640, 0),
        ("mxfp4", "mxfp8:e5m2", 640, 0),
        ("mxfp6", "mxfp4", 640, 1),
        ("mxfp8", "mxfp4", 672, 1),
        ("mxfp4", "mxfp6:e3m2", 328, 2),
    ],
)
def test_block_scales_in_each_tile(site, a, b, k, widened):
    x, weight = scaled(site, a, 264, k), scaled(site, b, 392, k)
    choices = estoc.explain(estoc.linear, x, weight, backend="blackwell").choices
    assert str(choices[0]).count("mxfp8 copy") == widened
    for index, config in enumerate(dict.fromkeys(each.config for each in choices)):
        result = estoc.linear(x, weight, out_dtype=F32, **config.options(), splits=1 + index % 2)
        assert_exact(result, x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T)


@pytest.mark.parametrize(
    ("a", "b"), [("mxfp8",) * 2, ("mxfp4",) * 2, ("nvfp4",) * 2, ("mxfp8", "mxfp4"), ("mxfp6",) * 2]
)
@pytest.mark.parametrize(
    ("m", "n", "k", "margin", "offset"),
    [
        (1, 130, 2880, 32, 0),
        (5, 3, 4, 14, 0),
        (131, 77, 202, 11, 0),
        (9, 40, 128, 32, 16),
        (9, 40, 256, 16, 0),
        (7, 9, 96, 1, 1),
    ],
)
def test_padding_has_no_effect(site, a, b, m, n, k, margin, offset):
    check(scaled(site, a, m, k, margin, offset), scaled(site, b, n, k, margin, offset))


@pytest.mark.parametrize("name", ["mxfp4", "nvfp4"])
def test_fp4_that_the_tensor_cores_cannot_read(site, name):
    def by_columns(operand):
        return replace(operand, data=column_major(operand.data), scales=column_major(operand.scales))

    odd = scaled(site, name, 20, 63), scaled(site, name, 24, 63)
    for x, weight in (odd, (scaled(site, name, 32, 128), by_columns(scaled(site, name, 48, 128)))):
        if name == "mxfp4":
            check(x, weight)
        else:
            with pytest.raises(UnsupportedError, match="contiguous in K, and an even K"):
                check(x, weight)


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (256, 256, 256), "cluster": (2, 2), "decomposition": "stream_k"},
        {"tile": (256, 128, 128), "cluster": (4, 2), "stages": 2},
        {"tile": (128, 256, 128), "cluster": (2, 1), "swap": True, "splits": 3},
    ],
    ids=str,
)
@pytest.mark.parametrize("name", ["mxfp8", "nvfp4"])
def test_block_scales_in_clusters(site, name, options):
    x, weight, bias = (
        scaled(site, name, 520, 800),
        scaled(site, name, 264, 800),
        site.integers(264, dtype=F32),
    )
    out = estoc.linear(x, weight, bias, out_dtype=F32, backend="blackwell", **options)
    assert_exact(out, x.dequantize(torch.float64) @ weight.dequantize(torch.float64).T + bias)


def test_the_ends_of_the_scales_range(site):
    x, weight = scaled(site, "mxfp8", 8, 64), scaled(site, "mxfp8", 8, 64)
    x.scales.view(torch.uint8).fill_(0)
    weight.scales.view(torch.uint8).fill_(254)[3, 1] = 255
    result = estoc.linear(x, weight, out_dtype=F32, backend="blackwell")
    assert result.isnan().all(0).tolist() == [column == 3 for column in range(8)]
    check(x, weight)


def test_a_negative_nvfp4_scale_gives_nan(site):
    x, weight = scaled(site, "nvfp4", 8, 64), scaled(site, "nvfp4", 8, 64)
    weight.scales.view(torch.uint8)[2:4, 1] = torch.tensor([0x80, 0xB8])  # -0 and -1
    result = estoc.linear(x, weight, backend="blackwell")
    assert result.isnan().any(0).tolist() == [column == 3 for column in range(8)]


@pytest.mark.parametrize(
    ("operands", "options", "rule"),
    [
        (("int8",), {"target": "sm_103a", "backend": "blackwell"}, "sm_103a has no INT8"),
        (("uint8", "int8"), {"backend": "blackwell"}, "two FP8 or two int8"),
        (("fp8_block",), {"backend": "blackwell"}, "two MX or two NVFP4"),
        (("nvfp4", "mxfp4"), {"backend": "blackwell"}, "two MX or two NVFP4"),
        (("e4m3", "mxfp8"), {"backend": "blackwell"}, "two MX or two NVFP4"),
        (("e4m3",), {"tile": (256, 128, 32)}, "from 64 to 256"),
        (
            ("e4m3",),
            {"tile": (128, 16, 128), "layout": "TT", "swap": False, "schedule": "one_sm"},
            "at least 32 bytes",
        ),
        (("f32",), {"tile": (256, 128, 256), "precision": "tf32"}, "from 16 to 128"),
        (("f32",), {"tile": (256, 256, 32), "precision": "bf16x9"}, "at most 128"),
        (("nvfp4",), {"tile": (256, 64, 256)}, "128 or 256"),
        (("nvfp4",), {"tile": (256, 256, 256), "stages": 6}, "at most 5 stages"),
    ],
    ids=str,
)
def test_a_refusal_names_the_rule_and_something_that_works(operands, options, rule):
    with pytest.raises(UnsupportedError, match=rule) as refusal:
        choice(*operands, **options)
    choice(*operands, **options | eval(f"dict({refusal.value.nearest})"))


@pytest.mark.parametrize("precision", ["bf16x9", "bf16x6", "bf16x3"])
@pytest.mark.parametrize("layout", ["TN", "NT"])
def test_float32_in_each_tile(site, precision, layout):
    a, b = site.normal(264, 331, dtype=F32), site.normal(331, 139, dtype=F32)
    a, b = (x if letter == "T" else column_major(x) for x, letter in zip((a, b), layout, strict=True))
    exact, bound = a.double() @ b.double(), a.double().abs() @ b.double().abs()
    options = {"backend": "blackwell", "precision": precision}
    configs = dict.fromkeys(each.config for each in estoc.explain(estoc.matmul, a, b, **options).choices)
    assert len(configs) == 5
    for index, config in enumerate(configs):
        result = estoc.matmul(a, b, **options | config.options(), splits=1 + index % 2)
        assert ((result - exact).abs() / bound).max() < (2**-18 if precision == "bf16x3" else 2**-22)


@pytest.mark.parametrize(
    "options", [{"cluster": (2, 2), "splits": 3}, {"swap": True, "tile": (128, 64, 64)}], ids=str
)
def test_float32_keeps_special_values(site, options):
    a, b, c = (
        site.integers(300, 200, dtype=F32),
        site.integers(200, 264, dtype=F32),
        site.integers(264, dtype=F32),
    )
    a[3, 5], a[290, 199], b[7, 260] = torch.inf, torch.nan, -torch.inf
    a[130] *= 2.0**110
    result = estoc.addmm(c, a, b, backend="blackwell", precision="bf16x9", **options)
    assert_exact(result, (a.double() @ b.double()).float() + c)
