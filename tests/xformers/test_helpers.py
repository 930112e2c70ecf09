"""The helpers, used as DINOv2 uses them."""

import pytest
import torch

from estoc.xformers import ops


@pytest.mark.parametrize("scaled", [False, True])
def test_a_block_with_stochastic_depth_on_crops_of_two_sizes(scaled):
    crops = [torch.randn(4, rows, 8, dtype=torch.float64, requires_grad=True) for rows in (5, 3)]
    weight, gamma = (torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(8, 24), 8])
    kept = [torch.tensor([3, 0]), torch.tensor([1, 2, 0])]

    mask = ops.fmha.BlockDiagonalMask.from_seqlens([5, 5, 3, 3, 3], device="cpu")
    mask._batch_sizes = [2, 3]
    x = ops.index_select_cat([crop.flatten(1) for crop in crops], kept).view(1, -1, 8)
    q, k, v = ops.unbind((x @ weight).view(1, -1, 3, 2, 4), 2)
    residuals = mask.split(ops.memory_efficient_attention(q, k, v, attn_bias=mask).flatten(2))

    for crop, index, residual in zip(crops, kept, residuals, strict=True):
        target = crop.clone()
        assert ops.scaled_index_add(target, index, residual, gamma if scaled else None, 1.5) is target
        heads = (crop[index] @ weight).unflatten(2, (3, 2, 4)).permute(2, 0, 3, 1, 4)
        update = torch.nn.functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        expected = crop.clone()
        expected[index] += 1.5 * update * (gamma if scaled else 1)
        leaves = [crop, weight] + [gamma] * scaled
        ours, theirs = (
            (out, *torch.autograd.grad(out.square().sum(), leaves, retain_graph=True))
            for out in (target, expected)
        )
        torch.testing.assert_close(ours, theirs)


def test_a_float32_layer_scale_on_half_tensors():
    x, source, scaling = torch.zeros(2, 1, 4).half(), torch.ones(1, 1, 4).half(), torch.full((4,), 2.0**-26)
    ops.scaled_index_add(x, torch.tensor([1]), source, scaling, alpha=16.0)
    assert x[:, 0, 0].tolist() == [0, 2.0**-22]


def test_bad_arguments_are_named():
    x, index = torch.zeros(3, 2, 4), torch.tensor([1])
    with pytest.raises(ValueError, match="source"):
        ops.scaled_index_add(x, index, x)
    with pytest.raises(ValueError, match="scaling"):
        ops.scaled_index_add(x, index, x[:1], torch.ones(2))
    with pytest.raises(ValueError, match="indices"):
        ops.index_select_cat([x[0], x[1]], [index])


@pytest.mark.parametrize("packed", [True, False])
def test_swiglu_loads_a_checkpoint(packed):
    x, w1, w2, w3 = torch.randn(5, 4), torch.randn(6, 4), torch.randn(6, 4), torch.randn(3, 6)
    module = ops.SwiGLU(in_features=4, hidden_features=6, out_features=3, bias=False, _pack_weights=packed)
    first = {"w12.weight": torch.cat([w1, w2])} if packed else {"w1.weight": w1, "w2.weight": w2}
    module.load_state_dict(first | {"w3.weight": w3})
    gate = x @ w1.T
    torch.testing.assert_close(module(x), (gate * gate.sigmoid() * (x @ w2.T)) @ w3.T)
