"""Code that was written for xFormers, with only its import changed."""

import torch

from estoc.xformers import ops  # was: from xformers import ops

device = "cuda" if torch.cuda.is_available() else "cpu"
lengths = [5, 130, 64]
q, k, v = (torch.randn(1, sum(lengths), 8, 64, dtype=torch.float16, device=device) for _ in range(3))

packed = ops.fmha.attn_bias.BlockDiagonalCausalMask.from_seqlens(lengths)
out = ops.memory_efficient_attention(q, k, v, attn_bias=packed)

mask = packed.materialize((sum(lengths), sum(lengths)), device=device)
heads_first = (each.transpose(1, 2).float() for each in (q, k, v))
expected = torch.nn.functional.scaled_dot_product_attention(*heads_first, mask).transpose(1, 2)
print(f"Largest difference from PyTorch in float32: {(out - expected).abs().max():.4f}")
