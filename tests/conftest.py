"""One test body runs on every executor at hand: the GPU if there is one, and the simulator otherwise."""

import contextlib
import os

import pytest
import torch
from hypothesis import settings
from support import Site, has_gpu, poison_allocator

import estoc
from estoc import arch
from estoc.runtime import executor

settings.register_profile("estoc", derandomize=True, deadline=None, database=None)
settings.load_profile("estoc")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

SIMULATED_SMS = 6  # few, so that small products already take several waves


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not has_gpu():
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    if has_gpu():
        poison_allocator()


@contextlib.contextmanager
def visit(name, sms=SIMULATED_SMS):
    """Run on the GPU if it can run `name`'s code, from PTX if need be, and else in the simulator."""
    target = arch.resolve(name)
    major, minor = torch.cuda.get_device_capability() if has_gpu() else (0, 0)
    if target.runs_on(10 * major + minor):
        with executor.using("cuda", executor.gpu(torch.cuda.current_device(), target)):
            yield Site("cuda", target)
    else:
        with estoc.simulate(name, sms=sms):
            yield Site("cpu", target)


@pytest.fixture(params=["sm_90a", "sm_80+PTX"])
def site(request):
    """Each family of kernels in turn."""
    with visit(request.param) as place:
        yield place


@pytest.fixture
def as_if_long(monkeypatch):
    """Attention's small test problems get the kernels of large ones."""
    monkeypatch.setattr("estoc.fmha.multistage.shapes.SHORT", 0)
    monkeypatch.setattr("estoc.runtime.memo.plans", {})


@pytest.fixture
def hopper():
    with visit("sm_90a") as place:
        yield place
