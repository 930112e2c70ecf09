"""`estoc attention`, and the benchmark's workloads."""

from dataclasses import replace

import pytest
import torch
import typer
from typer.testing import CliRunner

from estoc.bench import attention as suites
from estoc.bench import harness
from estoc.bench.attention_workload import Workload, rival
from estoc.cli.attention import attention


def run(flags):
    app = typer.Typer()
    app.command()(attention)
    return CliRunner().invoke(app, flags.split(), catch_exceptions=False)


@pytest.mark.parametrize(
    ("flags", "kernel"),
    [
        ("--arch sm_90a --queries 200 --heads 2 --window 50 --backward", "hopper"),
        ("--arch 12.0 --queries 70 --keys 40 --causal --bias --head-size 40 --dtype f16", "portable"),
        ("--arch sm_90a --queries 1 --keys 300 --kv-heads 1 --page 16 --batch 2", "portable"),
    ],
)
def test_the_command_checks_the_kernel_that_it_names(flags, kernel):
    result = run(f"{flags} --iterations 1")
    assert result.exit_code == 0
    assert f"Forward: {kernel}" in result.output and "Disposition: Passed" in result.output


def test_the_command_names_a_bad_argument():
    with pytest.raises(ValueError, match="3 heads"):
        run("--heads 4 --kv-heads 3")


def test_the_checker_sees_one_wrong_element():
    work = Workload(1, 90, 4, 32, 90, 2, causal=True, packed=(0, 20, 90), backward=True, device="cpu")
    inputs = work.inputs()
    results, is_right = rival(work.attend)(*inputs), work.checker(*inputs)
    assert is_right(results)
    for index in range(4):
        spoiled = [each.clone() for each in results]
        spoiled[index][0, 50, 1, 3] += 0.25
        assert not is_right(spoiled)


@pytest.mark.parametrize(
    ("feature", "others"),
    [({"dropout": 0.1}, [{"dropout": 0.0}, {"dropout": 0.2}]), ({"softcap": 2.0}, [{"softcap": None}])],
)
def test_the_checker_sees_dropout_and_a_soft_cap(feature, others):
    torch.manual_seed(0)
    work = Workload(1, 256, 4, 64, 256, 4, causal=True, backward=True, device="cpu", **feature)
    inputs = work.inputs()
    is_right = work.checker(*inputs)
    assert is_right(rival(work.attend)(*inputs))
    assert not any(is_right(rival(replace(work, **other).attend)(*inputs)) for other in others)


def test_only_visible_scores_count_as_work():
    work = Workload(1, 4, 1, 1, 4, 1, causal=True)
    counts = [each.flops / 4 for each in (work, replace(work, window=2), replace(work, packed=(0, 1, 4)))]
    assert counts == [10, 7, 7]


@pytest.mark.gpu
def test_a_result_names_the_peers_that_ran():
    result = harness.measure("test", suites.case(Workload(1, 256, 2, 64, 256, 2, torch.float32)), 1)
    assert set(result.microseconds) == {harness.OURS, "memory-efficient"}
    assert harness.OURS not in result.wrong
