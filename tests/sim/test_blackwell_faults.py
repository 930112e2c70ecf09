"""Faults planted in the real Blackwell kernel. Each must be caught under every seed."""

from dataclasses import replace

import pytest
import torch
import triton.language as tl
from sim.test_faults import COLLISION, leave_out, other_phase, plant, relaxed, scale_bytes
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell, hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

import estoc
from estoc import arch
from estoc.device import channel, ptx
from estoc.gemm.blackwell import atoms, backend, geometry, mainloops, takeover
from estoc.sim import SimulationError, simulate
from estoc.sim.scheduler import current_role
from estoc.sim.translate import resolve

pytestmark = pytest.mark.skipif(arch.triton_version() < backend.OLDEST_TRITON, reason="needs a later Triton")

STAGES = 3  # no other ring has this length
SUMS, REPLIES = 2, 4
DISORDER = (*COLLISION, "barrier", "deadlock")


def multiply(seed, **options):
    """One cluster of two pairs takes many tiles, so every ring wraps."""
    generator = torch.Generator().manual_seed(0)
    a = torch.randint(-2, 3, (768, 320), generator=generator).bfloat16()
    b = torch.randint(-2, 3, (320, 256), generator=generator).bfloat16()
    usual = {"tile": (256, 32, 64), "cluster": (2, 2), "stages": STAGES, "decomposition": "data_parallel"}
    with simulate("sm_100a", sms=4, seed=seed):
        out = estoc.matmul(a, b, **usual | options)
    assert torch.equal(out, (a.float() @ b.float()).bfloat16())


def skip_on_ring(length):
    return lambda real, ring, *args: None if ring.full.shape[0] == length else real(ring, *args)


def change_barriers(length, arrivals=None, by=0, group=None):
    """Of the rings of this length, change the one that has these `arrivals`, or the one that is shared."""

    def fault(real, count, wanted, shared_by=1):
        if count == length and (wanted == arrivals or (group and shared_by > 1)):
            return real(count, wanted + by, group or shared_by)
        return real(count, wanted, shared_by)

    return fault


def commit_to_the_pair_only(real, barrier, descs=()):
    return real(barrier)


def arrive_at_once(real, barrier, descs=()):
    return real(barrier, descs=descs) if descs else resolve(mbarrier.arrive)(barrier)


def skip_cluster_barrier(last):
    return lambda real, cluster: None if (len(current_role().block.roles) > 1) == last else real(cluster=True)


def ask_once_more(real, replies, turn):
    block = yield from real(replies, turn)
    if block < 0 and current_role().number == 3:
        yield from resolve(takeover.ask)(replies, turn + 1)
    return block


FAULTS = {
    "MMA before the load": (channel, "wait", skip_on_ring(STAGES), DISORDER),
    "epilogue before the MMA": (channel, "wait", skip_on_ring(SUMS), COLLISION),
    "reply read too soon": (channel, "wait", skip_on_ring(REPLIES), (*COLLISION, "barrier")),
    "load before the MMA ends": (channel, "wait_until_free", skip_on_ring(STAGES), (*COLLISION, "barrier")),
    "MMA before the epilogue ends": (channel, "wait_until_free", skip_on_ring(SUMS), DISORDER),
    "wrong phase": (mbarrier, "wait", other_phase, DISORDER),
    "arrival count too high": (channel, "barriers", change_barriers(STAGES, 2, by=+1), ("deadlock",)),
    "arrival count too low": (channel, "barriers", change_barriers(STAGES, 2, by=-1), DISORDER),
    "MMA waits for one SM's loads": (channel, "barriers", change_barriers(STAGES, group=1), DISORDER),
    "MMA waits for one SM's epilogue": (channel, "barriers", change_barriers(SUMS, group=1), DISORDER),
    "reply waits for one block": (channel, "barriers", change_barriers(REPLIES, group=1), DISORDER),
    "commit is not multicast": (blackwell, "tcgen05_commit", commit_to_the_pair_only, DISORDER),
    "arrival in place of a commit": (blackwell, "tcgen05_commit", arrive_at_once, COLLISION),
    "too many bytes": (mbarrier, "expect", scale_bytes(2), ("deadlock",)),
    "too few bytes": (mbarrier, "expect", scale_bytes(0.5), DISORDER),
    "no cluster barrier at the start": (gl, "barrier", skip_cluster_barrier(last=False), ("barrier",)),
    "no cluster barrier at the end": (gl, "barrier", skip_cluster_barrier(last=True), ("in flight",)),
    "asking after a refusal": (takeover, "next_block", ask_once_more, ("invalid",)),
    "missing fence": (hopper, "fence_async_shared", leave_out, ("missing fence",)),
    "missing store wait": (tma, "store_wait", leave_out, COLLISION),
    "missing wait for the previous kernel": (ptx, "wait_for_previous_kernel", leave_out, ("early access",)),
}


@pytest.mark.parametrize("seed", range(3))
def test_the_kernel_passes_without_a_fault(seed):
    multiply(seed)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("fault", FAULTS)
def test_a_fault_is_caught(monkeypatch, fault, seed):
    module, name, change, kinds = FAULTS[fault]
    plant(monkeypatch, module, name, change)
    with pytest.raises(SimulationError, match=r"\.py:\d+: \w") as caught:
        multiply(seed)
    assert caught.value.kind in kinds


def test_a_block_may_not_end_before_the_commits_that_are_sent_to_it(monkeypatch):
    def skip_the_drain(real, ring, step):
        return None if ring.full.shape[0] == STAGES and step >= STAGES else real(ring, step)

    plant(monkeypatch, channel, "wait_until_free", skip_the_drain)
    a = torch.ones(256, 64 * STAGES).half()
    with simulate("sm_100a"), pytest.raises(SimulationError, match=r"^in flight: .*the commit by"):
        estoc.matmul(a, a[:64].T, tile=(256, 32, 64), cluster=(2, 2), stages=STAGES, splits=1)


def test_operands_in_the_wrong_block_are_caught(monkeypatch):
    spread = geometry.b_spread
    monkeypatch.setattr(geometry, "b_spread", lambda *shape: spread(*shape)[::-1])
    with pytest.raises(SimulationError, match=r"^invalid: this MMA needs"):
        multiply(0)


def test_a_fault_in_the_fixup_is_caught(monkeypatch):
    plant(monkeypatch, tl, "atomic_add", relaxed)
    with pytest.raises(SimulationError, match=r"^race: [\s\S]*fixup\.py:\d+"):
        multiply(0, decomposition="split_k", splits=3)


def multiply_scaled(seed, names=("mxfp8", "mxfp4")):
    generator = torch.Generator().manual_seed(0)
    x, weight = (
        estoc.quantize(
            torch.randint(-4, 5, (rows, 20, 32), generator=generator).mul(sizes).flatten(1).float(), name
        )
        for rows, name in zip((512, 256), names, strict=True)
        for sizes in [2 ** torch.randint(3, (rows, 20, 1), generator=generator)]
    )
    with simulate("sm_100a", sms=4, seed=seed):
        out = estoc.linear(
            x, weight, out_dtype=torch.float32, tile=(256, 128, 128), cluster=(2, 2), stages=STAGES, splits=1
        )
    assert torch.equal(out, x.dequantize() @ weight.dequantize().T)


def share_the_scales(monkeypatch):
    first = {}
    real = resolve(blackwell.allocate_tensor_memory)

    def allocate(dtype, shape, layout):
        return first.setdefault((current_role().block, layout), real(dtype, shape, layout))

    monkeypatch.setattr(blackwell, "allocate_tensor_memory", allocate)


def change_feed(monkeypatch, form, change):
    real = backend.feed

    def feed(problem, matrix, tile, spread, **fields):
        found = real(problem, matrix, tile, spread, **fields)
        return change(found) if fields.get("form") == form else found

    for module in (backend, mainloops):
        monkeypatch.setattr(module, "feed", feed)


def remap(**fields):
    return lambda feed: feed._replace(matrix=feed.matrix._replace(tma=replace(feed.matrix.tma, **fields)))


def plain_order(real, shape, spread):
    layout = real(shape, spread)
    return replace(layout, offset_bases=sorted(layout.offset_bases))


def retype_scales(monkeypatch):
    real = mainloops.Scaled.step

    def step(*args):
        found = real(*args)
        return found._replace(format=found.format._replace(dtype=gl.float8e4nv))

    monkeypatch.setattr(mainloops.Scaled, "step", step)


def planted(module, name, fault):
    return lambda monkeypatch: plant(monkeypatch, module, name, fault)


def exchange_scales(real, a, b, sums, a_scales, b_scales, *types, **options):
    return real(a, b, sums, b_scales, a_scales, *types, **options)


SCALED_FAULTS = {
    "copy before the load": (planted(channel, "wait", skip_on_ring(STAGES)), "in flight|overwritten"),
    "load before the copy ends": (
        planted(channel, "wait_until_free", skip_on_ring(STAGES)),
        "overwritten|barrier",
    ),
    "all stages share their scales": (share_the_scales, "overwritten: this copy .* tensor memory"),
    "scales are not counted": (
        planted(mbarrier, "expect", lambda real, at, size: real(at, size & -2048 or size)),
        "barrier|in flight|overwritten",
    ),
    "scales of the other operand": (
        planted(blackwell, "tcgen05_mma_scaled", exchange_scales),
        "invalid: this MMA needs .* scales",
    ),
    "scales in rows": (planted(atoms, "layout", plain_order), "invalid: scales are copied in atoms"),
    "scales of the wrong type": (retype_scales, "invalid: e4m3 scales need"),
    "FP4 without padding": (
        lambda patch: change_feed(patch, "padded_fp4", remap(form="swizzled")),
        "invalid: FP4 is padded",
    ),
    "padded FP4 on odd lines": (
        lambda patch: change_feed(patch, "padded_fp4", remap(strides=(32, 32, 304, 1))),
        "broken promise: .* multiples of 32",
    ),
    "scales read before they are arranged": (
        planted(ptx, "wait_for_previous_kernel", leave_out),
        "early access",
    ),
}


@pytest.mark.parametrize("seed", range(2))
def test_block_scales_pass_without_a_fault(seed):
    multiply_scaled(seed)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("fault", SCALED_FAULTS)
def test_a_fault_with_block_scales_is_caught(monkeypatch, fault, seed):
    install, pattern = SCALED_FAULTS[fault]
    install(monkeypatch)
    with pytest.raises(SimulationError, match=f"^({pattern})"):
        multiply_scaled(seed)


def test_scales_that_are_never_copied_are_poison(monkeypatch):
    plant(monkeypatch, blackwell, "tcgen05_copy", leave_out)
    with pytest.raises(AssertionError):
        multiply_scaled(0)


def test_int8_on_a_chip_without_it_is_caught(monkeypatch):
    monkeypatch.setattr(mainloops.Narrow, "operands_rule", lambda *_: None)
    a = torch.ones(32, 32, dtype=torch.int8)
    with simulate("sm_103a"), pytest.raises(SimulationError, match="no tcgen05_int8"):
        estoc.matmul(a, a)


def multiply_split(seed):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-300, 301, shape, generator=generator).float() for shape in ((512, 192), (192, 32)))
    with simulate("sm_100a", sms=2, seed=seed):
        out = estoc.matmul(a, b, precision="bf16x6", tile=(256, 32, 32), stages=STAGES, splits=1)
    assert torch.equal(out, a @ b)


PROMOTION_FAULTS = {
    "sums added before their MMAs end": (channel, "wait", skip_on_ring(SUMS), COLLISION),
    "MMA before the sums are added": (channel, "wait_until_free", skip_on_ring(SUMS), DISORDER),
    "the total's buffer is given back": (
        channel,
        "release",
        lambda real, ring, step, pred=True: real(ring, step),
        DISORDER,
    ),
    "earlier buffers are kept": (
        channel,
        "release",
        lambda real, ring, step, *pred: None if pred else real(ring, step),
        ("deadlock",),
    ),
}


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("fault", PROMOTION_FAULTS)
def test_a_fault_in_the_promotion_is_caught(monkeypatch, fault, seed):
    monkeypatch.setattr(mainloops.Split, "sum_buffers", lambda *_: SUMS)  # so that the ring can be told apart
    multiply_split(seed)
    module, name, change, kinds = PROMOTION_FAULTS[fault]
    plant(monkeypatch, module, name, change)
    with pytest.raises(SimulationError) as caught:
        multiply_split(seed)
    assert caught.value.kind in kinds
