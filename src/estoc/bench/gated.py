"""The suite for a linear layer with SwiGLU."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import estoc
from estoc.bench.harness import OURS, Case, Entry, Prepared, Suite

# Tokens, and the intermediate and hidden sizes of models of the Llama family.
_SHAPES = (
    (16384, 2816, 1024),
    (8192, 5632, 2048),
    (8192, 14336, 4096),
    (4096, 13824, 5120),
    (4096, 28672, 8192),
)
_CHECKED_ROWS = 128


def _ours(x: Tensor, weight: Tensor) -> Tensor:
    return estoc.linear(x, weight, activation="swiglu")


def _eager(x: Tensor, weight: Tensor) -> Tensor:
    gate, up = functional.linear(x, weight).chunk(2, -1)
    return functional.silu(gate) * up


def _entry(x: Tensor, weight: Tensor, *, call: Callable[..., Tensor], roundings: int) -> Entry:
    """It is checked element by element against float64, on rows from all over the output."""
    rows = torch.arange(len(x) - 1, -1, -(len(x) // _CHECKED_ROWS | 1), device=x.device)

    def is_right(output: Tensor) -> bool:
        expected = _eager(x[rows].double(), weight.double())
        return bool(((output[rows] - expected).abs() <= roundings * 2**-8 * expected.abs() + 2**-10).all())

    return Entry(call, (x, weight), is_right)


def _compiled(x: Tensor, weight: Tensor) -> Entry:
    return _entry(x, weight, call=torch.compile(_eager, dynamic=False), roundings=8)


def case(m: int, half: int, k: int, device: str = "cuda") -> Case:
    def inputs(device: str = device) -> list[Tensor]:
        x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, 2 * half))
        return [x.normal_(), weight.normal_(std=k**-0.5)]

    # The peers round the sums too, and silu magnifies that for a negative gate.
    rivals: dict[str, Any] = {
        OURS: Prepared(functools.partial(_entry, call=_ours, roundings=1)),
        "eager": Prepared(functools.partial(_entry, call=_eager, roundings=8)),
        "torch.compile": Prepared(_compiled),
    }
    return Case(
        f"{m}x{half}x{k}",
        4 * m * half * k,
        inputs,
        rivals,
        describe=lambda *given: str(estoc.explain(estoc.linear, *given, activation="swiglu").choice),
        rehearse=lambda: _ours(*inputs("meta")),
    )


SUITES: dict[str, Suite] = {"swiglu": lambda seed, count: [case(*shape) for shape in _SHAPES[:count]]}
