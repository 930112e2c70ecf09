"""The suite for a whole model's decoding step, as one CUDA graph: NVFP4 weights against bf16."""

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

import estoc
from estoc.bench import timing
from estoc.bench.harness import OURS, Outcome, Suite, WholeCase

_PEER = "bf16 PyTorch"
_LOGIT_ERROR = 0.1  # as a share of their spread; each layer's roundings add to it


@dataclass(frozen=True)
class Sizes:
    """Those of Llama 3 8B."""

    layers: int = 32
    hidden: int = 4096
    intermediate: int = 14336
    heads: int = 32
    key_heads: int = 8
    vocabulary: int = 128256
    context: int = 1024

    @property
    def head(self) -> int:
        return self.hidden // self.heads


def _add_product(residual: Tensor, layer: Any, x: Tensor) -> Tensor:
    """Both models add the residual in the product's epilogue."""
    if isinstance(layer, nn.Linear):
        return residual.addmm_(x, layer.weight.T)
    return estoc.linear(x, layer.weight.operand(), residual=residual)


class _Layer(nn.Module):
    """With q, k and v in one weight, and gate and up in another, as inference servers hold them."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.sizes, self.attend, self.gates = sizes, functional.scaled_dot_product_attention, True
        self.first_norm, self.second_norm = nn.RMSNorm(sizes.hidden, 1e-5), nn.RMSNorm(sizes.hidden, 1e-5)
        self.qkv = nn.Linear(sizes.hidden, (sizes.heads + 2 * sizes.key_heads) * sizes.head, bias=False)
        self.out = nn.Linear(sizes.hidden, sizes.hidden, bias=False)
        self.gate_up = nn.Linear(sizes.hidden, 2 * sizes.intermediate, bias=False)
        self.down = nn.Linear(sizes.intermediate, sizes.hidden, bias=False)

    def forward(self, x: Tensor, cache: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        sizes = self.sizes
        heads = self.qkv(self.first_norm(x)).view(len(x), -1, sizes.head)
        qk, v = heads.split([sizes.heads + sizes.key_heads, sizes.key_heads], 1)
        q, k = torch.addcmul(qk * cos, qk.roll(sizes.head // 2, -1), sin).split(
            [sizes.heads, sizes.key_heads], 1
        )
        cache[0, :, :, -1], cache[1, :, :, -1] = k, v
        mixed = self.attend(q[:, :, None], cache[0], cache[1], enable_gqa=True)
        x = _add_product(x, self.out, mixed.reshape(x.shape))
        inner = self.gate_up(self.second_norm(x))
        if self.gates:
            gate, up = inner.chunk(2, -1)
            inner = functional.silu(gate) * up
        return _add_product(x, self.down, inner)


class _Llama(nn.Module):
    def __init__(self, sizes: Sizes) -> None:
        super().__init__()
        self.embedding = nn.Embedding(sizes.vocabulary, sizes.hidden)
        self.layers = nn.ModuleList(_Layer(sizes) for _ in range(sizes.layers))
        self.norm = nn.RMSNorm(sizes.hidden, 1e-5)
        self.head = nn.Linear(sizes.hidden, sizes.vocabulary, bias=False)

    def forward(self, tokens: Tensor, caches: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        x = self.embedding(tokens)
        for layer, cache in zip(self.layers, caches, strict=True):
            x = layer(x, cache, cos, sin)
        return self.head(self.norm(x))


@torch.no_grad()
def models(sizes: Sizes, device: str) -> dict[str, Any]:
    """The peer's weights are ours dequantised, so that their logits can be compared."""
    with torch.device("meta"):
        stock = _Llama(sizes).to(torch.bfloat16).requires_grad_(False)
    for each in stock.to_empty(device=device).parameters():
        if each.dim() == 1:
            each.fill_(1)
        else:
            each.normal_(std=1 if each is stock.embedding.weight else each.shape[1] ** -0.5)
    ours: Any = estoc.convert(copy.deepcopy(stock), weights="nvfp4")
    for layer in ours.layers:
        layer.attend, layer.gates = estoc.scaled_dot_product_attention, False
        layer.gate_up.activation = "swiglu"
    for dense, packed in zip(stock.modules(), (m for m in ours.modules() if not _is_weight(m)), strict=True):
        if isinstance(dense, nn.Linear):
            dense.weight.copy_(packed.weight.local().dequantize(torch.bfloat16))
    return {OURS: ours, _PEER: stock}


def _is_weight(module: nn.Module) -> bool:
    return isinstance(module, estoc.nn.PackedWeight)


def inputs(sizes: Sizes, batch: int, device: str) -> list[Tensor]:
    """For the token that fills the cache."""
    shape = (sizes.layers, 2, batch, sizes.key_heads, sizes.context, sizes.head)
    angles = (sizes.context - 1) * 5e5 ** -torch.arange(0, 1, 2 / sizes.head, device=device)
    cos, sin = angles.cos().repeat(2), torch.cat([-angles.sin(), angles.sin()])
    caches = torch.randn(shape, dtype=torch.bfloat16, device=device)
    return [torch.randint(sizes.vocabulary, (batch,), device=device), caches, cos.bfloat16(), sin.bfloat16()]


def judge(rivals: dict[str, Any], timings: dict[str, timing.Timing]) -> Outcome:
    ours, theirs = (timings[name].output.float() for name in (OURS, _PEER))
    error = float((ours - theirs).std(1).max() / theirs.std())
    held = [sum(each.nbytes for each in rivals[name].state_dict().values()) for name in (OURS, _PEER)]
    note = f"weights in {held[0] / held[1]:.0%} of the memory; logits differ by {error:.1%} of their spread"
    return Outcome({name: each.microseconds for name, each in timings.items()}, error < _LOGIT_ERROR, note)


def _race(sizes: Sizes, batch: int, rounds: int) -> Outcome:
    rivals, given = models(sizes, "cuda"), inputs(sizes, batch, "cuda")
    recordings = {name: timing.Recording(model, [given], 1) for name, model in rivals.items()}
    return judge(rivals, timing.replay(recordings, rounds))


def case(sizes: Sizes, batch: int) -> WholeCase:
    def rehearse() -> None:
        small = replace(sizes, layers=1)
        models(small, "meta")[OURS](*inputs(small, batch, "meta"))

    return WholeCase(f"batch {batch}", functools.partial(_race, sizes, batch), rehearse)


SUITES: dict[str, Suite] = {"llama-decode": lambda seed, count: [case(Sizes(), b) for b in (1, 16)[:count]]}
