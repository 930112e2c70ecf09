"""Over 5,000 seeded calls against float64 on a GPU, and the first few of each family in the simulator.

Compiling takes most of the time. So a chunk builds kernels only until it has its family's share. After
that the builder chooses among the tiles that it has used, and seeds that still need a kernel are passed over.
"""

import contextlib
import itertools
import traceback
from unittest import mock

import pytest
from conftest import visit
from stress import attending, products
from stress.draws import Draw

from estoc.gemm import builder
from estoc.runtime import cache, executor

CALLS = 56  # in a chunk
PATIENCE = 10  # seeds passed over in a row, after which one may build its kernels anyway

# Each family's chunks, and the kernels for each. The slowest to compile come first.
FAMILIES = {
    attending.training: (9, 5),
    attending.in_float32: (3, 5),
    attending.prefill: (9, 4),
    products.grouped: (6, 6),
    products.gradients: (4, 9),
    products.weight_only: (8, 4),
    products.both_quantised: (7, 4),
    products.float32: (6, 5),
    products.sparse: (5, 5),
    products.activated: (8, 4),
    products.dense: (8, 7),
    products.eight_bits: (4, 5),
    attending.decoding: (5, 4),
    products.thin: (16, 1),
    products.quantising: (9, 4),
    products.sparsifying: (3, 4),
}
CHUNKS = [
    pytest.param(family, chunk, id=f"{family.__name__}-{chunk}", marks=[pytest.mark.gpu] * bool(chunk))
    for family, (chunks, _) in FAMILIES.items()
    for chunk in range(chunks)
]


class NewKernelError(Exception):
    pass


class Rationed:
    """An executor that takes new kernels only while it is `open`."""

    def __init__(self, inner):
        self.inner, self.machine, self.counters = inner, inner.machine, inner.counters
        self.kernels, self.tiles, self.open = set(), set(), True

    def admit(self, launch):
        if (key := cache.key(launch)) not in self.kernels and not self.open:
            raise NewKernelError
        self.kernels.add(key)
        return launch

    def prepare(self, launch):
        return self.inner.prepare(self.admit(launch))

    def chain(self, launches, slots):
        return self.inner.chain(list(map(self.admit, launches)), slots)

    @contextlib.contextmanager
    def serving(self, device):
        launch, rank = builder.Choice.launch, builder.rank

        def noting(choice, *arguments):
            self.tiles |= {_tile(choice)} if self.open else set()
            return launch(choice, *arguments)

        def thrifty(choice):
            return not self.open and _tile(choice) not in self.tiles, rank(choice)

        with (
            executor.using(device, self),
            mock.patch.object(builder.Choice, "launch", noting),
            mock.patch.object(builder, "rank", thrifty),
        ):
            yield


def _tile(choice):
    config, problem = choice.config, choice.problem
    return config.tile, config.stages, config.swap, problem.a.fast_axis, problem.b.fast_axis, problem.out.run


def target_of(family, chunk):
    return Draw(family.__name__, chunk, 0, "cpu").trait("target", *["sm_90a"] * 5, "sm_80+PTX")


def run_chunk(family, chunk, device, calls):
    """Returns the failures, and how many calls were made."""
    rationed, failures, made, last = Rationed(executor.stand_in.get()[1]), [], 0, 0
    with rationed.serving(device):
        for seed in itertools.count():
            draw = Draw(family.__name__, chunk, seed, device)
            rationed.open = device == "cpu" or len(rationed.kernels) < FAMILIES[family][1]
            rationed.open |= seed > last + PATIENCE
            try:
                family(draw)
                draw.check_memory()
            except NewKernelError:
                continue
            except Exception as error:
                what = error if type(error) is AssertionError else traceback.format_exc(-3)[-1500:]
                failures.append(f"{family.__name__}, chunk {chunk}, seed {seed}: {draw.call}\n    {what}")
                if "CUDA error" in str(error) or "CUDA_ERROR" in str(error):
                    break  # every later call would fail too
            made, last = made + 1, seed
            if made == calls:
                break
    return failures, made


@pytest.mark.parametrize(("family", "chunk"), CHUNKS)
def test_random_calls(family, chunk, monkeypatch):
    monkeypatch.setattr("estoc.fmha.plan._build_for_other_lengths", lambda *arguments: None)
    with visit(target_of(family, chunk)) as site:
        failures, made = run_chunk(family, chunk, site.device, CALLS if site.device == "cuda" else 2)
    if failures:
        pytest.fail(f"{len(failures)} of {made} calls failed:\n" + "\n".join(failures), pytrace=False)
