"""Faults that users of other kernel libraries have reported, and that no operator's own tests cover."""

from types import SimpleNamespace

import pytest
import torch
from attention import reference
from attention.scenarios import qkv

import estoc
from estoc import arch
from estoc.ops import rehearsal
from estoc.runtime import cache, executor
from estoc.xformers import ops


def test_lengths_that_are_tensors_compile_nothing():
    def kernels(*lengths):
        q = torch.empty(1, sum(map(int, lengths)), 2, 64, dtype=torch.bfloat16, device="meta")
        mask = ops.fmha.attn_bias.BlockDiagonalMask.from_seqlens(lengths, device="meta")
        calls = [lambda: ops.memory_efficient_attention(q, q, q, mask)]
        return set(map(cache.key, rehearsal.launches_of(calls, arch.Machine.typical(arch.resolve("sm_80")))))

    built = kernels(100, 200)
    assert built and all(kernels(torch.tensor(length), torch.tensor(300)) == built for length in (1, 77, 640))


def test_the_executor_is_that_of_the_tensors_device_and_not_the_current_one(monkeypatch):
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(9, 0), (8, 6)].__getitem__)
    monkeypatch.setattr(executor, "gpu", lambda index, target: SimpleNamespace(index=index, sm=target.sm))
    monkeypatch.setattr(executor, "_own_gpu", executor._own_gpu.__wrapped__)  # keeps them out of its cache
    found = [executor.for_device(torch.device(name)) for name in ("cuda:1", "cuda:0", "cuda")]
    assert [(each.index, each.sm) for each in found] == [(1, 86), (0, 90), (0, 90)]


@pytest.mark.gpu
def test_a_mask_that_spans_more_than_2_to_the_31(site):
    """With so many keys it is also scanned for the blocks that it hides."""
    mask = torch.empty_strided((130, 1104), (1 << 24, 1), dtype=torch.bool, device="cuda")
    mask.copy_(torch.ones(130, 1104, dtype=torch.bool).triu(200).tril(700))
    arguments = qkv("cuda", 1, 130, 1104, size=128)
    found = reference.check(arguments | {"mask": mask})
    assert torch.equal(found["out"], estoc.attention(**arguments, mask=mask.contiguous()))
