"""The attention functions in each layout, the operator classes, and the errors."""

import pytest
import torch

import estoc
from estoc.xformers import ops
from estoc.xformers.ops import fmha
from estoc.xformers.ops.fmha import attn_bias, lowering

layouts = pytest.mark.parametrize("heads", [(), (3,), (2, 3)], ids=["BMK", "BMHK", "BMGHK"])
attend = ops.memory_efficient_attention


def tensors(heads=(3,), keys=9, dtype=torch.float64, device="cpu"):
    sizes = [(5, 8), (keys, 8), (keys, 16)]
    return [torch.randn(2, rows, *heads, size).to(device, dtype) for rows, size in sizes]


def reference(q, k, v, bias=0, scale=8**-0.5):
    """The output and the log-sum-exp, in float64."""
    scores = torch.einsum("bi...d,bj...d->b...ij", q.double(), k.double()) * scale + bias
    lse = scores.logsumexp(-1)
    out = torch.einsum("b...ij,bj...d->bi...d", scores.softmax(-1), v.double())
    return out, lse[:, None] if q.dim() == 3 else lse


def assert_same_gradients(found, expected, leaves):
    grad = torch.randn_like(expected)
    ours, theirs = ((out, *torch.autograd.grad(out, leaves, grad)) for out in (found, expected))
    torch.testing.assert_close(ours, theirs)


@layouts
def test_a_tensor_bias_of_any_row_length_takes_a_gradient(heads):
    leaves = [each.requires_grad_() for each in tensors(heads, keys=498)]
    leaves.append(torch.randn(2, *heads, 5, 498, dtype=torch.float64, requires_grad=True))
    assert_same_gradients(attend(*leaves, 0.0, 0.3), reference(*leaves, 0.3)[0], leaves)


@layouts
def test_an_expanded_bias(heads):
    q, k, v = tensors(heads)
    row = torch.randn(*heads[1:], 1, 9, dtype=torch.float64, requires_grad=True)
    bias = row.expand(2, *heads, 5, 9)
    assert_same_gradients(attend(q, k, v, bias), reference(q, k, v, bias)[0], [row, bias])
    with torch.no_grad():
        torch.testing.assert_close(attend(q, k, v, bias), reference(q, k, v, bias)[0])
        assert lowering.lower(fmha.Inputs(q, k, v, bias))[3]["bias"].untyped_storage().size() <= 6 * 9 * 8


@pytest.mark.parametrize("heads", [(3,), (2, 3)])
def test_expanded_heads_are_read_once_and_get_their_own_gradients(heads):
    q, k, v = tensors(heads)
    k, v = (each[..., :1, :].expand_as(each) for each in (k, v))
    torch.testing.assert_close(attend(q, k, v), reference(q, k, v)[0])
    lowered = lowering.lower(fmha.Inputs(q, k, v))[1]
    assert (lowered.shape[2], lowered.data_ptr()) == (len(heads), k.data_ptr())
    whole = torch.randn(v.shape, dtype=v.dtype)
    torch.testing.assert_close(attend(q, k, whole), reference(q, k, whole)[0])
    leaves = [each.requires_grad_() for each in (q, k, v)]
    assert_same_gradients(attend(*leaves), reference(*leaves)[0], leaves)


@layouts
def test_the_explicit_passes(heads):
    leaves = [each.requires_grad_() for each in tensors(heads)]
    bias = torch.randn(2, *heads, 5, 9, dtype=torch.float64, requires_grad=True)
    expected = reference(*leaves, bias, 0.2)
    grad = torch.randn_like(expected[0])
    gradients = torch.autograd.grad(expected[0], [*leaves, bias], grad)

    alone = ops.memory_efficient_attention_forward(*leaves, bias, scale=0.2, op=fmha.flash.FwOp)
    out, lse = ops.memory_efficient_attention_forward_requires_grad(*leaves, bias, scale=0.2)
    found = ops.memory_efficient_attention_backward(grad, out, lse, *leaves, bias, scale=0.2)
    torch.testing.assert_close((alone, out, lse, *found), (expected[0], *expected, *gradients[:3]))
    assert not any(each.requires_grad for each in (alone, out, lse, *found))

    inputs = fmha.Inputs(*leaves, bias, scale=0.2)
    out, context = fmha.cutlass.FwOp.apply(inputs, needs_gradient=True)
    applied = fmha.cutlass.BwOp.apply(context, inputs, grad)
    torch.testing.assert_close((out, *vars(applied).values()), (expected[0], *gradients))
    torch.testing.assert_close(fmha.cutlass.FwOp.apply(inputs, needs_gradient=False), (out, None))


@layouts
@pytest.mark.parametrize("gather", [list, torch.stack])
def test_partial_results_merge(heads, gather):
    q, k, v = leaves = [each.requires_grad_() for each in tensors(heads)]
    spans = [slice(0, 4), slice(4, 4), slice(4, 9)]
    parts = [fmha.memory_efficient_attention_partial(q, k[:, span], v[:, span]) for span in spans]
    outs, lses = map(gather, zip(*parts, strict=True))
    (out, lse), expected = fmha.merge_attentions(outs, lses), reference(q, k, v)
    torch.testing.assert_close(lse, expected[1])
    assert_same_gradients(out, expected[0], leaves)
    narrow = fmha.merge_attentions(outs, lses, write_lse=False, output_dtype=torch.float16)
    torch.testing.assert_close(narrow, (expected[0].half(), None))


def test_output_types():
    halves = tensors(dtype=torch.float16)
    assert attend(*halves).dtype == torch.float16
    assert fmha.memory_efficient_attention_partial(*halves)[0].dtype == torch.float32
    torch.testing.assert_close(attend(*halves, output_dtype=torch.float32), reference(*halves)[0].float())


def test_autocast_leaves_the_types_alone():
    singles = tensors(dtype=torch.float32)

    def both_passes():
        out, lse = ops.memory_efficient_attention_forward_requires_grad(*singles)
        return out, ops.memory_efficient_attention_backward(out, out, lse, *singles)

    with torch.autocast("cpu"):
        found = both_passes()
    torch.testing.assert_close(found, both_passes(), rtol=0, atol=0)


@layouts
def test_no_keys_give_zeros(heads):
    q, k, v = tensors(heads, keys=0)
    out = attend(q.requires_grad_(), k, v)
    assert out.shape == (2, 5, *heads, 16)
    assert not out.any()
    assert not torch.autograd.grad(out.sum(), q)[0].any()


def test_dropout_follows_the_generator():
    q, k, v = tensors()
    torch.manual_seed(1)
    found = attend(q, k, v, p=0.5)
    torch.manual_seed(1)
    assert torch.equal(found, estoc.attention(q, k, v, dropout=0.5))
    assert not torch.equal(found, attend(q, k, v, p=0.5))


def test_dropout_needs_autograd():
    q, k, v = tensors()
    out, lse = ops.memory_efficient_attention_forward_requires_grad(q, k, v)
    for function, saved in [
        (ops.memory_efficient_attention_forward_requires_grad, ()),
        (fmha.memory_efficient_attention_partial, ()),
        (ops.memory_efficient_attention_backward, (out, out, lse)),
    ]:
        with pytest.raises(NotImplementedError, match="p must be 0"):
            function(*saved, q, k, v, p=0.1)


def test_every_operator_gives_the_same_result():
    pairs = [value for name, value in vars(ops).items() if name.startswith("MemoryEfficientAttention")]
    assert len(pairs) == 6
    pairs += [(op, None) for op in fmha.ALL_FW_OPS] + [(None, op) for op in fmha.ALL_BW_OPS]
    inputs = fmha.Inputs(*tensors(), ops.LowerTriangularMask())
    expected = attend(inputs.query, inputs.key, inputs.value, inputs.attn_bias)
    for pair in pairs:
        assert all(op.supports(inputs) for op in pair if op)
        assert torch.equal(
            attend(inputs.query, inputs.key, inputs.value, inputs.attn_bias, op=pair), expected
        )


def test_turning_off_flash_attention_3_is_remembered():
    fmha._set_use_fa3(False)
    assert not fmha._get_use_fa3()
    fmha._set_use_fa3(True)
    assert fmha._get_use_fa3()


def test_grouped_decoding_with_forced_splits(site):
    q = site.normal(2, 1, 2, 4, 32)
    k, v = (site.normal(2, 200, 2, 1, 32).expand(-1, -1, -1, 4, -1) for _ in range(2))
    found = ops.memory_efficient_attention_forward(q, k, v, op=fmha.triton_splitk.FwOp_S2)
    assert torch.equal(
        found.flatten(2, 3), estoc.attention(q.flatten(2, 3), k[:, :, :, 0], v[:, :, :, 0], splits=2)
    )
    exact = reference(q, k, v, scale=32**-0.5)[0]
    plain = (torch.einsum("bi...d,bj...d->b...ij", q, k) * 32**-0.5).softmax(-1) @ v.movedim(1, 3)
    assert (found - exact).abs().max() <= 2 * (plain.movedim(3, 1) - exact).abs().max()


def test_kernels_give_each_expanded_head_its_gradient(site):
    q, k, v = ops.unbind(site.normal(2, 20, 3, 2, 16, dtype=torch.float32), 2)
    leaves = [each.requires_grad_() for each in (q, k[:, :, :1].expand_as(k), v[:, :, :1].expand_as(v))]
    assert_same_gradients(attend(*leaves), reference(*leaves, scale=0.25)[0].float(), leaves)


def test_the_probe_of_diffusers_runs_on_the_kernels(site):
    q = site.normal(1, 2, 40, dtype=torch.float32)
    torch.testing.assert_close(attend(q, q, q), reference(q, q, q, scale=40**-0.5)[0].float())


def test_operators_give_the_builders_reasons(site):
    doubles = tensors(device=site.device)
    (reason,) = fmha.flash.FwOp.not_supported_reasons(fmha.Inputs(*doubles))
    assert "float64" in reason
    with pytest.raises(NotImplementedError, match="float64"):
        attend(*doubles)
    with pytest.raises(ValueError, match=r"fa2F.*float64"):
        attend(*doubles, op=ops.MemoryEfficientAttentionFlashAttentionOp)


def test_a_deterministic_backward_pass_takes_padded_keys_but_not_gappy_ones(site):
    x = site.normal(1, 8, 1, 16)
    padded = attn_bias.BlockDiagonalPaddedKeysMask.from_seqlens([4, 4], 4, [2, 3], device=site.device)
    gappy = attn_bias.BlockDiagonalGappyKeysMask.from_seqlens([4, 4], [0, 1, 8], [2, 3], device=site.device)
    assert fmha.flash.BwOp.supports(fmha.Inputs(x, x, x, gappy))
    torch.use_deterministic_algorithms(True)
    try:
        assert fmha.flash.BwOp.supports(fmha.Inputs(x, x, x, padded))
        assert fmha.flash.FwOp.supports(fmha.Inputs(x, x, x, gappy))
        assert "deterministic" in fmha.flash.BwOp.not_supported_reasons(fmha.Inputs(x, x, x, gappy))[0]
    finally:
        torch.use_deterministic_algorithms(False)


class OwnMask(ops.LowerTriangularMask):
    """Could mean anything, by its own `materialize`."""


class OwnOp(fmha.flash.FwOp):
    @classmethod
    def apply(cls, inp, needs_gradient):
        return inp.query, None


Q, K, V = tensors(dtype=torch.float32)
BAD_CALLS = [
    (TypeError, "query", {"query": None}),
    (ValueError, "BMK, BMHK or BMGHK", {"key": K[0]}),
    (ValueError, "expand the heads", {"key": K[:, :, :1], "value": V[:, :, :1]}),
    (ValueError, r"value \[2, 8,", {"value": V[:, :8]}),
    (ValueError, "key torch.float16", {"key": K.half()}),
    (ValueError, "key meta", {"key": K.to("meta")}),
    (NotImplementedError, "quantised", {"key": K.int(), "value": V.int()}),
    (ValueError, "attn_bias must have shape", {"attn_bias": torch.zeros(3, 5, 9)}),
    (ValueError, "attn_bias must be float32", {"attn_bias": torch.ones(2, 3, 5, 9, dtype=torch.bool)}),
    (ValueError, "attn_bias is on meta", {"attn_bias": torch.zeros(2, 3, 5, 9, device="meta")}),
    (TypeError, "attn_bias", {"attn_bias": "causal"}),
    (NotImplementedError, "OwnMask", {"attn_bias": OwnMask()}),
    (ValueError, "p must", {"p": 1.5}),
    (TypeError, "scale", {"scale": "1"}),
    (ValueError, "output_dtype", {"output_dtype": torch.int8}),
]


@pytest.mark.parametrize(("error", "named", "change"), BAD_CALLS)
def test_a_bad_call_names_the_argument_and_operators_give_that_reason(error, named, change):
    arguments = {"query": Q, "key": K, "value": V} | change
    with pytest.raises(error, match=named) as raised:
        attend(**arguments)
    assert fmha.flash.FwOp.not_supported_reasons(fmha.Inputs(**arguments)) == [str(raised.value)]


@pytest.mark.parametrize("op", [fmha.flash.FwOp, (fmha.flash.BwOp, None), (None, "flash"), (OwnOp, None)])
def test_a_bad_operator(op):
    with pytest.raises((TypeError, ValueError), match=r"^op"):
        attend(Q, K, V, op=op)


def test_saved_results_of_the_wrong_shape():
    out, lse = fmha.memory_efficient_attention_partial(Q, K, V)
    with pytest.raises(ValueError, match=r"^output must"):
        ops.memory_efficient_attention_backward(out, Q, lse, Q, K, V)
    with pytest.raises(ValueError, match=r"^lse must"):
        ops.memory_efficient_attention_backward(out, out, lse.mT, Q, K, V)
    for named, outs, lses in [
        ("pair up", [out], [lse, lse]),
        ("attn_split", [out, Q], [lse, lse]),
        ("lse_split", [out], [lse.mT]),
    ]:
        with pytest.raises(ValueError, match=named):
            fmha.merge_attentions(outs, lses)
