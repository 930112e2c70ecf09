"""Every target: kernels compile to its instructions within its limits, and `check` and `build` serve it."""

import os
import re
import subprocess
import sys
import time
from dataclasses import replace

import pytest
import torch
from support import assert_product
from typer.testing import CliRunner

import estoc
from estoc import UnsupportedError, arch
from estoc.bench import cases, trial
from estoc.cli import app, check
from estoc.gemm import epilogue
from estoc.gemm.blackwell.backend import OLDEST_TRITON
from estoc.ops import ahead
from estoc.runtime import cache, executor
from estoc.sim.translate import resolve

BF16, F32 = torch.bfloat16, torch.float32
needs_blackwell = pytest.mark.skipif(arch.triton_version() < OLDEST_TRITON, reason="needs a later Triton")


def compiled(target, call):
    compiler = ahead.Compiler(target)
    with executor.using("meta", compiler):
        call()
    for binary in compiler.binaries:
        assert re.search(rf"\.target sm_{target.sm}{target.suffix}\b", binary.ptx)
        assert binary.resources.shared_bytes <= target.chip.shared_bytes
        assert binary.resources.tensor_memory_columns <= (512 if target.has("tcgen05") else 0)
        assert binary.resources.threads * binary.resources.registers <= 65536
    return compiler.binaries


def matrix(*shape, dtype=BF16):
    return torch.empty(shape, dtype=dtype, device="meta")


def menu(target, backend, dtype=BF16):
    a = matrix(4096, 4096, dtype=dtype)
    return list(
        dict.fromkeys(
            c.config for c in estoc.explain(estoc.linear, a, a, arch=target, backend=backend).choices
        )
    )


@pytest.fixture(params=list(arch.CHIPS), ids="sm_{}".format)
def target(request):
    return arch.for_device(request.param)


@pytest.mark.compiles
def test_the_largest_portable_tile_and_the_aligning_copy(target):
    config = max(
        menu(target, "portable"), key=lambda config: config.stages * config.tile[2] * sum(config.tile[:2])
    )
    a = matrix(4096, 4097)
    _, product = compiled(target, lambda: estoc.linear(a, a, **config.options()))
    instruction = (
        "tcgen05.mma" if target.has("tcgen05") else "wgmma.mma_async" if target.has("wgmma") else "mma.sync"
    )
    assert instruction in product.ptx


@pytest.mark.compiles
def test_float32_is_never_rounded_to_tf32(target):
    a = matrix(256, 256, dtype=F32)
    (product,) = compiled(target, lambda: estoc.linear(a, a, **menu(target, None, F32)[-1].options()))
    assert "tf32" not in product.ptx


@pytest.mark.compiles
def test_the_hopper_kernel():
    a = matrix(4096, 4096)
    (product,) = compiled(arch.resolve("sm_90a"), lambda: estoc.linear(a, a, tile=(128, 128, 64)))
    assert "wgmma.mma_async" in product.ptx and "cp.async.bulk.tensor" in product.ptx


def check_blackwell(binary, sms, blocks):
    for instruction in (
        f"tcgen05.mma.cta_group::{sms}.kind::f16",
        "tcgen05.ld",
        "clusterlaunchcontrol.try_cancel",
    ):
        assert instruction in binary.ptx
    assert not binary.resources.spill_bytes
    # An SM that held more blocks than its tensor memory serves could deadlock two clusters.
    per_sm = 65536 // (binary.resources.threads * binary.resources.registers)
    assert per_sm * binary.resources.tensor_memory_columns <= 512
    assert bool(re.search(r"cp\.async\.bulk\.tensor\S*multicast", binary.ptx)) == (blocks > sms)
    if blocks > 1:
        assert f".reqnctapercluster {blocks}" in binary.ptx
        # The simulator takes these two for granted. A stage's commit goes to the whole cluster,
        assert re.search(rf"mov\.b16\s+(%rs\d+), {(1 << blocks) - 1};[\s\S]*tcgen05\.commit.*\1;", binary.ptx)
        # and the blocks meet between storing their sums and releasing them.
        *before_each, _ = binary.ptx.split("atom.global.gpu.acq_rel")
        assert before_each and all("acquire.cluster" in code.rpartition(".global")[2] for code in before_each)


@pytest.mark.compiles
@needs_blackwell
@pytest.mark.parametrize("index", range(5))
def test_each_blackwell_tile_on_the_menu(index):
    target, a = arch.resolve("sm_100a"), matrix(4096, 4096)
    tiles = {config.tile: config for config in menu(target, "blackwell")}
    assert len(tiles) == 5
    config = list(tiles.values())[index]
    (binary,) = compiled(target, lambda: estoc.linear(a, a, **config.options()))
    check_blackwell(binary, config.sms, config.blocks)


@pytest.mark.compiles
@needs_blackwell
@pytest.mark.parametrize(("name", "cluster"), [("sm_100a", (2, 1)), ("sm_103a", (4, 1)), ("sm_110a", (2, 2))])
def test_example_74_compiles(name, cluster):
    a, c = matrix(256, 16384, dtype=torch.float16), matrix(256, 256, dtype=F32).T
    (binary,) = compiled(
        arch.resolve(name), lambda: estoc.addmm(c, a, a.T, out=c, tile=(256, 128, 64), cluster=cluster)
    )
    check_blackwell(binary, 2, cluster[0] * cluster[1])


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


def test_the_portable_kernel_in_the_simulator(target):
    a, b = torch.randint(-4, 5, (136, 200)).half(), torch.randint(-4, 5, (200, 72)).half()
    with estoc.simulate(target, sms=4):
        assert_product(estoc.matmul(a, b, backend="portable", splits=2), a, b)


@pytest.fixture
def pretend_b200(tmp_path, monkeypatch):
    """The simulator stands in for the GPU. Gives the backend that a product gets there by default."""
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cases, "_DECOMPOSITIONS", ({},))
    with estoc.simulate("sm_100a", sms=4) as simulator:
        simulator.machine = replace(simulator.machine, real=True)
        yield lambda: estoc.explain(estoc.matmul, *[torch.ones(8, 8).half()] * 2).choice.config.backend


@needs_blackwell
def test_a_check_approves_only_what_is_right_and_faster(pretend_b200, monkeypatch):
    for speedup, default in ((0.9, "portable"), (1.2, "blackwell")):
        monkeypatch.setattr(trial, "_speedup", lambda *_, speedup=speedup: speedup)
        assert trial.run("gemm/blackwell", "cpu").result == "passed"
        assert pretend_b200() == default
    apply = resolve(epilogue.apply)
    monkeypatch.setattr(epilogue, "apply", lambda *args: apply(*args[:-1], args[-1] + 1))
    assert "wrong result" in trial.run("gemm/blackwell", "cpu").note
    assert pretend_b200() == "portable"


@needs_blackwell
def test_a_simulated_check_approves_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cases, "_DECOMPOSITIONS", ({"splits": 2},))
    monkeypatch.setattr(check, "in_child", lambda function, args, seconds: function(*args))
    result = CliRunner().invoke(app, ["check", "--arch", "sm_110a"])
    assert result.exit_code == 0
    assert re.search(r"hopper +skipped[\s\S]*blackwell +passed[\s\S]*portable +passed", result.output)
    assert re.search(r"fmha/portable +passed", result.output)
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
    [["--arch", "blackwel"], ["--arch", "80", "--layout", "TNN"], ["--arch", "80", "--dtype", "int8"]],
)
def test_build_refuses_nonsense(flags):
    assert isinstance(CliRunner().invoke(app, ["build", *flags]).exception, ValueError | UnsupportedError)


@pytest.mark.compiles
@pytest.mark.parametrize("device", ["meta", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_cache_built_without_a_gpu_leaves_nothing_to_compile(device, tmp_path, monkeypatch):
    runner = executor.for_device(torch.device(device)) or ahead.Compiler(arch.resolve("sm_86"))
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    blind = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-m", "estoc", "build", "--dtype", "bf16", "--layout", "TN"]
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
