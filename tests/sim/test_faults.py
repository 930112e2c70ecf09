"""Faults planted in the real GEMM kernels. Each must be caught under every seed."""

import pytest
import torch
import triton.language as tl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

import estoc
from estoc.device import channel, ptx, team
from estoc.sim import SimulationError, simulate
from estoc.sim.translate import resolve

HOPPER = {"backend": "hopper", "tile": (128, 128, 64), "schedule": "cooperative"}  # two consumers to a stage


def multiply(seed, **options):
    """Few blocks and a long K, so that the ring wraps and blocks take several tiles."""
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(-2, 3, (384, 1536), generator=generator).bfloat16()
    b = torch.randint(-2, 3, (1536, 512), generator=generator).bfloat16()
    with simulate("sm_90a", sms=5, seed=seed):
        out = estoc.matmul(a, b, **{"decomposition": "data_parallel"} | options)
    assert torch.equal(out, (a.float() @ b.float()).bfloat16())


def plant(monkeypatch, module, name, fault):
    """Kernels' calls of `module.name` go to `fault`, with the real operation as its first argument."""
    real = resolve(getattr(module, name))
    monkeypatch.setattr(module, name, lambda *args, **kwargs: fault(real, *args, **kwargs))


def leave_out(real, *args, **kwargs):
    pass


def other_phase(real, barrier, phase, *args, **kwargs):
    return real(barrier, phase ^ 1, *args, **kwargs)


def miscount(by):
    return lambda real, stages, consumers, *args: real(stages, consumers + by, *args)


def scale_bytes(factor):
    return lambda real, barrier, size, *args: real(barrier, int(int(size) * factor), *args)


def one_more_outstanding(real, outstanding, *args, **kwargs):
    return real(outstanding + 1, *args, **kwargs)


def relaxed(real, *args, **kwargs):
    return real(*args, **kwargs | {"sem": "relaxed"})


COLLISION = ("in flight", "overwritten")

FAULTS = {
    "missing wait": (channel, "wait", leave_out, (*COLLISION, "barrier")),
    "wrong phase": (mbarrier, "wait", other_phase, (*COLLISION, "deadlock")),
    "arrival count too high": (team, "allocate", miscount(+1), ("deadlock",)),
    "arrival count too low": (team, "allocate", miscount(-1), (*COLLISION, "deadlock")),
    "release before the MMA ends": (hopper, "warpgroup_mma_wait", one_more_outstanding, COLLISION),
    "too many bytes": (ptx, "expect", scale_bytes(2), ("deadlock",)),
    "too few bytes": (ptx, "expect", scale_bytes(0.5), (*COLLISION, "barrier")),
    "missing fence": (hopper, "fence_async_shared", leave_out, ("missing fence",)),
    "missing store wait": (tma, "store_wait", leave_out, COLLISION),
    "missing wait for the previous kernel": (ptx, "wait_for_previous_kernel", leave_out, ("early access",)),
}


@pytest.mark.parametrize("decomposition", ["data_parallel", "split_k"])
def test_the_kernel_passes_without_a_fault(decomposition):
    multiply(0, decomposition=decomposition, **HOPPER)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_in_the_hopper_kernel_is_caught(monkeypatch, fault, seed):
    module, name, change, kinds = FAULTS[fault]
    plant(monkeypatch, module, name, change)
    with pytest.raises(SimulationError, match=r"gemm/\S+\.py:\d+: \w") as caught:
        multiply(seed, **HOPPER)
    assert caught.value.kind in kinds


@pytest.mark.parametrize("seed", range(3))
def test_an_early_release_is_caught(monkeypatch, seed):
    def release_this_stage(release, blocks, ring, step, pred=None):
        if pred is not None:  # in the loop, which hands back the stage before
            yield from release(blocks, ring, step + 1)

    plant(monkeypatch, team, "release", release_this_stage)
    with pytest.raises(SimulationError, match=r"^(in flight|overwritten): [\s\S]*wgmma\.issue\("):
        multiply(seed, **HOPPER)


@pytest.mark.parametrize("backend", ["hopper", "portable"])
@pytest.mark.parametrize(("name", "fault"), [("debug_barrier", leave_out), ("atomic_add", relaxed)])
def test_a_fault_in_the_fixup_is_caught(monkeypatch, name, fault, backend):
    plant(monkeypatch, tl, name, fault)
    with pytest.raises(SimulationError, match=r"^race: [\s\S]*fixup\.py:\d+"):
        multiply(0, backend=backend, decomposition="split_k", splits=3)


@pytest.mark.parametrize(("name", "kinds"), [("join", ("barrier",)), ("leave", ("in flight",))])
def test_a_fault_between_the_blocks_of_a_team_is_caught(monkeypatch, name, kinds):
    multiply(0, cluster=(2, 2), **HOPPER)
    plant(monkeypatch, team, name, leave_out)
    with pytest.raises(SimulationError) as caught:
        multiply(0, cluster=(2, 2), **HOPPER)
    assert caught.value.kind in kinds
