"""The types and layouts that Hopper's tensor cores take."""

import pytest
import torch
from sim.running import run
from sim.test_rules import fails
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import tiles

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
PLAIN = gl.constexpr(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0]))


@gluon.jit
def in_shared(pointer, contiguous_in_k: gl.constexpr):
    rows, cols = tiles.indices(64, 64, PLAIN)
    values = gl.load(pointer + (rows * 64 + cols if contiguous_in_k else cols * 64 + rows))
    buffer = gl.allocate_shared_memory(values.dtype, [64, 64], tiles.swizzled([64, 64], values.dtype), values)
    return buffer if contiguous_in_k else buffer.permute((1, 0))


@gluon.jit
def product(a, b, out, how: gl.constexpr):
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 32])
    left, right = in_shared(a, how != "A transposed"), in_shared(b, how != "B transposed")
    hopper.fence_async_shared()
    if how == "A in registers":
        left = left.load(gl.DotOperandLayout(0, sums, 32 // left.dtype.primitive_bitwidth))
    junk = gl.full([64, 64], 7, out.dtype.element_ty, sums)
    rows, cols = tiles.indices(64, 64, sums)
    gl.store(out + rows * 64 + cols, hopper.warpgroup_mma(left, right.permute((1, 0)), junk, use_acc=False))


def check(left, right, how="", sums=None):
    a, b = (torch.randint(-4, 5, (64, 64)).to(dtype) for dtype in (left, right))
    out = torch.zeros(64, 64, dtype=sums or (torch.float32 if left.is_floating_point else torch.int32))
    run(product, a, b, out, how)
    assert torch.equal(out.double(), a.double() @ b.double().T)


@pytest.mark.parametrize("how", ["", "A in registers"])
@pytest.mark.parametrize("types", [(E4M3, E5M2), (torch.int8,) * 2, (torch.float32,) * 2])
def test_8_and_32_bit_operands(types, how):
    check(*types, how)


@pytest.mark.parametrize("how", ["A transposed", "B transposed"])
def test_only_16_bit_operands_can_be_transposed(how):
    check(torch.float16, torch.float16, how)
    for dtype in (E4M3, torch.int8, torch.float32):
        with fails("invalid", f"{how[0]} must be contiguous in K"):
            check(dtype, dtype, how)


@pytest.mark.parametrize(
    ("left", "right", "sums", "pattern"),
    [
        (torch.uint8, torch.int8, None, "all integers for int8"),
        (torch.int8, E4M3, None, "cannot multiply"),
        (torch.int8, torch.int8, torch.float32, "cannot be summed"),
    ],
)
def test_types_that_no_mma_takes(left, right, sums, pattern):
    with fails("invalid", pattern):
        check(left, right, sums=sums)


def test_tf32_drops_the_low_13_bits():
    a, out = torch.full((64, 64), 1 + 2**-10 + 2**-11 + 2**-12), torch.zeros(64, 64)
    run(product, a, torch.eye(64), out, "")
    assert (out == 1 + 2**-10).all()
