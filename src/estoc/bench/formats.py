"""The suites for narrow, quantised, sparse and float32 products, and for quantising."""

import functools
import itertools
import random
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

import estoc
from estoc.bench import peers, shapes
from estoc.bench.harness import OURS, Case, Entry, Prepared, Suite
from estoc.bench.shapes import Shape
from estoc.formats import catalog
from estoc.ops import packed, samples

Peers = Mapping[str, Callable[..., Entry]]

_BF16: Peers = {"bf16 cuBLAS": peers.bf16}
_FOUR_BIT: Peers = {
    **_BF16,
    "other 4-bit: torch's int4": peers.int4,
    "other 4-bit: tl.dot_scaled, 64 rows": functools.partial(peers.dot_scaled, tile=64),
    "other 4-bit: tl.dot_scaled, 128 rows": functools.partial(peers.dot_scaled, tile=128),
    "other 4-bit: dequantise + cuBLAS": peers.dequantising,
}
_SCALED: Peers = {"torch._scaled_mm": functools.partial(peers.scaled_mm, fast_accum=False)}
_SCALED_FAST: Peers = {"torch._scaled_mm": functools.partial(peers.scaled_mm, fast_accum=True)}
_CUSPARSELT: Peers = {
    "cuSPARSELt: searched": functools.partial(peers.cusparselt, algorithm=None, transposed=False),
    "cuSPARSELt: searched, transposed": functools.partial(peers.cusparselt, algorithm=None, transposed=True),
    "cuSPARSELt: algorithm 0": functools.partial(peers.cusparselt, algorithm=0, transposed=False),
    "cuSPARSELt: algorithm 1": functools.partial(peers.cusparselt, algorithm=1, transposed=False),
}
_FP32_MARGIN, _TF32_MARGIN = 2**-15, 2**-7
_FP32: Peers = {"cuBLAS FP32": functools.partial(peers.float32, mode="ieee", margin=_FP32_MARGIN)}
_TF32: Peers = {"cuBLAS TF32": functools.partial(peers.float32, mode="tf32", margin=_TF32_MARGIN)}
_OWN_KERNELS = (peers.dot_scaled, peers.dequantising, peers.bf16)  # they compile, so they are rehearsed


@dataclass(frozen=True)
class Products:
    types: str  # of x and the weight, as "x*weight"; the cases take turns over those that are listed
    draw: Callable[[random.Random, int], list[Shape]]
    count: int
    peers: Peers
    options: dict[str, Any] = field(default_factory=dict)
    host: bool = False

    def __call__(self, seed: int, count: int | None) -> list[Case]:
        drawn = self.draw(random.Random(seed), count or self.count)
        return [self.case(*pair) for pair in zip(drawn, itertools.cycle(self.types.split()))]

    def case(self, shape: Shape, names: str, device: str = "cuda") -> Case:
        first, second = names.split("*")
        types = samples.read_types(("x", "weight"), first, second)
        rivals = {OURS: self._ours, **self.peers}

        def rehearse() -> None:
            inputs = operands(shape, types, "meta")
            for prepare in rivals.values():
                if prepare == self._ours or getattr(prepare, "func", prepare) in _OWN_KERNELS:
                    entry = prepare(*inputs)
                    entry.call(*entry.arguments)
            for each in inputs:
                packed.dense(each, torch.float32)

        return Case(
            f"{shape} {names}",
            2 * shape.m * shape.n * shape.k,
            functools.partial(operands, shape, types, device),
            {name: Prepared(prepare) for name, prepare in rivals.items()},
            describe=lambda *inputs: str(estoc.explain(estoc.linear, *inputs, **self.options).choice),
            rehearse=rehearse,
            host=self.host,
        )

    def _ours(self, x: Any, weight: Any) -> Entry:
        multiply = functools.partial(estoc.linear, **self.options) if self.options else estoc.linear
        return Entry(multiply, (x, weight), peers.checker(x, weight, margin(x, self.options)))


def margin(x: Any, options: Mapping[str, Any]) -> float:
    """The error that estoc's sums may have, over the size of a typical one."""
    dtype = packed.dtype_of(x)
    if dtype == torch.float32:
        return _TF32_MARGIN if options.get("precision") in ("tf32", "bf16x3") else _FP32_MARGIN
    if dtype.itemsize == 1 and dtype.is_floating_point:
        return peers.fast_margin(x.shape[-1]) if options.get("fast_accum") else 2**-7
    return 2**-9


def operands(shape: Shape, types: tuple[samples.Type, samples.Type], device: str) -> list[Any]:
    return samples.layer(shape[:3], shape.layout, types, device, samples.random)


def _layers(low: int, high: int, multiple: int = 1) -> Callable[[random.Random, int], list[Shape]]:
    return functools.partial(shapes.layers, low=low, high=high, multiple=multiple)


def _cubes(low: int, high: int) -> Callable[[random.Random, int], list[Shape]]:
    return functools.partial(shapes.cubes, low=low, high=high)


def _small(rng: random.Random, count: int) -> list[Shape]:
    """So that the GPU keeps up with the host."""
    return [Shape(rng.choice((16, 32, 64)), 512, 512) for _ in range(count)]


def _quantising(seed: int, count: int | None) -> list[Case]:
    names = list(dict.fromkeys(format.name for format in catalog.FORMATS))
    drawn = shapes.layers(random.Random(seed), count or len(names), 1, 1, least=32 << 20)
    return [quantising_case(shape.n, shape.k, name) for shape, name in zip(drawn, itertools.cycle(names))]


def quantising_case(n: int, k: int, name: str, device: str = "cuda") -> Case:
    """Its peer is a plain copy that moves as many bytes as reading the input once and writing the result."""
    moved = 2 * n * k + samples.operand(n, k, "T", catalog.find(name), "meta").nbytes

    def ours(tensor: Tensor) -> Entry:
        def is_right(result: estoc.Quantized) -> bool:
            peaks = tensor.abs().amax(1, keepdim=True)
            step = 2.0 ** -min(2, result.format.element.mantissa_bits)  # MX scales saturate by up to 1/4
            error = (result.dequantize(torch.float32) - tensor).abs()
            return bool((error <= peaks * step / 2 + peaks * 2**-6).all())

        return Entry(estoc.quantize, (tensor, name), is_right)

    def copy(tensor: Tensor) -> Entry:
        source = tensor.view(-1)[: moved // 4]
        return Entry(torch.clone, (source,), functools.partial(torch.equal, source))

    return Case(
        f"{n}x{k} {name}",
        0,
        lambda: [samples.random(n, k, "T", torch.bfloat16, device)],
        {OURS: Prepared(ours), "a copy of as many bytes": Prepared(copy)},
        rehearse=lambda: samples.random(n, k, "T", catalog.find(name), "meta").dequantize(),
        bytes=moved,
    )


def _compressing(seed: int, count: int | None) -> list[Case]:
    def ours(dense: Tensor) -> Entry:
        return Entry(estoc.sparsify, (dense, True), lambda result: torch.equal(result.to_dense(), dense))

    def cusparselt(dense: Tensor) -> Entry:
        eye = torch.eye(dense.shape[1], 64, dtype=dense.dtype, device=dense.device)
        return Entry(
            torch._cslt_compress,
            (dense,),
            lambda result: torch.equal(torch._cslt_sparse_mm(result, eye), dense[:, :64]),
        )

    def case(n: int, k: int) -> Case:
        return Case(
            f"{n}x{k}",
            0,
            lambda: [samples.random(n, k, "T", samples.SparseType(torch.bfloat16), "cuda").to_dense()],
            {OURS: Prepared(ours), "cuSPARSELt": Prepared(cusparselt)},
            bytes=n * k * 25 // 8,
        )

    return [case(shape.n, shape.k) for shape in shapes.layers(random.Random(seed), count or 3, 1, 1)]


_FP4, _DECODE, _PREFILL = "bf16*mxfp4 bf16*nvfp4", _layers(1, 128), _layers(2048, 8192, 256)
_ROW, _BLOCK, _SPARSE = "fp8_row*fp8_row", "fp8_group*fp8_block", "bf16*sparse_bf16"
_HOST = Products("bf16*bf16", _small, 3, {"dense F.linear": peers.bf16}, host=True)

LOW_PRECISION: dict[str, Suite] = {
    "fp4-decode": Products(_FP4, _layers(1, 16), 12, _FOUR_BIT),
    "fp4-batch": Products(_FP4, _layers(32, 128), 12, _FOUR_BIT),
    "fp4-prefill": Products(_FP4, _PREFILL, 6, _BF16),
    "fp8-weights": Products("bf16*fp8_row bf16*mxfp8 bf16*fp8_block", _layers(1, 16), 12, _BF16),
    "fp8-decode": Products(f"{_ROW} {_BLOCK}", _DECODE, 12, _SCALED),
    "fp8-tensor": Products("fp8*fp8", _PREFILL, 6, _SCALED),
    "fp8-row": Products(_ROW, _PREFILL, 6, _SCALED),
    "fp8-block": Products(_BLOCK, _PREFILL, 6, _SCALED),
    "fp8-fast": Products(f"fp8*fp8 {_ROW}", _PREFILL, 6, _SCALED_FAST, {"fast_accum": True}),
    "int8": Products("int8*int8", _layers(32, 8192, 8), 12, {"torch._int_mm": peers.int_mm}),
    "quantize": _quantising,
    "host": replace(_HOST, types=f"bf16*bf16 bf16*nvfp4 {_ROW}"),
}
SPARSE: dict[str, Suite] = {
    "sparse-prefill": Products(_SPARSE, _PREFILL, 6, {**_CUSPARSELT, **_BF16}),
    "sparse-decode": Products(_SPARSE, _DECODE, 8, {**_CUSPARSELT, **_BF16}),
    "sparse-fp8": Products("fp8_row*sparse_fp8_row", _PREFILL, 4, _CUSPARSELT),
    "sparse-int8": Products("int8_row*sparse_int8_row", _PREFILL, 4, _CUSPARSELT),
    "sparse-compress": _compressing,
    "sparse-host": replace(_HOST, types=_SPARSE),
}
FLOAT32: dict[str, Suite] = {
    "fp32-large": Products("f32*f32", _cubes(4096, 8192), 4, _FP32),
    "fp32-small": Products("f32*f32", _cubes(512, 2048), 12, _FP32),
    "fp32-bf16x9": Products("f32*f32", _cubes(4096, 8192), 4, _FP32, {"precision": "bf16x9"}),
    "tf32": Products("f32*f32", _cubes(1024, 8192), 8, _TF32, {"precision": "tf32"}),
}
GROUPS = {"low-precision": LOW_PRECISION, "sparse": SPARSE, "float32": FLOAT32}
SUITES = LOW_PRECISION | SPARSE | FLOAT32
