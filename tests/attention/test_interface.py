"""The public functions: PyTorch's semantics, gradients, merging, dropout and errors."""

import math

import pytest
import torch
from attention import reference
from attention.scenarios import ints, qkv
from torch.nn import functional

import estoc

F64 = torch.float64


@pytest.mark.parametrize(
    ("shapes", "mask", "options"),
    [
        ([(2, 3, 5, 8), (2, 3, 7, 8), (2, 3, 7, 4)], None, {"is_causal": True, "scale": 0.7}),
        ([(5, 8), (7, 8), (7, 4)], (7,), {}),
        ([(3, 5, 8), (3, 7, 8), (3, 7, 4)], (3, 1, 7), {}),
        ([(2, 2, 3, 5, 8), (2, 1, 3, 7, 8), (7, 4)], (2, 1, 1, 5, 7), {}),
        ([(2, 3, 5, 8), (1, 1, 7, 8), (1, 3, 7, 4)], (5, 7), {}),
        ([(2, 6, 5, 8), (2, 2, 7, 8), (2, 2, 7, 4)], None, {"enable_gqa": True}),
        ([(6, 5, 8), (2, 7, 8), (3, 7, 4)], None, {"enable_gqa": True}),
        ([(0, 3, 5, 8), (0, 3, 7, 8), (0, 3, 7, 4)], None, {}),
        ([(2, 3, 0, 8), (2, 3, 7, 8), (2, 3, 7, 4)], None, {}),
        ([(2, 3, 5, 8), (2, 3, 0, 8), (2, 3, 0, 4)], None, {}),
    ],
)
def test_scaled_dot_product_attention_is_pytorchs(shapes, mask, options):
    tensors = [torch.randn(shape, dtype=F64, requires_grad=True) for shape in (*shapes, *[mask] * bool(mask))]
    results = []
    for function in (estoc.scaled_dot_product_attention, functional.scaled_dot_product_attention):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            out = function(*tensors, **options)
            hidden = function(*tensors[:3], tensors[3] > 0) if mask else None
        results.append((out, hidden, torch.autograd.grad(out, tensors, out.detach().cos())))
    torch.testing.assert_close(*results)


@pytest.mark.parametrize("shape", [(0, 5, 7), (2, 0, 7), (2, 5, 0)])
def test_empty_inputs_launch_nothing(site, shape):
    found = reference.results(reference.ours, arguments := qkv(site.device, *shape), [arguments["q"]])
    assert not any(found[name].any() for name in ("out", "dq", "dk", "dv"))


def test_gradients_by_finite_differences():
    tensors = [*qkv("cpu", 2, 3, 5, heads=4, kv_heads=2, size=3, dtype=F64).values()]
    tensors += [torch.randn(4, 1, 5, dtype=F64), torch.randn(4, dtype=F64)]
    fixed = {"mask": torch.randn(3, 5) > -1, "softcap": 2.0, "dropout": 0.3, "seed": torch.tensor([5])}
    assert torch.autograd.gradcheck(
        lambda q, k, v, bias, sinks: reference.ours(q=q, k=k, v=v, bias=bias, sinks=sinks, **fixed),
        [each.requires_grad_() for each in tensors],
    )


def test_merged_parts_equal_the_whole_and_so_do_their_gradients():
    arguments = qkv("cpu", 2, 6, 9, dtype=F64) | {"mask": torch.randn(6, 9) > 0}
    arguments["mask"][0], arguments["mask"][1, :4] = False, False
    grads = [torch.randn_like(arguments["q"]), torch.randn(2, 2, 6, dtype=F64)]

    def pieces(q, k, v, mask):
        return [{"q": q, "k": k[:, s], "v": v[:, s], "mask": mask[:, s]} for s in (slice(4), slice(4, 9))]

    def merged(**given):
        return estoc.merge_attention(
            *zip(*(reference.ours(**piece) for piece in pieces(**given)), strict=True)
        )

    whole = reference.results(reference.attention, arguments, grads)
    torch.testing.assert_close(reference.results(merged, arguments, grads), whole)
    first, second = (
        estoc.attention_backward(grads[0], whole["out"], whole["lse"], grad_lse=grads[1], **piece)
        for piece in pieces(**arguments)
    )
    torch.testing.assert_close(first.q + second.q, whole["dq"])
    torch.testing.assert_close(torch.cat([first.k, second.k], 1), whole["dk"])


@pytest.mark.parametrize("dropout", [0.1, 0.5])
def test_dropout_is_unbiased_and_uncorrelated(dropout):
    kept = [reference.dropout_factors((2, 2, 256, 256), dropout, torch.tensor([seed])) > 0 for seed in (0, 1)]
    centred = (torch.stack(kept).double() - (1 - dropout)) / math.sqrt(dropout * (1 - dropout))
    noise = 4 / math.sqrt(centred.numel() / 2)
    assert centred.mean().abs() < noise
    # At every offset along the seed, the batch, the heads, the queries and the keys.
    correlations = torch.fft.ifftn(torch.fft.fftn(centred).abs() ** 2).real.flatten() / centred.numel()
    assert correlations[1:].abs().max() < 1.5 * noise


def test_dropout_of_almost_all_or_nothing(site):
    arguments = qkv(site.device, 1, 70, 90) | {"seed": torch.tensor([0], device=site.device)}
    assert not estoc.attention(**arguments, dropout=1.0).any()
    assert not estoc.attention(**arguments, dropout=1 - 1e-9).any()
    torch.testing.assert_close(estoc.attention(**arguments, dropout=1e-9), estoc.attention(**arguments))


def test_dropout_follows_the_generator(site):
    arguments, outs = (
        qkv(site.device, 1, 140, 144, size=128) | {"mask": torch.ones(140, 144, device=site.device) > 0},
        [],
    )
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        outs.append(estoc.attention(**arguments, dropout=0.5))
    assert torch.equal(outs[0], outs[1]) and not torch.equal(outs[0], outs[2])
    assert not estoc.attention(**arguments, dropout=1.0).any()


def test_autocast_lowers_the_forward_call_and_leaves_the_plain_backward_alone():
    arguments = qkv("cpu", 1, 5, 7, dtype=torch.float32)
    out, lse = reference.ours(**arguments)
    expected = estoc.attention_backward(out, out, lse, **arguments).q
    with torch.autocast("cpu", torch.bfloat16):
        assert estoc.attention(**arguments).dtype == torch.bfloat16
        assert torch.equal(estoc.attention_backward(out, out, lse, **arguments).q, expected)


def test_lazy_signs_and_strided_indices(site):
    arguments = qkv(site.device, 2, 70, 90, size=128)
    lengths = ints(site.device, 50, 0, 80, 0)[::2]
    expected = estoc.attention(**arguments | {"v": -arguments["v"]}, k_lengths=lengths.contiguous())
    assert torch.equal(
        estoc.attention(**arguments | {"v": arguments["v"]._neg_view()}, k_lengths=lengths), expected
    )


def test_meta_tensors_give_shapes():
    arguments = {name: each.requires_grad_() for name, each in qkv("meta", 2, 5, 7, v_size=8).items()}
    out, lse = reference.ours(**arguments, k_lengths=torch.empty(2, dtype=torch.int32, device="meta"))
    out.sum().backward()
    assert (out.shape, lse.shape, arguments["v"].grad.shape) == ((2, 5, 2, 8), (2, 2, 5), (2, 7, 2, 8))


def _zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": _zeros(5, 4, 8)}, "^q must be"),
        ({"q": [1.0]}, "^q must be a tensor"),
        ({"q": _zeros(1, 5, 4, 8, dtype=torch.int8)}, "^q must be float"),
        ({"k": _zeros(1, 7, 2, 8, dtype=torch.half)}, "^k is torch.float16"),
        ({"k": _zeros(1, 7, 2, 8).to("meta")}, "^k is on meta"),
        ({"k": _zeros(1, 7, 2, 9)}, "^k has heads of size 9"),
        ({"v": _zeros(1, 6, 2, 8)}, "^v has length 6"),
        ({"q": _zeros(1, 5, 3, 8)}, "does not divide"),
        ({"q": _zeros(2, 5, 4, 8)}, "^k has batch size 1"),
        ({"bias": _zeros(5, 6)}, "^bias of shape"),
        ({"bias": _zeros(5, 7, dtype=torch.half)}, "^bias must be"),
        ({"mask": _zeros(5, 7)}, "^mask must be boolean"),
        ({"mask": _zeros(2, 5, 7) > 0}, "^mask of shape"),
        ({"sinks": _zeros(2)}, "^sinks must have shape"),
        ({"window": 3}, "^window"),
        ({"window": (-1, 0)}, "^window"),
        ({"align": "left"}, "^align"),
        ({"causal": "yes"}, "^causal"),
        ({"scale": math.nan}, "^scale"),
        ({"scale": torch.tensor(1.0)}, "^scale must be a Python number"),
        ({"softcap": 0}, "^softcap"),
        ({"dropout": 1.5}, "^dropout"),
        ({"seed": _zeros(1)}, "^seed"),
        ({"splits": 0}, "^splits"),
        ({"backend": "cudnn"}, "^backend"),
        ({"out_dtype": torch.int8}, "^out_dtype"),
        ({"q_starts": _zeros(2)}, "^q_starts must be int32"),
        ({"q_starts": ints("cpu", 0, 6)}, "^q_starts must lie"),
        ({"q_starts": ints("cpu", 3, 2)}, "^q_starts must not decrease"),
        ({"k_starts": ints("cpu", 0)}, "^k_starts has 1 entries"),
        ({"k_lengths": ints("cpu", 8)}, "^k_lengths must lie"),
        ({"k_lengths": ints("cpu", 1, 1)}, "^k_lengths has 2 entries"),
        ({"k_starts": ints("cpu", 4), "k_lengths": ints("cpu", 4)}, "k_lengths must be at most 7"),
        ({"page_table": ints("cpu", 0)}, "^page_table must have 2"),
        ({"page_table": ints("cpu", 0, 1)[None], "k_lengths": ints("cpu", 8)}, "^page_table names a page"),
    ],
)
def test_errors_name_the_argument(change, message):
    with pytest.raises((ValueError, TypeError), match=message):
        estoc.attention(**qkv("cpu", 1, 5, 7, heads=4, kv_heads=2, size=8) | change)


def test_errors_of_the_other_functions():
    arguments = qkv("cpu", 1, 5, 7)
    out, lse = reference.ours(**arguments)
    for call, message in (
        (lambda: estoc.attention_backward(out, out, lse.mT, **arguments), "^lse must have shape"),
        (lambda: estoc.attention_backward(out, out, lse, **arguments, dropout=0.1), "^seed"),
        (lambda: estoc.attention_backward(out, out, lse, **arguments, bias_grad=True), "^bias_grad"),
        (lambda: estoc.attention_backward(out, out, lse, **arguments, casual=True), "casual"),
        (lambda: estoc.merge_attention([out], [lse.mT]), "^lses"),
        (lambda: estoc.merge_attention([], []), "^outs is empty"),
        (lambda: estoc.scaled_dot_product_attention(*arguments.values()), "enable_gqa"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            call()
