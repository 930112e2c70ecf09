"""Calls that between them use every feature and every tile shape. Features are mixed, to keep builds few."""

import math

import torch

BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32


def qkv(device, batch, queries, keys, heads=2, kv_heads=None, size=64, v_size=None, dtype=BF16, k_batch=None):
    key_shape = (k_batch or batch, keys, kv_heads or heads)
    shapes = {"q": (batch, queries, heads, size), "k": (*key_shape, size), "v": (*key_shape, v_size or size)}
    return {name: torch.randn(shape).to(device, dtype) for name, shape in shapes.items()}


def ints(device, *values):
    return torch.tensor(values, dtype=torch.int32, device=device)


def _normal(device, *shape, dtype=BF16):
    return torch.randn(shape).to(device, dtype)


def _poison(arguments, used):
    """NaN in every row of k and v that is not marked as used."""
    for name in "kv":
        arguments[name][~used.to(arguments[name].device)] = math.nan
    return arguments


def padded(device, lengths, queries, keys, **shape):
    arguments = qkv(device, len(lengths), queries, keys, **shape) | {"k_lengths": ints(device, *lengths)}
    return _poison(arguments, torch.arange(keys) < torch.tensor(lengths)[:, None])


def gappy(device):
    arguments = qkv(device, 1, 200, 500, size=128)
    starts, lengths = (300, 7, 20), (170, 140, 33)  # the last lies inside the second
    used = sum(
        (torch.arange(500) >= a) & (torch.arange(500) < a + n) for a, n in zip(starts, lengths, strict=True)
    )
    indices = {"q_starts": (0, 130, 135, 200), "k_starts": starts, "k_lengths": lengths}
    return _poison(arguments, used[None] > 0) | {name: ints(device, *each) for name, each in indices.items()}


def paged(device, lengths, queries, page, starts=None, **shape):
    first = torch.tensor(starts or [0] * len(lengths))[:, None]
    end = first + torch.tensor(lengths)[:, None]
    pages = int(end.max()) // page + 2
    table = torch.randperm(len(lengths) * pages).view(-1, pages)
    arguments = qkv(device, len(lengths), queries, page, k_batch=table.numel(), **shape)
    used = torch.empty(table.numel(), page, dtype=torch.bool)
    positions = torch.arange(pages * page)
    used[table.flatten()] = ((positions >= first) & (positions < end)).view(-1, page)
    table[:, -1] = -1  # as servers mark entries that are not in use
    indices = {"page_table": table.to(device, torch.int32), "k_lengths": ints(device, *lengths)}
    return _poison(arguments, used) | indices | ({"k_starts": ints(device, *starts)} if starts else {})


def packed(device, size=128, dtype=BF16):
    """With sequences that lack queries or keys, and rows of NaN before the first and after the last."""
    arguments = qkv(device, 1, 420, 480, size=size, dtype=dtype)
    _poison(arguments, (torch.arange(480)[None] >= 2) & (torch.arange(480) < 470))
    q_starts, k_starts = ints(device, 3, 140, 140, 150, 151, 411), ints(device, 2, 139, 160, 160, 200, 470)
    return arguments | {"q_starts": q_starts, "k_starts": k_starts, "causal": True}


def strided(device):
    """Nothing is aligned, k is transposed, and v's heads are expanded."""
    return {
        "q": _normal(device, 2, 70, 2, 22)[..., 1:21],
        "k": _normal(device, 2, 2, 20, 90).permute(0, 3, 1, 2),
        "v": _normal(device, 2, 90, 1, 5).expand(-1, -1, 2, -1),
    }


def fused_qkv(device):
    q, k, v = _normal(device, 2, 197, 3, 2, 40, dtype=FP16).unbind(2)
    return {"q": q, "k": k, "v": v}


def _seed(device):
    return torch.tensor([0x1234_5678_9ABC_DEF], device=device)


SCENARIOS = {
    "plain": lambda d: qkv(d, 2, 200, 300, size=128),
    "causal, grouped": lambda d: qkv(d, 1, 300, 420, heads=4, kv_heads=2, size=128) | {"causal": True},
    "causal, more queries than keys": lambda d: qkv(d, 1, 400, 130, size=128) | {"causal": True},
    "causal, top left": lambda d: qkv(d, 1, 130, 400, size=128) | {"causal": True, "align": "top_left"},
    "window": lambda d: qkv(d, 1, 520, 520, heads=1, size=128) | {"window": (70, 9)},
    "heads of 64": lambda d: qkv(d, 1, 450, 450, kv_heads=1) | {"causal": True, "window": (200, None)},
    "heads of 40 from one tensor": fused_qkv,
    "heads of 256": lambda d: qkv(d, 1, 200, 230, kv_heads=1, size=256) | {"causal": True},
    "heads of 192 and 72": lambda d: qkv(d, 1, 140, 77, size=192, v_size=72, dtype=FP16),
    "heads of 512": lambda d: qkv(d, 1, 70, 50, heads=1, size=512),
    "odd strides": lambda d: strided(d) | {"scale": -0.3},
    "float32": lambda d: qkv(d, 1, 150, 200, dtype=FP32) | {"causal": True},
    "float32, heads of 128": lambda d: qkv(d, 1, 150, 100, size=128, dtype=FP32),
    "float32, heads of 32 and 16": lambda d: qkv(d, 1, 150, 200, size=32, v_size=16, dtype=FP32),
    "float32, heads of 200": lambda d: qkv(d, 1, 40, 40, heads=1, size=200, v_size=136, dtype=FP32),
    "bias": lambda d: qkv(d, 2, 130, 264, size=128) | {"bias": _normal(d, 2, 1, 130, 264)},
    "bias of 498 keys, with its gradient": lambda d: (
        qkv(d, 1, 70, 498) | {"bias": _normal(d, 1, 2, 70, 498).requires_grad_(), "causal": True}
    ),
    "broadcast bias, soft cap and sinks": lambda d: qkv(d, 2, 70, 150, heads=12, dtype=FP16) | {
        "bias": _normal(d, 12, 1, 150, dtype=FP32).requires_grad_(), "softcap": 1.5,
        "sinks": _normal(d, 12, dtype=FP32),
    },
    "mask and dropout": lambda d: qkv(d, 2, 140, 144, size=128) | {
        "mask": _normal(d, 140, 144) > 0, "dropout": 0.3, "seed": _seed(d),
    },
    "heads of 128 and 64, float32 bias": lambda d: (
        qkv(d, 1, 70, 200, size=128, v_size=64) | {"bias": _normal(d, 2, 70, 200, dtype=FP32)}
    ),
    "heads of 64 and 96, soft cap": lambda d: qkv(d, 1, 140, 150, v_size=96) | {"softcap": 30.0},
    "heads of 256, bias": lambda d: qkv(d, 1, 70, 136, size=256) | {"bias": _normal(d, 70, 136)},
    "heads of 160, mask": lambda d: qkv(d, 1, 70, 144, size=160) | {"mask": _normal(d, 70, 144) > 0},
    "heads of 32, padding mask": lambda d: (
        qkv(d, 2, 70, 136, size=32) | {"mask": _normal(d, 2, 1, 1, 136) > 0}
    ),
    "few queries": lambda d: qkv(d, 2, 20, 300, heads=6, kv_heads=2, size=32, v_size=16) | {"causal": True},
    "pages of 64": lambda d: paged(d, (200, 65), 40, 64),
    "packed": packed,
    "padded": lambda d: padded(d, (131, 0, 260), 70, 260, size=128) | {"causal": True},
    "gappy": lambda d: gappy(d) | {"causal": True},
    "pages of 128": lambda d: paged(d, (300, 5), 70, 128, size=128) | {"causal": True},
    "decode": lambda d: qkv(d, 1, 1, 1500, heads=8, kv_heads=2, size=128),
    "decode from pages of 7": lambda d: paged(d, (300, 0, 64), 2, 7, (3, 0, 20), heads=6, kv_heads=2) | {
        "causal": True, "window": (250, 0), "sinks": _normal(d, 6),
    },
}  # fmt: skip
