"""Every suite by name, and the groups of them."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator

from estoc.bench import (
    attention,
    decoding,
    formats,
    gated,
    gemm,
    grouped,
    sweep_attention,
    sweep_layers,
    sweep_portable,
    sweep_products,
    training,
)
from estoc.bench.harness import Case, Suite


def _take(
    draw: Callable[[random.Random], Iterator[Case]], usual: int, seed: int, count: int | None
) -> list[Case]:
    return list(itertools.islice(draw(random.Random(seed)), count or usual))


_SWEEP: dict[str, Suite] = {
    f"sweep-{name}": functools.partial(_take, *draw)
    for module in (sweep_products, sweep_layers, sweep_attention, sweep_portable)
    for name, draw in module.DRAWS.items()
}
GROUPS = {**formats.GROUPS, "sweep": _SWEEP}
SUITES = {
    name: suite
    for module in (gemm, formats, attention, gated, grouped, decoding, training)
    for name, suite in module.SUITES.items()
} | _SWEEP
