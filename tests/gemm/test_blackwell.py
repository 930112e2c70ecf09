"""The Blackwell kernel: every test of products once more, and then what only it has."""

import inspect
from dataclasses import replace

import pytest
import torch
from conftest import visit
from gemm import test_products
from support import assert_exact, assert_product, column_major

import estoc
from estoc import UnsupportedError, arch
from estoc.gemm.blackwell import backend
from estoc.runtime import executor, verdicts
from estoc.sim import Simulator

pytestmark = pytest.mark.skipif(arch.triton_version() < backend.OLDEST_TRITON, reason="needs a later Triton")

globals().update(
    (name, test)
    for name, test in vars(test_products).items()
    if name.startswith("test_") and "site" in inspect.signature(test).parameters
)

EXAMPLE_74 = {"tile": (256, 128, 64), "cluster": (2, 1)}


@pytest.fixture
def site(monkeypatch):
    monkeypatch.setattr(verdicts, "UNTRIED", ())
    with visit("sm_100a") as place:
        yield place


def choice(m=4096, n=4096, k=4096, dtype=torch.float16, target="sm_100a", **options):
    a, b = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return estoc.explain(estoc.matmul, a, b.T, arch=target, **options).choice


@pytest.mark.parametrize("target", ["sm_100a", "sm_103a", "sm_110a", "100f"])
def test_it_is_the_default_away_from_hardware(target):
    config = choice(target=target).config
    assert (config.backend, config.schedule, config.cluster) == ("blackwell", "two_sm", (2, 1))


@pytest.mark.parametrize(
    ("how", "decomposition"),
    [
        ({}, None),
        ({"decomposition": "data_parallel"}, "data_parallel"),
        ({"decomposition": "split_k", "splits": 3}, "split_k"),
        ({"decomposition": "stream_k"}, "stream_k"),
        ({"decomposition": "split_k", "splits": 3, "deterministic": False}, "split_k"),
        ({"decomposition": "stream_k", "deterministic": False}, "stream_k"),
    ],
    ids=str,
)
def test_example_74(site, how, decomposition):
    a, b = (site.integers(256, 4096, dtype=torch.float16) for _ in range(2))
    c = column_major(site.integers(256, 256, dtype=torch.float32))
    arguments = {"alpha": 2, "beta": -3, "out": torch.empty_like(c), **EXAMPLE_74, **how}
    shares = estoc.explain(estoc.addmm, c, a, b.T, **arguments).choice.partition
    assert decomposition in (None, shares.decomposition)
    assert_exact(estoc.addmm(c, a, b.T, **arguments), 2 * a.double() @ b.double().T - 3 * c.double())


@pytest.mark.parametrize(
    ("tile", "cluster"),
    [
        ((128, 64, 64), (2, 1)),
        ((128, 32, 32), (1, 4)),
        ((128, 256, 64), (2, 2)),
        ((256, 64, 128), (4, 1)),
        ((256, 64, 64), (2, 2)),
        ((256, 32, 64), (4, 4)),
    ],
    ids=str,
)
@pytest.mark.parametrize("splits", [None, 3])
def test_clusters_with_multicast(site, tile, cluster, splits):
    a, b, bias = site.integers(520, 328), site.integers(328, 264), site.integers(264)
    expected = a.double() @ b.double() + bias.double()
    options = {"tile": tile, "cluster": cluster, "stages": 2, "splits": splits}
    assert_exact(estoc.addmm(bias, a, b, **options), expected)
    # Without TMA on the way out, and with every operand the other way round.
    out, untouched = test_products.guarded(site, 259, 141, torch.float32, 3, by_columns=True)
    a, b = column_major(a)[:259], column_major(b)[:, :141]
    assert_product(estoc.matmul(a, b, out=out, **options), a, b)
    assert untouched()


@pytest.mark.parametrize("resident", [1, 4, 64])
@pytest.mark.parametrize(
    "how", [{"decomposition": "data_parallel"}, {"decomposition": "stream_k"}, {"splits": 4}]
)
def test_work_is_taken_over_in_any_order(resident, how):
    a, b = (torch.randint(-4, 5, shape).half() for shape in ((520, 392), (392, 136)))
    for seed in range(2):
        with estoc.simulate("sm_103a", sms=8, resident=resident, seed=seed) as simulator:
            assert_product(estoc.matmul(a, b, tile=(256, 32, 64), **how), a, b)
        assert simulator.cancellations or resident == 64


def test_a_program_takes_several_tiles_if_the_grid_would_be_too_long(site, monkeypatch):
    monkeypatch.setattr(backend, "_MOST_PROGRAMS", 5)
    a, b = site.integers(13, 24, 72), site.integers(13, 72, 40)
    assert_product(estoc.matmul(a, b, **EXAMPLE_74), a, b)


@pytest.mark.parametrize(
    ("problem", "cluster"),
    [
        ({}, (4, 4)),
        ({"m": 256, "n": 256, "k": 16384}, (2, 1)),
        ({"n": 384}, (2, 1)),
        ({"n": 385}, (4, 4)),
        ({"target": "sm_110a"}, (2, 1)),
        ({"n": 256, "cluster": (2, 2)}, (2, 2)),
    ],
    ids=str,
)
def test_the_preferred_cluster_falls_back(problem, cluster):
    assert choice(tile=(256, 128, 64), preferred_cluster=(4, 4), **problem).config.cluster == cluster


@pytest.mark.parametrize(
    ("options", "rule"),
    [
        ({"tile": (64, 128, 64)}, "tile M is 128"),
        ({"tile": (256, 192, 64)}, "power of two from 32"),
        ({"tile": (256, 16, 64)}, "power of two from 32"),
        ({"tile": (256, 128, 16)}, "tile K"),
        ({"tile": (256, 128, 64), "cluster": (1, 2)}, "must be even"),
        ({"tile": (256, 128, 64), "cluster": (2, 3)}, "power of two of blocks"),
        ({"tile": (256, 128, 64), "cluster": (8, 4)}, "up to 16"),
        ({"tile": (256, 128, 64), "cluster": (4, 2), "target": "sm_110a"}, "up to 4"),
        ({"tile": (256, 256, 64), "cluster": (2, 8)}, "at most 1024"),
        ({"tile": (256, 256, 64), "stages": 7}, "at most 6 stages"),
        ({"backend": "blackwell", "schedule": "pingpong"}, "no pingpong"),
        ({"backend": "blackwell", "target": "sm_120a"}, "tcgen05"),
    ],
    ids=str,
)
def test_a_refusal_names_the_rule_and_something_that_works(options, rule):
    with pytest.raises(UnsupportedError, match=rule) as refusal:
        choice(**options)
    choice(**options | eval(f"dict({refusal.value.nearest})"))


def test_on_hardware_it_waits_for_a_check_or_its_name(tmp_path, monkeypatch):
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    gpu = Simulator(arch.resolve("sm_100a"))
    gpu.machine = replace(gpu.machine, name="NVIDIA B200", real=True)
    with executor.using("meta", gpu):
        a = torch.empty(512, 512, dtype=torch.float16, device="meta")
        assert "estoc check" in estoc.explain(estoc.matmul, a, a).refusals["blackwell"]
        assert choice().config.backend == "portable"
        assert choice(backend="blackwell").config.backend == "blackwell"
        with pytest.raises(UnsupportedError, match="backend='blackwell'"):
            choice(schedule="two_sm")

        verdicts.record("gemm/blackwell/dense", replace(gpu.machine, name="NVIDIA GB200"), approved=True)
        assert choice().config.backend == "portable"
        verdicts.record("gemm/blackwell/dense", gpu.machine, approved=True)
        assert choice().config.backend == "blackwell"
        verdicts.record("gemm/blackwell/dense", gpu.machine, approved=False)
        assert choice().config.backend == "portable"
