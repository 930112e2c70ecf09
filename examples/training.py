"""Train a small model beside its stock twin, and then a LoRA adapter over its frozen 4-bit weights."""

import copy

import torch
from torch import nn

import estoc

device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
x = torch.randn(256, 64, device=device)
target = x.roll(1, 1).sin()


def train(model: nn.Module, target: torch.Tensor) -> str:
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=3e-3)
    losses = []
    for _ in range(50):
        with torch.autocast(device, torch.bfloat16):
            loss = nn.functional.mse_loss(model(x), target)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return f"loss {losses[0]:.4f} -> {losses[-1]:.4f}"


stock = nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)).to(device)
model = estoc.convert(copy.deepcopy(stock))
print("stock:", train(stock, target))
print("estoc:", train(model, target))


class Adapted(nn.Module):
    def __init__(self, frozen: estoc.nn.PackedLinear, rank: int = 16) -> None:
        super().__init__()
        self.frozen = frozen
        self.down = estoc.nn.Linear(frozen.in_features, rank, bias=False, device=device)
        self.up = nn.Parameter(torch.zeros(frozen.out_features, rank, device=device))

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return estoc.linear(self.down(x), self.up, residual=self.frozen(x))


estoc.convert(model, weights="nvfp4").requires_grad_(False)
model[0] = Adapted(model[0])  # its gradient comes through the second layer's 4-bit weight
print("LoRA:", train(model, target / 2))
