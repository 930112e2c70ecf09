"""Every target is served by code that runs on it, and by `estoc check` and `estoc build`."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from support import Compiler, assert_product
from typer.testing import CliRunner

import estoc
from estoc import UnsupportedError, arch
from estoc.bench import cases, trial
from estoc.cli import app, check
from estoc.gemm import epilogue, families
from estoc.gemm.blackwell.backend import OLDEST_TRITON
from estoc.ops import ahead, samples
from estoc.runtime import cache, executor, verdicts
from estoc.sim.translate import resolve

BF16 = torch.bfloat16
needs_blackwell = pytest.mark.skipif(arch.triton_version() < OLDEST_TRITON, reason="needs a later Triton")


@pytest.fixture(params=list(arch.CHIPS), ids="sm_{}".format)
def target(request):
    return arch.for_device(request.param)


def test_each_chip_is_served_by_code_that_runs_on_it():
    for sm in (80, *range(86, 140)):
        assert arch.for_device(sm).runs_on(sm)
    assert arch.for_device(75) is None
    assert [str(arch.for_device(sm)) for sm in (88, 107, 130)] == ["sm_86+PTX", "sm_89+PTX", "sm_89+PTX"]


def test_an_old_triton_serves_thor_from_ptx_and_refuses_the_tuned_kernel(monkeypatch):
    monkeypatch.setattr("triton.__version__", "3.6.0")
    assert arch.for_device(110) == arch.for_device(101) == arch.FORWARD_TARGET
    with pytest.raises(UnsupportedError, match=r"needs Triton 3\.7.*sm_89\+PTX"):
        estoc.build("sm_110a")
    with pytest.raises(UnsupportedError, match=r"need Triton 3\.9 .* this is 3\.6\.0.*backend='portable'"):
        estoc.build("sm_100a", backend="blackwell")
    assert arch.serving("11.0") == {"11.0": (arch.FORWARD_TARGET,)}


@pytest.mark.parametrize(
    ("names", "builds"),
    [
        ("7.5 8.6+PTX", [[], ["sm_86+PTX"]]),
        ("90a;100f;120", [["sm_90a"], ["sm_100a", "sm_103a"], ["sm_120a"]]),
        ("Hopper", [["sm_90a", "sm_89+PTX"]]),
        ("10.7", [["sm_89+PTX"]]),
    ],
)
def test_lists_of_targets(names, builds):
    assert [list(map(str, targets)) for targets in arch.serving(names).values()] == builds


def test_every_family_in_the_simulator(target):
    with estoc.simulate(target, sms=2):
        absent = trial.skipped(list(trial.FAMILIES), "cpu")
        assert not [name for name in absent if "portable" in name]
        for name in sorted(trial.FAMILIES.keys() - absent.keys()):
            operation, backend, *operands = name.split("/")
            if operation == "gemm":
                each = cases.OPERANDS[operands[0]][0]
                options = {"backend": backend, "precision": each.precision, "splits": 2}
                case = cases.linear(each, "cpu", (24, 40, 384), "TN", **options)
            else:
                case = next(cases.attention(backend, "cpu"))
            assert trial.holds(case), f"{name}: {case.name}"


@pytest.fixture
def pretend_b200(tmp_path, monkeypatch):
    """The simulator stands in for the GPU. Gives the backend that a product gets there by default."""
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cases, "_DECOMPOSITIONS", ({},))

    def backend(name="bf16", **options):
        operands = samples.layer((136, 136, 192), "TN", samples.read_types(("a", "b"), name, name), "cpu")
        return estoc.explain(estoc.linear, *operands, **options).choice.config.backend

    with estoc.simulate("sm_100a", sms=4) as simulator:
        simulator.machine = replace(simulator.machine, real=True)
        yield backend


@needs_blackwell
def test_a_check_approves_only_what_is_right_and_faster(pretend_b200, monkeypatch):
    for speedup, default in ((0.9, "portable"), (1.2, "blackwell")):
        monkeypatch.setattr(trial, "_speedup", lambda *_, speedup=speedup: speedup)
        assert trial.run("gemm/blackwell/dense", "cpu").result == "passed"
        assert pretend_b200() == default
    apply = resolve(epilogue.apply)
    monkeypatch.setattr(epilogue, "apply", lambda *args: apply(*args[:-1], args[-1] + 1))
    assert "wrong result" in trial.run("gemm/blackwell/dense", "cpu").note
    assert pretend_b200() == "portable"


@needs_blackwell
def test_each_family_needs_its_own_check(pretend_b200, monkeypatch):
    def defaults():
        found = {
            name: pretend_b200(each[0].a, precision=each[0].precision)
            for name, each in cases.OPERANDS.items()
        }
        return {name for name, backend in found.items() if backend == "blackwell"} - {"weight_only", "sparse"}

    monkeypatch.setattr(trial, "_speedup", lambda *_: 2)
    assert not defaults()
    verdicts.record("gemm/blackwell/dense", executor.for_device(torch.device("cpu")).machine, approved=True)
    assert defaults() == {"dense"}
    trial.run("gemm/blackwell/nvfp4", "cpu")
    assert defaults() == {"dense", "nvfp4"}


@pytest.mark.parametrize("name", cases.OPERANDS)
def test_a_family_is_checked_on_its_own_operands(name):
    for each in cases.OPERANDS[name]:
        operands = samples.layer((64, 64, 256), "TN", each.types, "meta")
        problem = estoc.explain(estoc.linear, *operands, arch="sm_90a", precision=each.precision).problem
        assert families.operands(replace(problem, precision=each.precision)) == name


def test_families_are_named_by_any_start_of_their_names():
    assert trial.named(["gemm/blackwell/fp8"]) == ["gemm/blackwell/fp8"]
    assert len(trial.named(["gemm/hopper", "gemm/hopper/mx"])) == len(cases.OPERANDS)
    assert trial.named([]) == trial.named(["fmha", "gemm/"]) == list(trial.FAMILIES)
    with pytest.raises(ValueError, match=r"'gemm/black' is not one of .*gemm/blackwell.*/nvfp4"):
        trial.named(["gemm/black"])


@needs_blackwell
def test_a_simulated_check_approves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cases, "_DECOMPOSITIONS", ({"splits": 2},))
    monkeypatch.setattr(check, "in_child", lambda function, args, seconds: function(*args))
    result = CliRunner().invoke(
        app, ["check", "--arch", "sm_110a", "gemm/hopper", "gemm/blackwell/mx", "gemm/portable/dense", "fmha"]
    )
    assert result.exit_code == 0
    assert re.search(
        r"hopper +skipped[\s\S]*blackwell/mx +passed[\s\S]*portable/dense +passed", result.output
    )
    assert re.search(r"fmha/blackwell +passed[\s\S]*fmha/portable +passed", result.output)
    assert not (tmp_path / "checked").exists()


def test_a_family_that_runs_out_of_time_fails_the_check():
    result = CliRunner().invoke(app, ["check", "gemm/portable", "--timeout", "0"])
    assert result.exit_code == 1 and re.search(r"FAILED +no answer", result.output)


def test_the_child_may_answer_raise_die_or_hang():
    assert check.in_child(abs, (-3,), 60) == 3
    for function, argument, seconds, message in (
        (int, "x", 60, "ValueError"),
        (os._exit, 7, 60, "exit code 7"),
        (time.sleep, 600, 0.5, "no answer"),
    ):
        with pytest.raises(check.ChildError, match=message):
            check.in_child(function, (argument,), seconds)


@pytest.mark.parametrize(
    "flags",
    [
        ["--arch", "blackwel"],
        ["--arch", "80", "--layout", "TNN"],
        ["--arch", "80", "--dtype", "int64"],
        ["--arch", "80", "--dtype", "bf16/"],
        ["--arch", "80", "--head-size", "0"],
        ["--arch", "80", "--dtype", "f32", "--precision", "half"],
    ],
)
def test_build_refuses_nonsense(flags):
    assert isinstance(CliRunner().invoke(app, ["build", *flags]).exception, ValueError | UnsupportedError)


@pytest.mark.compiles
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cache_built_without_a_gpu_leaves_nothing_to_compile(device, tmp_path, monkeypatch):
    runner = executor.for_device(torch.device(device)) or Compiler(arch.resolve("sm_86"))
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    blind = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [
        sys.executable,
        "-m",
        "estoc",
        "build",
        "--dtype",
        "bf16",
        "--layout",
        "TN",
        "--head-size",
        "none",
    ]
    blind["TORCH_CUDA_ARCH_LIST"] = f"7.5;{runner.machine.target}"
    subprocess.run(command, env=os.environ | blind, check=True)

    monkeypatch.setattr(cache, "_binaries", {})
    monkeypatch.setattr(cache, "compile_launch", lambda launch: pytest.fail(f"{launch.kernel} is not cached"))
    with executor.using(device, runner):
        for m, n, k in ((1, 4096, 1024), (7, 520, 264), (300, 328, 4096), (2048, 4096, 512)):
            x, weight, bias = (torch.randint(-4, 5, s).to(device, BF16) for s in ((m, k), (n, k), (n,)))
            plain, biased = estoc.matmul(x, weight.T), estoc.linear(x, weight, bias)
            if device == "cuda":
                assert_product(plain, x, weight.T)
                assert torch.equal(biased, (x.double() @ weight.double().T + bias).to(BF16))


@pytest.mark.parametrize(
    "name", ["sm_86", "sm_90a", pytest.param("sm_100a", marks=needs_blackwell), "sm_120a"]
)
def test_a_build_foresees_the_kernels_of_formats_and_attention(name):
    """Equal keys are one binary, so nothing needs compiling here."""
    target, built, used = arch.resolve(name), [], []
    for names in (("nvfp4", "nvfp4"), ("bf16", "mxfp4"), ("bf16", "sparse_bf16"), ("f32", "f32")):
        types = samples.read_types(("a", "b"), *names)
        built += ahead.product_jobs(target, types, ["TN"], None)
        for shape in ((1, 4096, 1024), (40, 1536, 7168), (3000, 14336, 4096)):
            used.append(ahead.Product(target, types, shape=shape))
    built += ahead.attention_jobs(target, BF16, 128, [4])
    for lengths, trains in (((2, 8192, 8192), True), ((8, 777, 777), False), ((16, 1, 3000), False)):
        for real in (False, True):
            used.append(
                ahead.Attention(target, BF16, 128, lengths, 4, trains, options={"causal": True}, real=real)
            )
    assert [job for job in ahead.distinct([*built, *used]) if job in used and job not in built] == []
