"""An epilogue of your own: a soft cap on the logits, a temperature, and a mask of banned words."""

import torch
import triton
import triton.language as tl

import estoc


@triton.jit
def sample_ready(logits: tl.tensor, temperature: tl.tensor, banned: tl.tensor) -> tl.tensor:
    capped = 30 * (2 * tl.sigmoid(logits / 15) - 1)  # 30 * tanh(logits / 30)
    return tl.where(banned, float("-inf"), capped / temperature)


device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randn(8, 256, dtype=torch.bfloat16, device=device)
head = torch.randn(1000, 256, dtype=torch.bfloat16, device=device)
temperature = torch.linspace(0.5, 1.5, 8, device=device)[:, None]  # one for each row
banned = torch.rand(1000, device=device) < 0.1  # one for each column

scores = estoc.linear(x, head, activation=sample_ready, extras=(temperature, banned), out_dtype=torch.float32)

logits = x.double() @ head.double().T
expected = (30 * torch.tanh(logits / 30) / temperature).masked_fill(banned, float("-inf"))
print(f"Largest difference in probability: {(scores.softmax(1) - expected.softmax(1)).abs().max():.7f}")
