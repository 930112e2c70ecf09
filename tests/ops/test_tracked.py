"""Backward passes that are planned once must still follow each call's own tensors."""

import functools
import gc
import weakref

import pytest
import torch
from support import assert_exact
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import estoc
import estoc.nn
from estoc.ops import activations, samples


def gradients(function, inputs, grad):
    leaves = [each.detach().requires_grad_() for each in inputs]
    return torch.autograd.grad(function(*leaves), leaves, grad)


def assert_gradients(ours, stock, inputs, grad):
    wanted = gradients(stock, [each.double() for each in inputs], grad.double())
    for found, each in zip(gradients(ours, inputs, grad), wanted, strict=True):
        assert_exact(found, each)


def test_a_plan_made_on_one_tensor_serves_three(hopper):
    a = hopper.integers(16, 16).requires_grad_()
    estoc.matmul(a, a).backward(a.detach())
    a, b, grad = (hopper.integers(16, 16) for _ in range(3))
    assert_gradients(estoc.matmul, torch.matmul, (a, b), grad)


@pytest.mark.parametrize("batch", [(), (1,), (2,)])
def test_operands_by_columns_beside_a_batch(hopper, batch):
    a, b = hopper.integers(16, 8).T, hopper.integers(*batch, 24, 16).mT
    assert_gradients(estoc.matmul, torch.matmul, (a, b), hopper.integers(*batch, 8, 24))


def test_hooks_may_give_back_another_layout(hopper):
    def hooked(*inputs):
        with torch.autograd.graph.saved_tensors_hooks(
            lambda each: each.mT.contiguous(), lambda each: each.mT
        ):
            return estoc.linear(*inputs, activation="relu")

    def stock(*inputs):
        return torch.nn.functional.linear(*inputs).relu()

    def plain(*inputs):
        return estoc.linear(*inputs, activation="relu")

    inputs, grad = (
        (hopper.integers(2, 8, 16), hopper.integers(24, 16), hopper.integers(24)),
        hopper.integers(2, 8, 24),
    )
    for ours in (plain, hooked, lambda *inputs: checkpoint(plain, *inputs, use_reentrant=False)):
        assert_gradients(ours, stock, inputs, grad)


def test_a_retained_graph_runs_again_and_no_plan_keeps_a_tensor(hopper):
    x, weight, grad = hopper.integers(8, 16).requires_grad_(), hopper.integers(32, 16), hopper.integers(8, 16)
    y = estoc.linear(x, weight, activation="swiglu")
    assert y.grad_fn.next_functions[0][0].variable is x
    first, second = (torch.autograd.grad(y, x, grad, retain_graph=keep)[0] for keep in (True, False))
    assert torch.equal(first, second)
    watched = [weakref.ref(each) for each in (x, weight, grad, y, first)]
    del x, weight, grad, y, first
    gc.collect()
    assert not any(each() is not None for each in watched)


def test_a_changed_weight_is_noticed(hopper):
    x, weight = hopper.integers(8, 16).requires_grad_(), hopper.integers(24, 16)
    y = estoc.linear(x, weight, activation="relu")
    weight.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.parametrize("side", ["x", "weight", "experts"])
def test_a_changed_packed_operand_is_noticed(side):
    packed = estoc.quantize(torch.randn(1, 16, 32), "fp8_row")
    dense = torch.randn(16, 32, dtype=torch.bfloat16, requires_grad=True)
    if side == "experts":
        y = estoc.grouped_linear(dense, packed, torch.tensor([16]))
    else:
        y = estoc.linear(packed[0], dense) if side == "x" else estoc.linear(dense, packed[0])
    packed.scales.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_weight_packed_in_inference_mode_passes_a_gradient():
    with torch.inference_mode():
        weight = estoc.quantize(torch.randn(16, 32), "fp8_row")
    x = torch.randn(8, 32, requires_grad=True)
    estoc.linear(x, weight).sum().backward()
    torch.testing.assert_close(x.grad, weight.dequantize().sum(0).expand(8, -1))


@pytest.mark.parametrize("how", ["linear", "relu", "second", "grouped"])
def test_an_operand_that_no_gradient_needs_is_not_kept(hopper, how):
    frozen, offsets = hopper.integers(16, 16), torch.tensor([16], device=hopper.device)
    ours, stock = {
        "linear": (lambda x: estoc.linear(x, frozen), lambda x: x @ frozen.double().T),
        "relu": (
            lambda x: estoc.linear(x, frozen, activation="relu"),
            lambda x: (x @ frozen.double().T).relu(),
        ),
        "second": (lambda x: estoc.matmul(frozen, x), lambda x: frozen.double() @ x),
        "grouped": (
            lambda x: estoc.grouped_linear(x, frozen[None], offsets),
            lambda x: x @ frozen.double().T,
        ),
    }[how]

    def with_residual(function):
        return lambda x: (copy := x.clone()).add_(function(copy))

    assert_gradients(
        with_residual(ours), with_residual(stock), [hopper.integers(16, 16)], hopper.integers(16, 16)
    )


LAUNCHES = {
    "linear": lambda x: estoc.linear(x, x),
    "relu": lambda x: estoc.linear(x, x, activation="relu"),
    "grouped": lambda x: estoc.grouped_linear(x, x[None], torch.tensor([16], device=x.device)),
    "attention": lambda x: estoc.attention(*[x[None, :, None]] * 3),
}


@pytest.mark.parametrize("name", LAUNCHES)
def test_a_gradient_of_zeros_that_has_no_memory(hopper, name):
    x = hopper.integers(16, 16).requires_grad_()
    LAUNCHES[name](x).sgn().sum().backward()
    assert not x.grad.any()


@pytest.mark.parametrize("name", LAUNCHES)
def test_no_launch_follows_a_null_address_or_escapes_a_recording(hopper, name):
    x = hopper.integers(32, 16)[16:]
    with pytest.raises(estoc.UnsupportedError, match="make_fx"):
        make_fx(LAUNCHES[name])(x)
    with pytest.raises(estoc.UnsupportedError, match="no memory"):
        LAUNCHES[name](torch._efficientzerotensor((32, 16), dtype=x.dtype, device=x.device)[16:])


def test_a_second_derivative_of_attention_is_refused_and_is_not_zero():
    q = torch.randn(1, 8, 1, 16, requires_grad=True)
    for loss in (torch.sum, torch.linalg.vector_norm):
        value = loss(estoc.attention(q, q, q))
        (plain,), (slope,) = (torch.autograd.grad(value, q, None, True, graph) for graph in (False, True))
        assert torch.equal(plain, slope)
        with pytest.raises(estoc.UnsupportedError, match="second derivative"):
            torch.autograd.grad(value + slope.square().sum(), q)


def test_complex_scales_are_conjugated():
    inputs, grad = torch.randn(3, 4, 4, dtype=torch.complex64), torch.randn(4, 4, dtype=torch.complex64)
    scaled = (functools.partial(each.addmm, alpha=1 + 2j, beta=3j) for each in (estoc, torch))
    torch.testing.assert_close(*(gradients(each, inputs, grad) for each in scaled))


def test_indices_on_the_host_are_checked_there_under_any_default_device():
    q, arguments = (
        torch.randn(1, 8, 1, 16),
        {"k_lengths": torch.tensor([4]), "page_table": torch.tensor([[0]])},
    )
    wanted = estoc.attention(q, q, q, **arguments)
    with torch.device("meta"):
        assert torch.equal(estoc.attention(q, q, q, **arguments), wanted)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("how", ["apart", "the same", "fused"])
def test_derivatives_of_a_gate(hopper, how, order):
    def derivatives(gate, linear, dtype):
        a, b = (each.to(dtype).requires_grad_() for each in inputs)
        y = linear(a, b[0]) if how == "fused" else gate(a, b if how == "apart" else a)
        leaves = (a,) if how == "the same" else (a, b)
        found = torch.autograd.grad(y.square().sum(), leaves, create_graph=order == 2)
        return y, *(found if order == 1 else torch.autograd.grad(found[0].square().sum(), leaves))

    inputs, stock = torch.randn(2, 2, 8, 16, device=hopper.device) / 2, activations.IN_PYTORCH["swiglu"]
    found = derivatives(
        lambda a, b: activations.gate("swiglu", a, b),
        lambda a, b: estoc.linear(a, b, activation="swiglu"),
        torch.float32,
    )
    wanted = derivatives(stock, lambda a, b: stock(*(a @ b.T).chunk(2, -1)), torch.float64)
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4, check_dtype=False)


@pytest.mark.parametrize("activation", [None, "swiglu"])
def test_torch_func_is_refused_by_name(hopper, activation):
    x, weight = hopper.integers(2, 8, 16), hopper.integers(32, 16)
    for transform in (torch.func.grad, torch.vmap):
        with pytest.raises(estoc.UnsupportedError, match=r"torch\.func"):
            transform(lambda x: estoc.linear(x, weight, activation=activation).sum())(x)


def test_a_gradient_that_is_no_matrix(hopper):
    def ours(x, weight):
        return estoc.linear(x, weight, activation="relu")

    inputs, grad = (hopper.integers(2, 8, 16), hopper.integers(24, 16)), hopper.integers(8, 2, 24)
    assert_gradients(ours, lambda x, weight: (x @ weight.T).relu(), inputs, grad.transpose(0, 1))


def test_a_layer_whose_weight_is_transposed(hopper):
    def ours(x, weight, bias):
        layer = estoc.nn.TransposedLinear()
        layer.weight, layer.bias, layer.options = weight, bias, {}
        return layer(x)

    inputs = (hopper.integers(2, 8, 16), hopper.integers(16, 24), hopper.integers(24))
    assert_exact(ours(*inputs), inputs[0].double() @ inputs[1].double() + inputs[2])
    assert_gradients(ours, lambda x, weight, bias: x @ weight + bias, inputs, hopper.integers(2, 8, 24))


@pytest.mark.parametrize("name", ["nvfp4", "fp8_row"])
def test_one_plan_serves_each_quantised_weight(hopper, name):
    for _ in range(2):
        weight = samples.exact(32, 64, "T", samples.read_type("weight", name), hopper.device)
        x, grad = hopper.integers(2, 8, 64).requires_grad_(), hopper.integers(2, 8, 32)
        estoc.linear(x, weight).backward(grad)
        assert_exact(x.grad, grad.double() @ weight.dequantize(torch.float64))


def test_one_plan_serves_each_set_of_experts(hopper):
    for end in (5, 11):
        offsets = torch.tensor([end, 16], dtype=torch.int32, device=hopper.device)
        assert_gradients(
            lambda x, weight, offsets=offsets: estoc.grouped_linear(x, weight, offsets),
            lambda x, weight, end=end: torch.cat([x[:end] @ weight[0].T, x[end:] @ weight[1].T]),
            (hopper.integers(16, 32), hopper.integers(2, 24, 32)),
            hopper.integers(16, 24),
        )
