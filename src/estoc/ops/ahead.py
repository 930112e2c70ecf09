"""Compile ahead of time, by making ordinary calls on tensors without data. Needs no GPU."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.formats.catalog import Format
from estoc.ops import products, samples
from estoc.ops.attention import attention
from estoc.ops.explain import explain
from estoc.ops.rehearsal import Recorder
from estoc.runtime import cache, executor
from estoc.runtime.compiler import Binary
from estoc.runtime.launch import Launch

# Between them these see the whole menu.
_SHAPES = (*((m, 4096, 4096) for m in (4096, 16, 1)), (4096, 1024, 4096), (4096, 4096, 512), (16, 256, 512))
# Batch, queries and keys: long and short prompts, and decoding with and without a split of the keys.
_LENGTHS = ((4, 4096, 4096), (1, 1000, 1000), (256, 1, 1024), (1, 1, 8192))
_KEY_HEADS = 8


@dataclass(frozen=True)
class Job:
    """A call, in a form that can be sent to another process."""

    target: Target
    options: dict[str, Any] = field(default_factory=dict, kw_only=True)
    real: bool = field(default=False, kw_only=True)  # on a GPU, attention also builds for other lengths

    def call(self) -> None:
        raise NotImplementedError

    def launches(self) -> list[Launch]:
        recorder = Recorder(replace(Machine.typical(self.target), real=self.real))
        with executor.using("meta", recorder):
            self.call()
        return recorder.launches

    def compile(self) -> list[Binary]:
        return [cache.binary_for(launch) for launch in self.launches()]


@dataclass(frozen=True)
class Product(Job):
    """Of `linear`. Other products of these types and layouts get the same kernels, unless they are thin."""

    types: tuple[samples.Type, samples.Type]
    layout: str = "TN"
    bias: bool = False
    shape: tuple[int, int, int] = _SHAPES[0]

    def arguments(self) -> list[Any]:
        types = (*self.types, samples.default_result(*self.types))
        x, weight, out = samples.layer(self.shape, samples.read_layout(self.layout), types, "meta")
        return [x, weight, out[0] if self.bias else None]

    def call(self) -> None:
        if isinstance(self.types[0], Format):  # activations are quantised on each call
            samples.random(self.shape[0], self.shape[2], "T", self.types[0], "meta")
        products.linear(*self.arguments(), **self.options)

    def variants(self) -> Iterator["Product"]:
        """In each configuration that the builder may choose."""
        choices = explain(products.linear, *self.arguments(), arch=self.target, **self.options).choices
        for config in dict.fromkeys(choice.config for choice in choices):
            yield replace(self, options=self.options | config.options())


@dataclass(frozen=True)
class Attention(Job):
    dtype: torch.dtype
    head_size: int
    lengths: tuple[int, int, int] = _LENGTHS[0]
    group: int = 1  # query heads to a key head
    trains: bool = False

    def call(self) -> None:
        batch, queries, keys = self.lengths
        q, k, v = (
            torch.empty(batch, *shape, self.head_size, dtype=self.dtype, device="meta").requires_grad_(
                self.trains
            )
            for shape in ((queries, _KEY_HEADS * self.group), *[(keys, _KEY_HEADS)] * 2)
        )
        out = attention(q, k, v, **self.options)
        if self.trains:
            with torch.autograd.set_multithreading_enabled(False):
                out.backward(torch.empty_like(out))


def product_jobs(
    target: Target, types: tuple[samples.Type, samples.Type], layouts: Sequence[str], precision: str | None
) -> Iterator[Job]:
    """For aligned operands, with a bias and without. Quantised and sparse ones are contiguous in K."""
    layouts = layouts if all(isinstance(each, torch.dtype) for each in types) else ("TN",)
    # On Blackwell the portable kernels serve until a check has passed.
    backends = (None, "portable") if target.has("tcgen05") else (None,)
    for layout, bias, shape, backend in product(layouts, (False, True), _SHAPES, backends):
        options = {"precision": precision, "backend": backend}
        yield from Product(target, types, layout, bias, shape, options=options).variants()


def attention_jobs(
    target: Target, dtype: torch.dtype, head_size: int, groups: Sequence[int]
) -> Iterator[Job]:
    """Causal or not, for inference and for training."""
    for lengths, group, causal, trains in product(_LENGTHS, groups, (False, True), (False, True)):
        job = Attention(
            target, dtype, head_size, lengths, group, trains, options={"causal": causal}, real=True
        )
        if lengths[1] > 1 or not trains:
            yield job
        if lengths[1] > 1 and target.has("tcgen05"):  # what it gets once a check has passed
            yield replace(job, real=False)


def distinct(jobs: Iterable[Job]) -> list[Job]:
    """Those that need a kernel which no earlier one does."""
    seen: set[str] = set()
    found = []
    for job in jobs:
        if new := set(map(cache.key, job.launches())) - seen:
            seen |= new
            found.append(job)
    return found
