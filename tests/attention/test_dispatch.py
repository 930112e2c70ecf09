"""Every target gets a kernel that it can run. None of this needs a GPU."""

from dataclasses import replace
from itertools import product

import pytest
import torch
from attention.assembly import stray_descriptors
from attention.recording import Recorder, launches

import estoc
from estoc import arch
from estoc.runtime import cache, executor

TARGETS = [str(arch.resolve(str(sm))) for sm in arch.CHIPS]
DTYPES = (torch.float16, torch.bfloat16, torch.float32)
MASKS = ("none", "causal", "window", "packed", "padded", "gappy", "paged", "mask", "bias", "float32 bias")
CACHES = ("padded", "gappy", "paged")


def arguments(dtype, size, mask, queries=300, keys=512):
    def blank(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    two, one = blank(2, dtype=torch.int32), blank(1, dtype=torch.int32)
    found = {"q": blank(1, queries, 8, size), "k": blank(1, keys, 2, size), "v": blank(1, keys, 2, size)}
    return found | {
        "none": {},
        "causal": {"causal": True},
        "window": {"window": (64, 0)},
        "packed": {"q_starts": two, "k_starts": two},
        "padded": {"k_lengths": one},
        "gappy": {"k_starts": one, "k_lengths": one},
        "paged": {"page_table": blank(1, 4, dtype=torch.int32), "k_lengths": one},
        "mask": {"mask": blank(queries, keys, dtype=torch.bool)},
        "bias": {"bias": blank(8, queries, keys)},
        "float32 bias": {"bias": blank(8, queries, keys, dtype=torch.float32).requires_grad_()},
    }[mask]  # fmt: skip


@pytest.mark.parametrize("target", TARGETS)
def test_every_choice_is_legal_and_hopper_kernels_stay_on_hopper(target):
    for dtype, size, mask, queries in product(DTYPES, (8, 40, 64, 128, 160, 256, 512), MASKS, (1, 20, 300)):
        report = estoc.explain(estoc.attention, **arguments(dtype, size, mask, queries, 1024), arch=target)
        tuned = target == "sm_90a" and dtype != torch.float32
        assert (report.forward.config.backend == "hopper") == (
            queries == 300 and (tuned or (target == "sm_90a" and size <= 128 and mask not in CACHES))
        )
        assert (report.backward.config.backend == "hopper") == (
            tuned and size <= 256 and mask not in ("gappy", "paged")
        )
        for config in filter(
            None, (report.forward.config, report.backward.config, report.backward.dq_config)
        ):
            assert config.shared_bytes <= report.machine.target.chip.shared_bytes, str(report)


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("target", "dtype", "size", "mask", "queries"),
    [
        ("sm_80", torch.bfloat16, 128, "packed", 300),
        ("sm_86", torch.float32, 512, "float32 bias", 300),
        ("sm_89", torch.float16, 256, "mask", 20),
        ("sm_90a", torch.bfloat16, 128, "packed", 300),
        ("sm_90a", torch.float16, 256, "bias", 300),
        ("sm_90a", torch.float32, 64, "none", 300),
        ("sm_90a", torch.float16, 20, "none", 300),
        ("sm_100a", torch.bfloat16, 128, "bias", 300),
        ("sm_103a", torch.float32, 64, "causal", 300),
        ("sm_120a", torch.float16, 128, "paged", 1),
    ],
)
def test_kernels_build_within_the_targets_limits(target, dtype, size, mask, queries, tmp_path):
    for launch in launches(target, arguments(dtype, size, mask, queries, 1024 if queries > 20 else 512)):
        binary = cache.binary_for(launch)
        assert binary.resources.shared_bytes <= launch.target.chip.shared_bytes
        assert binary.resources.tensor_memory_columns <= 512
        if "wgmma" in binary.ptx:
            assert not stray_descriptors(binary.cubin, tmp_path)
        if binary.name.startswith("hopper"):
            assert "serialized" not in binary.log


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize("masks", [("none", "causal", "window"), ("packed",), ("paged",), ("mask",)])
@pytest.mark.parametrize(("size", "first"), [(64, 1), (128, 300)])
def test_a_new_length_compiles_nothing(target, masks, size, first):
    gpu = Recorder(target)
    gpu.machine = replace(gpu.machine, real=True)
    with executor.using("meta", gpu):
        estoc.attention(**arguments(torch.bfloat16, size, masks[0], first))
    built = set(map(cache.key, gpu.launches))
    for rows, keys, mask in product((1, 3, 20, 197, 50000), (128, 99968), masks):
        found = launches(target, arguments(torch.bfloat16, size, mask, rows, keys), backward=False)
        assert set(map(cache.key, found)) <= built, (rows, keys, mask)


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
@pytest.mark.parametrize(
    ("size", "mask", "first"), [(128, "causal", 300), (32, "packed", 1), (160, "none", 20), (64, "bias", 70)]
)
def test_a_new_length_compiles_no_backward_kernel(target, size, mask, first):
    gpu = Recorder(target)
    gpu.machine = replace(gpu.machine, real=True)
    given = arguments(torch.bfloat16, size, mask, first)
    with executor.using("meta", gpu):
        estoc.attention_backward(given["q"], *estoc.attention(**given, return_lse=True), **given)
    built = set(map(cache.key, gpu.launches))
    for lengths in product((2, 33, 128, 197, 50000), (8, 64, 136, 512, 100000)):
        found = launches(target, arguments(torch.bfloat16, size, mask, *lengths))
        assert set(map(cache.key, found)) <= built, lengths


@pytest.mark.parametrize("mask", ["none", "padded", "paged", "packed"])
@pytest.mark.parametrize("keys", [8192, 32768, 1 << 20])
def test_one_long_sequence_fills_the_machine(mask, keys):
    report = estoc.explain(estoc.attention, **arguments(torch.bfloat16, 128, mask, 1, keys), arch="sm_90a")
    assert report.forward.grid.splits * 2 > 0.9 * report.machine.sms  # it has two key heads


@pytest.mark.parametrize(
    ("batch", "keys", "split"), [(16, 256, 0), (16, 8192, 0), (12, 1024, 0), (4, 1024, 1)]
)
def test_decoding_is_split_only_if_its_blocks_cannot_draw_the_bandwidth(batch, keys, split):
    given = arguments(torch.bfloat16, 128, "none", 1, keys)
    given = {name: each.new_empty(4 * batch, *each.shape[1:]) for name, each in given.items()}
    assert bool(estoc.explain(estoc.attention, **given, arch="sm_90a").forward.grid.split_items) == split


def test_broadcast_float32_keys_are_not_copied():
    given = arguments(torch.float32, 64, "none")
    given["k"] = given["k"][:, :, :1].expand_as(given["k"])
    assert estoc.explain(estoc.attention, **given, splits=1, arch="sm_90a").forward.workspace_bytes == 0


def test_a_refusal_says_why_and_what_works():
    with pytest.raises(estoc.UnsupportedError, match=r"wgmma.*sm_120a.*backend='portable'"):
        estoc.explain(estoc.attention, **arguments(torch.float16, 128, "none"), backend="hopper", arch="12.0")
    with pytest.raises(estoc.UnsupportedError, match="float64"):
        estoc.explain(estoc.attention, **arguments(torch.float64, 128, "none"), arch="sm_90a")


def test_explain_names_the_kernels_and_those_passed_over():
    q, k, v = (each.transpose(1, 2) for each in arguments(torch.float16, 128, "none", 1, 32768).values())
    report = estoc.explain(estoc.scaled_dot_product_attention, q, k, v, enable_gqa=True, arch="sm_90a")
    assert report.forward.grid.tickets > 0.9 * report.machine.sms
    assert "4 heads to a tile" in str(report) and "not hopper: with so few queries" in str(report)
    assert "PyTorch computes" in estoc.explain(estoc.attention, **arguments(torch.float16, 128, "none"))
