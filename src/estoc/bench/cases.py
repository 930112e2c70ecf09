"""The calls by which `estoc check` judges a family of kernels, each with its reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import estoc
from estoc.ops import samples

_DECOMPOSITIONS: tuple[dict[str, Any], ...] = (
    {"decomposition": "data_parallel"},
    {"decomposition": "stream_k"},
    {"splits": 2, "deterministic": False},
    {"splits": 5},
)


class Case(NamedTuple):
    name: str
    call: Callable[[], Tensor]
    expected: Tensor  # in float64
    tolerance: float = 0  # beyond rounding to the result's type


def _integers(tensors: list[Tensor]) -> list[Tensor]:
    """Their sums are exact in any order."""
    return [tensor.random_(-4, 5) for tensor in tensors]


def products(backend: str, device: str) -> Iterator[Case]:
    # Ragged sizes, which on a GPU fill it several times over.
    m, n, k = shape = (3336, 3720, 840) if device == "cuda" else (264, 136, 200)
    a, b, _ = _integers(samples.product(shape, "TNT", (torch.bfloat16,) * 3, device))
    exact = a.double() @ b.double()
    choices = estoc.explain(estoc.matmul, a, b, backend=backend).choices
    for config in dict.fromkeys(choice.config for choice in choices):
        for how in _DECOMPOSITIONS:
            yield Case(f"{config}, {how}", partial(estoc.matmul, a, b, **config.options(), **how), exact)
    clustered = partial(estoc.matmul, a, b, backend=backend, preferred_cluster=(2, 2), splits=3)
    yield Case("a 2x2 cluster", clustered, exact)

    types = (torch.float16, torch.float16, torch.float32)
    for layout, sizes in (("NTN", shape), ("TTT", (m - 1, n + 3, k + 5))):
        a, b, c = _integers(samples.product(sizes, layout, types, device))
        added = partial(estoc.addmm, c, a, b, alpha=2, beta=-3, out=torch.empty_like(c), backend=backend)
        yield Case(f"addmm, {layout}, {sizes}", added, 2 * a.double() @ b.double() - 3 * c.double())

    a, b = _integers([a.new_empty(3, 1, 136, 72), a.new_empty(1, 2, 72, 136)])
    yield Case("a broadcast batch", partial(estoc.matmul, a, b, backend=backend), a.double() @ b.double())


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def _with_gradients(attend: Callable[..., Tensor], tensors: Tensor) -> Tensor:
    """`tensors` stacks q, k, v and the output's gradient; the result the output and three gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attend(*inputs)
    return torch.stack([out.detach(), *torch.autograd.grad(out, inputs, tensors[3])])


def attention(backend: str, device: str) -> Iterator[Case]:
    batch, length, heads = (3, 1100, 12) if device == "cuda" else (1, 136, 1)
    for size, causal, dtype in ((64, False, torch.float16), (128, True, torch.bfloat16)):
        tensors = torch.randn(4, batch, length, heads, size, dtype=dtype, device=device)
        plain = partial(_with_gradients, partial(_plain_attention, causal=causal))
        exact = plain(tensors.double())
        call = partial(_with_gradients, partial(estoc.attention, causal=causal, backend=backend), tensors)
        # Twice the error that PyTorch's own operators make in this type.
        yield Case(
            f"head size {size}, {causal=}", call, exact, 2 * float((plain(tensors) - exact).abs().max())
        )
