"""The rules of tensor memory and tcgen05, on one SM, which every supported Triton can express."""

import pytest
import torch
from sim.running import run
from sim.test_rules import fails
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import channel, tiles

ROWS = gl.constexpr(gl.BlockedLayout([1, 32], [32, 1], [4, 1], [0, 1]))
SUMS = gl.constexpr(blackwell.TensorMemoryLayout((128, 32), 1))


@gluon.jit
def twice_the_product(out, fault: gl.constexpr):
    """1 + 2 * (ones @ ones), by two MMAs into the left half of a tile of sums."""
    a = gl.allocate_shared_memory(gl.float16, [128, 32], tiles.swizzled([128, 32], gl.float16))
    a.store(gl.full([128, 32], 1, gl.float16, ROWS))
    b = a.slice(0, 32)
    done = channel.barriers(1, 1).index(0)
    if fault != "no fence":
        blackwell.fence_async_shared()
    both = blackwell.allocate_tensor_memory(gl.float32, [128, 64], SUMS)
    sums = both.slice(0, 32)
    if fault != "fresh sums":
        sums.store(gl.full([128, 32], 1, gl.float32, ROWS))
    blackwell.tcgen05_mma(a, b, sums)
    if fault == "early commit":
        blackwell.tcgen05_commit(done)
    if fault == "operand overwritten":
        a.store(gl.full([128, 32], 2, gl.float16, ROWS))
    if fault == "sums overwritten":
        sums.store(gl.full([128, 32], 2, gl.float32, ROWS))
    if fault == "other shape":
        blackwell.tcgen05_mma(a, b.slice(0, 16, 1), sums.slice(0, 16))
    if fault == "ragged":
        blackwell.tcgen05_mma(a, b.slice(0, 4, 1), both.slice(32, 4))
    both.slice(32, 32).store(gl.full([128, 32], 5, gl.float32, ROWS))  # no MMA uses these columns
    blackwell.tcgen05_mma(a, b, sums, mbarriers=[done], mbarrier_preds=[fault != "early commit"])
    if fault != "no wait":
        mbarrier.wait(done, 0)
    rows, cols = tiles.indices(128, 32, ROWS)
    gl.store(out + rows * 32 + cols, sums.load(ROWS))


def product(fault="", target="sm_100a"):
    out = torch.zeros(128, 32)
    run(twice_the_product, out, fault, target=target)
    return out


def test_mmas_on_the_same_sums_need_no_wait_between_them():
    assert (product() == 65).all()


def test_fresh_tensor_memory_is_poison():
    assert product("fresh sums").isnan().all()


@pytest.mark.parametrize(
    ("fault", "kind", "pattern"),
    [
        ("no wait", "in flight", "tensor memory"),
        ("early commit", "in flight", "tensor memory"),
        ("no fence", "missing fence", "MMA"),
        ("operand overwritten", "overwritten", "shared memory"),
        ("sums overwritten", "overwritten", "tensor memory"),
        ("other shape", "overwritten", "tensor memory"),
        ("ragged", "invalid", "steps of 8"),
    ],
)
def test_a_broken_rule_is_caught(fault, kind, pattern):
    with fails(kind, pattern):
        product(fault)


@pytest.mark.parametrize("target", ["sm_90a", "sm_120a"])
def test_other_chips_have_no_tensor_memory(target):
    with fails("invalid", "no tcgen05"):
        product(target=target)


@gluon.jit
def idle():
    pass


@gluon.jit
def read(sums):
    sums.load(ROWS)


@gluon.jit
def read_with_one_warp():
    sums = blackwell.allocate_tensor_memory(gl.float32, [128, 32], SUMS)
    gl.warp_specialize([(idle, ()), (read, (sums,))], [1], [24])


def test_one_warp_cannot_read_every_lane():
    with fails("invalid", "quarter"):
        run(read_with_one_warp, target="sm_100a")
