"""The portable kernels as they are built for sm_80, beside peers that use the same instructions."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

import estoc
from estoc import arch
from estoc.bench import gemm, sweep_attention
from estoc.bench.harness import OURS, Case
from estoc.bench.shapes import Shape, log_uniform
from estoc.runtime import executor
from estoc.runtime.launch import Int, Launch, Pointer

_TARGET = "sm_80+PTX"
# What an autotuner would try: the tile, the warps and the stages.
_CONFIGS = (
    ((128, 256, 64), 8, 3),
    ((256, 128, 64), 8, 3),
    ((128, 128, 64), 4, 3),
    ((128, 128, 32), 4, 4),
    ((128, 64, 64), 4, 4),
    ((64, 64, 64), 4, 4),
    ((32, 64, 128), 4, 4),
)


@triton.jit
def _plain_matmul(
    a: tl.tensor, b: tl.tensor, out: tl.tensor, sizes: tl.tuple, steps: tl.tuple, tile: tl.tuple
) -> None:
    """One block for each tile, in bands of eight rows of them."""
    m, n, k = sizes
    band, place = tl.program_id(0) // (8 * tl.cdiv(n, tile[1])), tl.program_id(0) % (8 * tl.cdiv(n, tile[1]))
    height = tl.minimum(tl.cdiv(m, tile[0]) - 8 * band, 8)
    rows = (8 * band + place % height) * tile[0] + tl.arange(0, tile[0])[:, None]
    cols, depth = place // height * tile[1] + tl.arange(0, tile[1])[None, :], tl.arange(0, tile[2])
    left = a + rows % m * steps[0][0] + depth[None, :] * steps[0][1]
    right = b + depth[:, None] * steps[1][0] + cols % n * steps[1][1]
    sums = tl.zeros((tile[0], tile[1]), tl.float32)
    for start in range(0, k, tile[2]):
        sums = tl.dot(
            tl.load(left, depth[None, :] < k - start, 0), tl.load(right, depth[:, None] < k - start, 0), sums
        )
        left, right = left + tile[2] * steps[0][1], right + tile[2] * steps[1][0]
    tl.store(out + rows * n + cols, sums.to(out.dtype.element_ty), (rows < m) & (cols < n))


def _peer_launch(shape: Shape, tile: tuple[int, int, int], warps: int, stages: int) -> Launch:
    sizes = tuple(Int(each, 16) for each in shape[:3])
    m, n, k = sizes
    steps = ((k, 1) if shape.layout[0] == "T" else (1, m), (n, 1) if shape.layout[1] == "T" else (1, k))
    arguments = (*(Pointer(slot, torch.bfloat16) for slot in range(3)), sizes, steps, tile)
    blocks = triton.cdiv(shape.m, tile[0]) * triton.cdiv(shape.n, tile[1])
    return Launch(_plain_matmul, arguments, arch.resolve(_TARGET), blocks, warps, stages)


def _runner() -> executor.Executor:
    return executor.gpu(torch.cuda.current_device(), arch.resolve(_TARGET))


def _as_sm_80(function: Callable[..., Any]) -> Callable[..., Any]:
    def run(*inputs: Any) -> Any:
        with executor.using("cuda", _runner()):
            return function(*inputs)

    return run


def _peer(shape: Shape, launch: Launch) -> Callable[[Tensor, Tensor], Tensor]:
    prepared = functools.cache(lambda: _runner().prepare(launch))

    def multiply(a: Tensor, b: Tensor) -> Tensor:
        out = a.new_empty(shape.m, shape.n)
        prepared()((a, b, out), ())
        return out

    return multiply


def _products(rng: random.Random) -> Iterator[Case]:
    for layout in itertools.cycle(("TN", "TT")):
        m, n, k = (log_uniform(rng, *each, 16) for each in ((16, 16384), (512, 8192), (512, 8192)))
        shape = Shape(m, n, k, layout)
        peers = {f"plain Triton: {each}": _peer(shape, _peer_launch(shape, *each)) for each in _CONFIGS}
        rivals, flops = {OURS: _as_sm_80(estoc.matmul), **peers}, 2 * m * n * k
        yield Case(str(shape), flops, functools.partial(gemm.inputs, shape), rivals, gemm.checker)


def _attention(rng: random.Random) -> Iterator[Case]:
    for work in sweep_attention.workloads(rng, (64, 64, 128, 128, 128, 128, 64, 64), (256, 8192)):
        yield replace(
            sweep_attention.case(work, _as_sm_80(work.attend), only="FlashAttention-2"),
            costs=False,
            rehearse=lambda: None,
        )


DRAWS: dict[str, tuple[Callable[[random.Random], Iterator[Case]], int]] = {
    "sm80-products": (_products, 12),
    "sm80-attention": (_attention, 8),
}
