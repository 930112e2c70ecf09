"""Seeded sets of product shapes."""

import itertools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

LAYOUTS = ("TN", "TT", "NN", "NT")  # of A and B, as BLAS writes them: T is row-major

# (N, K) of qkv, output, gate with up, and down in Llama 3 8B and 70B, Qwen2.5 7B and Mistral Nemo.
_LAYERS = (
    *((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)),
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
    *((4608, 3584), (3584, 3584), (37888, 3584), (3584, 18944)),
    *((6144, 5120), (5120, 4096), (28672, 5120), (5120, 14336)),
)


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    layout: str = "TN"

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k} {self.layout}"


def log_uniform(rng: random.Random, low: int, high: int, multiple: int = 1) -> int:
    return multiple * max(1, round(math.exp(rng.uniform(math.log(low), math.log(high))) / multiple))


def _any_size(rng: random.Random, multiple: int = 1) -> Shape:
    m, n, k = (log_uniform(rng, 128, 8192, multiple) for _ in range(3))
    return Shape(m, n, k, rng.choice(LAYOUTS))


def _deep(rng: random.Random) -> Shape:
    m, n = (log_uniform(rng, 32, 512, 8) for _ in range(2))
    return Shape(m, n, log_uniform(rng, 16384, 131072, 8), rng.choice(LAYOUTS))


def _large(rng: random.Random) -> Shape:
    if rng.random() < 0.25:
        side = log_uniform(rng, 4096, 10240, 512)
        return Shape(side, side, side)
    return Shape(log_uniform(rng, 2048, 8192, 256), *rng.choice(_LAYERS))


def layers(
    rng: random.Random, count: int, low: int, high: int, multiple: int = 1, least: int = 0
) -> list[Shape]:
    """M from `low` to `high`, on weights of at least `least` elements. None repeats before all are used."""
    sizes = [(n, k) for n, k in _LAYERS if n * k >= least]
    order = itertools.cycle(rng.sample(sizes, len(sizes)))
    return [Shape(log_uniform(rng, low, high, multiple), *next(order)) for _ in range(count)]


def cubes(rng: random.Random, count: int, low: int, high: int) -> list[Shape]:
    """Each side from `low` to `high`, in each layout in turn."""
    sides = [[log_uniform(rng, low, high, 128) for _ in range(3)] for _ in range(count)]
    return [Shape(m, n, k, layout) for (m, n, k), layout in zip(sides, itertools.cycle(LAYOUTS))]


# How to draw one shape of each set, and how many to draw by default.
SETS: dict[str, tuple[Callable[[random.Random], Shape], int]] = {
    "any": (_any_size, 200),
    "aligned": (lambda rng: _any_size(rng, 8), 200),
    "deep": (_deep, 40),
    "decode": (lambda rng: Shape(log_uniform(rng, 1, 256), *rng.choice(_LAYERS)), 60),
    "large": (_large, 20),
}


def draw(name: str, seed: int, count: int | None = None) -> list[Shape]:
    one, usual = SETS[name]
    rng = random.Random(seed)
    return [one(rng) for _ in range(count or usual)]
