"""Kernel source means in the simulator what it means to Triton."""

from typing import Any, NamedTuple

import pytest
import torch
import triton
import triton.language as tl
from sim.running import launch, run
from triton.experimental.gluon import language as gl
from triton.runtime.jit import JITFunction

from estoc.device import ptx
from estoc.runtime import executor
from estoc.runtime.launch import Int
from estoc.sim import SimulationError, simulate
from estoc.sim.translate import has_model

SEVEN = tl.constexpr(7)


@pytest.fixture(params=["simulator", pytest.param("gpu", marks=pytest.mark.gpu)])
def on(request):
    """Runs a kernel and updates its CPU tensors. The GPU vouches for what these tests expect."""
    if request.param == "simulator":
        return run

    def on_gpu(kernel, *args):
        moved = [arg.cuda() if isinstance(arg, torch.Tensor) else arg for arg in args]
        launch(executor.for_device(torch.device("cuda")), kernel, *moved)
        for arg, result in zip(args, moved, strict=True):
            if isinstance(arg, torch.Tensor):
                arg.copy_(result)

    return on_gpu


@triton.jit
def integers(out, a, b, big):
    tl.store(out, a // b)
    tl.store(out + 1, a % b)
    tl.store(out + 2, big * 4)
    tl.store(out + 3, big.to(tl.int64) * 4)
    tl.store(out + 4, a.to(tl.uint32) >> 28)
    tl.store(out + 5, a >> 1)
    variable = -7
    constant: tl.constexpr = -7
    tl.store(out + 6, variable // 2)
    tl.store(out + 7, constant // 2)
    lanes = tl.arange(0, 4)
    tl.store(out + 8 + lanes, (a + lanes) // b)
    tl.store(out + 12 + lanes, (a + lanes) % b)
    tl.store(out + 16, (a < b) + a + ~(a < b))
    tl.store(out + 17 + lanes, a // (lanes + 1))


def test_integers_wrap_and_truncate(on):
    out = torch.zeros(21, dtype=torch.int64)
    on(integers, out, -7, 2, 3 << 28)
    assert out[:8].tolist() == [-3, -1, -(1 << 30), 3 << 30, 15, -4, -3, -4]
    assert out[8:].tolist() == [-3, -3, -2, -2, -1, 0, -1, 0, -6, -7, -3, -2, -1]


@triton.jit
def narrow(source, out, widened):
    lanes = tl.arange(0, 1024)
    values = tl.load(source + lanes).to(out.dtype.element_ty)
    tl.store(out + lanes, values)
    tl.store(widened + lanes, values.to(tl.float32))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_narrow_floats_round_to_nearest_even(on, dtype):
    if dtype.itemsize == 1 and on is not run and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("no fp8 conversions")
    info = torch.finfo(dtype)
    spread = torch.randn(1024, generator=torch.Generator().manual_seed(0)) * torch.logspace(-9, 6, 1024)
    spread[:4] = torch.tensor([1 + info.eps / 2, 1 + 3 * info.eps / 2, -0.0, float("inf")])
    out, widened = torch.zeros(1024, dtype=dtype), torch.zeros(1024)
    on(narrow, spread, out, widened)
    expected = (spread.clamp(-info.max, info.max) if dtype.itemsize == 1 else spread).to(dtype)
    assert torch.equal(out.view(torch.uint8), expected.view(torch.uint8))
    assert torch.equal(widened, expected.float())
    assert widened[:2].tolist() == [1, 1 + 2 * info.eps]


@triton.jit
def floats(out, halves, x, huge):
    half = tl.load(halves)
    tl.store(out, half + 1)
    tl.store(out + 1, half.to(tl.float32) + 1)
    tl.store(out + 2, tl.fma(x, x, -1.0))
    tl.store(out + 3, x * x - 1.0)
    tl.store(out + 4, (-x).to(tl.int32))
    tl.store(out + 5, tl.maximum(huge * huge - huge * huge, x))


def test_each_float_operation_rounds_once(on):
    out, x = torch.zeros(6), 1 + 2**-12
    on(floats, out, torch.tensor([256], dtype=torch.bfloat16), x, 1e30)
    assert out.tolist() == [256, 257, 2**-11 + 2**-24, 2**-11, -1, x]


@triton.jit
def product(a, b, out, precision: tl.constexpr):
    square = tl.arange(0, 16)[:, None] * 16 + tl.arange(0, 16)[None, :]
    tl.store(out + square, tl.dot(tl.load(a + square), tl.load(b + square), input_precision=precision))


@pytest.mark.parametrize(("precision", "expected"), [("ieee", 1 + 2**-12), ("tf32", 1)])
def test_dot_keeps_the_precision_asked_for(on, precision, expected):
    out = torch.zeros(16, 16)
    on(product, torch.full((16, 16), 1 + 2**-12), torch.eye(16), out, precision)
    assert (out == expected).all()


@triton.jit
def softmax(source, out, cols):
    rows, lanes = tl.arange(0, 8)[:, None], tl.arange(0, 32)[None, :]
    x = tl.load(source + rows * cols + lanes, lanes < cols, float("-inf"))
    weights = tl.exp2((x - tl.max(x, 1)[:, None]) * 1.4426950408889634)
    tl.store(out + rows * cols + lanes, weights / weights.sum(1, keep_dims=True), lanes < cols)


def test_reductions_and_masks(on):
    source, out = torch.randn(8, 20), torch.zeros(8, 20)
    on(softmax, source, out, 20)
    torch.testing.assert_close(out, source.softmax(1))


class Pair(NamedTuple):
    value: Any
    times: Any


@triton.constexpr_function
def double(n):
    return 2 * n


@triton.jit
def bump(counter, by=1):
    return tl.atomic_add(counter, by)


@triton.jit
def structure(out, pair):
    items = ()
    for index in tl.static_range(double(pair.times)):
        items += (pair.value + index,)
    tickets = [bump(out, item) for item in items]
    made = Pair(tickets[3], SEVEN)
    tl.store(out + 1, made.value * made.times)
    if pair.value < 0 and bump(out + 2) == 0:  # a run-time `and` evaluates both sides
        tl.store(out + 3, 1)
    if pair.times == 0 and bump(out + 4) == 0:
        tl.store(out + 5, 1)


def test_tuples_helpers_and_constants(on):
    out = torch.zeros(6, dtype=torch.int32)
    on(structure, out, Pair(Int(10), 2))
    assert out.tolist() == [46, 33 * 7, 1, 0, 0, 0]


@triton.jit
def histogram(out):
    tl.atomic_add(out + tl.arange(0, 64) % 4, 1.0, tl.arange(0, 64) < 62, sem="relaxed")


def test_a_tile_of_atomics_may_repeat_addresses(on):
    out = torch.zeros(4)
    on(histogram, out)
    assert out.tolist() == [16, 16, 15, 15]


@triton.jit
def unknown(out):
    tl.store(out + tl.arange(0, 4), tl.histogram(tl.arange(0, 4), 4))


def test_an_operation_without_a_model_is_an_error():
    with pytest.raises(SimulationError, match=r"unsupported: \S+histogram has no model[\s\S]*tl.store\(out"):
        run(unknown, torch.zeros(4))


def test_every_ptx_wrapper_has_a_model():
    public = {name: value for name, value in vars(ptx).items() if not name.startswith("_")}
    wrappers = {name: value for name, value in public.items() if isinstance(value, JITFunction)}
    assert wrappers
    assert [name for name, wrapper in wrappers.items() if not has_model(wrapper)] == []


@pytest.mark.compiles
def test_gluon_has_every_model_that_triton_has():
    """Which operations Gluon defines for itself depends on the Triton version."""
    names = [name for name in dir(gl) if callable(getattr(tl, name, None)) and has_model(getattr(tl, name))]
    assert [name for name in names if not has_model(getattr(gl, name))] == []


@pytest.mark.compiles
def test_compiling_works_inside_and_after_a_simulation():
    from estoc.runtime.compiler import compile_launch
    from estoc.runtime.launch import Launch, Pointer

    namespaces = (vars(tl), vars(tl.tensor), vars(tl.core), globals())
    before = [dict(namespace) for namespace in namespaces]
    with simulate("sm_80") as simulator:
        launch(simulator, histogram, torch.zeros(4))
        plan = Launch(histogram, (Pointer(0, torch.float32),), simulator.machine.target, 1)
        assert compile_launch(plan).cubin
    assert executor.for_device(torch.device("cpu")) is None
    for namespace, old in zip(namespaces, before, strict=True):
        assert all(namespace[name] is value for name, value in old.items())
