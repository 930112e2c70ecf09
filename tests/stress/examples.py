"""A ragged call for each family of kernels, whose results repeat bit for bit.

An entry takes a `Maker` and returns the call. It may be called any number of times.
"""

from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch

import estoc

BF16 = torch.bfloat16


@dataclass(frozen=True)
class Maker:
    """Tensors are drawn on the CPU, so each reaches the device in an allocation of exactly its size."""

    device: str
    shrink: int = 1

    def size(self, full):
        """With the same remainder, and so the same alignment."""
        return full if full < 64 else max(1, full // 64 // self.shrink) * 64 + full % 64

    def normal(self, *shape, dtype=BF16, format=None):
        blank = self.device == "meta"
        values = torch.empty(shape, dtype=dtype, device="meta") if blank else torch.randn(shape, dtype=dtype)
        if format == "sparse":
            return estoc.sparsify(values, prune=True).to(self.device)
        return (estoc.quantize(values, format) if format else values).to(self.device)

    def ints(self, values):
        return torch.tensor(list(values), dtype=torch.int32).to(self.device)


def _linear(m, n, k, formats=(None, None), dtype=BF16, **options):
    def example(make):
        rows, cols, depth = map(make.size, (m, n, k))
        x, weight = (
            make.normal(side, depth, dtype=dtype, format=formats[i]) for i, side in enumerate((rows, cols))
        )
        return partial(estoc.linear, x, weight, make.normal(cols, dtype=dtype), **options)

    return example


def _transposed(m, n, k, dtype=BF16, **options):
    def example(make):
        a, b = (make.normal(make.size(k), make.size(side), dtype=dtype) for side in (m, n))
        return partial(estoc.matmul, a.T, b, **options)

    return example


def _quantising(format, rows, k):
    def example(make):
        tensor = make.normal(make.size(rows), make.size(k))
        return lambda: estoc.quantize(tensor, format).dequantize(BF16)

    return example


def _sparsifying(make):
    weight = make.normal(make.size(1031), make.size(1043))
    return lambda: ((pruned := estoc.sparsify(weight, prune=True)).values, pruned.metadata, pruned.to_dense())


def _grouped(format=None, trained=False, **options):
    def example(make):
        ends = list(accumulate(map(make.size, (162, 0, 2577, 446, 0, 83))))
        (n, k), rows, offsets = map(make.size, (1040, 544)), ends[-1] + 5, make.ints(ends)
        x, weight, grad = make.normal(rows, k), make.normal(6, n, k, format=format), make.normal(rows, n)
        call = partial(estoc.grouped_linear, x, weight, offsets, **options)
        if not trained:
            return call
        leaves = x.requires_grad_(), weight.requires_grad_()
        return lambda: (out := call(), *torch.autograd.grad(out, leaves, grad))

    return example


def _attention(queries, keys, size, layout=None, gradients="", dtype=BF16, **options):
    """`gradients` names those that repeat."""

    def example(make):
        rows, length, heads = make.size(queries), make.size(keys), 2 * max(1, 4 // make.shrink)
        q_shape, k_shape, given = (3, rows), (3, length), {"causal": True}
        if layout == "packed":
            q_shape, k_shape = (1, 3 * rows), (1, 3 * length)
            given["q_starts"] = make.ints((0, 7, 7, 2 * rows + 1, 3 * rows))
            given["k_starts"] = make.ints((0, 0, 9, 2 * length - 3, 3 * length))
        elif layout == "masked":
            given["mask"] = torch.ones(rows, length, dtype=torch.bool).triu(-70).to(make.device)
        elif layout == "dropped":
            given |= {"dropout": 0.2, "seed": torch.tensor([7]).to(make.device)}
            given["bias"] = make.normal(heads, rows, length)
        elif layout:
            pages = -(-length // layout)
            k_shape = (3 * pages, layout)
            given["page_table"] = make.ints(reversed(range(3 * pages))).view(3, pages)
            given["k_lengths"] = make.ints((length, 0, length // 3))
        q, grad = (make.normal(*q_shape, heads, size, dtype=dtype) for _ in range(2))
        k, v = (make.normal(*k_shape, heads // 2, size, dtype=dtype) for _ in range(2))

        def call():
            if layout == "dropped":  # autograd keeps the rest of the lse, which takes a kernel of its own
                out = estoc.attention(q, k.requires_grad_(), v.requires_grad_(), **given)
                return out, *torch.autograd.grad(out, (k, v), grad)
            out, lse = estoc.attention(q, k, v, return_lse=True, **given, **options)
            grads = gradients and estoc.attention_backward(grad, out, lse, q, k, v, **given, **options)
            return out, lse, *(getattr(grads, name) for name in gradients)

        return call

    return example


_WIDE = {"tile": (128, 192, 64), "swap": False}
_PORTABLE = {"backend": "portable"}

EXAMPLES = {
    "dense": _linear(2500, 2120, 520, **_WIDE, cluster=(2, 2), decomposition="data_parallel"),
    "stream-K": _linear(1900, 2120, 1032, **_WIDE, decomposition="stream_k"),
    "split-K": _linear(300, 520, 4104, **_WIDE, splits=7),
    "split-K in a cluster": _linear(13, 1032, 4104, tile=(64, 16, 256), swap=True, splits=4),
    "unaligned": _transposed(1931, 1077, 203, tile=(128, 128, 64), schedule="pingpong"),
    "gate": _linear(1300, 2064, 520, activation="swiglu"),
    "gate in two launches": _linear(300, 1030, 520, activation="geglu"),
    "fp4 and few rows": _linear(5, 2120, 2080, (None, "nvfp4")),
    "decoded weight": _linear(700, 2120, 1056, (None, "mxfp6")),
    "widened x": _linear(300, 1032, 1056, ("mxfp8", "mxfp4")),
    "fp8 in blocks": _linear(1300, 2120, 1040, ("fp8_group", "fp8_block")),
    "int8": _linear(1300, 2120, 1040, ("int8_row", "int8_row")),
    "sparse": _linear(1300, 2120, 1032, (None, "sparse")),
    "float32": _linear(1300, 1032, 520, dtype=torch.float32),
    "tf32": _transposed(1300, 1032, 520, torch.float32, precision="tf32"),
    "quantising in blocks": _quantising("nvfp4", 1031, 1043),
    "quantising in tiles": _quantising("fp8_block", 1031, 1040),
    "quantising in rows": _quantising("int8_row", 33, 33000),
    "sparsifying": _sparsifying,
    "grouped": _grouped(trained=True),
    "grouped fp4": _grouped("mxfp4", activation="swiglu", interleaved=True),
    "attention": _attention(900, 1100, 128, gradients="kv"),
    "packed attention": _attention(900, 1100, 64, "packed", gradients="kv"),
    "masked attention": _attention(300, 1104, 256, "masked", splits=2),
    "attention with a bias and dropout": _attention(600, 712, 64, "dropped"),
    "short attention": _attention(37, 45, 64, gradients="qkv"),
    "paged attention": _attention(300, 1100, 128, 128),
    "float32 attention": _attention(300, 500, 64, dtype=torch.float32),
    "decoding": _attention(1, 5000, 128),
    "paged decoding": _attention(2, 5000, 64, 16),
    "portable": _linear(1300, 1077, 1030, decomposition="stream_k", **_PORTABLE),
    "portable whole tiles": _transposed(1304, 1080, 203, decomposition="data_parallel", **_PORTABLE),
    "portable FMA": _linear(1300, 1077, 45, dtype=torch.float32, **_PORTABLE),
    "thin float32": _linear(9001, 13, 45, dtype=torch.float32, schedule="thin", tile=(128, 16, 16)),
    "thin in many parts": _linear(13, 9, 200008, schedule="thin", tile=(16, 16, 256), splits=200),
    "thin": _linear(9001, 13, 45, schedule="thin", tile=(64, 16, 16)),
    "thin with one row": _linear(1, 77, 9001, schedule="thin", tile=(1, 16, 256), splits=5),
    "portable decoded weight": _linear(70, 2120, 1056, (None, "nvfp4"), **_PORTABLE),
    "portable fp8": _linear(700, 1032, 1040, ("fp8_group", "fp8_block"), **_PORTABLE),
    "portable sparse": _linear(700, 1032, 1032, (None, "sparse"), **_PORTABLE),
    "portable float32": _linear(300, 1032, 520, dtype=torch.float32, **_PORTABLE),
    "portable grouped": _grouped(**_PORTABLE),
    "portable attention": _attention(300, 500, 40, "packed", gradients="qkv", **_PORTABLE),
    "portable long attention": _attention(900, 1100, 128, gradients="qkv", **_PORTABLE),
}

# These have other kernels on a GPU before Hopper.
FOR_SM_80 = [name for name in EXAMPLES if name.startswith(("portable", "thin"))]
