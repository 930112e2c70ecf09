"""Products with a 2:4 weight, on every kernel that takes one."""

from dataclasses import replace

import pytest
import torch
from support import assert_exact, column_major

import estoc
from estoc import arch
from estoc.runtime import cache

BF16, F32, E4M3, E5M2 = torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2
TYPES = {
    "fp16": (torch.float16, {}),
    "bf16": (BF16, {}),
    "tf32": (F32, {"precision": "tf32"}),
    "fp32": (F32, {}),
    "int8": (torch.int8, {}),
    "fp8": (E4M3, {"out_dtype": F32}),
    "fp8_fast": (E4M3, {"out_dtype": F32, "fast_accum": True}),
}


def layer(site, m, n, k, dtype=BF16):
    return site.integers(m, k, dtype=dtype), estoc.sparsify(site.integers(n, k, dtype=dtype), prune=True)


def product(x, weight):
    return x.double() @ weight.dequantize(torch.float64).T


@pytest.mark.parametrize("name", TYPES)
def test_every_tile_on_the_menu(site, name):
    dtype, options = TYPES[name]
    for m in (13, 200):
        x, weight = layer(site, m, 261, 330, dtype)
        choices = estoc.explain(estoc.linear, x, weight, **options).choices
        for config in {choice.config.tile: choice.config for choice in choices}.values():
            if (config.tile[1] <= 32) == (m <= 32):
                assert_exact(estoc.linear(x, weight, **options, **config.options()), product(x, weight))


@pytest.mark.parametrize(
    ("tile", "cluster"), [((256, 192, 64), (2, 2)), ((128, 160, 64), (2, 1)), ((128, 256, 64), (1, 2))]
)
def test_clusters_share_wide_tiles(hopper, tile, cluster):
    x, weight = layer(hopper, 390, 520, 400)
    result = estoc.linear(x, weight, tile=tile, cluster=cluster, decomposition="stream_k")
    assert_exact(result, product(x, weight))


@pytest.mark.parametrize("name", ["bf16", "int8", "fp8"])
@pytest.mark.parametrize("how", [{"decomposition": "stream_k"}, {"splits": 5}])
def test_k_can_be_split(site, name, how):
    dtype, options = TYPES[name]
    x, weight = layer(site, 40, 150, 1800, dtype)
    assert estoc.explain(estoc.linear, x, weight, **options, **how).choice.partition.split_tiles
    assert_exact(estoc.linear(x, weight, **options, **how), product(x, weight))


def test_negative_zeros_and_thin_groups_with_a_bias(site):
    x, weight = layer(site, 19, 72, 200)
    dense, bias = weight.to_dense(), site.integers(72)
    dense = torch.where(site.integers(72, 200) > 0, dense, 0)
    dense = torch.where(dense == 0, -0.0, dense)
    assert_exact(estoc.linear(x, estoc.sparsify(dense), bias), x.double() @ dense.double().T + bias.double())


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 5, 7), (2, 9, 0), (0, 9, 8), (70, 3, 65)])
def test_any_size(site, shape):
    x, weight = layer(site, *shape)
    assert_exact(estoc.linear(x, weight), product(x, weight))


def test_any_layout_of_x(site):
    x, weight = layer(site, 24, 40, 136)
    batched = site.integers(3, 2, 8, 136).transpose(0, 1)
    for view in (column_major(x), site.integers(24, 141)[:, 5:], x[:1].expand(24, -1), batched):
        assert_exact(estoc.linear(view, weight), product(view, weight))


def test_a_weight_off_16_bytes_is_still_read_in_place(site):
    x, weight = layer(site, 8, 40, 64)
    shifted = torch.cat((weight.values.new_zeros(1), weight.values.flatten()))[1:].view_as(weight.values)
    weight = replace(weight, values=shifted)
    assert not estoc.explain(estoc.linear, x, weight).choice.copies
    assert_exact(estoc.linear(x, weight), product(x, weight))


@pytest.mark.parametrize(
    ("ours", "theirs"), [("fp8", "fp8_row"), ("fp8_row", "fp8"), ("int8_row", "int8_row")]
)
def test_scales_of_both_operands(site, ours, theirs):
    x = estoc.quantize(site.normal(33, 200), theirs)
    weight, bias = (
        estoc.sparsify(estoc.quantize(site.normal(70, 200), ours), prune=True),
        site.normal(70, dtype=F32),
    )
    expected = product(x.dequantize(torch.float64), weight) + bias
    result = estoc.linear(x, weight, bias, out_dtype=F32).double()
    assert (result - expected).norm() < 2**-11 * expected.norm()  # Hopper sums FP8 in about 14 bits


def test_the_two_kinds_of_fp8_mix(site):
    x, weight = site.integers(20, 256, dtype=E5M2), layer(site, 1, 70, 256, E4M3)[1]
    assert_exact(estoc.linear(x, weight, out_dtype=F32), product(x, weight))


def test_long_fp8_sums_keep_their_small_terms(site):
    x, dense = torch.ones(1, 16384), torch.tensor([1.0, 0, 1, 0]).repeat(1, 4096)
    x[0, 0] = dense[0, 0] = 256
    x, dense = x.to(site.device, E4M3), dense.to(site.device, E4M3)
    result = estoc.linear(x, estoc.sparsify(dense), out_dtype=F32, batch_invariant=True)
    assert abs(result.item() - (65536 + 8191)) <= 128


def test_float32_is_rounded_only_on_request(site):
    x, weight = site.normal(9, 64, dtype=F32), estoc.sparsify(torch.eye(64, device=site.device))
    assert torch.equal(estoc.linear(x, weight), x)
    rounded = estoc.linear(x, weight, precision="tf32")
    assert not torch.equal(rounded, x)
    torch.testing.assert_close(rounded, x, rtol=2**-10, atol=0)


@pytest.mark.parametrize("name", ["bf16", "fp8"])
def test_a_row_does_not_depend_on_its_batch(site, name):
    dtype = TYPES[name][0]
    x = site.normal(200, 640, dtype=dtype)
    weight = estoc.sparsify(site.normal(130, 640, dtype=dtype), prune=True)
    rows = [estoc.linear(x[:m], weight, out_dtype=F32, batch_invariant=True)[0] for m in (1, 40, 200)]
    assert all(torch.equal(row, rows[0]) for row in rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"swap": False}, "swap=True"), ({"tile": (128, 192, 128)}, "has a K of 64, not 128")],
)
def test_illegal_configurations_are_explained(hopper, options, message):
    with pytest.raises(estoc.UnsupportedError, match=message):
        estoc.linear(*layer(hopper, 8, 8, 64), **options)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        ("sm_90a", "bf16", "wgmma.mma_async.sp"),
        ("sm_90a", "fp8", "wgmma.mma_async.sp"),
        ("sm_80", "bf16", "mma.sp"),
        ("sm_120a", "int8", "mma.sp"),
        ("sm_86", "fp8", "mma.sync"),
    ],
)
def test_kernels_compile_to_the_tensor_cores(target, name, instruction):
    (dtype, options), target = TYPES[name], arch.resolve(target)
    x = torch.empty(4096, 4099, dtype=dtype, device="meta")
    choice = estoc.explain(estoc.linear, x, estoc.sparsify(x), arch=target, **options).choice
    *_, binary = (cache.binary_for(each.launch(target)) for each in (*choice.passes, choice))
    assert instruction in binary.ptx
    assert "serialized" not in binary.log
    assert binary.resources.spill_bytes <= 256
    assert binary.resources.shared_bytes <= target.chip.shared_bytes
