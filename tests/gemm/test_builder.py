"""What the builder chooses and refuses. None of this needs a GPU."""

import pytest
import torch

import estoc
from estoc import arch
from estoc.ops import samples
from estoc.runtime import cache

HOPPER = arch.resolve("sm_90a")


def choice(m, n, k, layout="TNT", **options):
    a, b, out = samples.product((m, n, k), layout, (torch.bfloat16,) * 3, "meta")
    return estoc.explain(estoc.matmul, a, b, out=out, arch=HOPPER, **options).choice


def test_the_choice_suits_the_shape():
    assert choice(128, 128, 65536).partition.units >= 16
    assert choice(8192, 8192, 8192).config.tile[0] == 128
    assert choice(1, 8192, 8192).config.swap
    assert not choice(4096, 4096, 4096).copies
    assert [source.slot for source, _ in choice(4096, 50257, 768, "TTT").copies] == [1]


@pytest.mark.parametrize("decomposition", ["data_parallel", "split_k", "stream_k"])
def test_a_decomposition_that_is_asked_for_is_used(decomposition):
    chosen = choice(1000, 2100, 4096, decomposition=decomposition, tile=(128, 256, 64))
    assert chosen.partition.decomposition == decomposition


@pytest.mark.parametrize(("n", "k"), [(4096, 4096), (1024, 4096), (768, 3071)])
def test_one_weight_needs_at_most_twelve_kernels(n, k):
    sizes = {*range(1, 40), *range(40, 512, 13), *range(512, 8193, 127), 8192}
    chosen = [choice(m, n, k) for m in sizes]
    binaries = {cache.key(each.launch(HOPPER)) for each in chosen}
    assert len(binaries) + any(each.copies for each in chosen) <= 12


def test_stages_come_from_shared_memory_less_the_epilogue():
    assert choice(4096, 4096, 4096, tile=(128, 256, 64)).config.stages == 4
    assert choice(4096, 4096, 4096, tile=(128, 128, 64), schedule="cooperative").config.stages == 6


@pytest.mark.parametrize(
    ("target", "asked", "rule"),
    [
        ("sm_90a", {"tile": (96, 128, 64)}, "64 rows at a time"),
        ("sm_90a", {"tile": (128, 200, 64)}, "multiple of 32"),
        ("sm_90a", {"tile": (128, 128, 48)}, "tile K"),
        ("sm_90a", {"tile": (256, 256, 64)}, "registers"),
        ("sm_90a", {"tile": (128, 256, 64), "schedule": "pingpong"}, "registers"),
        ("sm_90a", {"tile": (128, 256, 64), "stages": 5}, "at most 4 stages"),
        ("sm_90a", {"stages": 1}, "at least 2 stages"),
        ("sm_90a", {"cluster": (4, 4)}, "at most 8 blocks"),
        ("sm_86", {"tile": (128, 128, 128), "stages": 4}, "99 KiB"),
        ("sm_80", {"tile": (128, 192, 64)}, "power of two"),
        ("sm_120a", {"schedule": "pingpong"}, "no pingpong"),
        ("sm_120a", {"backend": "hopper"}, "wgmma"),
    ],
    ids=str,
)
def test_an_impossible_request_names_its_rule_and_what_works(target, asked, rule):
    with pytest.raises(estoc.UnsupportedError, match=rule) as refusal:
        estoc.build(target, **asked)
    a = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    nearest = eval(f"dict({refusal.value.nearest})")
    config = estoc.explain(estoc.matmul, a, a.T, arch=target, **nearest).choice.config
    assert nearest.items() <= config.options().items()


def test_types_and_sizes_without_a_kernel_are_refused():
    with pytest.raises(estoc.UnsupportedError, match="float64"):
        estoc.build("sm_90a", a=torch.float64)
    with pytest.raises(estoc.UnsupportedError, match="at most 2147482624"):
        choice(2**31, 8, 8)


def test_explain_gives_the_choice_its_time_and_the_refusals():
    a = torch.empty(512, 512, dtype=torch.float16)
    report = str(estoc.explain(estoc.matmul, a, a, arch="sm_120"))
    assert "Chosen: portable" in report and "predicted time" in report
    assert "Not hopper: the Hopper kernels need wgmma" in report
    assert "PyTorch computes this" in str(estoc.explain(estoc.matmul, a, a))


@pytest.mark.compiles
def test_a_built_kernel_shows_its_code_and_runs(hopper):
    kernel = estoc.build("sm_90a", a="bf16", b="bf16", out="f32", tile=(128, 192, 64), cluster=(2, 1))
    assert (kernel.config.tile, kernel.config.cluster, kernel.config.stages) == ((128, 192, 64), (2, 1), 4)
    assert "wgmma.mma_async" in kernel.ptx and kernel.resources.threads == 384
    a, b = hopper.integers(300, 256), hopper.integers(200, 256).T
    assert torch.equal(kernel(a, b), a.float() @ b.float())
    with pytest.raises(ValueError, match="built for"):
        kernel(a.half(), b.half())


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("m", "n", "case"),
    [
        (4096, 1024, "plain"),
        (16, 4096, "plain"),
        (4096, 1024, "ragged with a bias"),
        (4096, 4096, "float32 out with C"),
    ],
)
def test_hopper_kernels_fit_and_do_not_spill(m, n, case):
    shape = (m, n + (case == "ragged with a bias"), 4096)
    types = (torch.bfloat16, torch.bfloat16, torch.float32 if "float32" in case else torch.bfloat16)
    a, b, out = samples.product(shape, "NTN" if "float32" in case else "TNT", types, "meta")
    c = {"plain": {"c": out, "beta": 0}, "ragged with a bias": {"c": out[0]}}.get(case, {"c": out})
    choices = estoc.explain(estoc.addmm, a=a, b=b, out=out, **c, arch=HOPPER).choices
    for chosen in {(each.config.tile, each.config.swap): each for each in choices}.values():
        binary = cache.binary_for(chosen.launch(HOPPER))
        # Triton 3.9's assembler parks an address or two on the stack, outside the mainloop.
        parked = 16 if arch.triton_version() > (3, 6) else 0
        assert binary.resources.spill_bytes <= parked, chosen.config
        assert binary.resources.shared_bytes <= HOPPER.chip.shared_bytes
        assert "serialized" not in binary.log


def test_integer_sums_that_could_overflow_unseen_are_refused():
    def explain(k, out_dtype):
        a = torch.empty(64, k, dtype=torch.int8, device="meta")
        return estoc.explain(estoc.matmul, a, a.T, out_dtype=out_dtype, arch="sm_90a")

    assert explain(2**17 - 1, torch.float32).choice and explain(2**17, torch.int32).choice
    with pytest.raises(estoc.UnsupportedError, match="past a K of 131071"):
        explain(2**17, torch.float32)
