"""One of two gloo ranks. Each check compares a sharded computation, and its gradients, with the whole one."""

import copy
import itertools
import sys

import pytest
import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import estoc


def compare(mesh, function, tensors, placements):
    whole = [tensor.clone().requires_grad_() for tensor in tensors]
    pairs = zip(tensors, placements, strict=True)
    shares = [distribute_tensor(tensor, mesh, [placement]).requires_grad_() for tensor, placement in pairs]
    found, wanted = function(*shares), function(*whole)
    grad = torch.randn_like(wanted)
    torch.testing.assert_close(found.full_tensor(), wanted)
    grads = torch.autograd.grad(found.full_tensor(), shares, grad)
    torch.testing.assert_close(
        [each.full_tensor() for each in grads], torch.autograd.grad(wanted, whole, grad)
    )
    return found.placements[0]


def products(mesh):
    def every(tensor):
        return [Replicate(), *map(Shard, range(tensor.dim()))]

    for function, shapes in (
        (estoc.linear, [(3, 5, 7), (9, 7), (9,)]),  # odd, so that the shares differ
        (lambda *given: estoc.linear(*given, activation="swiglu"), [(5, 7), (10, 7), (10,)]),
        (estoc.matmul, [(1, 4, 6), (3, 6, 5)]),
        (estoc.matmul, [(4, 6), (6,)]),
        (lambda a, b, c: estoc.addmm(c, a, b, alpha=2, beta=3), [(4, 6), (6, 8), (4, 1)]),
    ):
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        for placements in itertools.product(*map(every, tensors[:2])):
            compare(mesh, function, tensors, [*placements, Replicate()][: len(tensors)])
    x, weight = torch.randn(4, 6), torch.randn(8, 6)
    assert compare(mesh, estoc.linear, [x, weight], [Replicate(), Shard(0)]) == Shard(1)
    assert compare(mesh, estoc.linear, [x, weight], [Shard(1), Shard(1)]) == Partial()
    with pytest.raises(ValueError, match="x must be a DTensor"):
        estoc.linear(x, distribute_tensor(weight, mesh))


def attention(mesh):
    def attend(q, k, v, bias, sinks):
        return estoc.attention(q, k, v, bias=bias, sinks=sinks, causal=True)

    for kv_heads, placement, result in (
        (2, Shard(2), Shard(2)),
        (1, Shard(2), Replicate()),
        (2, Shard(0), Shard(0)),
        (2, Shard(1), Replicate()),
    ):
        shapes = [(2, 6, 4, 8), (2, 7, kv_heads, 8), (2, 7, kv_heads, 8), (4, 1, 7), (4,)]
        tensors = [torch.randn(shape, dtype=torch.float64) for shape in shapes]
        assert compare(mesh, attend, tensors, [placement] * 2 + [Replicate()] * 3) == result
    heads = [torch.randn(2, 6, 4, 8).transpose(1, 2) for _ in "qkv"]
    assert compare(mesh, estoc.scaled_dot_product_attention, heads, [Shard(1)] * 3) == Shard(1)
    alike = distribute_tensor(torch.ones(1, 32, 2, 8), mesh, [Shard(2)])
    dropped = estoc.attention(alike, alike, alike, dropout=0.5).full_tensor()
    assert not torch.equal(dropped[:, :, 0], dropped[:, :, 1])


def layers(mesh):
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel()}
    for weights, activation in ((None, None), ("mxfp4", None), ("mxfp4", "silu")):
        first = estoc.nn.Linear(32, 128, activation=activation) if activation else torch.nn.Linear(32, 128)
        whole = torch.nn.Sequential(first, torch.nn.GELU(), torch.nn.Linear(128, 32))
        split = estoc.convert(parallelize_module(copy.deepcopy(whole), mesh, plan), weights)
        estoc.convert(whole, weights)
        x = torch.randn(5, 32, requires_grad=True)
        compiled = torch.compile(split, backend="aot_eager", fullgraph=True)(x)
        for result in (split(x), compiled):
            torch.testing.assert_close(result, whole(x))
            ours = torch.autograd.grad(result.square().sum(), [x, *split.parameters()])
            theirs = torch.autograd.grad(whole(x).square().sum(), [x, *whole.parameters()])
            torch.testing.assert_close([ours[0], *(each.full_tensor() for each in ours[1:])], theirs)
        with torch.no_grad(), CommDebugMode() as communication:
            split(x)
        assert communication.get_total_counts() == 1  # the sum after the second layer


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[1]}", rank=int(sys.argv[2]), world_size=2)
    torch.manual_seed(0)
    for check in (products, attention, layers):
        check(init_device_mesh("cpu", (2,)))
    torch.distributed.destroy_process_group()
