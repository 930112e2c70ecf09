"""The rivals of a product in some format. Each is given x and the weight as estoc holds them."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

import estoc
from estoc.bench.harness import Entry
from estoc.formats.elements import DTYPES
from estoc.formats.quantized import Quantized
from estoc.formats.sparse import Sparse
from estoc.ops import packed
from estoc.runtime import executor
from estoc.runtime.launch import Int, Launch, Pointer

_CHECKED_ROWS = 256
_PEER_MARGIN = 2**-6  # peers round a weight or its scales to 16 bits
_INT4_GROUP = 128


def checker(x: Any, weight: Any, margin: float) -> Callable[[Tensor], bool]:
    """Element by element against float64, on rows from every tile. Integers must be exact.

    Floats are allowed the output's rounding, and `margin` times the size of a typical sum.
    """
    count = x.shape[0]
    rows = torch.arange(count - 1, -1, -(count // _CHECKED_ROWS | 1), device=x.device)

    def is_right(output: Tensor) -> bool:
        left, right = packed.dense(x, torch.float32)[rows], packed.dense(weight, torch.float32)
        expected = left.double() @ right.double().T
        error = (output[rows] - expected).abs()
        if not output.is_floating_point():
            return not error.any()
        rounding = expected.abs() * torch.finfo(output.dtype).eps / 2
        return bool((error <= rounding + margin * expected.square().mean().sqrt()).all())

    return is_right


def fast_margin(k: int) -> float:
    """FP8 tensor cores keep 13 bits of a sum, so its error grows with K unless it is promoted."""
    return k**0.5 * 2**-9


def _elements(operand: Any) -> Tensor:
    if isinstance(operand, Sparse):
        operand = operand.to_dense()
    return operand.data.view(DTYPES[operand.format.element]) if isinstance(operand, Quantized) else operand


def _padded(matrix: Tensor, multiple: int) -> Tensor:
    """With rows of zeros, for a peer that takes only some M. That is left out of its time."""
    return functional.pad(matrix.view(torch.uint8), (0, 0, 0, -len(matrix) % multiple)).view(matrix.dtype)


def bf16(x: Any, weight: Any) -> Entry:
    dense = [packed.dense(each, torch.bfloat16) for each in (x, weight)]
    return Entry(functional.linear, dense, checker(x, weight, _PEER_MARGIN))


def float32(x: Tensor, weight: Tensor, *, mode: str, margin: float) -> Entry:
    def multiply(x: Tensor, weight: Tensor) -> Tensor:
        settings = torch.backends.cuda.matmul
        before, settings.fp32_precision = settings.fp32_precision, mode
        try:
            return functional.linear(x, weight)
        finally:
            settings.fp32_precision = before

    return Entry(multiply, (x, weight), checker(x, weight, margin))


def dequantising(x: Tensor, weight: Quantized) -> Entry:
    def multiply(x: Tensor, weight: Quantized) -> Tensor:
        return functional.linear(x, weight.dequantize(x.dtype))

    return Entry(multiply, (x, weight), checker(x, weight, _PEER_MARGIN))


def int4(x: Tensor, weight: Quantized) -> Entry:
    """PyTorch's kernel, on a random weight of its own format: (code - 8) * scale, in groups of 128."""
    n, k = weight.shape
    codes = torch.randint(16, (n, k), dtype=torch.uint8, device=x.device)
    scales = (1 + torch.rand(k // _INT4_GROUP, n, device=x.device)).bfloat16()
    tiles = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
    dense = (codes.view(n, -1, _INT4_GROUP).float() - 8).mul_(scales.T[..., None]).view(n, k)
    arguments = (x, tiles, _INT4_GROUP, torch.stack((scales, torch.zeros_like(scales)), -1))
    return Entry(torch._weight_int4pack_mm, arguments, checker(x, dense, _PEER_MARGIN))


def scaled_mm(x: Quantized, weight: Quantized, *, fast_accum: bool) -> Entry:
    left, left_scales = _elements(x), x.scales
    if x.format.block[1]:  # cuBLAS wants these scales contiguous along M, which is a multiple of 4
        left, left_scales = _padded(left, 4), _padded(left_scales, 4).T.contiguous().T
    arguments = (left, _elements(weight).T, left_scales, weight.scales.t())
    multiply = functools.partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast_accum)
    margin = fast_margin(x.shape[1]) if fast_accum else _PEER_MARGIN
    return Entry(multiply, arguments, checker(x, weight, margin))


def int_mm(x: Tensor, weight: Tensor) -> Entry:
    return Entry(torch._int_mm, (x, weight.T), checker(x, weight, 0))


def cusparselt(x: Any, weight: Sparse, *, algorithm: int | None, transposed: bool) -> Entry:
    """With no `algorithm`, the library's own search picks it and a split of K. Scales are left out."""
    left, right = _elements(x), _elements(weight)
    compressed, columns = torch._cslt_compress(right), _padded(left, 32 // left.itemsize).T
    dtype = None if left.itemsize > 1 else torch.bfloat16
    chosen: Any = (algorithm,)
    if algorithm is None:
        search = torch._C._cusparselt.mm_search  # type: ignore[attr-defined]
        chosen = search(compressed, columns, None, None, dtype, transposed)[:3]

    def multiply(compressed: Tensor, columns: Tensor) -> Tensor:
        result = torch._cslt_sparse_mm(compressed, columns, None, None, dtype, transposed, *chosen)
        return result if transposed else result.T

    margin = fast_margin(left.shape[1]) if left.itemsize == 1 else _PEER_MARGIN
    return Entry(multiply, (compressed, columns), checker(left, right, margin))


@triton.jit
def _dot_scaled(
    x: tl.tensor,
    weight: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    m: tl.tensor,
    n: tl.tensor,
    k: tl.tensor,
    tile: tl.constexpr,
    rows: tl.constexpr,
) -> None:
    """One block for each `tile` rows of the weight, which is the first operand so that M can be narrow."""
    at, lines = tl.program_id(0) * tile + tl.arange(0, tile), tl.arange(0, rows)
    x += lines[None, :] * k + tl.arange(0, 256)[:, None]
    weight += at[:, None] * tl.multiple_of(k // 2, 16) + tl.arange(0, 128)[None, :]
    scales += at[:, None] * tl.multiple_of(k // 32, 8) + tl.arange(0, 8)[None, :]
    sums = tl.zeros((tile, rows), tl.float32)
    for _ in range(k // 256):
        values = tl.load(x, lines[None, :] < m, 0)
        sums = tl.dot_scaled(
            tl.load(weight), tl.load(scales), "e2m1", values, None, "bf16", sums, fast_math=True
        )
        x, weight, scales = x + 256, weight + 128, scales + 8
    tl.store(out + lines[None, :] * n + at[:, None], sums.to(tl.bfloat16), lines[None, :] < m)


def dot_scaled(x: Tensor, weight: Quantized, *, tile: int) -> Entry:
    """A plain Triton kernel, for M up to 128. Before Blackwell it has only MXFP4, so NVFP4 is requantised."""
    if weight.format.name != "mxfp4":
        weight = estoc.quantize(weight.dequantize(x.dtype), "mxfp4")
    (m, k), n, runner = x.shape, weight.shape[0], executor.for_device(x.device)
    if runner is None or n % tile or k % 256:
        raise estoc.UnsupportedError("this peer takes whole tiles on a GPU", "another layer")
    types = (torch.bfloat16, torch.uint8, torch.uint8, torch.bfloat16)
    sizes = (Int(m), Int(n, 16), Int(k, 16), tile, max(16, triton.next_power_of_2(m)))
    arguments = (*map(Pointer, range(4), types), *sizes)
    run = runner.prepare(Launch(_dot_scaled, arguments, runner.machine.target, n // tile, tile // 16, 3))

    def multiply(x: Tensor, data: Tensor, scales: Tensor) -> Tensor:
        out = x.new_empty(m, n)
        run((x, data, scales, out), ())
        return out

    return Entry(multiply, (x, weight.data, weight.scales), checker(x, weight, _PEER_MARGIN))
