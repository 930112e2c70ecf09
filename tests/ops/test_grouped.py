"""`grouped_linear`, on every executor at hand."""

import itertools
import random

import pytest
import torch
import triton
import triton.language as tl
from formulas import FORMULAS, assert_rounded
from support import Site, assert_exact

import estoc
from estoc import arch
from estoc.bench import grouped as suites
from estoc.errors import ArgumentError
from estoc.formats import catalog
from estoc.ops import call, gradients

RAGGED = (162, 0, 2577, 446, 0, 83)
SMALL = (5, 0, 140, 1, 0, 67)


def ends(sizes, device="cpu", dtype=torch.int32):
    return torch.tensor(list(itertools.accumulate(sizes)), dtype=dtype, device=device)


def dense(operand):
    return operand.dequantize(torch.float64) if isinstance(operand, estoc.Quantized) else operand.double()


def reference(x, weight, sizes, bias=None):
    x, weight, spare = dense(x), dense(weight), x.shape[0] - sum(sizes)
    *groups, _ = x.split([*sizes, spare])
    parts = [rows @ weight[e].T + (0 if bias is None else bias[e].double()) for e, rows in enumerate(groups)]
    return torch.cat([*parts, x.new_zeros(spare, weight.shape[1])])


def layer(site, sizes, n, k, spare=9, dtype=torch.bfloat16):
    shapes = (sum(sizes) + spare, k), (len(sizes), n, k), (len(sizes), n)
    return [site.integers(*shape, dtype=dtype) for shape in shapes]


def with_gradients(function, inputs, grad):
    leaves = [each.detach().requires_grad_() for each in inputs]
    result = function(*leaves)
    return result, *torch.autograd.grad(result, leaves, grad.to(result.dtype))


def assert_layer(function, inputs, sizes, grad):
    found = with_gradients(function, inputs, grad)
    wide = [each.double() for each in inputs]
    for ours, expected in zip(
        found, with_gradients(lambda x, w, b: reference(x, w, sizes, b), wide, grad), strict=True
    ):
        assert_exact(ours, expected)
    return found


def test_ragged_and_empty_groups_with_spare_rows(site):
    inputs, offsets = layer(site, RAGGED, 64, 64, spare=200), ends(RAGGED, site.device)
    grad = site.integers(len(inputs[0]), 64)
    out, grad_x, grad_weight, grad_bias = assert_layer(
        lambda x, w, b: estoc.grouped_linear(x, w, offsets, b), inputs, RAGGED, grad
    )
    assert not out[-200:].any() and not grad_x[-200:].any()
    assert not grad_weight[[1, 4]].any() and not grad_bias[[1, 4]].any()


def test_nan_stays_in_its_own_group(site):
    (x, weight, bias), offsets = layer(site, RAGGED, 64, 64), ends(RAGGED, site.device)
    grad = site.integers(len(x), 64)
    for tensor in (x, grad):
        tensor[162 : 162 + 2577] = tensor[-9:] = torch.nan
    weight[[1, 4]] = bias[[1, 4]] = torch.nan
    found = assert_layer(
        lambda x, w, b: estoc.grouped_linear(x, w, offsets, b), (x, weight, bias), RAGGED, grad
    )
    assert found[2].isnan().flatten(1).any(1).tolist() == [False, False, True, False, False, False]


@pytest.mark.parametrize(
    "options",
    [
        {"tile": (128, 128, 64), "schedule": "pingpong", "cluster": (1, 2)},
        {"tile": (128, 192, 64), "cluster": (2, 1)},
        {"tile": (128, 96, 64), "swap": True, "cluster": (2, 2)},
        {"tile": (64, 16, 256), "swap": True},
    ],
    ids=str,
)
def test_hopper_tiles_and_clusters(hopper, options):
    x, weight, bias = layer(hopper, SMALL, 264, 136)
    result = estoc.grouped_linear(x, weight, ends(SMALL, hopper.device), bias, **options)
    assert_exact(result, reference(x, weight, SMALL, bias))


@pytest.mark.parametrize("options", [{}, {"splits": 2}, {"decomposition": "stream_k"}], ids=str)
def test_the_device_splits_a_thin_last_wave(site, options):
    x, weight, bias = layer(site, (20,) * 7, 64, 4096, spare=0)
    options = {"tile": (64, 64, 128), **options}
    for sizes in ((0, 0, 9, 0, 0, 0, 0), (0, 70, 0, 0, 0, 0, 0), (0, 70, 0, 3, 0, 1, 0), (20,) * 7, (0,) * 7):
        arguments = x, weight, ends(sizes, site.device), bias
        assert_exact(estoc.grouped_linear(*arguments, **options), reference(x, weight, sizes, bias))
    assert estoc.explain(estoc.grouped_linear, *arguments, **options).choice.partition.units


@pytest.mark.parametrize("experts", [1, 33, 515])
def test_many_experts_and_few_rows(site, experts):
    sizes = torch.randint(experts, (70,)).bincount(minlength=experts).tolist()
    x, weight, bias = layer(site, sizes, 16, 16)
    options = {"tile": (64, 16, 256), "swap": True} if site.target.has("wgmma") else {"tile": (16, 64, 128)}
    result = estoc.grouped_linear(x, weight, ends(sizes, site.device), bias, **options)
    assert_exact(result, reference(x, weight, sizes, bias))


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_wrong_offsets_are_clamped(site, dtype):
    x, weight, bias = layer(site, (10, 10, 10, 10, 10), 16, 16, spare=0)
    largest = torch.iinfo(dtype).max
    for given, sizes in [
        ((-largest, 20, 7, largest - 6, 30), (0, 20, 0, 30, 0)),
        ((40, 30, 20, 10, 0), (40, 0, 0, 0, 0)),
        ((-1, -1, -1, -1, -1), (0, 0, 0, 0, 0)),
    ]:
        offsets = torch.tensor(given, dtype=dtype, device=site.device)
        assert_exact(estoc.grouped_linear(x, weight, offsets, bias), reference(x, weight, sizes, bias))


def test_unaligned_sizes(hopper):
    inputs, offsets = layer(hopper, SMALL, 21, 13), ends(SMALL, hopper.device)
    grad = hopper.integers(21, len(inputs[0])).T
    assert_layer(lambda x, w, b: estoc.grouped_linear(x, w, offsets, b), inputs, SMALL, grad)


@pytest.mark.parametrize(
    ("sizes", "n", "k"), [((0, 0), 8, 8), ((0, 1), 8, 8), ((2, 1), 0, 8), ((2, 1), 8, 0), (SMALL, 1, 1)]
)
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_least_sizes(target, sizes, n, k):
    """Simulated even beside a GPU, since each would build kernels of its own."""
    with estoc.simulate(target):
        site, offsets = Site("cpu", arch.resolve(target)), ends(sizes)
        inputs, grad = layer(site, sizes, n, k, spare=0), site.integers(sum(sizes), n)
        assert_layer(lambda x, w, b: estoc.grouped_linear(x, w, offsets, b), inputs, sizes, grad)


def test_float32(hopper):
    inputs, offsets = layer(hopper, SMALL, 24, 24, dtype=torch.float32), ends(SMALL, hopper.device)
    grad = hopper.integers(len(inputs[0]), 24)
    assert_layer(lambda x, w, b: estoc.grouped_linear(x, w, offsets, b), inputs, SMALL, grad)


def quantised(site, format, *shape):
    """Each matrix of a batch has scales of its own. All values, and so all sums, stay exact."""
    format = catalog.find(format)
    data = format.element.pack(format.element.encode(torch.randint(-4, 5, shape).float()))
    scales = (2.0 ** torch.randint(-1, 2, format.scale_shape(shape))).to(format.scale_dtype)
    factors = (
        (2.0 ** -torch.arange(shape[0]))[:, None].expand(shape[:-1]) if format.has_global_scale else None
    )
    return estoc.Quantized(format, torch.Size(shape), data, scales, factors).to(site.device)


@pytest.mark.parametrize(
    ("format", "sizes", "k"),
    [
        ("mxfp4", (3, 0, 9, 1), 2880),
        ("nvfp4", SMALL, 256),
        ("fp8_row", SMALL, 256),
        ("fp8_block", SMALL, 256),
    ],
)
def test_quantised_weights(site, format, sizes, k):
    x, _, bias = layer(site, sizes, 136, k)
    weight = quantised(site, format, len(sizes), 136, k)
    result = estoc.grouped_linear(x, weight, ends(sizes, site.device), bias)
    assert_exact(result, reference(x, weight, sizes, bias))


@pytest.mark.parametrize("formats", [("fp8_row", "fp8_row"), ("fp8_group", "fp8_block")], ids="*".join)
@pytest.mark.parametrize("swap", [False, True])
def test_both_operands_in_fp8(hopper, formats, swap):
    x, weight = quantised(hopper, formats[0], 220, 256), quantised(hopper, formats[1], 6, 136, 256)
    result = estoc.grouped_linear(x, weight, ends(SMALL, hopper.device), swap=swap)
    assert_exact(result, reference(x, weight, SMALL))


@pytest.mark.parametrize("slab_bytes", [1, gradients.SLAB_BYTES])
def test_gradient_through_a_quantised_weight(hopper, monkeypatch, slab_bytes):
    monkeypatch.setattr(gradients, "SLAB_BYTES", slab_bytes)
    x, _, bias = layer(hopper, SMALL, 136, 256)
    weight, offsets = quantised(hopper, "fp8_block", 6, 136, 256), ends(SMALL, hopper.device)
    grad = hopper.integers(len(x), 136)
    _, found = with_gradients(lambda x: estoc.grouped_linear(x, weight, offsets, bias), [x], grad)
    assert_exact(found, reference(grad, dense(weight).mT, SMALL))


@pytest.mark.parametrize(
    ("activation", "interleaved", "format", "sizes"),
    [
        ("swiglu", False, None, SMALL),
        ("swiglu", False, "nvfp4", (3, 0, 9, 1)),
        ("swiglu_clamped", True, "mxfp4", (3, 0, 9, 1)),
    ],
)
def test_gates_are_fused(site, activation, interleaved, format, sizes):
    x, weight, bias = layer(site, sizes, 144, 256)
    weight = quantised(site, format, *weight.shape) if format else weight
    arguments = x / 64, weight, ends(sizes, site.device), bias
    keywords = {"activation": activation, "interleaved": interleaved}
    assert not estoc.explain(estoc.grouped_linear, *arguments, **keywords).then
    wanted = FORMULAS[activation](reference(x / 64, weight, sizes, bias), interleaved)
    assert_rounded(estoc.grouped_linear(*arguments, **keywords), wanted)


def test_a_gate_that_cannot_be_fused_goes_in_slabs(hopper, monkeypatch):
    monkeypatch.setattr(call, "SUMS_BYTES", 4 * 24 * 111)
    x, weight, bias = layer(hopper, SMALL, 24, 16)
    arguments = x / 8, weight, ends(SMALL, hopper.device), bias
    assert "second launch" in estoc.explain(estoc.grouped_linear, *arguments, activation="geglu").then
    wanted = FORMULAS["geglu"](reference(x / 8, weight, SMALL, bias), False)
    assert_rounded(estoc.grouped_linear(*arguments, activation="geglu"), wanted)


@triton.jit
def at_least_one(sums):
    return tl.maximum(sums, 1.0)


def test_spare_rows_are_zero_whatever_the_activation(hopper):
    (x, weight, _), offsets = layer(hopper, SMALL, 16, 16), ends(SMALL, hopper.device)
    wanted = reference(x, weight, SMALL).clamp(min=1)
    wanted[-9:] = 0
    assert_exact(estoc.grouped_linear(x, weight, offsets, activation=at_least_one), wanted)
    with pytest.raises(estoc.UnsupportedError, match="no gradient"):
        estoc.grouped_linear(x.requires_grad_(), weight, offsets, activation=at_least_one)


def test_pytorch_computes_on_the_cpu_with_two_derivatives():
    sizes = (2, 0, 3)
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((7, 3), (3, 2, 3), (3, 2))
    ]

    def function(x, weight, bias):
        return estoc.grouped_linear(x, weight, ends(sizes), bias, activation="swiglu")

    wanted = FORMULAS["swiglu"](reference(*inputs[:2], sizes, inputs[2]), False)
    torch.testing.assert_close(function(*inputs), wanted)
    torch.testing.assert_close(function(*(each.detach() for each in inputs)), wanted)
    assert torch.autograd.gradcheck(function, inputs) and torch.autograd.gradgradcheck(function, inputs)


def test_quantised_operands_on_the_cpu():
    x, weight = (
        estoc.quantize(torch.randn(213, 64), "fp8_row"),
        estoc.quantize(torch.randn(6, 8, 64), "nvfp4"),
    )
    result = estoc.grouped_linear(x, weight, ends(SMALL), out_dtype=torch.float32)
    torch.testing.assert_close(result, reference(x, weight, SMALL).float())


def test_autocast():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((213, 8), (6, 4, 8), (6, 4)))
    with torch.autocast("cpu", torch.bfloat16):
        result = estoc.grouped_linear(x, weight, ends(SMALL), bias)
        result.sum().backward()
    assert_exact(result, estoc.grouped_linear(x.bfloat16(), weight.bfloat16(), ends(SMALL), bias.bfloat16()))
    assert (result.dtype, weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize("format", [None, "mxfp4"])
def test_compiles_once_for_any_rows_and_offsets(format):
    weight, bias = torch.randn(3, 8, 32), torch.randn(3, 8, requires_grad=True)
    weight = estoc.quantize(weight, format) if format else weight.requires_grad_()
    compiled = torch.compile(estoc.grouped_linear, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.compiler.reset()
    for stance, sizes in (("default", (5, 0, 7)), ("fail_on_recompile", (0, 20, 1))):
        x = torch.randn(sum(sizes) + 2, 32, requires_grad=True)
        leaves = (x, bias) if format else (x, bias, weight)
        with torch.compiler.set_stance(stance):
            results = [
                function(x, weight, ends(sizes), bias) for function in (compiled, estoc.grouped_linear)
            ]
        found, expected = ((each, *torch.autograd.grad(each.square().sum(), leaves)) for each in results)
        torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("training", [False, True])
def test_compiles_with_an_activation(training):
    x, weight = torch.randn(9, 32), torch.randn(3, 8, 32, requires_grad=training)

    def function(x, weight, offsets):
        return estoc.grouped_linear(x, weight, offsets, activation="swiglu", interleaved=True)

    found = torch.compile(function, fullgraph=True, backend="aot_eager")(x, weight, ends((5, 0, 3)))
    torch.testing.assert_close(
        found.double(), FORMULAS["swiglu"](reference(x, weight, (5, 0, 3)), True), rtol=1e-5, atol=1e-4
    )


def test_opcheck():
    x, weight, bias = (torch.randn(shape, requires_grad=True) for shape in ((9, 32), (3, 8, 32), (3, 8)))
    estoc.grouped_linear(x, weight, offsets := ends((5, 0, 3)))
    recipe = repr((("x", "weight", "bias"), True, False, "", "", {}))
    arguments = ([x], [weight], [bias], offsets, [0, 0], None, recipe)
    torch.library.opcheck(torch.ops.estoc.grouped_product, arguments)
    parts = list(estoc.quantize(weight.detach(), "fp8_row").parts.values())
    arguments = (torch.randn(9, 8), parts, 32, offsets, repr(("fp8_row e4m3", {})))
    torch.library.opcheck(torch.ops.estoc.through_experts, arguments)


@pytest.mark.gpu
def test_a_graph_follows_new_offsets():
    x, weight = (torch.randint(-4, 5, shape).cuda().bfloat16() for shape in ((220, 136), (6, 264, 136)))
    offsets, graph = ends(SMALL, "cuda"), torch.cuda.CUDAGraph()
    estoc.grouped_linear(x, weight, offsets)
    with torch.cuda.graph(graph):
        result = estoc.grouped_linear(x, weight, offsets)
    for sizes in (SMALL, (0, 220, 0, 0, 0, 0), (1, 1, 0, 0, 2, 0)):
        offsets.copy_(ends(sizes))
        graph.replay()
        assert_exact(result, reference(x, weight, sizes))


def meta(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def test_explain_fits_the_tile_to_the_rows_of_an_expert():
    def explained(rows, experts, arch="sm_90a"):
        inputs = meta(rows, 2048), meta(experts, 4096, 2048), meta(experts, dtype=torch.int32)
        return estoc.explain(estoc.grouped_linear, *inputs, arch=arch)

    few, many = (each.choice.config for each in (explained(1024, 256), explained(1024, 2)))
    assert few.tile[few.swap] <= 32 and many.tile[many.swap] >= 128
    report = str(explained(1024, 8, "sm_100a"))
    assert "8 groups along M of 1024x4096x2048" in report and "blackwell kernels do not take groups" in report


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"offsets": torch.tensor([3, 2])}, ArgumentError, r"offsets\[1\] is 2 after 3"),
        ({"offsets": torch.tensor([3, 5])}, ArgumentError, r"4 rows, but offsets\[1\] is 5"),
        ({"offsets": torch.tensor([0, 1, 2])}, ArgumentError, "one for each of 2 experts"),
        ({"offsets": torch.tensor([1.0, 2])}, ArgumentError, "int32 or int64"),
        ({"offsets": meta(2, dtype=torch.int32)}, ArgumentError, "offsets is on meta"),
        ({"offsets": [1, 2]}, TypeError, "offsets must be a torch.Tensor"),
        ({"weight": torch.ones(3, 8)}, ArgumentError, r"\[experts, N, K\]"),
        ({"weight": torch.ones(2, 3, 7)}, ArgumentError, "K is 8 in x and 7 in weight"),
        ({"weight": torch.ones(2, 3, 8).half()}, ArgumentError, "weight is torch.float16"),
        (
            {"weight": torch.ones(0, 3, 8), "offsets": torch.ones(0).int()},
            ArgumentError,
            "at least one expert",
        ),
        ({"x": torch.ones(1, 4, 8)}, ArgumentError, r"\[rows, K\]"),
        ({"x": estoc.quantize(torch.ones(4, 8), "fp8_block")}, estoc.UnsupportedError, "fp8_group"),
        ({"bias": torch.ones(3)}, ArgumentError, r"bias must have shape \(2, 3\)"),
        ({"activation": "swiglu"}, ArgumentError, "weight has 3 rows"),
        (
            {"activation": "swiglu", "x": torch.ones(4, 8, requires_grad=True)},
            ArgumentError,
            "weight has 3 rows",
        ),
        ({"precision": "tf32"}, estoc.UnsupportedError, "FMA"),
    ],
)
def test_errors_name_the_cause(change, error, words):
    arguments = {"x": torch.ones(4, 8), "weight": torch.ones(2, 3, 8), "offsets": torch.tensor([1, 4])}
    with pytest.raises(error, match=words):
        estoc.grouped_linear(**arguments | change)


def test_the_benchmark_checks_each_group():
    case = suites.case(suites.Layer(3, 2, 9, 16, 64, "mxfp4"), random.Random(0), "cpu")
    ours, peer = (prepare(*case.make_inputs()) for prepare in case.rivals.values())
    for entry in (ours, peer):
        output = entry.call(*entry.arguments)
        assert entry.is_right(output)
        output[-1, -1] += 1
        assert not entry.is_right(output)
