"""`linear` with activations and scales, as PyTorch's tools see it."""

import io
import runpy

import pytest
import torch
import triton
import triton.language as tl
from formulas import FORMULAS, assert_rounded, expected
from support import Site
from torch.utils.checkpoint import checkpoint
from triton.language.extra import libdevice

import estoc
from estoc import arch
from estoc.errors import ArgumentError
from estoc.runtime import cache

BF16 = torch.bfloat16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@triton.jit
def capped(sums, cap):
    return cap * libdevice.tanh(sums / cap)


@triton.jit
def squared(sums):
    return tl.clamp(sums, 0.0, 100.0) * sums


@triton.jit
def centred(sums):
    return sums - tl.sum(sums, 1)[:, None]


@triton.jit
def padded(sums):
    return sums + tl.zeros_like(sums)


@triton.jit
def silent(sums):
    sums * 2


@triton.jit
def misspelt(sums):
    return sums * nowhere  # noqa: F821


@pytest.fixture
def simulated():
    """For what the host decides, which is not worth a kernel's compilation."""
    with estoc.simulate("sm_90a", sms=6):
        yield Site("cpu", arch.resolve("sm_90a"))


def normal(*shape, dtype=BF16, device="cpu"):
    return torch.randn(shape, dtype=dtype, device=device)


def everything(name, dtype, device="cpu"):
    shapes = {"x": (2, 5, 16), "weight": (12, 16), "bias": (12,), "row_scale": (2, 5), "column_scale": (12,)}
    shapes["residual"] = (5, 6 if name and "glu" in name else 12)
    return {key: normal(*shape, dtype=dtype, device=device) for key, shape in shapes.items()}


@pytest.mark.parametrize("name", [None, *FORMULAS])
def test_the_order_of_terms_on_the_cpu(name):
    given = everything(name, BF16)
    for interleaved in {False, bool(name and "glu" in name)}:
        manner = {"activation": name, "interleaved": interleaved}
        assert_rounded(estoc.linear(**given, **manner), expected(**given, **manner))


@pytest.mark.parametrize(("m", "n", "k"), [(0, 16, 8), (3, 0, 8), (3, 16, 0), (1, 2, 8)])
def test_empty_and_tiny_products(simulated, m, n, k):
    x, weight, bias = simulated.integers(m, k), simulated.integers(n, k), simulated.integers(n)
    result = estoc.linear(x, weight, bias, activation="swiglu")
    assert result.shape == (m, n // 2)
    if result.numel():
        assert_rounded(result, expected(x, weight, bias, activation="swiglu"))


@pytest.mark.parametrize("name", ["silu", "swiglu"])
def test_batches_that_do_not_merge_and_vectors(simulated, name):
    x, weight = simulated.integers(3, 2, 4, 5, 16).permute(2, 1, 0, 3, 4) / 8, simulated.integers(32, 16)
    for each in (x, x[0, 0, 0, 0]):
        given = {
            "activation": name,
            "row_scale": simulated.normal(*each.shape[:-1]) if each.dim() > 1 else None,
        }
        given = {key: value for key, value in given.items() if value is not None}
        assert_rounded(estoc.linear(each, weight, **given), expected(each, weight, **given))


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        ({"activation": "swish"}, ArgumentError, "must be one of 'relu'"),
        ({"activation": torch.relu}, TypeError, "@triton.jit function"),
        ({"activation": "relu", "interleaved": True}, ArgumentError, "for a gated activation"),
        ({"activation": "relu", "extras": (normal(6),)}, ArgumentError, "activation of your own"),
        ({"activation": "swiglu", "weight": normal(5, 8)}, ArgumentError, "weight has 5 rows"),
        ({"activation": "relu", "weight": normal(8)}, ArgumentError, "weight must be a matrix"),
        ({"activation": "swiglu", "bias": normal(3)}, ArgumentError, r"bias .* broadcast to \(4, 6\)"),
        ({"activation": "swiglu", "residual": normal(6)}, ArgumentError, r"broadcast to \(4, 3\)"),
        ({"row_scale": normal(6)}, ArgumentError, r"row_scale has shape \(6,\), .* to \(4,\)"),
        ({"row_scale": normal(4, 1)}, ArgumentError, "one number for each row"),
        ({"column_scale": normal(4, 6)}, ArgumentError, "at most 1 dimension"),
        ({"column_scale": torch.ones(6, dtype=torch.int32)}, ArgumentError, "column_scale is torch.int32"),
        ({"column_scale": 2.0}, TypeError, "column_scale must be a torch.Tensor"),
        ({"activation": capped}, ArgumentError, r"takes \(sums, cap\), but .* 0 from extras"),
        ({"activation": capped, "extras": normal(6)}, TypeError, "tuple of tensors"),
        ({"activation": capped, "extras": (30.0,)}, TypeError, r"extras\[0\] must be a torch.Tensor"),
        ({"activation": capped, "extras": (normal(5),)}, ArgumentError, r"extras\[0\] has shape"),
        ({"activation": centred}, ArgumentError, "not elementwise"),
        ({"activation": padded}, ArgumentError, "use plain numbers"),
        ({"activation": silent}, ArgumentError, "must return one tensor"),
        ({"activation": misspelt}, ArgumentError, "nowhere"),
        ({"activation": squared, "x": normal(4, 8).requires_grad_()}, estoc.UnsupportedError, "no gradient"),
    ],
)
def test_misuse_is_named(given, error, words):
    with pytest.raises(error, match=words):
        estoc.linear(**{"x": normal(4, 8), "weight": normal(6, 8), **given})


def test_integer_sums_need_a_float_output():
    x, weight = (torch.randint(-9, 9, shape, dtype=torch.int8) for shape in ((4, 8), (6, 8)))
    with pytest.raises(ArgumentError, match="float out_dtype"):
        estoc.linear(x, weight, activation="relu")
    scales = {"row_scale": torch.rand(4), "column_scale": torch.rand(6)}
    assert_rounded(estoc.linear(x, weight, out_dtype=BF16, **scales), expected(x, weight, **scales))


def test_a_function_of_the_user_runs_on_the_cpu():
    x, weight, cap = normal(3, 4, 8), normal(6, 8), torch.tensor(3.0)
    result = estoc.linear(x, weight, activation=capped, extras=[cap])
    assert_rounded(result, 3 * torch.tanh(expected(x, weight) / 3))


def test_a_kernel_follows_the_source_of_a_function_and_its_callees(tmp_path):
    def seen(number):
        (path := tmp_path / "mine.py").write_text(
            "import triton\n@triton.jit\ndef inner(x):\n"
            f"    return x * {number}\n@triton.jit\ndef outer(x):\n    return inner(x)\n"
        )
        x, given = torch.ones(4, 8, dtype=BF16), {"activation": runpy.run_path(path)["outer"]}
        choice = estoc.explain(estoc.linear, x, x, arch="sm_90a", **given).choice
        return cache.key(choice.launch(arch.resolve("sm_90a"))), estoc.linear(x, x, **given)[0, 0].item()

    first, second, again = seen(2), seen(10), seen(2)
    assert first == again and first[0] != second[0] and (first[1], second[1]) == (16, 80)


@pytest.mark.parametrize("name", [None, "gelu", "swiglu_clamped"])
def test_first_and_second_derivatives(name):
    given = everything(name, torch.float64)

    def function(*tensors):
        return estoc.linear(**dict(zip(given, tensors, strict=True)), activation=name)

    leaves = [each.requires_grad_() for each in given.values()]
    assert torch.autograd.gradcheck(function, leaves, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, leaves, fast_mode=True)


@pytest.mark.parametrize("interleaved", [False, True])
def test_gradients_on_our_kernels(hopper, interleaved):
    leaves = [hopper.normal(*shape) / 2 for shape in ((2, 12, 32), (48, 32), (48,))]
    wide = [each.double().requires_grad_() for each in leaves]
    leaves, manner = (
        [each.requires_grad_() for each in leaves],
        {"activation": "swiglu", "interleaved": interleaved},
    )
    result = checkpoint(lambda *given: estoc.linear(*given, **manner), *leaves, use_reentrant=False)
    assert "Activate" in result.grad_fn.name()
    grad = torch.randn_like(result)
    wanted = torch.autograd.grad(expected(*wide, **manner), wide, grad.double(), create_graph=True)
    for ours, theirs in zip(torch.autograd.grad(result, leaves, grad), wanted, strict=True):
        assert (ours - theirs).norm() < 2**-7 * theirs.norm()
    (first,) = torch.autograd.grad(estoc.linear(*leaves, **manner), leaves[2], grad, create_graph=True)
    ours, theirs = (
        torch.autograd.grad(first.sum(), leaves[2])[0],
        torch.autograd.grad(wanted[2].sum(), wide[2])[0],
    )
    assert (ours - theirs).norm() < 2**-6 * theirs.norm()


def test_autocast_leaves_scales_alone():
    given = everything("swiglu", torch.float32)
    cast = {key: each if key.endswith("scale") else each.to(BF16) for key, each in given.items()}
    with torch.autocast("cpu"):
        result = estoc.linear(**given, activation="swiglu")
        given["weight"].requires_grad_()
        tracked = estoc.linear(**given, activation="swiglu")
    assert torch.equal(result, estoc.linear(**cast, activation="swiglu"))
    torch.testing.assert_close(tracked, result)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("as_kernel", [False, True])
def test_compiling_keeps_the_activation_in_the_operator(device, as_kernel, monkeypatch):
    """Dynamo takes a jit function for a kernel only if it finds a GPU."""
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: as_kernel)

    def function(x, weight, packed, cap):
        y = estoc.linear(x, weight, activation="swiglu", interleaved=True, row_scale=x[:, 0])
        return estoc.linear(y, packed, activation=capped, extras=(cap,), residual=y[:, :8])

    graphs = []

    def backend(graph, _):
        graphs.append(str(graph.graph))
        return graph

    torch.compiler.reset()
    compiled = torch.compile(function, backend=backend, fullgraph=True, dynamic=True)
    packed = estoc.quantize(normal(8, 32, device=device), "nvfp4")
    for rows in (5, 9):
        given = (
            normal(rows, 16, device=device),
            normal(64, 16, device=device),
            packed,
            normal(8, device=device),
        )
        assert torch.equal(compiled(*given), function(*given))
    assert len(graphs) == 1 and graphs[0].count("estoc.product") == 2 and "silu" not in graphs[0]


def test_compiled_training():
    torch.compiler.reset()
    given = {key: each.requires_grad_() for key, each in everything("geglu", torch.float32).items()}
    compiled = torch.compile(estoc.linear, backend="aot_eager", fullgraph=True)
    results = [function(**given, activation="geglu") for function in (compiled, estoc.linear)]
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*(torch.autograd.grad(each.sum(), list(given.values())) for each in results))


@pytest.mark.parametrize("activation", ["swiglu", squared], ids=["built_in", "custom"])
def test_an_exported_layer_loads_and_passes_opcheck(activation):
    layer, x = estoc.nn.Linear(16, 12, activation=activation).requires_grad_(False), torch.randn(5, 16)
    torch.export.save(torch.export.export(layer, (x,)), file := io.BytesIO())
    program = torch.export.load(file)
    assert torch.equal(program.module()(x), layer(x))
    (node,) = (each for each in program.graph.nodes if "estoc" in str(each.target))
    torch.library.opcheck(node.target, ([x], [layer.weight], [layer.bias], *node.args[3:]))
    with pytest.raises(estoc.UnsupportedError, match="traced without gradients"):
        program.module()(x.requires_grad_()).sum().backward()


@pytest.mark.parametrize("activations", [None, "fp8_row"])
def test_a_layer_keeps_its_activation_when_it_is_packed(activations):
    layer, x = estoc.nn.Linear(32, 12, activation="swiglu", interleaved=True), torch.randn(2, 3, 32)
    wanted = expected(x.requires_grad_(), layer.weight, layer.bias, activation="swiglu", interleaved=True)
    assert_rounded(layer(x), wanted)
    estoc.convert(layer, "fp8_row", activations=activations)
    assert "activation=swiglu, interleaved=True" in repr(layer)
    with torch.no_grad():
        torch.testing.assert_close(layer(x).double(), wanted, atol=0.05, rtol=0.1)
    grads = (torch.autograd.grad(each.sum(), x)[0] for each in (layer(x), wanted))
    torch.testing.assert_close(*grads, atol=0.03, rtol=0.1)
    with pytest.raises(ArgumentError, match="must be even"):
        estoc.nn.Linear(4, 5, activation="geglu")


def test_a_compiled_function_follows_a_change_of_activation(monkeypatch):
    monkeypatch.setattr("torch.utils._triton.has_triton", lambda **_: True)
    torch.compiler.reset()
    compiled = torch.compile(estoc.linear, backend="eager", fullgraph=True)
    x, weight, cap = normal(5, 16), normal(8, 16), normal(8)
    for given in ({"activation": capped, "extras": (cap,)}, {"activation": "relu"}, {"activation": halved}):
        assert torch.equal(compiled(x, weight, **given), estoc.linear(x, weight, **given))


@triton.jit
def halved(sums):
    return sums / 2
