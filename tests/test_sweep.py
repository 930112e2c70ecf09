"""The sweep's cases, which would otherwise first run on a GPU."""

import pytest
import torch

import estoc
from estoc import arch
from estoc.bench import calls, harness, suites, sweep_layers, sweep_portable, sweep_products, timing
from estoc.bench.shapes import Shape
from estoc.ops import rehearsal


@pytest.mark.parametrize("name", [*sweep_products.DRAWS, *sweep_layers.DRAWS])
def test_estoc_passes_the_check_and_a_shifted_result_does_not(name, monkeypatch):
    for module in (sweep_products, sweep_layers):
        monkeypatch.setattr(module, "log_uniform", lambda rng, low, high, multiple=1: min(high, 32))
    monkeypatch.setattr(torch, "compile", lambda function, **options: function)
    for case in suites.SUITES[f"sweep-{name}"](0, None):
        inputs = case.make_inputs.func(*case.make_inputs.args[:-1], "cpu")
        is_right, result = case.checker(*inputs), case.rivals[harness.OURS](*inputs)
        assert is_right(result)
        assert not is_right((*result[:-1], -result[-1]) if isinstance(result, tuple) else -result)


def test_a_seed_draws_the_same_cases_and_they_are_rehearsed_without_a_gpu():
    first, again, other = (suites.SUITES["sweep-vectors"](seed, 3) for seed in (1, 1, 2))
    assert [c.label for c in first] == [c.label for c in again] != [c.label for c in other]
    assert rehearsal.launches_of([first[0].rehearse], arch.Machine.typical(arch.resolve("sm_90a")))


@pytest.mark.parametrize("layout", ["TN", "TT"])
def test_the_plain_triton_peer_multiplies(layout, monkeypatch):
    shape = Shape(304, 80, 144, layout)
    a, b = calls.normal((304, 144), (144, 80))("cpu")
    b = b if layout == "TT" else b.T.contiguous().T
    with estoc.simulate("sm_80"):
        monkeypatch.setattr(sweep_portable, "_runner", lambda: estoc.runtime.executor.for_device(a.device))
        result = sweep_portable._peer(shape, sweep_portable._peer_launch(shape, (32, 64, 128), 4, 4))(a, b)
    assert calls.checker(torch.matmul, a, b)(result)


def test_costs_are_compared_with_the_fastest_peer():
    spent = {harness.OURS: timing.Costs(2, 8 << 20), "slow": timing.Costs(9, 9), "fast": timing.Costs(3, 4)}
    result = harness.Result("suite", "", 0, "", {harness.OURS: 1, "slow": 3, "fast": 2}, [], {}, 0, spent)
    assert [next(column.cells) for column in harness.costs([result]).columns][1::2] == ["1.50", "8"]
