"""`estoc.build`: one compiled kernel, made without a GPU or any data."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import torch
from torch import Tensor

from estoc import arch as archs
from estoc.arch import Machine, Target
from estoc.errors import ArgumentError, UnsupportedError
from estoc.gemm import builder
from estoc.gemm.config import Config
from estoc.gemm.problem import ALIGNMENT, Precision
from estoc.ops import call, lowering, products, samples
from estoc.runtime import cache, executor
from estoc.runtime.compiler import Resources

_FORM = lowering.Form(("a", "b"), transposed=True)


@dataclass(frozen=True)
class Kernel:
    target: Target
    config: Config
    ptx: str
    resources: Resources
    types: tuple[samples.Type, samples.Type]
    out_dtype: torch.dtype
    layout: str

    precision: Precision | None
    fast_accum: bool

    def __call__(self, a: Any, b: Any, *, out: Tensor | None = None, **options: Any) -> Tensor:
        """a @ b in this configuration, for any sizes. Another layout or alignment compiles its twin.

        A quantised or sparse b is N x K, as it is for `linear`.
        """
        for name, operand, wanted in zip("ab", (a, b), self.types, strict=True):
            if (found := samples.type_of(operand)) != wanted:
                raise ArgumentError(f"{name} is {found}, but this kernel was built for {wanted}")
        form = products.MATMUL
        if not (isinstance(a, Tensor) and isinstance(b, Tensor) and a.itemsize == b.itemsize):
            form, b = products.LINEAR, b.mT if isinstance(b, Tensor) and b.dim() > 1 else b
        if out is None and self.layout[2] == "N" and len(a.shape) == len(b.shape) == 2:
            n = b.shape[0 if form.transposed else 1]
            out = torch.empty((n, a.shape[0]), dtype=self.out_dtype, device=a.device).T
        runner = executor.for_device(a.device)
        if a.device.type == "cuda" and not (runner and runner.machine.target == self.target):
            runner = executor.gpu(a.device.index, self.target)  # refuses a GPU that cannot run it
        if runner is None or runner.machine.target != self.target:
            rule = f"a {self.target} kernel cannot run on {a.device} tensors"
            raise UnsupportedError(rule, f"CUDA tensors, or `with estoc.simulate('{self.target}')`")
        with executor.using(a.device.type, runner):
            built = {"precision": self.precision, "fast_accum": self.fast_accum}
            options = dict(**self.config.options(), **built | options)
            return products.product(form, (a, b), (1,), out, self.out_dtype, options)

    def __repr__(self) -> str:
        return f"Kernel({self.target}: {self.config}; {self.resources})"


def build(
    arch: str | Target,
    *,
    a: str | torch.dtype | None = "bf16",
    b: str | torch.dtype | None = None,
    out: str | torch.dtype | None = None,
    layout: str = "TN",
    alignment: int = ALIGNMENT,
    shape: tuple[int, int, int] = (4096, 4096, 4096),
    **choices: Any,
) -> Kernel:
    """Compose and compile a GEMM kernel for `arch`.

    `choices` are a product's options, such as `tile`, `cluster` or `precision`. The rest is chosen as it
    would be for an M x N x K product of `shape`, whose lines start on multiples of `alignment` bytes.
    """
    target = archs.resolve(arch)
    types = samples.read_types(("a", "b"), a, b)
    dtype = samples.read_dtype("out", out or samples.default_result(*types))
    least = max(getattr(each, "itemsize", 1) for each in types)
    if type(alignment) is not int or alignment < least or alignment & (alignment - 1):
        raise ArgumentError(f"alignment is in bytes, a power of two from {least}, not {alignment!r}")
    if not (
        isinstance(shape, Sequence)
        and len(shape) == 3
        and all(isinstance(n, Integral) and n > 0 for n in shape)
    ):
        raise ArgumentError(f"shape must be M, N and K, each at least 1, not {shape!r}")
    layout = samples.read_layout(layout)
    make = functools.partial(samples.operand, offset_bytes=alignment % ALIGNMENT)
    *operands, result = samples.layer(shape, layout, (*types, dtype), "meta", make)
    lowering.check(_FORM, operands, result, None)
    problem = lowering.lower(_FORM, operands, result, (False, False))
    assert problem is not None  # it has no batch
    options = call.read_options(choices, operands)
    choice = builder.choose(problem, Machine.typical(target), options)
    binary = cache.binary_for(choice.launch(target))
    built = (types, dtype, layout, options.precision, options.fast_accum)
    return Kernel(target, choice.config, binary.ptx, binary.resources, *built)
