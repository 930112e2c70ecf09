"""The sweep of attention, through each of its interfaces. The peer is the fastest of PyTorch's backends."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

import estoc
from estoc.bench import attention
from estoc.bench.attention_workload import Workload, rival
from estoc.bench.harness import OURS, Case
from estoc.bench.shapes import log_uniform
from estoc.xformers import ops as xops

Attend = Callable[..., Tensor]


def _through_sdpa(work: Workload, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    out = estoc.scaled_dot_product_attention(q, k, v, bias, is_causal=work.causal, enable_gqa=True)
    return out.transpose(1, 2)


def _through_xformers(work: Workload, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
    return xops.memory_efficient_attention(q, k, v, xops.LowerTriangularMask() if work.causal else bias)


def case(work: Workload, attend: Attend, note: str = "", only: str = "") -> Case:
    """With `only`, that peer alone."""
    peers = attention.peers(work, flex=False)
    rivals = {f"PyTorch: {name}": rival(each) for name, each in peers.items() if only in ("", name)}
    label = str(work) + " fp16" * (work.dtype == torch.float16) + f" {note}" * bool(note)
    return Case(
        label,
        work.flops,
        work.inputs,
        {OURS: rival(attend), **rivals},
        work.checker,
        rehearse=work.rehearse,
        costs=True,
    )


def workloads(rng: random.Random, sizes: tuple[int, ...], lengths: tuple[int, int]) -> Iterator[Workload]:
    """Causal or not, with a backward pass or not, in turn."""
    for index, size in enumerate(itertools.cycle(sizes)):
        length, heads = log_uniform(rng, *lengths), log_uniform(rng, 4, 32)
        batch = max(1, log_uniform(rng, 2048, 32768) // length)
        yield Workload(
            batch, length, heads, size, length, heads, causal=index % 4 > 1, backward=index % 2 == 1
        )


def _plain(
    sizes: tuple[int, ...], lengths: tuple[int, int], **features: Any
) -> Callable[..., Iterator[Case]]:
    def cases(rng: random.Random) -> Iterator[Case]:
        for drawn in workloads(rng, sizes, lengths):
            work = replace(drawn, **features)
            yield case(work, work.attend)

    return cases


def _long(rng: random.Random) -> Iterator[Case]:
    """Few queries on very many keys. The check of a square of that size would not fit."""
    for backward in itertools.cycle((False, True)):
        keys, queries = log_uniform(rng, 65536, 524288), log_uniform(rng, 512, 2048)
        work = Workload(1, queries, 8, 128, keys, 8, backward=backward)
        yield case(work, work.attend)


def _unequal(rng: random.Random) -> Iterator[Case]:
    """Decoding one token or a few, with shared keys; and many queries on few keys."""
    for index in itertools.count():
        few, many = log_uniform(rng, 1, 16) if index % 3 else 1, log_uniform(rng, 128, 16384)
        queries, keys, groups = (many, 8 * few, 1) if index % 3 == 2 else (few, many, rng.choice((1, 4, 8)))
        work = Workload(log_uniform(rng, 1, 16), queries, 32, (128, 64)[index % 2], keys, 32 // groups)
        yield case(work, work.attend)


def _interfaces(rng: random.Random) -> Iterator[Case]:
    names = itertools.cycle(("as SDPA", "as xFormers", "compiled"))
    for name, work in zip(names, workloads(rng, (128,), (64, 4096)), strict=False):
        attend: Attend = functools.partial(
            _through_xformers if name == "as xFormers" else _through_sdpa, work
        )
        yield case(work, torch.compile(attend, dynamic=False) if name == "compiled" else attend, name)


DRAWS: dict[str, tuple[Callable[[random.Random], Iterator[Case]], int]] = {
    "odd-heads": (_plain((24, 72, 96, 160, 16, 192, 48, 80, 32, 112, 224), (256, 4096)), 11),
    "short": (_plain((64, 64, 128, 128, 32), (4, 128)), 10),
    "long": (_long, 2),
    "unequal": (_unequal, 9),
    "attention-fp16": (_plain((64,), (128, 8192), dtype=torch.float16), 4),
    "biased": (_plain((64,), (128, 1024), bias=True, causal=False), 4),
    "dropout": (_plain((64, 64, 128), (256, 4096), dropout=0.1), 6),
    "interfaces": (_interfaces, 6),
}
