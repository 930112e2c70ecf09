"""Compare diffusers' xFormers paths with its default ones. test_distribution.py runs this."""

from unittest import mock

import torch
from diffusers.models.attention_dispatch import _xformers_attention, dispatch_attention_fn
from diffusers.models.attention_processor import Attention, XFormersAttnProcessor
from diffusers.utils import is_xformers_available
from xformers.ops import MemoryEfficientAttentionFlashAttentionOp

from estoc.xformers.ops.fmha import lowering


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def with_gradients(layer, processor, *arguments):
    layer.set_processor(processor)
    out = layer(*arguments)
    return out, *torch.autograd.grad(out.square().sum(), list(layer.parameters()))


def processors():
    mask = torch.where(normal(2, 1, 77) > 0, 0, -10000).double()
    for arguments, width in [
        ((normal(2, 24, 4, 4),), None),
        ((normal(2, 16, 24), normal(2, 77, 12), mask), 12),
    ]:
        for op in (None, MemoryEfficientAttentionFlashAttentionOp):
            layer = Attention(24, cross_attention_dim=width, heads=2, dim_head=40).double()
            expected = with_gradients(layer, layer.processor, *arguments)
            yield with_gradients(layer, XFormersAttnProcessor(op), *arguments), expected


def backends():
    """The backend is called directly, as the dispatcher would refuse tensors on the CPU."""
    q, mask = normal(2, 6, 4, 8), (torch.arange(9) < torch.tensor([[4], [9]]))
    for heads, options in [
        (4, {}),
        (4, {"is_causal": True}),
        (4, {"attn_mask": mask}),
        (2, {"enable_gqa": True}),
    ]:
        k, v = normal(2, 2, 9, heads, 8)
        yield _xformers_attention(q, k, v, **options), dispatch_attention_fn(q, k, v, **options)


if __name__ == "__main__":
    assert is_xformers_available()
    torch.manual_seed(0)
    with mock.patch.object(lowering, "attention", wraps=lowering.attention) as attention:
        for found, expected in (*processors(), *backends()):
            torch.testing.assert_close(found, expected)
    print(attention.call_count, "comparisons")
