"""The tcgen05 forward kernel: in the simulator, unless this GPU has tcgen05."""

from dataclasses import replace

import pytest
import torch
from attention import reference
from attention.recording import launches
from attention.scenarios import SCENARIOS, qkv
from conftest import visit

import estoc
from estoc import arch
from estoc.fmha import builder
from estoc.gemm.blackwell.backend import OLDEST_TRITON
from estoc.runtime import cache, verdicts

pytestmark = pytest.mark.skipif(arch.triton_version() < OLDEST_TRITON, reason="needs a later Triton")


@pytest.fixture
def blackwell():
    with visit("sm_100a") as place:
        yield place


@pytest.mark.parametrize(
    "name",
    [
        "plain",
        "causal, grouped",
        "causal, more queries than keys",
        "window",
        "heads of 64",
        "heads of 40 from one tensor",
        "bias",
        "broadcast bias, soft cap and sinks",
        "mask and dropout",
        "heads of 128 and 64, float32 bias",
        "heads of 64 and 96, soft cap",
        "pages of 64",
        "pages of 128",
        "packed",
        "padded",
        "gappy",
    ],
)
def test_it_is_as_exact_as_pytorch(blackwell, name):
    reference.check(SCENARIOS[name](blackwell.device), backward=name == "plain", backend="blackwell")


@pytest.mark.parametrize("name", ["causal, grouped", "packed"])
def test_split_keys(blackwell, name):
    reference.check(SCENARIOS[name](blackwell.device), backward=False, backend="blackwell", splits=3)


def test_a_float32_output(blackwell):
    arguments = SCENARIOS["plain"](blackwell.device) | {"backend": "blackwell"}
    wide, narrow = estoc.attention(**arguments, out_dtype=torch.float32), estoc.attention(**arguments)
    assert torch.equal(wide.bfloat16(), narrow) and not torch.equal(wide, narrow.float())


@pytest.mark.parametrize("size", [64, 128])
def test_scores_that_keep_rising(blackwell, size):
    arguments = qkv(blackwell.device, 1, 200, 700, heads=1, size=size, dtype=torch.float16)
    arguments["k"][0, :, 0, 0] = torch.linspace(0, 200, 700)
    arguments["q"][0, :, 0, 0] = torch.linspace(-1, 12, 200)
    reference.check(arguments, backward=False, backend="blackwell", splits=1)


@pytest.mark.parametrize(("seed", "target"), list(enumerate(["sm_100a", "sm_103a", "sm_110a"])))
def test_any_order_of_blocks_and_roles_gives_the_same_output(seed, target):
    arguments = SCENARIOS["packed"]("cpu") | {"splits": 1}
    with estoc.simulate("sm_100a", sms=1):
        expected = estoc.attention(**arguments)
    with estoc.simulate(target, sms=4, resident=1 + seed, seed=seed):
        assert estoc.explain(estoc.attention, **arguments).forward.config.backend == "blackwell"
        assert torch.equal(estoc.attention(**arguments), expected)


def test_a_real_gpu_gets_it_only_by_name_until_a_check_has_passed(tmp_path, monkeypatch):
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path))
    report = estoc.explain(estoc.attention, **SCENARIOS["plain"]("cpu"), arch="sm_100a")
    problem, gpu = report.problem, replace(report.machine, real=True)
    named = replace(problem, settings=problem.settings._replace(backend="blackwell"))
    assert builder.choose_forward(problem, gpu).config.backend == "portable"
    assert "estoc check" in builder.objections(problem, gpu, False)["blackwell"]
    assert builder.choose_forward(named, gpu).config.backend == "blackwell"
    verdicts.record("fmha/blackwell", gpu, approved=True)
    assert builder.choose_forward(problem, gpu).config.backend == "blackwell"


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("target", "name"), [("sm_100a", "heads of 64"), ("sm_103a", "packed"), ("sm_110a", "mask and dropout")]
)
def test_it_builds_without_spills(target, name):
    found = launches(target, SCENARIOS[name]("cpu"), backward=False)
    (binary,) = (cache.binary_for(each) for each in found if each.kernel.__name__.startswith("blackwell"))
    assert "tcgen05.mma" in binary.ptx and binary.resources.spill_bytes == 0
    assert binary.resources.shared_bytes <= found[0].target.chip.shared_bytes
    assert binary.resources.tensor_memory_columns <= 512
