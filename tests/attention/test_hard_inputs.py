"""Inputs on which other attention kernels have been reported wrong."""

import math

import pytest
import torch
from attention import reference
from attention.scenarios import SCENARIOS, qkv

import estoc
from estoc.ops import attention_checks

pytestmark = pytest.mark.usefixtures("as_if_long")

LOWEST = torch.finfo(torch.bfloat16).min


@pytest.mark.parametrize("splits", [1, 2])
@pytest.mark.parametrize("fill", [-math.inf, LOWEST])
def test_leading_keys_and_whole_rows_hidden_by_a_bias(site, fill, splits):
    """A row that is all at the lowest finite value has equal weights, as in PyTorch."""
    arguments = SCENARIOS["bias"](site.device)
    arguments["bias"][..., :128] = fill
    arguments["bias"][:, :, 5] = fill
    found = reference.check(arguments, splits=splits)
    assert bool(found["out"][:, 5].any()) == (fill == LOWEST)


def test_float32_gradients_of_a_row_at_the_lowest_value(site):
    arguments = qkv(site.device, 1, 40, 1000, dtype=torch.float32)
    arguments["bias"] = torch.zeros(40, 1000, device=site.device)
    arguments["bias"][5] = torch.finfo(torch.float32).min
    reference.check(arguments)


def test_rounding_of_the_lse_is_absorbed_with_heads_first_and_an_odd_size(site):
    arguments = qkv(site.device, 2, 21, 30, heads=3, size=24, v_size=5)
    arguments["bias"] = torch.randn(2, 3, 21, 30).to(arguments["q"])
    reference.check(arguments, grad_lse=True)  # which PyTorch's logsumexp gets wrong for the row below
    arguments["bias"][1, 2, 5] = LOWEST
    reference.check(arguments)
    grad = torch.randn(2, 3, 21, 5).to(arguments["q"])
    expected = reference.results(reference.ours, arguments, [grad.transpose(1, 2).contiguous()])
    q, k, v = (arguments[name].transpose(1, 2).requires_grad_() for name in "qkv")
    estoc.scaled_dot_product_attention(q, k, v, arguments["bias"]).backward(grad)
    assert torch.equal(v.grad.transpose(1, 2), expected["dv"])


def test_a_row_with_every_key_masked(site):
    arguments = SCENARIOS["mask and dropout"](site.device)
    arguments["mask"][7] = False
    found = reference.check(arguments)
    assert not found["out"][:, 7].any() and not found["dq"][:, 7].any()
    assert (found["lse"][..., 7] == -math.inf).all()


@pytest.mark.parametrize("size", [64.0, 60000.0, 3e17])
def test_no_finite_number_stands_for_minus_infinity(site, size):
    q = torch.full((1, 130, 1, 128), size, dtype=torch.bfloat16, device=site.device)
    out, lse = estoc.attention(q, -q, torch.ones_like(q), return_lse=True)
    torch.testing.assert_close(out, torch.ones_like(q))
    exact = math.log(130) - math.sqrt(128) * float(q[0, 0, 0, 0]) ** 2
    torch.testing.assert_close(lse, torch.full_like(lse, exact))


def test_huge_scores_pick_one_key(site):
    arguments = SCENARIOS["plain"](site.device)
    arguments["q"] *= 2**40
    assert torch.equal(
        estoc.attention(**arguments),
        reference.results(reference.attention, arguments, [], torch.float64)["out"].bfloat16(),
    )


def test_nan_reaches_the_rows_that_see_it_and_no_others(site):
    arguments = qkv(site.device, 1, 200, 200, size=128) | {"causal": True}
    arguments["k"][0, 150] = math.nan
    spoiled = estoc.attention(**arguments).isnan()
    assert spoiled[0, 150:].all() and not spoiled[0, :150].any()


def test_a_packed_sequence_of_nan_leaves_its_neighbours_alone(site):
    arguments = SCENARIOS["packed"](site.device)
    grad = torch.randn_like(arguments["q"])
    expected = reference.results(reference.ours, arguments, [grad])
    for tensor, rows in (
        (arguments["q"], slice(140, 151)),
        (grad, slice(140, 151)),
        (arguments["v"], slice(139, 200)),
    ):
        tensor[0, rows] = math.nan
    for name, found in reference.results(reference.ours, arguments, [grad]).items():
        if name != "lse":
            torch.testing.assert_close(found[0, :139], expected[name][0, :139])


@pytest.mark.parametrize("name", ["packed", "padded", "gappy", "pages of 128", "decode from pages of 7"])
def test_wrong_indices_stay_in_bounds(site, name, monkeypatch):
    monkeypatch.setattr(attention_checks, "check_indices", lambda operands: None)  # as if on a GPU
    arguments = SCENARIOS[name](site.device)
    wild = torch.tensor([-(2**31), -1, 0, 77, 300, 10**6, 2**31 - 1], dtype=torch.int32, device=site.device)
    for _ in range(3):
        for index in arguments.keys() & set(attention_checks.INDEX_NAMES):
            arguments[index] = wild[torch.randint(len(wild), arguments[index].shape)]
            if (
                "starts" in index
            ):  # rows that two sequences claim would be a race, which the simulator reports
                arguments[index] = arguments[index].sort().values
        out, lse = estoc.attention(**arguments, return_lse=True)
        estoc.attention_backward(out, out, lse, **arguments).q.cpu()


def test_two_queries_on_five_keys(site):
    q, k = (torch.zeros(1, 1, rows, 128, dtype=torch.bfloat16, device=site.device) for rows in (2, 5))
    v = torch.eye(5, 128).to(k)[None, None]
    seen = estoc.scaled_dot_product_attention(q, k, v, is_causal=True)[0, 0] > 0
    assert seen.sum(1).tolist() == [1, 2]
    seen = estoc.attention(*(each.transpose(1, 2) for each in (q, k, v)), causal=True)[0, :, 0] > 0
    assert seen.sum(1).tolist() == [4, 5]


def test_half_precision_on_capability_12():
    with estoc.simulate("12.0") as simulator:
        reference.check(qkv("cpu", 5, 10, 10, heads=1, size=128, dtype=torch.float16))
    assert simulator.launches


@pytest.fixture
def large():
    """Other test processes share the GPU."""
    yield
    torch.cuda.empty_cache()


@pytest.mark.gpu
@pytest.mark.usefixtures("large")
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
@pytest.mark.parametrize("queries", [3, 33])
def test_no_limit_on_batch_or_heads(site, batch, heads, queries):
    arguments = {
        name: torch.randn(1, rows, 65536, 128, device="cuda", dtype=torch.bfloat16)
        for name, rows in (("q", queries), ("k", 4), ("v", 4))
    }
    if batch > 1:
        arguments = {name: tensor.transpose(0, 2) for name, tensor in arguments.items()}
    last = {name: tensor[-2:, :, -2:] for name, tensor in arguments.items()}
    found, expected = (reference.results(reference.ours, each, [each["q"]]) for each in (arguments, last))
    for name in ("out", "dq", "dk", "dv"):
        torch.testing.assert_close(found[name][-2:, :, -2:], expected[name])


@pytest.mark.gpu
@pytest.mark.usefixtures("large")
@pytest.mark.parametrize("name", ["q", "k", "v", "bias"])
def test_a_view_that_spans_more_than_2_to_the_31(site, name):
    arguments = SCENARIOS["bias"]("cuda")
    tensor, axis = arguments[name], 2 if name == "bias" else 1
    strides = list(tensor.stride())
    strides[axis] = 1 << (2**31 // (tensor.shape[axis] - 1)).bit_length()
    arguments[name] = torch.empty_strided(tensor.shape, strides, dtype=tensor.dtype, device="cuda").copy_(
        tensor
    )
    reference.check(arguments)
