"""Every scenario, forward and backward, on each family of kernels and on the CPU."""

import pytest
import torch
from attention import reference
from attention.scenarios import SCENARIOS, ints, packed, qkv

import estoc
from estoc.fmha import plan
from estoc.fmha.hopper import backend
from estoc.runtime import executor, memo

pytestmark = pytest.mark.usefixtures("as_if_long")


@pytest.mark.parametrize("name", SCENARIOS)
def test_kernels_are_as_exact_as_pytorch(site, name):
    reference.check(SCENARIOS[name](site.device))


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_cpu_path_is_as_exact_as_pytorch(name):
    reference.check(SCENARIOS[name]("cpu"), grad_lse=True)


@pytest.mark.gpu  # the simulator would see no difference from the build for sm_80
@pytest.mark.parametrize("name", ["plain", "window", "heads of 64", "packed", "bias", "mask and dropout"])
def test_the_portable_kernels_on_hopper(hopper, name):
    reference.check(SCENARIOS[name](hopper.device), backend="portable")


@pytest.mark.parametrize("splits", [2, 5])
@pytest.mark.parametrize(
    "name",
    [
        "causal, grouped",
        "packed",
        "heads of 512",
        "broadcast bias, soft cap and sinks",
        "decode from pages of 7",
    ],
)
def test_split_keys(site, name, splits):
    reference.check(SCENARIOS[name](site.device), backward=False, splits=splits)


def test_more_splits_than_the_merge_takes_at_once(site):
    reference.check(qkv(site.device, 1, 1, 5000, heads=4, kv_heads=1, size=128), backward=False, splits=70)


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("name", ["heads of 64", "packed"])
def test_three_consumers(hopper, name, splits, monkeypatch):
    configs = backend.forward_configs
    monkeypatch.setattr(backend, "forward_configs", lambda *arguments: configs(*arguments)[1:])
    monkeypatch.setattr(memo, "plans", {})
    arguments = packed(hopper.device, size=64) if name == "packed" else SCENARIOS[name](hopper.device)
    monkeypatch.setattr(plan, "_build_for_other_lengths", lambda *arguments: None)
    reference.check(arguments, backward=False, splits=splits)


def test_packed_float32(hopper):
    reference.check(packed(hopper.device, dtype=torch.float32), backward=False, backend="hopper")


def test_float32_at_the_ends_of_its_range(hopper):
    """The largest floats would round to an infinite piece."""
    arguments = qkv(hopper.device, 1, 40, 1, dtype=torch.float32)
    arguments["v"][..., :2] = torch.tensor([torch.finfo(torch.float32).max, 1.2345678e-25])
    torch.testing.assert_close(
        estoc.attention(**arguments), arguments["v"].expand(-1, 40, -1, -1), rtol=2e-7, atol=0
    )


def test_the_last_wave_alone_is_split(hopper):
    sms = executor.for_device(torch.device(hopper.device)).machine.sms
    arguments = qkv(hopper.device, sms + 1, 100, 2000, heads=1, size=128)
    assert estoc.explain(estoc.attention, **arguments).forward.grid.split_items == 1
    reference.check(arguments, backward=False)


@pytest.mark.parametrize(("gap", "family"), [(0, "hopper"), (8, "portable")])
def test_a_padded_cache_with_any_batch_stride(hopper, gap, family):
    arguments = SCENARIOS["padded"](hopper.device)
    k = arguments["k"]
    strides = (2 * k.stride(0) + gap, *k.stride()[1:])
    arguments["k"] = torch.empty_strided(k.shape, strides, dtype=k.dtype, device=k.device).copy_(k)
    assert estoc.explain(estoc.attention, **arguments).forward.config.backend == family
    reference.check(arguments)


def test_packed_queries_with_a_bias(site):
    arguments = SCENARIOS["bias"](site.device)
    joined = {
        "q": arguments["q"][:1],
        "bias": arguments["bias"][:1],
        "q_starts": ints(site.device, 0, 45, 130),
    }
    reference.check(arguments | joined)


def test_the_gradient_of_the_log_sum_exp(site):
    reference.check(SCENARIOS["plain"](site.device), grad_lse=True)


def test_a_float32_output_is_not_rounded(site):
    arguments = SCENARIOS["plain"](site.device)
    wide, narrow = estoc.attention(**arguments, out_dtype=torch.float32), estoc.attention(**arguments)
    assert torch.equal(wide.bfloat16(), narrow) and not torch.equal(wide, narrow.float())


@pytest.mark.parametrize(
    "name", ["causal, grouped", "heads of 256", "packed", "broadcast bias, soft cap and sinks"]
)
def test_deterministic_mode_repeats_every_bit(site, name, deterministic):
    arguments = SCENARIOS[name](site.device)
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(reference.check(arguments))
    torch.testing.assert_close(*runs, rtol=0, atol=0)


def test_deterministic_mode_refuses_keys_that_may_be_shared(site, deterministic):
    with pytest.raises(estoc.UnsupportedError, match="not deterministic"):
        reference.check(SCENARIOS["gappy"](site.device))


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True, warn_only=True)  # cuBLAS, in the reference, would refuse
    yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("seed", range(4))
def test_any_order_of_blocks_and_roles_gives_the_same_output(seed):
    arguments = SCENARIOS["packed"]("cpu")
    with estoc.simulate("sm_90a", sms=3):
        expected = estoc.attention(**arguments, splits=1)
    with estoc.simulate("sm_90a", sms=5, resident=1 + seed, seed=seed):
        assert torch.equal(reference.check(arguments, splits=1)["out"], expected)


def test_blocks_outside_the_band_are_skipped(site):
    """A block that was computed would carry its NaN into the sums, whatever its weights."""
    arguments = qkv(site.device, 1, 128, 1024, size=128) | {"window": (128, 0)}
    expected = estoc.attention(**arguments)
    arguments["v"][:, :768] = torch.nan
    assert torch.equal(estoc.attention(**arguments), expected)


def test_the_sum_of_the_output_has_a_gradient(site):
    arguments = SCENARIOS["plain"](site.device)
    out, lse = estoc.attention(**arguments, return_lse=True)
    expected = estoc.attention_backward(torch.ones_like(out), out, lse, **arguments).v
    estoc.attention(**arguments | {"v": arguments["v"].requires_grad_()}).sum().backward()
    assert torch.equal(arguments["v"].grad, expected)


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3)])
def test_heads_first(site, order):
    arguments = SCENARIOS["causal, top left"](site.device)
    expected = reference.results(reference.ours, arguments, [arguments["q"]])
    leaves = [
        arguments[name].permute(order).contiguous().permute(order).transpose(1, 2).requires_grad_()
        for name in "qkv"
    ]
    out = estoc.scaled_dot_product_attention(*leaves, is_causal=True)
    out.backward(leaves[0].detach())
    assert out.stride() == leaves[0].stride()
    assert torch.equal(out.transpose(1, 2), expected["out"])
    assert torch.equal(leaves[1].grad.transpose(1, 2), expected["dk"])


def _documents(device):
    """Blocks on the diagonal, of which the last is empty."""
    rows, keys = torch.arange(300)[:, None] // 110, torch.arange(1200) // 450
    return ((rows == keys) & (rows < 2)).to(device)


MASKS = {
    "documents": _documents,
    "padding": lambda device: (torch.arange(1200) >= torch.tensor([[[[700]]], [[[130]]]])).to(device),
    "heads": lambda device: (torch.arange(1200) // 600 == torch.arange(2)[:, None, None]).to(device),
}


@pytest.mark.parametrize("name", MASKS)
def test_long_masks(site, name):
    reference.check(qkv(site.device, 2, 300, 1200, kv_heads=1, size=128) | {"mask": MASKS[name](site.device)})


@pytest.mark.parametrize("queries", [1, 300])
def test_blocks_that_a_mask_hides_are_skipped(site, queries):
    mask = _documents(site.device)[110 : 110 + 1].expand(queries, -1).contiguous()
    arguments = qkv(site.device, 1, queries, 1200, size=128) | {"mask": mask}
    grad = torch.randn_like(arguments["q"])
    expected = reference.results(reference.ours, arguments, [grad])
    arguments["v"][:, :384] = arguments["v"][:, 1024:] = torch.nan
    torch.testing.assert_close(reference.results(reference.ours, arguments, [grad]), expected)


def test_a_mask_over_packed_sequences(site):
    arguments = qkv(site.device, 1, 300, 2400, heads=1, size=128)
    mask = _documents(site.device).repeat(1, 2).roll(37, 1)
    starts = {"q_starts": ints(site.device, 0, 70, 300), "k_starts": ints(site.device, 0, 1000, 2400)}
    reference.check(arguments | starts | {"mask": mask})


@pytest.mark.parametrize("name", ["causal, grouped", "packed"])
def test_the_backward_kernel_clears_most_of_its_sums_itself(hopper, name, monkeypatch):
    monkeypatch.setattr(backend, "_CLEARED_FIRST", 1)
    monkeypatch.setattr(memo, "plans", {})
    reference.check(SCENARIOS[name](hopper.device), splits=1)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("size", [64, 128])
def test_scores_that_keep_rising(hopper, size, dtype):
    """Rows outgrow their top at different blocks, and that must not touch a bit of their neighbours."""
    arguments = qkv(hopper.device, 1, 200, 1100, heads=1, size=size, dtype=dtype)
    arguments["k"][0, :, 0, 0] = torch.linspace(0, 200, 1100)
    arguments["q"][0, :, 0, 0] = torch.linspace(-1, 12, 200)
    out = reference.check(arguments, backward=False)["out"]
    arguments["q"][0, ::2] *= 3
    assert torch.equal(estoc.attention(**arguments)[0, 1::2], out[0, 1::2])


EXTRAS_ON_HEADS_OF_64 = {
    "bias": lambda d: qkv(d, 2, 170, 264, kv_heads=1) | {"bias": torch.randn(170, 264).bfloat16().to(d)},
    "window": lambda d: qkv(d, 1, 300, 300, size=40) | {"window": (70, 9), "softcap": 5.0},
    "packed": lambda d: packed(d, 64) | {"dropout": 0.3, "seed": torch.tensor([-5], device=d)},
}


@pytest.mark.parametrize("name", EXTRAS_ON_HEADS_OF_64)
def test_heads_of_64_are_not_padded_for_dq(hopper, name):
    arguments = EXTRAS_ON_HEADS_OF_64[name](hopper.device)
    chosen = estoc.explain(estoc.attention, **arguments).backward.config
    assert (chosen.backend, chosen.tile_m, chosen.k_width) == ("hopper", 64, 64)
    reference.check(arguments)


@pytest.mark.parametrize(("softcap", "scale"), [(256.0, None), (0.01, 50.0), (2000.0, None)])
def test_soft_caps_of_any_size(site, softcap, scale):
    reference.check(qkv(site.device, 1, 70, 90, dtype=torch.float16) | {"softcap": softcap, "scale": scale})
