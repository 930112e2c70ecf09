"""Compressing, checking and expanding 2:4 tensors."""

import re
from dataclasses import replace

import pytest
import torch
from support import column_major, has_gpu

import estoc
from estoc.errors import ArgumentError
from estoc.formats import sparse
from estoc.runtime import executor

DEVICES = ["cpu", *["cuda"] * has_gpu()]
DTYPES = [torch.float16, torch.bfloat16, torch.float32, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]


def pruned(dense):
    """By sorting in float64, with the first of equals kept."""
    size, k = (2 if dense.dtype == torch.float32 else 4), dense.shape[-1]
    groups = torch.nn.functional.pad(dense.double(), (0, -k % size)).unflatten(-1, (-1, size))
    ranks = groups.abs().argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return torch.where(ranks < size // 2, groups, 0).flatten(-2)[..., :k]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(7, 201), (2, 3, 64), (1, 1), (0, 8), (4, 0)])
def test_pruning_keeps_the_largest_and_round_trips(device, dtype, shape, monkeypatch):
    monkeypatch.setattr(sparse, "_SLAB", 512)
    dense = torch.randint(-128, 128, shape).to(dtype).to(device)
    weight = estoc.sparsify(dense, prune=True)
    weight.check()
    assert torch.equal(weight.to_dense().double(), pruned(dense))
    again = estoc.sparsify(weight.to_dense()).to("cpu")
    assert (again.shape, again.dtype) == (shape, dtype)
    assert torch.equal(again.to_dense().double(), pruned(dense).cpu())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(2, 67, 144), (7, 201)])
def test_the_kernels_give_the_bits_that_pytorch_does(hopper, dtype, shape):
    """Half of the elements are any bits, and the rest few enough to tie, with zeros of both signs."""
    bits = sparse._BITS[dtype.itemsize]
    low, high = torch.iinfo(bits).min, torch.iinfo(bits).max
    few = torch.tensor([0, 0, low, 1, low + 1, high])[torch.randint(6, shape)]
    dense = torch.where(torch.rand(shape) < 0.5, torch.randint(low, high, shape), few).to(bits).view(dtype)
    with executor.using("cpu", None):
        expected = estoc.sparsify(dense, prune=True)
        expanded = expected.to_dense()
    found = estoc.sparsify(dense.to(hopper.device), prune=True)
    again = estoc.sparsify(column_major(found.to_dense().view(bits)).view(dtype))
    assert torch.equal(found.to_dense().view(bits).cpu(), expanded.view(bits))
    assert torch.equal(found.metadata.cpu(), expected.metadata)
    assert torch.equal(found.values.view(bits).cpu(), expected.values.view(bits))
    assert torch.equal(again.to_dense().view(bits).cpu(), expanded.view(bits))
    with pytest.raises(ArgumentError, match="non-zeros"):
        estoc.sparsify(dense.to(hopper.device))


def test_the_layout_is_the_one_that_files_hold():
    weight = estoc.sparsify(torch.tensor([[0, 1, 0, 2, 3, 0, 0, 0, 0, 0, 0, 4, 0, 0, 5, 6]]).half())
    assert weight.values.tolist() == [[1, 2, 3, 0, 0, 4, 5, 6] + [0] * 24]
    assert weight.metadata.tolist() == [[0x444444444444EC4D, 0]]
    wide = estoc.sparsify(torch.tensor([[0.0, 1, 2, 0]]))
    assert wide.values.tolist() == [[1, 2] + [0] * 14]
    assert wide.metadata.tolist() == [[0x444444444444444E, 0]]
    assert estoc.sparsify(torch.zeros(64, 256).half()).nbytes == 64 * 256 * 2 * 9 // 16


def test_negative_zero_is_zero_and_nan_is_not():
    weight = estoc.sparsify(torch.tensor([[-0.0, torch.nan, -0.0, -torch.inf, -0.0, -0.0, -0.0, 1]]).half())
    expected = torch.tensor([[0, torch.nan, 0, -torch.inf, 0, 0, 0, 1]]).half()
    assert torch.equal(weight.to_dense().view(torch.int16), expected.view(torch.int16))


@pytest.mark.parametrize(
    ("dtype", "message"),
    [
        (torch.bfloat16, "2:4 sparse: weight[5, 8:12] has 3"),
        (torch.float32, "must be: weight[5, 8:10] has 2"),
    ],
)
def test_the_first_crowded_group_is_named(dtype, message, monkeypatch):
    monkeypatch.setattr(sparse, "_SLAB", 64)
    dense = torch.zeros(9, 32, dtype=dtype)
    dense[5, 8:11] = dense[5, 20:24] = dense[7, :4] = 1
    with pytest.raises(ArgumentError, match=re.escape(message)):
        estoc.sparsify(dense)


@pytest.mark.parametrize("format", ["fp8", "fp8_row", "int8_row"])
def test_a_quantised_weight_keeps_its_scales(format):
    quantised = estoc.quantize(pruned(torch.randn(6, 40).half()).half(), format)
    weight = estoc.sparsify(quantised)
    assert weight.to_dense().format == quantised.format
    assert torch.equal(weight.dequantize(), quantised.dequantize())


@pytest.mark.parametrize(
    ("weight", "message"),
    [
        (lambda: torch.zeros(8).half(), "at least 2 dimensions"),
        (lambda: torch.zeros(4, 8).double(), "not torch.float64"),
        (lambda: torch.zeros(4, 8).to_sparse(), "ordinary dense tensor"),
        (lambda: estoc.quantize(torch.zeros(4, 32), "mxfp4"), "has them along K"),
    ],
)
def test_what_cannot_be_compressed_is_refused(weight, message):
    with pytest.raises(ArgumentError, match=message):
        estoc.sparsify(weight())


def test_damaged_parts_are_found():
    weight = estoc.sparsify(torch.ones(4, 8, dtype=torch.int8), prune=True)
    with pytest.raises(ArgumentError, match="needs metadata of"):
        replace(weight, metadata=weight.metadata.int())
    for part, message in (
        ({"metadata": weight.metadata | 0xF0}, r"code 0xf in group 1 of row \[0\]"),
        ({"values": weight.values + 1}, "past K = 8"),
        ({"scales": torch.tensor(torch.nan)}, "not finite"),
    ):
        with pytest.raises(ArgumentError, match=message):
            replace(weight, **part).check()
