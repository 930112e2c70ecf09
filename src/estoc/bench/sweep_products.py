"""The sweep of `matmul` and `addmm` over the shapes and views that no kernel was tuned for."""

import functools
import itertools
import random
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

import estoc
from estoc.bench import calls, gemm, shapes
from estoc.bench.harness import Case
from estoc.bench.shapes import Shape, log_uniform

_PEER = "PyTorch"
_NAMES = {torch.bfloat16: "", torch.float16: " fp16", torch.float32: " fp32"}
Range = tuple[int, int]


def _operands(shape: Shape, batch: int, dtype: torch.dtype, device: str) -> list[Tensor]:
    if not batch:
        return gemm.inputs(shape, dtype, device)
    sides = zip(((shape.m, shape.k), (shape.k, shape.n)), shape.layout, strict=True)
    made = [
        (torch.randn(batch, *size[:: 1 if letter == "T" else -1], dtype=dtype, device=device), letter)
        for size, letter in sides
    ]
    return [each if letter == "T" else each.mT for each, letter in made]


def _product(shape: Shape, batch: int = 0, dtype: torch.dtype = torch.bfloat16) -> Case:
    label = f"{batch} of " * bool(batch) + f"{shape}{_NAMES[dtype]}"
    flops = 2 * max(1, batch) * shape.m * shape.n * shape.k
    return calls.case(
        label, flops, functools.partial(_operands, shape, batch, dtype), estoc.matmul, {_PEER: torch.matmul}
    )


def _drawn(
    m: Range, n: Range, k: Range, batch: Range | None = None, dtype: torch.dtype = torch.bfloat16
) -> Callable[[random.Random], Iterator[Case]]:
    """Layouts come in turn, and so do sizes in multiples of 8 and any sizes."""

    def cases(rng: random.Random) -> Iterator[Case]:
        for index in itertools.count():
            multiple, layout = 1 if index % 3 == 2 else 8, shapes.LAYOUTS[index % 4]
            rows, cols, depth = (log_uniform(rng, *each, min(multiple, each[1])) for each in (m, n, k))
            yield _product(Shape(rows, cols, depth, layout), log_uniform(rng, *batch) if batch else 0, dtype)

    return cases


# Each takes a matrix with a margin of 24 on each axis, and of as many rows again.
_VIEWS: dict[str, Callable[[Tensor, int, int], Tensor]] = {
    "a slice": lambda x, rows, cols: x[8 : 8 + rows, 16 : 16 + cols],
    "an odd slice": lambda x, rows, cols: x[3 : 3 + rows, 5 : 5 + cols],
    "every other row": lambda x, rows, cols: x[: 2 * rows : 2, :cols],
    "every other column": lambda x, rows, cols: x.view(-1)[: 2 * rows * cols].view(rows, -1)[:, ::2],
    "one row, broadcast": lambda x, rows, cols: x[:1, :cols].expand(rows, cols),
}


def _views(rng: random.Random) -> Iterator[Case]:
    def case(name: str, m: int, n: int, k: int) -> Case:
        def make(device: str) -> list[Tensor]:
            whole, b = calls.normal((2 * m + 24, k + 24), (k, n))(device)
            return [_VIEWS[name](whole, m, k), b]

        return calls.case(f"{m}x{n}x{k}, {name}", 2 * m * n * k, make, estoc.matmul, {_PEER: torch.matmul})

    for name in itertools.cycle(_VIEWS):
        yield case(name, *(log_uniform(rng, 64, 8192, 8) for _ in "mnk"))


def _addmm(rng: random.Random) -> Iterator[Case]:
    for whole in itertools.cycle((True, False)):
        m, n, k = (log_uniform(rng, 64, 8192, 8) for _ in "mnk")
        scales: dict[str, Any] = {"alpha": 0.5, "beta": 2} if whole else {}
        ours, peer = (functools.partial(each, **scales) for each in (estoc.addmm, torch.addmm))
        make = calls.normal((m, n) if whole else (n,), (m, k), (k, n))
        yield calls.case(
            f"{m}x{n}x{k} plus a {'matrix' if whole else 'row'}", 2 * m * n * k, make, ours, {_PEER: peer}
        )


def _mixed(*draws: Callable[[random.Random], Iterator[Case]]) -> Callable[[random.Random], Iterator[Case]]:
    return lambda rng: itertools.chain.from_iterable(zip(*(draw(rng) for draw in draws), strict=False))


_ONE, _FEW, _USUAL, _LONG = (1, 1), (2, 64), (128, 8192), (100_000, 4_000_000)
_VECTOR = (512, 16384)

# How to draw cases without end, and how many to take.
DRAWS: dict[str, tuple[Callable[[random.Random], Iterator[Case]], int]] = {
    "tiny": (_drawn((1, 64), (1, 64), (1, 128)), 8),
    "fp16": (_drawn(_USUAL, _USUAL, _USUAL, dtype=torch.float16), 8),
    "views": (_views, 10),
    "addmm": (_addmm, 6),
    "small-batches": (_drawn(_FEW, _FEW, _FEW, (256, 32768)), 12),
    "batches": (_drawn((64, 1024), (64, 1024), (64, 1024), (4, 256)), 8),
    "vectors": (
        _mixed(
            _drawn(_ONE, _VECTOR, _VECTOR),
            _drawn(_VECTOR, _ONE, _VECTOR),
            _drawn(_ONE, (64, 2048), (64, 2048), (8, 256)),
            _drawn(_ONE, _ONE, _LONG),
        ),
        16,
    ),
    "shallow": (_mixed(_drawn(_VECTOR, _VECTOR, _ONE), _drawn(_VECTOR, _VECTOR, _FEW)), 8),
    "tall": (_mixed(_drawn(_LONG, (4, 128), (4, 128)), _drawn((4, 128), (4, 128), _LONG)), 12),
    "huge": (_drawn((16384, 40960), (8192, 16384), (8192, 16384)), 3),
    "fp32": (
        _mixed(
            _drawn((1, 128), (1, 128), (1, 128), dtype=torch.float32),
            _drawn((128, 4096), (128, 4096), (128, 4096), dtype=torch.float32),
            _drawn(_FEW, _FEW, _FEW, (256, 16384), torch.float32),
            _drawn((1, 16), _VECTOR, _VECTOR, dtype=torch.float32),
            _drawn((100_000, 1_000_000), (4, 128), (4, 128), dtype=torch.float32),
        ),
        15,
    ),
}
