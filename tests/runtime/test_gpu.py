"""The parameters that reach the CUDA driver, which is replaced here by one that only reads them."""

import contextlib
import ctypes
import importlib
import itertools
import sys
from types import SimpleNamespace

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import estoc
from estoc import arch
from estoc.runtime import executor, memory
from estoc.runtime.launch import Float, Int, Pointer, TensorMap, leaves

pytest.importorskip("cuda.bindings.driver")
BF16, MACHINE, COUNTERS = torch.bfloat16, arch.Machine.typical(arch.resolve("sm_90a")), 1 << 40


def read(launch, table):
    """Each run-time argument with the value that the kernel would see. A map's is its address."""
    cells, found = iter((ctypes.c_void_p * 1000).from_address(table)), []
    for _, leaf in leaves(launch.args):
        if isinstance(leaf, Pointer | TensorMap | Int | Float):
            kind = ctypes.c_float if isinstance(leaf, Float) else ctypes.c_int64
            found.append((leaf, kind.from_address(next(cells)).value))
        if isinstance(leaf, TensorMap):
            for size in (*leaf.shape, *leaf.strides):
                assert ctypes.c_int64.from_address(next(cells)).value == size
    return found


@pytest.fixture
def driver(monkeypatch):
    """Sends CPU tensors to a `Gpu`. Gives what each chain was asked to run, and what the driver saw of it."""
    monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda index: 7, raising=False)
    monkeypatch.delitem(sys.modules, "estoc.runtime.gpu", raising=False)
    monkeypatch.setattr(estoc.runtime, "gpu", None, raising=False)
    gpu, seen, calls = importlib.import_module("estoc.runtime.gpu"), [], []
    del sys.modules["estoc.runtime.gpu"]

    def launch_kernel(config, function, table, _):
        assert config.hStream == 7
        seen.append((config.launch, read(config.launch, table)))
        return (0,)

    def replace_address(encoded, address):
        ctypes.c_int64.from_address(encoded).value = address
        return (0,)

    def allocator(shape, strides, dtype, device):
        return lambda: torch.empty_strided(shape, strides, dtype=dtype)

    class Watched(gpu.Gpu):
        def __init__(self):
            self.index, self.context, self.machine, self._functions = 0, 1, MACHINE, {b"": None}
            self.pool = SimpleNamespace(for_stream=lambda stream: SimpleNamespace(address=COUNTERS))

        def chain(self, launches, slots):
            run = super().chain(launches, slots)

            def watched(tensors, floats):
                run(tensors, floats)
                assert [launch for launch, _ in seen] == list(launches)
                calls.append((slots, [each.data_ptr() for each in tensors], floats, seen[:]))
                seen.clear()

            return watched

    gpu.cu = SimpleNamespace(
        cuCtxGetCurrent=lambda: (0, 1),
        CUtensorMap=lambda _ptr: _ptr,
        cuTensorMapReplaceAddress=replace_address,
        cuLaunchKernelEx=launch_kernel,
    )
    gpu.setting_up, gpu._launch_config = (
        contextlib.nullcontext,
        lambda launch, _: SimpleNamespace(launch=launch),
    )
    gpu.cache = SimpleNamespace(binary_for=lambda launch: SimpleNamespace(cubin=b""))
    gpu.tensor_map = SimpleNamespace(BYTES=128, encode=lambda *_: None)
    monkeypatch.setattr(memory, "allocator", allocator)
    with executor.using("cpu", Watched()):
        yield calls


def ones(*shape, dtype=BF16):
    return torch.ones(shape, dtype=dtype, requires_grad=True)


CALLS = {
    "unaligned": lambda: estoc.addmm(
        ones(515), ones(700, 4099), ones(4099, 515), alpha=3, beta=0.5, splits=3
    ),
    "gated": lambda: estoc.linear(ones(64, 256), ones(512, 256), ones(512), activation="swiglu"),
    "float32": lambda: estoc.matmul(*(ones(512, 512, dtype=torch.float32) for _ in "ab")),
    "attention": lambda: estoc.attention(
        ones(1, 4, 4, 64), ones(1, 2000, 2, 64), ones(1, 2000, 2, 64), splits=4
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_parameter_holds_what_its_slot_does(driver, name):
    results = [CALLS[name]() for _ in range(2)]
    for result in results:
        result.backward(torch.ones_like(result))
    assert len(driver) >= 4
    for slots, addresses, floats, launches in driver:
        known = dict(zip(slots.given, addresses, strict=False)) | {slots.counters: COUNTERS}
        sizes = {slot: size * dtype.itemsize for slot, (size, dtype) in slots.temporaries.items() if size}
        for leaf, value in (pair for _, pairs in launches for pair in pairs):
            if isinstance(leaf, Int | Float):
                assert value == pytest.approx(leaf.value if isinstance(leaf, Int) else floats[leaf.slot])
            elif leaf.slot in sizes:
                assert value == known.setdefault(leaf.slot, value) and value % 16 == 0
            else:
                assert value == known.get(leaf.slot, known[slots.spare])
        spans = sorted((known[slot], known[slot] + size) for slot, size in sizes.items() if slot in known)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(spans))


def test_a_null_address_and_make_fx_are_refused(driver):
    x = ones(16, 16).detach()
    with pytest.raises(estoc.UnsupportedError, match="no memory"):
        estoc.linear(x, torch._efficientzerotensor((32, 16), dtype=BF16)[16:])
    with pytest.raises(estoc.UnsupportedError, match="make_fx"):
        make_fx(lambda x: estoc.linear(x, x))(x)
    assert not driver
