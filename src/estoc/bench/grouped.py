"""The suites for mixtures of experts. Tokens are routed at random, so groups are ragged."""

import functools
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import estoc
from estoc.bench import peers
from estoc.bench.harness import OURS, Case, Entry, Prepared, Suite
from estoc.ops import packed

_MARGIN = 2**-9


class Layer(NamedTuple):
    tokens: int
    chosen: int  # experts for each token
    experts: int
    n: int
    k: int
    format: str | None = None

    def __str__(self) -> str:
        weights = f"{self.experts} x {self.n}x{self.k} {self.format or 'bf16'}"
        return f"{self.tokens} tokens, top {self.chosen} of {weights}"


def case(layer: Layer, rng: random.Random, device: str = "cuda") -> Case:
    sizes = [0] * layer.experts
    for _ in range(layer.tokens):
        for expert in rng.sample(range(layer.experts), layer.chosen):
            sizes[expert] += 1
    return Case(
        str(layer),
        2 * sum(sizes) * layer.n * layer.k,
        functools.partial(_inputs, layer, sizes, device),
        {OURS: Prepared(_ours), "bf16 torch._grouped_mm": Prepared(_grouped_mm)},
        describe=lambda *inputs: str(estoc.explain(estoc.grouped_linear, *inputs).choice),
        rehearse=lambda: estoc.grouped_linear(*_inputs(layer, sizes, "meta")),
    )


def _inputs(layer: Layer, sizes: Sequence[int], device: str) -> list[Any]:
    shapes = (sum(sizes), layer.k), (layer.experts, layer.n, layer.k)
    x, weight = (torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in shapes)
    offsets = torch.tensor(list(itertools.accumulate(sizes)), dtype=torch.int32, device=device)
    return [x, estoc.quantize(weight, layer.format) if layer.format else weight, offsets]


def _checker(x: Tensor, weight: Any, offsets: Tensor) -> Callable[[Tensor], bool]:
    def is_right(output: Tensor) -> bool:
        groups = enumerate(itertools.pairwise([0, *offsets.tolist()]))
        return all(
            peers.checker(x[start:end], weight[expert], _MARGIN)(output[start:end])
            for expert, (start, end) in groups
            if end > start
        )

    return is_right


def _ours(x: Tensor, weight: Any, offsets: Tensor) -> Entry:
    return Entry(estoc.grouped_linear, (x, weight, offsets), _checker(x, weight, offsets))


def _grouped_mm(x: Tensor, weight: Any, offsets: Tensor) -> Entry:
    dense = packed.dense(weight, torch.bfloat16)
    return Entry(torch._grouped_mm, (x, dense.mT, offsets), _checker(x, dense, offsets))


def _cases(layers: Sequence[Layer], seed: int, count: int | None) -> list[Case]:
    rng = random.Random(seed)
    return [case(layer, rng) for layer in itertools.islice(itertools.cycle(layers), count or len(layers))]


# The two projections of Mixtral 8x7B, of Qwen3-30B-A3B and of gpt-oss-20b.
_LAYERS = {
    "grouped-large": [Layer(4096, 2, 8, *shape) for shape in ((14336, 4096), (4096, 14336))],
    "grouped-small": [Layer(4096, 8, 128, *shape) for shape in ((1536, 2048), (2048, 768))],
    "grouped-fp4": [Layer(tokens, 4, 32, n, 2880, "mxfp4") for tokens in (1, 8, 64) for n in (5760, 2880)],
}
SUITES: dict[str, Suite] = {name: functools.partial(_cases, layers) for name, layers in _LAYERS.items()}
