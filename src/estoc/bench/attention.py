"""The attention suites. Each peer is pinned to one backend, so its name says what ran."""

import functools
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise, product
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from estoc.bench.attention_workload import Workload, packed_starts, rival
from estoc.bench.harness import OURS, Case, Suite

_TOKENS, _WIDTH = 16384, 2048  # batch x length and heads x size, as in the FlashAttention papers
_BACKENDS = {
    "cuDNN": (SDPBackend.CUDNN_ATTENTION, cuda.can_use_cudnn_attention),
    "FlashAttention-2": (SDPBackend.FLASH_ATTENTION, cuda.can_use_flash_attention),
    "memory-efficient": (SDPBackend.EFFICIENT_ATTENTION, cuda.can_use_efficient_attention),
}


def _square(batch: int, length: int, heads: int, size: int, **features: Any) -> Workload:
    return Workload(batch, length, heads, size, length, heads, **features)


def _dense(seed: int, backward: bool) -> list[Workload]:
    return [
        _square(_TOKENS // length, length, _WIDTH // size, size, causal=causal, backward=backward)
        for length, size, causal in product((4096, 1024, 16384), (128, 64, 256), (False, True))
    ]


def _local(seed: int, backward: bool) -> list[Workload]:
    long = _square(1, _TOKENS, 16, 128, causal=True, backward=backward)
    return [
        replace(long, window=1024),
        replace(long, packed=packed_starts(_TOKENS, 64, 2048, seed)),
        replace(long, window=4096),
    ]


def _vision(seed: int) -> list[Workload]:
    """Stable Diffusion's self-attention and its attention to 77 text tokens; SDXL; ViT-B/16."""
    images = [
        _square(2, 4096, 8, 40),
        _square(2, 1024, 8, 80),
        _square(2, 256, 8, 160),
        _square(2, 4096, 10, 64),
    ]
    return [*images, *(replace(each, keys=77) for each in images), _square(64, 197, 12, 64)]


def _decode(seed: int) -> list[Workload]:
    caches = product(((1, 32768), (32, 2048), (64, 4096)), (None, 16))
    return [Workload(batch, 1, 32, 128, keys, 8, page=page) for (batch, keys), page in caches]


WORKLOADS: dict[str, Callable[[int], list[Workload]]] = {
    "attention": functools.partial(_dense, backward=False),
    "attention-training": functools.partial(_dense, backward=True),
    "attention-local": functools.partial(_local, backward=False),
    "attention-local-training": functools.partial(_local, backward=True),
    "attention-bias": lambda seed: [_square(2, 4096, 16, 128, bias=True)],
    "attention-softcap": lambda seed: [
        _square(2, 4096, 16, 128, causal=True, softcap=50.0, backward=backward) for backward in (False, True)
    ],
    "attention-512": lambda seed: [_square(1, 16384, 1, 512), _square(4, 4096, 1, 512)],
    "attention-fp32": lambda seed: [
        _square(2, 4096, 1024 // size, size, dtype=torch.float32) for size in (64, 128)
    ],
    "attention-vision": _vision,
    "attention-decode": _decode,
}


def _sdpa(
    work: Workload, backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None
) -> Tensor:
    q, k, v = (each.transpose(1, 2) for each in (q, k, v))
    with sdpa_kernel(backend):
        out = functional.scaled_dot_product_attention(
            q, k, v, bias, work.dropout, work.causal, enable_gqa=work.heads != work.kv_heads
        )
    return out.transpose(1, 2)


def _flash_local(work: Workload, q: Tensor, k: Tensor, v: Tensor, bias: None) -> Tensor:
    """The operator under SDPA's FlashAttention-2, which also takes windows and packed sequences."""
    starts, longest = work.arguments.get("q_starts"), work.queries
    if work.packed:
        q, k, v = (each.squeeze(0) for each in (q, k, v))
        longest = max(end - start for start, end in pairwise(work.packed))
    window = {"window_size_left": work.window - 1, "window_size_right": 0} if work.window else {}
    flash = torch.ops.aten._flash_attention_forward
    out = flash(q, k, v, starts, starts, longest, longest, work.dropout, True, False, **window)[0]
    return out[None] if work.packed else out


def _cudnn_window(work: Workload) -> Callable[..., Tensor]:
    """PyTorch passes cuDNN a window only as a dense bias. Its call for packed sequences fails in graphs."""
    (first, stop), keys = work.visible(work.device), torch.arange(work.keys, device=work.device)
    bias = torch.zeros(work.queries, work.keys, dtype=work.dtype, device=work.device)
    bias.masked_fill_((keys < first[:, None]) | (keys >= stop[:, None]), -torch.inf)
    return lambda q, k, v, _: _sdpa(replace(work, causal=False), SDPBackend.CUDNN_ATTENTION, q, k, v, bias)


def _flex(work: Workload) -> Callable[..., Tensor]:
    from torch.nn.attention import flex_attention as flex

    compiled, blocks = torch.compile(flex.flex_attention, dynamic=False), None
    if work.causal:
        first, shift = work.visible(work.device)[0].int(), work.keys - work.queries
        blocks = flex.create_block_mask(
            lambda b, h, i, j: (j <= i + shift) & (j >= first[i]),
            None,
            None,
            work.queries,
            work.keys,
            work.device,
        )

    def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        def modify(score: Tensor, b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
            return work.capped(score) if bias is None else work.capped(score) + bias[b, h, i, j]

        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        out: Any = compiled(q, k, v, modify, blocks, enable_gqa=work.heads != work.kv_heads)
        return out.transpose(1, 2)

    return attend


def peers(work: Workload, flex: bool = True) -> dict[str, Callable[..., Tensor]]:
    """Those that take this workload. None reads pages. FlexAttention takes many seconds to compile."""
    found: dict[str, Callable[..., Tensor]] = {}
    if work.page:
        return found
    if work.softcap:
        return {"FlexAttention": _flex(work)} if flex else found
    local = work.window or work.packed
    if not local and (work.queries == work.keys or not work.causal):  # SDPA aligns the other way
        q, k, v, bias, _ = replace(work, batch=1).inputs()
        probes = [
            each.transpose(1, 2).requires_grad_(work.backward) for each in (q, k, v) if each is not None
        ]
        arguments: Any = (*probes, bias, work.dropout, work.causal, work.heads != work.kv_heads)
        for name, (backend, can_use) in _BACKENDS.items():
            if can_use(cuda.SDPAParams(*arguments)):
                found[name] = functools.partial(_sdpa, work, backend)
    elif not work.bias and work.dtype != torch.float32 and work.size <= 256:
        found["FlashAttention-2"] = functools.partial(_flash_local, work)
    if flex and work.window and not work.packed:
        found["cuDNN"] = _cudnn_window(work)
    if flex and (local or work.bias):
        found["FlexAttention"] = _flex(work)
    return found


def case(work: Workload, flex: bool = True, **options: Any) -> Case:
    attends: dict[str, Any] = {OURS: functools.partial(work.attend, **options), **peers(work, flex)}
    rivals = {name: rival(attend) for name, attend in attends.items()}
    return Case(str(work), work.flops, work.inputs, rivals, work.checker, work.describe, work.rehearse)


def _cases(name: str, seed: int, count: int | None) -> list[Case]:
    return [case(work) for work in WORKLOADS[name](seed)[:count]]


SUITES: dict[str, Suite] = {name: functools.partial(_cases, name) for name in WORKLOADS}
