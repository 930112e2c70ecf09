"""torch.compile, torch.export and opcheck."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import estoc
from estoc.ops import grouped_call, grouped_traced, samples, traced

BF16 = torch.bfloat16
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def normal(*shape, device="cpu"):
    return torch.randn(shape, dtype=BF16, device=device).requires_grad_()


def weight_of(name, device="cpu"):
    return samples.random(24, 160, "T", samples.read_type("weight", name), device)


def assert_compiles_once(function, calls):
    """One whole graph serves all the calls, and gives the eager values, strides and gradients."""
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for arguments in calls:
        with torch._dynamo.config.patch(error_on_recompile=True):
            found, wanted = compiled(*arguments), function(*arguments)
        torch.testing.assert_close(found, wanted, rtol=0, atol=0, check_stride=True)
        if leaves := [each for each in arguments if getattr(each, "requires_grad", False)]:
            grad = torch.randn_like(wanted)
            torch.testing.assert_close(*(torch.autograd.grad(each, leaves, grad) for each in (found, wanted)))


@pytest.mark.parametrize("device", DEVICES)
def test_dense_products(device):
    def function(x, weight, bias, c):
        y = estoc.linear(x, weight, bias, residual=x[..., :24], decomposition="data_parallel")
        return estoc.addmm(c, estoc.matmul(y.mT, y)[0], weight, alpha=2, beta=0.5, out_dtype=torch.float32)

    shapes = [((batch, rows, 40), (24, 40), (24,), (40,)) for batch, rows in ((3, 7), (5, 19))]
    assert_compiles_once(function, [[normal(*each, device=device) for each in call] for call in shapes])


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", ["nvfp4", "mxfp8:e5m2", "sparse_bf16"])
def test_packed_weights(name, device):
    weight, bias = weight_of(name, device), normal(24, device=device)
    calls = [(normal(rows, 160, device=device), weight, bias) for rows in (7, 19)]
    assert_compiles_once(lambda x, weight, bias: estoc.linear(x, weight, bias), calls)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("first", "second"), [("fp8_group", "fp8_block"), ("nvfp4", "bf16")])
def test_quantising_inside_a_graph(first, second, device):
    def function(x, weight):
        narrow = estoc.quantize(x, first)
        return estoc.linear(narrow, weight) + narrow.dequantize(BF16)[..., :24]

    weight = weight_of(second, device)
    weight = weight.requires_grad_() if second == "bf16" else weight
    assert_compiles_once(
        function, [(normal(3, rows, 160, device=device).detach(), weight) for rows in (7, 19)]
    )


def test_constant_sizes_meet_symbolic_ones():
    def function(x, data, scales):
        y = estoc.linear(x, estoc.Quantized.from_parts("fp8_row", (24, 160), data, scales))
        return estoc.scaled_dot_product_attention(x, x, y, torch.ones(5, 5, dtype=torch.bool).tril())

    parts = weight_of("fp8_row").parts.values()
    assert_compiles_once(function, [(normal(heads, 5, 160), *parts) for heads in (3, 7)])


def test_out_and_autocast():
    def function(a, out):
        with torch.autocast("cpu", BF16):
            return estoc.matmul(a, a.T, out=out), estoc.linear(a, a)

    a, out = torch.randn(5, 8), torch.empty(5, 5)
    found = torch.compile(function, backend="aot_eager", fullgraph=True)(a, out)
    torch.testing.assert_close((out, found[1]), function(a, torch.empty(5, 5)), rtol=0, atol=0)


@pytest.mark.parametrize("device", DEVICES)
def test_attention_on_a_transposed_q(device):
    def function(q, k, v):
        return estoc.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)), is_causal=True
        )

    calls = [[normal(2, length, 3, 32, device=device) for _ in "qkv"] for length in (196, 257)]
    assert_compiles_once(function, calls)


def test_attention_with_every_extra():
    def function(q, k, bias, mask, sinks):
        arguments = {"window": (5, 2), "scale": q.shape[3] ** -1, "softcap": 9.0, "return_lse": True}
        parts = [estoc.attention(q, k, k, bias=bias, mask=mask, sinks=sinks, **arguments)]
        parts.append(estoc.attention(q, k, k, causal=True, return_lse=True))
        return estoc.merge_attention([out for out, _ in parts], [lse for _, lse in parts])[0]

    calls = [
        (
            normal(batch, rows, 4, 16),
            normal(batch, keys, 2, 16),
            normal(rows, keys),
            torch.rand(keys) > 0.2,
            normal(4),
        )
        for batch, rows, keys in ((3, 7, 11), (5, 9, 13))
    ]
    assert_compiles_once(function, calls)


def test_the_backward_function_of_attention():
    def function(grad, out, lse, q):
        return estoc.attention_backward(grad, out, lse, q, q, q, causal=True).k

    qs = [normal(3, rows, 4, 16).detach() for rows in (7, 9)]
    calls = [(torch.randn_like(q), *estoc.attention(q, q, q, causal=True, return_lse=True), q) for q in qs]
    assert_compiles_once(function, calls)
    with pytest.raises(ValueError, match="grad must have shape"):
        torch.compile(function, backend="aot_eager", fullgraph=True)(calls[0][0], *calls[1][1:])


def test_options_and_scales_that_change():
    def function(a, splits, alpha):
        return estoc.addmm(a, a, a, splits=splits, alpha=alpha)

    a, compiled = normal(8, 8), torch.compile(function, backend="aot_eager", fullgraph=True, dynamic=True)
    for arguments in ((2, 0.5), (3, 0.25)):
        assert torch.equal(compiled(a, *arguments), function(a, *arguments))


def test_operators_hand_the_parts_to_kernels(hopper):
    offsets = torch.tensor([5, 16], dtype=torch.int32, device=hopper.device)
    for _ in range(2):
        x, weight = (estoc.quantize(hopper.normal(*shape), "fp8_row") for shape in ((16, 160), (2, 24, 160)))
        bias, form = hopper.normal(2, 24), grouped_call.PLAIN[True]
        found = traced.product(form, (x, weight[1], bias[0]), (1, 1), None, None, {})
        assert torch.equal(found, estoc.linear(x, weight[1], bias[0]))
        found = grouped_traced.product(form, (x, weight, bias), offsets, None, {})
        assert torch.equal(found, estoc.grouped_linear(x, weight, offsets, bias))


class Block(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight, self.narrow = torch.nn.Parameter(normal(160, 40).detach()), weight_of("nvfp4")

    def forward(self, x):
        heads = estoc.linear(x, self.weight).unflatten(-1, (5, 32))
        mixed = estoc.attention(heads, heads, heads, causal=True).flatten(2)
        return estoc.linear(estoc.quantize(mixed, "fp8_group"), self.narrow)


@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    block, sizes = Block(), {0: torch.export.Dim("batch"), 1: torch.export.Dim("length")}
    program = torch.export.export(block, (normal(2, 9, 40).detach(),), dynamic_shapes=(sizes,), strict=strict)
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    x = normal(3, 14, 40).detach()
    assert torch.equal(torch.export.load(file).module()(x), block(x))


class Spy(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "estoc":
            self.calls.append((operator, args))
        return operator(*args, **kwargs or {})


def test_opcheck_and_that_eager_calls_enter_no_operator():
    def function(x, dense, data, scales):
        weight = estoc.Quantized.from_parts("fp8_row", (24, 160), data, scales)
        heads = estoc.linear(x, dense, dense[:, 0]).view(1, 6, 5, 32)
        y = estoc.linear(estoc.attention(heads, heads, heads).flatten(2), weight)
        return torch.autograd.grad(y.sum(), x), estoc.quantize(y, "int8_row").dequantize()

    arguments = (normal(6, 8), normal(160, 8), *weight_of("fp8_row").parts.values())
    with Spy() as spy:
        function(*arguments)
    assert not spy.calls
    graph = make_fx(function, tracing_mode="fake")(*arguments)
    with Spy() as spy, torch.no_grad():
        graph(*arguments)
    for operator, given in dict(spy.calls[::-1]).items():
        forward = operator in (torch.ops.estoc.product.default, torch.ops.estoc.attention.default)

        def leaf(tensor, forward=forward):
            return tensor.detach().requires_grad_(forward and tensor.dtype == BF16)

        torch.library.opcheck(operator, torch.utils._pytree.tree_map_only(torch.Tensor, leaf, given))
    assert len(dict(spy.calls)) == 6


@pytest.mark.gpu
def test_inductor_with_cuda_graphs():
    weight = weight_of("nvfp4", "cuda")

    def function(x):
        heads = x.view(1, -1, 5, 32)
        return estoc.linear(estoc.attention(heads, heads, heads).flatten(2) * 2, weight)

    compiled = torch.compile(function, mode="reduce-overhead", fullgraph=True)
    for _ in range(4):
        x = normal(64, 160, device="cuda").detach()
        assert torch.equal(compiled(x), function(x))
