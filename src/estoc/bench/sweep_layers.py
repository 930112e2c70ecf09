"""The sweep of what is built on products: modules, autograd, torch.compile and experts."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import estoc
from estoc.bench import calls
from estoc.bench.harness import Case
from estoc.bench.shapes import log_uniform
from estoc.ops import activations, packed

_PEER = "PyTorch"


def _sizes(rng: random.Random, fewest: int = 1, most: int = 16384) -> tuple[int, int, int]:
    return log_uniform(rng, fewest, most), log_uniform(rng, 256, 8192, 128), log_uniform(rng, 256, 8192, 128)


def _layer(m: int, n: int, k: int, *more: tuple[int, ...]) -> calls.Maker:
    def make(device: str) -> list[Tensor]:
        x, weight, *rest = calls.normal((m, k), (n, k), (n,), *more)(device)
        return [x, weight.mul_(k**-0.5), *rest]

    return make


def _stock(x: Tensor, weight: Tensor, bias: Tensor, activation: str | None = None) -> Tensor:
    sums = functional.linear(x, weight, bias)
    return (
        activations.IN_PYTORCH[activation](*activations.parts(sums, activation, False))
        if activation
        else sums
    )


def _modules(rng: random.Random) -> Iterator[Case]:
    def case(weights: str | None, m: int, n: int, k: int) -> Case:
        def make(device: str) -> list[Any]:
            x, weight, bias = _layer(m, n, k)(device)
            ours: Any
            ours, stock = (torch.nn.Linear(k, n, device="meta") for _ in range(2))
            ours.weight, ours.bias, stock.bias = (
                torch.nn.Parameter(each, False) for each in (weight, bias, bias)
            )
            if estoc.convert(ours, weights, prune=weights == "sparse") and weights:
                weight = packed.dense(ours.weight.local(), x.dtype)
            stock.weight = torch.nn.Parameter(weight, False)
            return [x, weight, stock, ours.__call__]  # a module would be widened for the reference

        rivals = (lambda x, _, stock, ours: ours(x), {_PEER: lambda x, _, stock, ours: stock(x)})
        return calls.case(f"{m}x{n}x{k} {weights or 'dense'}", 2 * m * n * k, make, *rivals)

    for weights in itertools.cycle((None, "nvfp4", None, "fp8_row", "sparse", "int8_row", "mxfp4")):
        yield case(weights, *_sizes(rng))


def _activations(rng: random.Random) -> Iterator[Case]:
    for name in itertools.cycle(("gelu", "relu", "swiglu")):
        m, n, k = _sizes(rng)
        ours, peer = (functools.partial(each, activation=name) for each in (estoc.linear, _stock))
        yield calls.case(f"{m}x{n}x{k} {name}", 2 * m * n * k, _layer(m, n, k), ours, {_PEER: peer})


def _autograd(rng: random.Random) -> Iterator[Case]:
    for name in itertools.cycle((None, "gelu", None, "swiglu")):
        m, n, k = _sizes(rng, 64)
        ours, peer = (
            calls.with_gradients(functools.partial(each, activation=name), 3)
            for each in (estoc.linear, _stock)
        )
        make = _layer(m, n, k, (m, n // 2 if name == "swiglu" else n))
        yield calls.case(f"{m}x{n}x{k} {name or 'plain'}", 6 * m * n * k, make, ours, {_PEER: peer})


def _frozen(rng: random.Random) -> Iterator[Case]:
    """As in LoRA: the input's gradient through a quantised weight, against a dense one."""

    def case(name: str, m: int, n: int, k: int) -> Case:
        def make(device: str) -> list[Any]:
            x, weight, _, grad = _layer(m, n, k, (m, n))(device)
            narrow = estoc.quantize(weight, name)
            return [x, narrow, narrow.dequantize(x.dtype), grad]

        ours = calls.with_gradients(lambda x, narrow, dense: estoc.linear(x, narrow), 1)
        peer = calls.with_gradients(lambda x, narrow, dense: functional.linear(x, dense), 1)
        return calls.case(f"{m}x{n}x{k} {name}", 4 * m * n * k, make, ours, {_PEER: peer})

    for name in itertools.cycle(("nvfp4", "fp8_row")):
        yield case(name, *_sizes(rng, 512))


def _our_block(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    return estoc.linear(estoc.linear(x, up, bias, activation="gelu"), down, residual=x)


def _stock_block(x: Tensor, up: Tensor, bias: Tensor, down: Tensor) -> Tensor:
    return functional.linear(functional.gelu(functional.linear(x, up, bias)), down) + x


def _compiled(rng: random.Random) -> Iterator[Case]:
    for backward in itertools.cycle((False, True)):
        m, n, k = _sizes(rng, 16)
        rivals = [*(torch.compile(each, dynamic=False) for each in (_our_block, _stock_block)), _stock_block]
        ours, peer, reference = (calls.with_gradients(each, 4) if backward else each for each in rivals)
        make, label = (
            _layer(m, n, k, (k, n), *[(m, k)] * backward),
            f"{m}x{n}x{k} block" + " backward" * backward,
        )
        yield calls.case(label, (12 if backward else 4) * m * n * k, make, ours, {_PEER: peer}, reference)


def _by_expert(x: Tensor, weight: Tensor, offsets: Tensor) -> Tensor:
    parts = x.tensor_split(offsets[:-1].tolist())
    return torch.cat([functional.linear(*each) for each in zip(parts, weight.unbind(), strict=True)])


def _experts(rng: random.Random) -> Iterator[Case]:
    def case(backward: bool, experts: int, rows: int, n: int, k: int) -> Case:
        # PyTorch's gradient takes groups only in multiples of 8.
        ends = [*sorted(8 * rng.randrange(rows // 8) for _ in range(experts - 1)), rows]

        def make(device: str) -> list[Tensor]:
            x, weight, *grad = calls.normal((rows, k), (experts, n, k), *[(rows, n)] * backward)(device)
            return [x, weight, torch.tensor(ends, dtype=torch.int32, device=device), *grad]

        rivals: list[Any] = [
            estoc.grouped_linear,
            lambda x, w, ends: torch._grouped_mm(x, w.mT, ends),
            _by_expert,
        ]
        ours, peer, reference = (calls.with_gradients(each, 2) if backward else each for each in rivals)
        label = f"{rows} rows on {experts} x {n}x{k}" + " backward" * backward
        return calls.case(label, (6 if backward else 2) * rows * n * k, make, ours, {_PEER: peer}, reference)

    for backward in itertools.cycle((False, True)):
        sides = (log_uniform(rng, 512, 4096, 128) for _ in "nk")
        yield case(backward, log_uniform(rng, 4, 64), log_uniform(rng, 64, 65536, 8), *sides)


DRAWS: dict[str, tuple[Callable[[random.Random], Iterator[Case]], int]] = {
    "modules": (_modules, 14),
    "activations": (_activations, 6),
    "autograd": (_autograd, 8),
    "frozen": (_frozen, 4),
    "compiled": (_compiled, 4),
    "experts": (_experts, 8),
}
