"""The PyTorch face of the products: errors, `out`, autograd, autocast and the CPU path."""

import pytest
import torch
from support import assert_exact, assert_product
from torch.nn import functional

import estoc

A, B = torch.ones(4, 8), torch.ones(8, 6)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: estoc.matmul(A, A), RuntimeError, r"a \(4, 8\) and b \(4, 8\) cannot be multiplied"),
        (lambda: estoc.matmul(A.expand(2, 4, 8), B.expand(3, 8, 6)), RuntimeError, "do not broadcast"),
        (lambda: estoc.matmul(A, B.half()), RuntimeError, "b is torch.float16, but a is torch.float32"),
        (lambda: estoc.matmul(A, B.to("meta")), RuntimeError, "b is on meta"),
        (lambda: estoc.matmul(A, B[0, 0]), RuntimeError, "b must have at least 1 dimension"),
        (lambda: estoc.matmul(A, [[1.0]]), TypeError, "b must be a torch.Tensor, not list"),
        (lambda: estoc.matmul(A, B.to_sparse()), estoc.UnsupportedError, "b is sparse"),
        (lambda: estoc.matmul(A, B, out=torch.empty(6, 4)), RuntimeError, r"out has shape \(6, 4\)"),
        (lambda: estoc.matmul(A, B, out=torch.empty(6).expand(4, 6)), RuntimeError, "out has elements"),
        (lambda: estoc.matmul(A, B, out_dtype=torch.int32), RuntimeError, "out_dtype is torch.int32"),
        (lambda: estoc.matmul(A, B, out_dtype="f32"), RuntimeError, "out_dtype must be a torch.dtype"),
        (lambda: estoc.matmul(A, B, split=2), TypeError, "unknown option 'split'. Did you mean 'splits'"),
        (lambda: estoc.matmul(A, B, decomposition="streamk"), ValueError, "decomposition must be one of"),
        (lambda: estoc.matmul(A, B, splits=0), ValueError, "splits must be a positive integer"),
        (lambda: estoc.matmul(A, B, splits=2, decomposition="stream_k"), ValueError, "splits=2 goes with"),
        (lambda: estoc.matmul(A, B, splits=2, batch_invariant=True), ValueError, "batch_invariant"),
        (lambda: estoc.matmul(A, B, tile=(128, 128)), ValueError, "tile must be 3 positive integers"),
        (lambda: estoc.addmm(torch.ones(5), A, B), RuntimeError, r"c has shape \(5,\)"),
        (lambda: estoc.addmm(torch.ones(6), A[None], B), RuntimeError, "a must have 2 dimensions"),
        (lambda: estoc.addmm(torch.ones(6), A, B, alpha="2"), TypeError, "alpha must be"),
        (lambda: estoc.addmm(torch.ones(6), A, B, beta=1j), TypeError, "beta must be a real"),
        (lambda: estoc.linear(A, B), RuntimeError, "x .* and weight .* cannot be multiplied"),
        (lambda: estoc.linear(A, B.T, torch.ones(6).half()), RuntimeError, "bias is torch.float16"),
    ],
)
def test_bad_input_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_out_that_overlaps_an_input_is_refused_and_nothing_is_written(site):
    memory, b = site.integers(65, 64), site.integers(64, 64)
    before = memory.clone()
    estoc.matmul(b, b, out=torch.empty_like(b))  # the same shapes, so the next calls take the fast path
    for call, name in (
        (lambda: estoc.matmul(memory[:64], b, out=memory[:64]), "a"),
        (lambda: estoc.matmul(b, memory[1:], out=memory[:64]), "b"),
        (lambda: estoc.addmm(memory[1:], b, b, out=memory[:64]), "c"),
        (lambda: estoc.addmm(memory[0], b, b, out=memory[:64]), "c"),
    ):
        with pytest.raises(RuntimeError, match=f"out overlaps {name}"):
            call()
    assert torch.equal(memory, before)


def test_slices_of_one_buffer_that_only_interleave_are_accepted(site):
    memory, b = site.integers(40, 128), site.integers(64, 64)
    assert_product(estoc.matmul(memory[:, :64], b, out=memory[:, 64:]), memory[:, :64], b)


def test_an_empty_out_is_resized(site):
    a, b = site.integers(8, 64), site.integers(64, 24)
    for _ in range(2):
        out = a.new_empty(0)
        estoc.matmul(a, b, out=out)
        assert_product(out, a, b)


def test_lazy_signs_are_honoured(site):
    a, b = site.integers(8, 64), site.integers(64, 24)
    estoc.matmul(a, b)
    assert_product(estoc.matmul(torch._neg_view(a), b), -a, b)


def test_one_plan_serves_changing_scales_and_addresses(site):
    for alpha in (1, 2, 0.5):
        a, b, c = site.integers(24, 64), site.integers(64, 40), site.integers(24, 40)
        assert_exact(
            estoc.addmm(c, a, b, alpha=alpha, beta=-alpha), alpha * (a.double() @ b.double() - c.double())
        )


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int64, torch.bfloat16])
def test_cpu_tensors_are_computed_by_pytorch(dtype):
    a, b, c = (torch.randint(-4, 5, shape).to(dtype) for shape in ((5, 7), (7, 3), (3,)))
    assert torch.equal(estoc.matmul(a, b), a @ b)
    assert torch.equal(estoc.addmm(c, a, b, alpha=2, beta=3), torch.addmm(c, a, b, alpha=2, beta=3))


CALLS = {
    "matmul": (estoc.matmul, torch.matmul, [(24, 40), (40, 16)]),
    "broadcast": (estoc.matmul, torch.matmul, [(3, 1, 8, 16), (2, 16, 8)]),
    "batch by matrix": (estoc.matmul, torch.matmul, [(3, 8, 16), (16, 8)]),
    "vector by batch": (estoc.matmul, torch.matmul, [(16,), (2, 16, 8)]),
    "dot": (estoc.matmul, torch.matmul, [(16,), (16,)]),
    "linear": (estoc.linear, functional.linear, [(2, 12, 40), (16, 40), (16,)]),
    "linear by vector": (estoc.linear, functional.linear, [(12, 40), (40,)]),
    "addmm": (
        lambda *x: estoc.addmm(*x, alpha=2, beta=-0.5),
        lambda *x: torch.addmm(*x, alpha=2, beta=-0.5),
        [(1, 16), (24, 40), (40, 16)],
    ),
}


@pytest.mark.parametrize("name", CALLS)
def test_gradients_equal_pytorch(hopper, name):
    ours, theirs, shapes = CALLS[name]
    inputs = [hopper.integers(*shape, dtype=torch.float16).requires_grad_() for shape in shapes]
    exact = [tensor.detach().double().requires_grad_() for tensor in inputs]
    result = ours(*inputs)
    weights = hopper.integers(*result.shape, dtype=torch.float16)
    result.backward(weights)
    theirs(*exact).backward(weights.double())
    for tensor, reference in zip(inputs, exact, strict=True):
        assert_exact(tensor.grad, reference.grad)


def test_second_derivatives():
    inputs = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in ((2, 3, 4), (5, 4), (5,))
    ]
    assert torch.autograd.gradgradcheck(estoc.linear, inputs)


def test_gradients_are_never_dropped_silently():
    weight = B.clone().requires_grad_()
    with pytest.raises(RuntimeError, match="out= does not support"):
        estoc.matmul(A, weight, out=torch.empty(4, 6))
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        estoc.matmul(torch.autograd.forward_ad.make_dual(A, A), B)


def test_writing_out_counts_as_a_change_to_it(site):
    out, a = site.integers(8, 8), site.integers(8, 8)
    loss = (out * site.integers(8, 8).requires_grad_()).sum()
    estoc.matmul(a, a, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        loss.backward()


def test_autocast_and_inference_mode(hopper):
    x, weight = hopper.integers(8, 64, dtype=torch.float32), hopper.integers(24, 64, dtype=torch.float32)
    with torch.autocast(hopper.device, torch.bfloat16), torch.inference_mode():
        result = estoc.linear(x, weight)
        estoc.matmul(x.bfloat16(), weight.bfloat16().T, out=result)
    assert result.dtype == torch.bfloat16
    assert_product(result, x, weight.T)


def test_autocast_leaves_a_call_with_out_alone():
    a, out = torch.randn(8, 8), torch.empty(8, 8)
    with torch.autocast("cpu", torch.bfloat16):
        estoc.matmul(a, torch.eye(8), out=out)
    assert torch.equal(out, a)


def test_under_torch_compile(hopper):
    x, weight = hopper.integers(8, 64), hopper.integers(24, 64)
    compiled = torch.compile(lambda x: estoc.linear(-x, weight) * 2, backend="eager")
    assert_product(compiled(x), -2 * x, weight.T)


@pytest.mark.parametrize("function", [estoc.linear, estoc.matmul])
@pytest.mark.parametrize("turned", [False, True])
def test_gradients_come_in_the_order_of_their_operands(function, turned):
    operands = [torch.randn(8, 8).T if turned else torch.randn(8, 8) for _ in range(2)]
    operands = [each.requires_grad_() for each in operands]
    for grad, operand in zip(torch.autograd.grad(function(*operands).sum(), operands), operands, strict=True):
        assert grad.stride() == operand.stride()
