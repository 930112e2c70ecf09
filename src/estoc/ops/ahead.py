"""Compile ahead of time, by making ordinary calls on tensors without data. Needs no GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.ops import products, samples
from estoc.ops.explain import explain
from estoc.runtime import cache, executor, verdicts
from estoc.runtime.compiler import Binary
from estoc.runtime.launch import Launch

_SHAPES = ((4096, 4096, 4096), (4096, 1024, 4096), (16, 4096, 4096))  # between them they see the whole menu


class Compiler:
    """An `Executor` that compiles each launch into the cache, and runs nothing."""

    def __init__(self, target: Target) -> None:
        self.machine = Machine.typical(target)
        self.binaries: list[Binary] = []

    def prepare(self, launch: Launch) -> executor.Run:
        self.binaries.append(cache.binary_for(launch))
        return lambda tensors, floats: None

    def counters(self) -> None:
        return None


@dataclass(frozen=True)
class Job:
    """One product's kernel, in a form that can be sent to another process."""

    target: Target
    dtype: torch.dtype
    layout: str
    bias: bool
    shape: tuple[int, int, int] = _SHAPES[0]
    options: dict[str, Any] = field(default_factory=dict)

    def arguments(self) -> list[torch.Tensor | None]:
        """For `linear`. Every other product of these types and layouts gets the same kernel."""
        a, b, out = samples.product(self.shape, samples.read_layout(self.layout), (self.dtype,) * 3, "meta")
        return [a, b.T, out[0] if self.bias else None]

    def compile(self) -> list[Binary]:
        compiler = Compiler(self.target)
        with executor.using("meta", compiler):
            products.linear(*self.arguments(), **self.options)  # type: ignore[arg-type]
        return compiler.binaries


def jobs(target: Target, dtypes: Sequence[torch.dtype], layouts: Sequence[str]) -> Iterator[Job]:
    """Every kernel that the builder may choose there for aligned operands, with a bias and without."""
    seen = set()
    for dtype, layout, bias, shape in product(dtypes, layouts, (False, True), _SHAPES):
        job = Job(target, dtype, layout, bias, shape)
        choices = explain(products.linear, *job.arguments(), arch=target).choices
        if f"gemm/{choices[0].config.backend}" in verdicts.UNTRIED:  # the portable one serves until a check
            choices += explain(products.linear, *job.arguments(), arch=target, backend="portable").choices
        for choice in {choice.config: choice for choice in choices}.values():
            if (binary := cache.key(choice.launch(target))) not in seen:
                seen.add(binary)
                yield replace(job, options=choice.config.options())
