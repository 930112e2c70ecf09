"""The suites for bf16 products."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import estoc
from estoc.bench import shapes
from estoc.bench.harness import OURS, Case, Suite
from estoc.ops import samples


def _cases(name: str, seed: int, count: int | None) -> list[Case]:
    rivals: dict[str, Callable[..., Any]] = {OURS: estoc.matmul, "torch.matmul": torch.matmul}
    if name == "any":
        rivals["padded torch.matmul"] = _padded_matmul
    if name in ("decode", "large"):
        rivals = {OURS: lambda x, w: estoc.linear(x, w.T), "F.linear": lambda x, w: functional.linear(x, w.T)}
    return [
        Case(
            str(shape),
            2 * shape.m * shape.n * shape.k,
            functools.partial(inputs, shape),
            rivals,
            checker,
            _kernel,
            functools.partial(_rehearse, shape),
        )
        for shape in shapes.draw(name, seed, count)
    ]


SUITES: dict[str, Suite] = {name: functools.partial(_cases, name) for name in shapes.SETS}


def _rehearse(shape: shapes.Shape) -> None:
    a, b, _ = samples.product(shape[:3], shape.layout + "T", (torch.bfloat16,) * 3, "meta")
    estoc.matmul(a, b)


def inputs(shape: shapes.Shape, dtype: torch.dtype = torch.bfloat16, device: str = "cuda") -> list[Tensor]:
    sizes = zip(((shape.m, shape.k), (shape.k, shape.n)), shape.layout, strict=True)
    return [samples.matrix(*size, letter, dtype, device).normal_() for size, letter in sizes]


def _padded_matmul(a: Tensor, b: Tensor) -> Tensor:
    """What a careful PyTorch user does: pad to multiples of 8, multiply, and take a view of the result."""

    def padded(x: Tensor) -> Tensor:
        if not x.is_contiguous():
            return padded(x.T).T
        margins = (0, -x.shape[1] % 8, 0, -x.shape[0] % 8)
        return functional.pad(x, margins) if any(margins) else x

    return torch.matmul(padded(a), padded(b))[: a.shape[0], : b.shape[1]]


def checker(a: Tensor, b: Tensor) -> Callable[[Tensor], bool]:
    """Element by element: one rounding to bf16, and a margin for float32 sums of K normal products."""
    expected = a.double() @ b.double()
    allowed = expected.abs() * 2**-8 + a.shape[1] ** 0.5 * 2**-9
    return lambda output: bool(((output - expected).abs() <= allowed).all())


def _kernel(a: Tensor, b: Tensor) -> str:
    return str(estoc.explain(estoc.matmul, a, b).choice)
