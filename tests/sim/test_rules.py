"""Each rule, on the smallest kernel that can keep or break it."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from sim.running import launch, run
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from estoc.device import compat, ptx
from estoc.errors import ArgumentError
from estoc.runtime.launch import Pointer, TensorMap
from estoc.sim import SimulationError, scheduler, simulate


def fails(kind, pattern=""):
    return pytest.raises(SimulationError, match=rf"^{kind}: [\s\S]*{pattern}")


def flags(count=4):
    return torch.zeros(count, dtype=torch.int32)


@triton.jit
def copy(source, out, start, count):
    lanes = tl.arange(0, 16)
    tl.store(out + lanes, tl.load(source + start + lanes, lanes < count))


@pytest.mark.parametrize(("start", "count"), [(-1, 4), (0, 13), (9, 4)])
def test_bounds_are_the_views_own(start, count):
    view = torch.zeros(8, 8)[1:3, :4]  # 12 elements from first to last, with storage on both sides
    run(copy, view, torch.zeros(16), 0, 12)
    with fails("out of bounds", r"`source`[\s\S]*test_rules.py:\d+: tl.store\(out"):
        run(copy, view, torch.zeros(16), start, count)


def test_masked_lanes_without_a_default_are_poison():
    out = torch.zeros(16)
    run(copy, torch.ones(4), out, 0, 4)
    assert (out[:4] == 1).all() and out[4:].isnan().all()


def test_an_aligned_pointer_must_be_aligned():
    odd = torch.zeros(32)[1:]
    run(copy, [Pointer(0, torch.float32, aligned=False), odd], torch.zeros(16), 0, 16)
    with fails("broken promise", "16 bytes"):
        run(copy, odd, torch.zeros(16), 0, 16)


def test_fresh_tensors_are_poisoned():
    with simulate("sm_80"):
        assert torch.empty(5).isnan().all()
        assert torch.empty_strided((2, 2), (4, 1), dtype=torch.bfloat16).isnan().all()


@triton.jit
def copy_word(source, out, shift):
    word = tl.load((source.to(tl.int64) + shift).to(tl.pointer_type(tl.uint64)))
    tl.store(out.to(tl.pointer_type(tl.uint64)), word)


def test_cast_pointers_are_checked_too():
    view, out = torch.arange(64, dtype=torch.int16)[9:22], torch.zeros(4, dtype=torch.int16)
    source = [Pointer(0, torch.int16, aligned=False), view]
    run(copy_word, source, out, 6)
    assert out.tolist() == [12, 13, 14, 15]
    with fails("broken promise", "misaligned"):
        run(copy_word, source, out, 8)
    for shift in (-2, 22):
        with fails("out of bounds", "`source`"):
            run(copy_word, source, out, shift)


@triton.jit
def follower(out, waits: tl.constexpr):
    if waits:
        ptx.wait_for_previous_kernel()
    tl.store(out, 1)


def test_a_dependent_launch_must_wait():
    run(follower, flags(), True, dependent=True)
    with fails("early access"):
        run(follower, flags(), False, dependent=True)


def test_instructions_must_exist_on_the_target():
    with fails("invalid", "sm_80 has no pdl"):
        run(follower, flags(), True, target="sm_80")


def test_counters_must_end_at_zero():
    with simulate("sm_90a") as simulator:
        with fails("counters", "counter 0 at 1"):
            launch(simulator, follower, simulator.counters(), False)
        assert not simulator.counters().any()


@triton.jit
def hand_over(data, flag, out, barrier: tl.constexpr, release: tl.constexpr, acquire: tl.constexpr):
    lanes = tl.arange(0, 16)
    if tl.program_id(0) == 0:
        tl.store(data + lanes, lanes)
        if barrier:
            tl.debug_barrier()
        tl.atomic_add(flag, 1, sem=release)
    else:
        while tl.atomic_add(flag, 0, sem=acquire) == 0:
            pass
        tl.store(out + lanes, tl.load(data + lanes))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "fault", [(False, "release", "acquire"), (True, "relaxed", "acquire"), (True, "release", "relaxed")]
)
def test_data_between_blocks_needs_barrier_release_and_acquire(fault, seed):
    out = flags(16)
    run(hand_over, flags(16), flags(), out, True, "release", "acquire", blocks=2, seed=seed)
    assert out.tolist() == list(range(16))
    with fails("race", r"tl.store\(data[\s\S]*tl.load\(data"):
        run(hand_over, flags(16), flags(), out, *fault, blocks=2, seed=seed)


def test_two_blocks_may_not_write_one_element():
    with fails("race"):
        run(follower, flags(), False, blocks=2)


@triton.jit
def meet(flag):
    tl.atomic_add(flag, 1)
    while tl.atomic_add(flag, 0) < tl.num_programs(0):
        pass


def test_waiting_for_a_block_that_cannot_start_is_a_deadlock(monkeypatch):
    monkeypatch.setattr(scheduler, "POLL_LIMIT", 500)
    run(meet, flags(), blocks=3, resident=3)
    with fails("deadlock", r"1 blocks have not started[\s\S]*polls global memory[\s\S]*while tl.atomic_add"):
        run(meet, flags(), blocks=3, resident=2)


@triton.jit
def queue(ticket, order):
    tl.store(order + tl.atomic_add(ticket, 1), tl.program_id(0))


def test_the_seed_alone_picks_the_order():
    def order(seed):
        out = flags(12)
        run(queue, flags(), out, blocks=12, seed=seed)
        return out.tolist()

    assert order(1) == order(1) != order(2)


@pytest.mark.parametrize("option", ["sms", "resident"])
def test_a_machine_needs_room_for_a_block(option):
    with pytest.raises(ArgumentError, match=option), simulate("sm_90a", **{option: 0}):
        pass


BOX = (16, 32)


def mapped(slot, tensor, **changes):
    return [
        replace(TensorMap(slot, tensor.dtype, tuple(tensor.shape), tensor.stride(), BOX), **changes),
        tensor,
    ]


@gluon.jit
def bounce(source, out, row, col, skip: gl.constexpr):
    """Load a box, add one, and store it at the origin. `skip` names a step to leave out."""
    box: gl.constexpr = source.descriptor.block_type
    buffer = gl.allocate_shared_memory(box.element_ty, box.shape, source.descriptor.layout)
    barrier = gl.allocate_shared_memory(gl.int64, [1], mbarrier.MBarrierLayout())
    if skip != "init":
        mbarrier.init(barrier, 1)
    if skip != "load":
        mbarrier.expect(barrier, box.nbytes)
        compat.tma_load(source.descriptor, [row, col], barrier, buffer)
        if skip != "wait":
            mbarrier.wait(barrier, 0)
    buffer.store(buffer.load(gl.BlockedLayout([1, 4], [4, 8], [4, 1], [1, 0])) + 1)
    if skip != "fence":
        hopper.fence_async_shared()
    compat.tma_store(out.descriptor, [0, 0], buffer)
    if skip != "store_wait":
        tma.store_wait(0)


def test_tma_fills_with_zeros_and_clips():
    source, canvas = torch.randn(20, 40), torch.zeros(*BOX)
    run(bounce, mapped(0, source), mapped(1, canvas[:10, :28]), -2, 16, "")
    expected = torch.zeros(*BOX)
    expected[:10, :28] = 1
    expected[2:10, :24] += source[:8, 16:]
    assert torch.equal(canvas, expected)


def test_shared_memory_starts_poisoned():
    out = torch.zeros(*BOX)
    run(bounce, mapped(0, torch.ones(*BOX)), mapped(1, out), 0, 0, "load")
    assert out.isnan().all()


@pytest.mark.parametrize(
    ("skip", "kind", "pattern"),
    [
        ("init", "barrier", "not initialised"),
        ("wait", "in flight", r"compat.tma_load[\s\S]*buffer.load"),
        ("fence", "missing fence", r"buffer.store[\s\S]*compat.tma_store"),
        ("store_wait", "in flight", r"block ends[\s\S]*compat.tma_store"),
    ],
)
def test_each_step_of_a_copy_is_needed(skip, kind, pattern):
    with fails(kind, pattern):
        run(bounce, mapped(0, torch.ones(*BOX)), mapped(1, torch.ones(*BOX)), 0, 0, skip)


@pytest.mark.parametrize(
    ("changes", "col", "kind", "pattern"),
    [
        ({}, 2, "broken promise", "last coordinate"),
        ({"strides": (30, 1)}, 0, "broken promise", "multiples of 16 bytes"),
        ({"block": (512, 32)}, 0, "broken promise", "1 to 256"),
        ({"block": (16, 2)}, 0, "broken promise", "box rows"),
        ({"shape": (17, 32)}, 0, "out of bounds", "fewer than its map"),
    ],
)
def test_tensor_map_rules(changes, col, kind, pattern):
    with fails(kind, pattern):
        run(bounce, mapped(0, torch.ones(*BOX), **changes), mapped(1, torch.ones(*BOX)), 0, col, "")


@gluon.jit
def fill(buffer):
    buffer.store(gl.zeros(buffer.shape, buffer.dtype, gl.AutoLayout()))


@gluon.jit
def halves(second: gl.constexpr):
    buffer = gl.allocate_shared_memory(gl.float32, [16, 64], gl.NVMMASharedLayout(128, 32, 2))
    gl.warp_specialize(
        [(fill, (buffer.slice(0, 32, 1),)), (fill, (buffer.slice(second.value, 32, 1),))], [4], [40]
    )


def test_views_collide_only_where_they_share_bytes():
    run(halves, tl.constexpr(32))
    with fails("overwritten"):
        run(halves, tl.constexpr(16))
    with fails("out of bounds"):
        run(halves, tl.constexpr(48))


@gluon.jit
def two_products(out, outstanding: gl.constexpr, overwrites: gl.constexpr):
    """Issue two MMAs, wait, and use the first."""
    layout: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16])
    tiles = gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], gl.NVMMASharedLayout(128, 16, 2))
    for index in gl.static_range(2):
        tiles.index(index).store(gl.full([64, 64], index + 1, gl.bfloat16, layout))
    hopper.fence_async_shared()
    junk = gl.full([64, 64], float("nan"), gl.float32, layout)
    first = hopper.warpgroup_mma(tiles.index(0), tiles.index(0), junk, use_acc=False, is_async=True)
    second = hopper.warpgroup_mma(tiles.index(1), tiles.index(1), junk, use_acc=False, is_async=True)
    gl.store(out, gl.max(hopper.warpgroup_mma_wait(outstanding, (first,))))
    fill(tiles.index(overwrites))
    hopper.warpgroup_mma_wait(0, (second,))


def test_mmas_retire_in_order():
    out = torch.zeros(1)
    run(two_products, out, tl.constexpr(1), 0)
    assert out.item() == 64
    with fails("in flight", r"accumulator[\s\S]*first = hopper"):
        run(two_products, out, tl.constexpr(2), 0)
    with fails("overwritten", "second = hopper"):
        run(two_products, out, tl.constexpr(1), 1)
