"""Each tile on Hopper's menus for narrow and quantised operands, and each way that their scales arrive."""

import pytest
import torch
from formats.exact import expected, in_layout, operand
from support import assert_exact, column_major

import estoc
from estoc import UnsupportedError

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def check(x, weight, **options):
    for how in ({"decomposition": "data_parallel"}, {"decomposition": "stream_k"}, {"splits": 3}):
        result = estoc.linear(x, weight, out_dtype=F32, backend="hopper", **options, **how)
        assert_exact(result, expected(x, weight))


@pytest.mark.parametrize(
    ("name", "dtype", "tile", "m"),
    [
        ("nvfp4", BF16, (128, 256, 64), 300),
        ("mxfp4", BF16, (128, 192, 64), 100),
        ("fp8_block", BF16, (128, 128, 128), 97),
        ("mxfp6", BF16, (128, 96, 128), 70),
        ("mxfp4", F16, (128, 96, 128), 100),
        ("nvfp4", F16, (128, 64, 256), 33),
        ("int8_row", F16, (64, 64, 256), 64),
        ("mxfp8:e5m2", F16, (64, 32, 256), 17),
        ("fp8_group", BF16, (64, 16, 256), 9),
        ("mxfp6:e3m2", F16, (64, 8, 256), 1),
        ("nvfp4", F16, (64, 16, 512), 20),
    ],
    ids=str,
)
def test_each_tile_for_a_quantised_weight(hopper, name, dtype, tile, m):
    check(hopper.integers(m, 1024, dtype=dtype), operand(hopper, name, 200, 1024), tile=tile)


# With these lengths, scales come by TMA, or else threads load words of 4, 2 or 1 bytes.
@pytest.mark.parametrize(
    ("name", "k"), [("nvfp4", k) for k in (1280, 1088, 1056, 1033)] + [("mxfp4", 1536), ("mxfp4", 2880)]
)
def test_rows_of_scales_in_any_alignment(hopper, name, k):
    check(hopper.integers(3, k), operand(hopper, name, 136, k), tile=(64, 8, 512))


@pytest.mark.parametrize(
    ("pair", "tile", "options"),
    [
        ("fp8_group fp8_block", (128, 256, 128), {"cluster": (2, 1)}),
        ("fp8_row fp8_row", (128, 192, 128), {"cluster": (1, 2)}),
        ("fp8_group fp8_group", (128, 128, 128), {}),
        ("fp8_block fp8_block", (64, 128, 256), {}),
        ("fp8_group fp8_block", (64, 16, 512), {"swap": True}),
        ("int8_row int8_row", (128, 256, 128), {}),
        ("int8_row int8_row", (64, 32, 512), {"swap": True}),
        ("fp8_row fp8_row", (128, 128, 128), {"fast_accum": True, "schedule": "pingpong"}),
        ("mxfp8 mxfp4", (128, 64, 256), {"cluster": (2, 2)}),
    ],
    ids=str,
)
def test_each_tile_for_narrow_operands(hopper, pair, tile, options):
    x, weight = (
        operand(hopper, name, rows, 1168) for name, rows in zip(pair.split(), (150, 280), strict=True)
    )
    check(x, weight, tile=tile, **options)


def test_activations_along_columns_and_a_lone_output(hopper):
    check(column_major(hopper.integers(8, 512)), operand(hopper, "nvfp4", 72, 512))
    check(hopper.integers(5, 512), operand(hopper, "nvfp4", 1, 512))


@pytest.mark.parametrize("pair", [(None, "nvfp4"), ("fp8_group", "fp8_block")], ids=str)
def test_a_row_has_the_same_bits_in_any_batch(hopper, pair):
    rows, weight = hopper.normal(130, 1024), estoc.quantize(hopper.normal(128, 1024), pair[1])
    results = []
    for m in (1, 17, 130):
        x = estoc.quantize(rows[:m], pair[0]) if pair[0] else rows[:m]
        results.append(estoc.linear(x, weight, out_dtype=F32, batch_invariant=True)[0])
    assert all(torch.equal(each, results[0]) for each in results)


@pytest.mark.parametrize(
    ("pair", "options", "rule"),
    [
        ((None, "nvfp4"), {"swap": False}, "swap=True"),
        ((None, "fp8_block"), {"tile": (128, 128, 64)}, "from 128 to 512"),
        ((None, "fp8_block"), {"tile": (128, 256, 128)}, "registers"),
        (("fp8_group", "fp8_block"), {"tile": (128, 192, 128)}, "power of two"),
        (("fp8", "fp8"), {"tile": (256, 128, 128)}, "64 rows"),
    ],
    ids=str,
)
def test_a_refusal_names_the_rule(hopper, pair, options, rule):
    x = operand(hopper, pair[0], 256, 256) if pair[0] else hopper.integers(256, 256)
    with pytest.raises(UnsupportedError, match=rule):
        estoc.linear(x, operand(hopper, pair[1], 256, 256), **options)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "m"), [("nvfp4", 5), ("mxfp4", 16), ("mxfp8", 24), ("nvfp4", 1000)])
def test_a_full_size_layer_repeats_exactly(hopper, name, m):
    """Two blocks share each SM here, and stages are reused thousands of times."""
    x, weight = hopper.integers(m, 5120), operand(hopper, name, 6144, 5120)
    result = estoc.linear(x, weight, out_dtype=F32)
    assert_exact(result, expected(x, weight))
    assert all(torch.equal(estoc.linear(x, weight, out_dtype=F32), result) for _ in range(200))


@pytest.mark.parametrize(
    ("layout", "tile"), [("TN", None), ("TT", (128, 192, 32)), ("NN", (64, 64, 64)), ("NT", None)]
)
def test_tf32_copies_an_operand_only_if_both_lie_across_k(hopper, layout, tile):
    a, b = in_layout(hopper.integers(200, 264, dtype=F32), hopper.integers(264, 136, dtype=F32), layout)
    options = {"precision": "tf32", "backend": "hopper", "tile": tile}
    assert len(estoc.explain(estoc.matmul, a, b, **options).choice.copies) == (layout == "NT")
    assert_exact(estoc.matmul(a, b, **options), a.double() @ b.double())
