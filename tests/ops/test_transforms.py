"""PyTorch's other transforms give the right derivative or an error, and never drop one."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import estoc
from estoc.ops import activations


def trace(function, x):
    """As `torch.onnx.export(dynamo=False)` does."""
    return torch.jit._get_trace_graph(function, (x,))


def functions(device):
    dense = torch.randn(2, 32, 32, device=device)
    weight, offsets = estoc.quantize(dense, "int8_row"), torch.tensor([5, 16], device=device)
    return {
        "linear": lambda x: estoc.linear(x, dense[0]),
        "activation": lambda x: activations.activate(x, "silu"),
        "attention": lambda x: estoc.attention(*[x[None, :, None]] * 3),
        "experts": lambda x: estoc.grouped_linear(x, weight, offsets),
        "narrow": estoc.nn.PackedLinear(weight[0], activations="int8_row"),
    }


@pytest.mark.parametrize("name", ["linear", "activation", "attention", "experts", "narrow"])
def test_a_tangent_is_refused_in_either_pass(hopper, name):
    function, x = functions(hopper.device)[name], torch.randn(16, 32, device=hopper.device)
    y = function(leaf := x.clone().requires_grad_())
    with forward_ad.dual_level():
        with pytest.raises(estoc.UnsupportedError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
        with pytest.raises(estoc.UnsupportedError, match="forward-mode"):
            torch.autograd.grad(y, leaf, forward_ad.make_dual(y.detach(), y.detach()))


@pytest.mark.parametrize("name", ["linear", "attention", "experts"])
def test_a_traced_graph_refuses_a_tangent(name):
    function, x = functions("cpu")[name], torch.randn(16, 32)
    graph = make_fx(lambda x: function(x), tracing_mode="fake", _allow_non_fake_inputs=True)(x)
    with forward_ad.dual_level(), pytest.raises(estoc.UnsupportedError, match="forward-mode"):
        graph(forward_ad.make_dual(x, x))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", ["linear", "attention"])
def test_other_transforms_are_refused_by_name(hopper, name):
    function, x = functions(hopper.device)[name], torch.randn(16, 32, device=hopper.device)
    with pytest.raises(estoc.UnsupportedError, match="TorchScript"):
        trace(function, x)
    with pytest.raises(estoc.UnsupportedError, match=r"torch\.func"):
        torch.func.grad(lambda x: function(x).sum())(x)


@pytest.mark.parametrize("name", ["linear", "activation", "attention", "experts", "narrow"])
def test_a_batch_of_gradients_is_refused_by_name(hopper, name):
    x = torch.randn(16, 32, device=hopper.device, requires_grad=True)
    y = functions(hopper.device)[name](x)
    with pytest.raises(estoc.UnsupportedError, match="is_grads_batched"):
        torch.autograd.grad(y, x, torch.stack([y.detach()] * 2), is_grads_batched=True)


def curvature(function, x, direction):
    """x's gradient along `direction`, differentiated by the output's gradient."""
    y = function(x := x.clone().requires_grad_())
    grad = torch.ones_like(y, requires_grad=True)
    return torch.autograd.grad(torch.autograd.grad(y, x, grad, create_graph=True), grad, direction)[0]


def test_second_derivatives_through_packed_weights(hopper):
    x, direction = torch.randn(2, 16, 32, device=hopper.device)
    weight = estoc.quantize(torch.randn(2, 48, 32, device=hopper.device), "int8_row")
    dense, offsets = weight.dequantize(), torch.tensor([5, 14], device=hopper.device)
    found = curvature(lambda x: estoc.grouped_linear(x, weight, offsets), x, direction)
    wanted = torch.cat([direction[:5] @ dense[0].T, direction[5:14] @ dense[1].T, x.new_zeros(2, 48)])
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)
    for each in (weight[0], estoc.sparsify(weight[0], prune=True)):
        found = curvature(estoc.nn.PackedLinear(each, activations="int8_row"), x, direction)
        torch.testing.assert_close(found, direction @ each.dequantize(torch.float32).T, atol=1e-3, rtol=1e-3)


@pytest.mark.filterwarnings("ignore")
def test_packing_is_refused_under_torchscripts_tracer(hopper):
    x = torch.randn(16, 64, dtype=torch.bfloat16, device=hopper.device)
    layer = estoc.convert(torch.nn.Linear(64, 16).to(x), "fp8_row", activations="fp8_row")
    for function in (
        lambda x: estoc.quantize(x, "nvfp4").data,
        lambda x: estoc.sparsify(x, prune=True).values,
        layer,
    ):
        with pytest.raises(estoc.UnsupportedError, match="TorchScript"):
            trace(function, x)
