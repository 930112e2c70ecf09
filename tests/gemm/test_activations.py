"""Activations inside the kernels: every way out of a tile, in both frames, for each kind of operand."""

import pytest
import torch
import triton
import triton.language as tl
from conftest import visit
from formulas import FORMULAS, assert_rounded, expected
from support import assert_exact

import estoc
from estoc import arch
from estoc.gemm import slabs
from estoc.ops import call
from estoc.ops.activations import activate
from estoc.runtime import cache, memo

SPLITS = [{"decomposition": "data_parallel"}, {"decomposition": "stream_k"}, {"splits": 2}, {"splits": 5}]
LAYOUTS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])


@triton.jit
def leaky(sums, slope, keep):
    return tl.where(keep, tl.where(sums > 0, sums, sums * slope), 0.0)


def operands(site, m, n, k, dtype=torch.bfloat16):
    """Their sums are exact in any order, and mostly within 8 of zero."""
    return site.integers(m, k, dtype=dtype) / 32, site.integers(n, k, dtype=dtype)


def check(x, weight, bias=None, *, launches=1, **keywords):
    assert bool(estoc.explain(estoc.linear, x, weight, bias, **keywords).then) == (launches == 2)
    assert_rounded(estoc.linear(x, weight, bias, **keywords), expected(x, weight, bias, **keywords))


@pytest.mark.parametrize("name", FORMULAS)
def test_each_function_and_its_gradient_are_as_good_as_float32_allows(hopper, name):
    extremes = torch.tensor([0, 7, -7, 30, -30, 200, -200, 1e6, -1e6, 1e-20])
    gates = torch.cat([torch.linspace(-12, 12, 2038), extremes]).view(8, 256)
    sums = torch.cat([gates, 5 * torch.randn(8, 256)], 1).to(hopper.device).requires_grad_()
    wide = sums.detach().double().requires_grad_()
    result, wanted = activate(sums, name), FORMULAS[name](wide, False)
    torch.testing.assert_close(result.double(), wanted, rtol=4e-6, atol=4e-6)
    grad = torch.rand_like(result)
    (ours,), (theirs,) = (
        torch.autograd.grad(result, sums, grad),
        torch.autograd.grad(wanted, wide, grad.double()),
    )
    torch.testing.assert_close(ours.double(), theirs, rtol=4e-6, atol=1e-5)
    for half in (slice(0, 256), slice(256, 512)):
        poisoned = torch.ones_like(sums)
        poisoned[:, half] = float("nan")
        assert activate(poisoned, name).isnan().sum() == 8 * 256


def test_the_clamped_gate_has_pytorchs_gradient_at_its_limits():
    sums = torch.tensor([[7.0, 1.0], [1.0, 7.0], [1.0, -7.0]], requires_grad=True)
    (theirs,) = torch.autograd.grad(activate(sums, "swiglu_clamped").sum(), sums)
    with estoc.simulate("sm_90a"):
        (ours,) = torch.autograd.grad(activate(sums, "swiglu_clamped").sum(), sums)
    torch.testing.assert_close(ours, theirs)
    assert not ours[sums.abs() == 7].any()


@LAYOUTS
@pytest.mark.parametrize("swap", [False, True], ids=["upright", "swapped"])
def test_a_gate_is_fused_under_every_decomposition(site, interleaved, swap):
    m, half, k = 72, 104, 640
    x, weight = operands(site, m, 2 * half, k)
    scales = {"row_scale": site.normal(m, dtype=torch.float32), "column_scale": site.normal(2 * half)}
    bias, residual = site.normal(2 * half), site.normal(m, half)
    for split in SPLITS:
        fixed = {"tile": (64, 64, 64), "swap": swap, **split, **scales}
        check(x, weight, bias, activation="swiglu", interleaved=interleaved, residual=residual, **fixed)


@pytest.mark.parametrize(("tile", "swap"), [((128, 192, 64), False), ((128, 96, 64), True)])
def test_a_cluster_shares_the_loads_of_a_woven_weight(hopper, tile, swap):
    x, weight = operands(hopper, 264, 464, 128)
    for cluster in ((1, 1), (2, 1), (2, 2), (1, 4), (4, 1)):
        check(x, weight, activation="swiglu", tile=tile, swap=swap, cluster=cluster)


@LAYOUTS
@pytest.mark.parametrize("swap", [False, True], ids=["upright", "swapped"])
def test_parts_that_meet_in_a_cluster_are_gated(interleaved, swap):
    with visit("sm_90a", sms=66) as site:
        x, weight = operands(site, 72, 208, 1024)
        given = {"row_scale": site.normal(72, dtype=torch.float32), "column_scale": site.normal(208)}
        given |= {"activation": "swiglu", "interleaved": interleaved, "residual": site.normal(72, 104)}
        given |= {"tile": (64, 64, 128), "cluster": (1, 1), "splits": 4, "swap": swap}
        bias = site.normal(208)
        assert estoc.explain(estoc.linear, x, weight, bias, **given).choice.launch(site.target).team == 4
        check(x, weight, bias, **given)


@LAYOUTS
def test_an_odd_width_is_gated_too(site, interleaved):
    x, weight = operands(site, 21, 2 * 37, 72)
    launches = 2 if site.target.has("wgmma") and not interleaved else 1
    keywords = {"activation": "swiglu_clamped", "interleaved": interleaved, "launches": launches}
    check(x.view(3, 7, 72), weight, site.normal(74), residual=site.normal(37), **keywords)


@pytest.mark.parametrize(("format", "m"), [("nvfp4", 5), ("nvfp4", 100), ("fp8_block", 5)])
def test_scales_follow_the_rows_of_a_woven_weight(site, format, m):
    x, weight = operands(site, m, 2 * 136, 512)
    weight = estoc.quantize(weight * 2 ** torch.randint(-3, 1, (272, 1)).to(weight), format)
    check(x, weight, activation="swiglu", **({"tile": (128, 64, 64)} if m > 5 else {}))


def test_experts_weights_of_gpt_oss_are_fused(hopper):
    x, weight = operands(hopper, 5, 144, 512)
    check(
        x, estoc.quantize(weight, "mxfp4"), hopper.normal(144), activation="swiglu_clamped", interleaved=True
    )


def test_two_fp8_operands_with_scales_for_their_rows(hopper):
    x, weight = (estoc.quantize(each, "fp8_row") for each in operands(hopper, 40, 144, 128))
    result = estoc.linear(x, weight, activation="geglu")
    wanted = expected(x, weight, activation="geglu")
    torch.testing.assert_close(result.double(), wanted, rtol=2**-7, atol=2**-7)  # FP8 sums keep 14 bits


@LAYOUTS
def test_a_sparse_weight(site, interleaved):
    x, weight = operands(site, 24, 144, 256)
    weight = estoc.sparsify(weight, prune=True)
    check(x, weight, activation="geglu_tanh", interleaved=interleaved, launches=1 if interleaved else 2)


def test_float32_is_repaired_before_the_activation(site):
    x, weight = operands(site, 40, 72, 96, torch.float32)
    x[3, 5] = 1e30  # its sums overflow in the tensor cores
    check(x, weight, activation="relu", precision="bf16x6")


def test_the_sums_between_two_launches_are_bounded(hopper, monkeypatch):
    monkeypatch.setattr(call, "SUMS_BYTES", 1)
    x, weight = operands(hopper, 300, 2 * 37, 72)
    check(
        x, weight, hopper.normal(74), activation="swiglu_clamped", residual=hopper.normal(300, 37), launches=2
    )


def test_a_float32_product_in_slabs_keeps_its_epilogue():
    with estoc.simulate("sm_90a", sms=4), pytest.MonkeyPatch.context() as patch:
        patch.setattr(slabs, "MOST_BYTES", 260_000)
        memo.forget()
        x, weight, scale = (
            torch.randint(-4, 5, (520, 96)) / 32,
            torch.randint(-4, 5, (528, 96)) / 1,
            torch.rand(520),
        )
        given = {"row_scale": scale, "precision": "bf16x6"}
        assert estoc.explain(estoc.linear, x, weight, activation="silu", **given).choice.parts
        check(x, weight, activation="silu", **given)
        check(x, weight, activation="swiglu", interleaved=True, launches=2, **given)
    memo.forget()


def check_leaky(site, **options):
    x, weight = operands(site, 136, 136, 640)
    slope, keep = site.integers(136) / 4, site.integers(136, 136) > -3
    sums = x.double() @ weight.double().T
    for split in SPLITS:
        result = estoc.linear(x, weight, activation=leaky, extras=(slope, keep), **options, **split)
        assert_exact(result, torch.where(sums > 0, sums, sums * slope) * keep)


@pytest.mark.parametrize("swap", [False, True], ids=["upright", "swapped"])
def test_a_function_of_the_user_sees_whole_sums(site, swap):
    check_leaky(site, tile=(64, 64, 64), swap=swap)


@pytest.mark.skipif(arch.triton_version() < (3, 9), reason="the Blackwell kernels need Triton 3.9")
def test_blackwell_has_the_same_epilogues():
    with visit("sm_100a") as site:
        check_leaky(site, backend="blackwell")
        x, weight = operands(site, 264, 272, 320)
        given = {"activation": "swiglu", "residual": site.normal(264, 136), "backend": "blackwell"}
        for shape in ({"schedule": "two_sm", "cluster": (2, 1)}, {"schedule": "one_sm", "cluster": (1, 2)}):
            for split in SPLITS:
                check(x, weight, site.normal(272), interleaved=True, **given, **shape, **split)
        check(x, weight, launches=2, **given)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("target", "m", "keywords"),
    [
        ("sm_90a", 4096, {"activation": "swiglu"}),
        ("sm_90a", 8, {"activation": "swiglu_clamped", "interleaved": True}),
        ("sm_90a", 256, {"activation": leaky}),
        ("sm_80", 64, {"activation": "geglu"}),
    ],
)
def test_fused_kernels_compile_without_spills(target, m, keywords):
    x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (m, 8192))
    if keywords["activation"] is leaky:
        keywords = {**keywords, "extras": (x.new_empty(8192), x.new_empty(m, 8192, dtype=torch.bool))}
    choice = estoc.explain(estoc.linear, x, weight, x.new_empty(8192), arch=target, **keywords).choice
    assert choice.problem.activation
    assert cache.binary_for(choice.launch(arch.resolve(target))).resources.spill_bytes == 0
