"""The multistage kernels: short sequences on Hopper, heads in pieces, and tiles for every chip."""

import pytest
import torch
from attention import reference
from attention.recording import launches
from attention.scenarios import FP16, ints, padded, paged, qkv
from conftest import visit

import estoc
from estoc import arch
from estoc.fmha.multistage import shapes
from estoc.runtime import cache


@pytest.fixture
def sm_80():
    with visit("sm_80+PTX") as place:
        yield place


def blanks(length, size, batch=8):
    return dict.fromkeys("qkv", torch.empty(batch, length, 4, size, dtype=torch.bfloat16, device="meta"))


def _packed(device):
    """With an empty sequence, and rows that belong to none."""
    starts = ints(device, 2, 5, 5, 38, 47)
    return qkv(device, 1, 50, 50) | {"q_starts": starts, "k_starts": starts, "causal": True}


SHORT = {
    "two tokens": lambda d: qkv(d, 3, 2, 2),
    "one row past a tile": lambda d: qkv(d, 2, 17, 33, heads=4, kv_heads=2),
    "whole tiles": lambda d: qkv(d, 1, 64, 64) | {"causal": True},
    "queries that see nothing": lambda d: qkv(d, 1, 70, 20) | {"causal": True},
    "keys that nothing sees": lambda d: qkv(d, 1, 20, 70, kv_heads=1) | {"window": (9, 3)},
    "packed": _packed,
    "padded": lambda d: padded(d, (17, 0, 40), 9, 40),
    "paged": lambda d: paged(d, (30, 8), 5, 7),
    "heads of 160 and 24": lambda d: qkv(d, 1, 60, 50, size=160, v_size=24, dtype=FP16) | {"causal": True},
    "heads of 256": lambda d: qkv(d, 1, 20, 20, heads=1, size=256),
    "bias and sinks": lambda d: qkv(d, 2, 21, 35) | {
        "bias": torch.randn(2, 21, 35).to(d, torch.bfloat16).requires_grad_(), "sinks": torch.randn(2).to(d),
    },
}  # fmt: skip


@pytest.mark.parametrize("name", SHORT)
def test_short_sequences(hopper, name):
    arguments = SHORT[name](hopper.device)
    assert estoc.explain(estoc.attention, **arguments).backward.config.piece
    runs = []
    for _ in range(2):
        torch.manual_seed(1)
        runs.append(reference.check(arguments, grad_lse=name == "whole tiles"))
    assert all(torch.equal(runs[0][each], runs[1][each]) for each in ("dq", "dk", "dv"))


@pytest.mark.parametrize("size", [64, 96])
def test_warps_of_32_rows(sm_80, size, as_if_long, monkeypatch):
    monkeypatch.setattr(shapes, "_TALL_WAVES", 0)
    reference.check(qkv(sm_80.device, 1, 300, 270, kv_heads=1, size=size) | {"causal": True})


def test_delta_serves_the_hopper_kernel_too(hopper):
    arguments = qkv(hopper.device, 1, 128, 128, size=128)
    arguments["bias"] = torch.randn(2, 128, 128).to(arguments["q"]).requires_grad_()
    backward = estoc.explain(estoc.attention, **arguments).backward
    assert backward.config.backend == "hopper" and backward.dq_config.piece
    reference.check(arguments)


def test_a_float32_output_gives_the_same_gradients(hopper):
    arguments = qkv(hopper.device, 1, 20, 20)
    out, lse = estoc.attention(**arguments, return_lse=True)
    found = (estoc.attention_backward(out, each, lse, **arguments)[:3] for each in (out, out.float()))
    torch.testing.assert_close(*found)


def test_split_keys_of_a_head_that_is_no_power_of_two(sm_80):
    reference.check(qkv(sm_80.device, 1, 70, 300, size=96, v_size=72), backward=False, splits=2)


@pytest.mark.parametrize(
    ("length", "size", "backend"),
    [
        (4, 128, "portable"),
        (49, 64, "portable"),
        (128, 64, "hopper"),
        (277, 160, "portable"),
        (513, 32, "hopper"),
    ],
)
def test_hopper_gives_way_where_its_tiles_are_mostly_padding(length, size, backend):
    backward = estoc.explain(estoc.attention, **blanks(length, size), arch="sm_90a").backward
    assert backward.config.backend == backend and bool(backward.dq_sums) == (backend == "hopper")


@pytest.mark.parametrize("sm", [80, 86, 89, 120])
def test_every_head_gets_tiles_that_fit(sm):
    for size in range(8, 257, 8):
        for length, softcap in ((40, 9.0), (4096, None), (4096, 9.0)):
            report = estoc.explain(estoc.attention, **blanks(length, size, 64), softcap=softcap, arch=str(sm))
            for config in (report.forward.config, report.backward.config, report.backward.dq_config):
                assert 0 <= config.k_width - size < 32 and config.shared_bytes <= arch.CHIPS[sm].shared_bytes
                assert config.resident * config.warps >= (8 if size <= 128 and length > 40 else 2)


@pytest.mark.compiles
def test_the_estimates_of_shared_memory_hold():
    report = estoc.explain(estoc.attention, **blanks(4096, 128), arch="sm_89")
    configs = (report.forward.config, report.backward.dq_config, report.backward.config)
    built = [each for each in launches("sm_89", blanks(4096, 128)) if "multistage" in each.kernel.__name__]
    for config, launch in zip(configs, built, strict=True):
        assert cache.binary_for(launch).resources.shared_bytes <= config.shared_bytes
