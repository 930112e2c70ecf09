"""Winners are kept and used. The times here are made up, since tests are never timed."""

import pytest
import torch
from support import assert_exact

import estoc
from estoc.bench import tuning
from estoc.gemm import plan
from estoc.ops import rehearsal, samples
from estoc.runtime import memo


def test_the_winner_serves_later_calls(hopper, tmp_path, monkeypatch):
    def race(runs, tensors, label, progress):
        twins = [tuning.twin(tensor) for tensor in tensors]
        runs[2](*twins)
        assert_exact(twins[2], expected)
        return {0: 10.0, 1: 9.95, 2: 8.0}

    monkeypatch.setattr(tuning.tuned.cache, "folder", lambda: tmp_path)
    monkeypatch.setattr(rehearsal, "compile_all", len)
    monkeypatch.setattr(tuning, "_can_time", bool)
    monkeypatch.setattr(tuning, "_race", race)
    x, bias = hopper.integers(24, 1032)[:, 8:], hopper.integers(73)[1:]
    weight = samples.exact(72, 1024, "T", samples.read_type("weight", "nvfp4"), hopper.device)
    expected = x.double() @ weight.dequantize(torch.float64).T + bias
    untuned = estoc.explain(estoc.linear, x, weight, bias).choice
    estoc.linear(x, weight, bias)

    found = estoc.tune(estoc.linear, x, weight, bias, candidates=4)
    report = estoc.explain(estoc.linear, x, weight, bias)
    assert report.choice == found.choice != untuned and "measured by tune" in str(report)
    assert "10.0 -> 8.0 us" in str(found) and not estoc.explain(estoc.linear, x[:8], weight, bias).tuned
    planned, make = [], plan.prepare
    monkeypatch.setattr(plan, "prepare", lambda choice, *rest: planned.append(choice) or make(choice, *rest))
    assert_exact(estoc.linear(x, weight, bias), expected)
    assert planned == [found.choice]

    (entry,) = tmp_path.glob("tuned/*")
    for damage in ('{"choice": "a kernel that is gone"}', '{"cho', "[]"):
        entry.write_text(damage)
        assert estoc.explain(estoc.linear, x, weight, bias).choice == untuned
    memo.forget()


def test_what_cannot_be_tuned():
    a = torch.ones(8, 8)
    with pytest.raises(estoc.UnsupportedError, match="needs a GPU"):
        estoc.tune(estoc.matmul, a, a)
    with pytest.raises(TypeError, match="function must be"):
        estoc.tune(torch.matmul, a, a)
    with pytest.raises(ValueError, match="candidates must be"):
        estoc.tune(estoc.matmul, a, a, candidates=0)
