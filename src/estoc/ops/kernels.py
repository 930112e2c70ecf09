"""`estoc.build`: one compiled kernel, made without a GPU or any data."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from estoc import arch as archs
from estoc.arch import Machine, Target
from estoc.errors import ArgumentError, UnsupportedError
from estoc.gemm import builder
from estoc.gemm.config import Config
from estoc.gemm.options import Options
from estoc.gemm.problem import ALIGNMENT
from estoc.ops import lowering, products, samples
from estoc.runtime import cache, executor
from estoc.runtime.compiler import Resources


@dataclass(frozen=True)
class Kernel:
    target: Target
    config: Config
    ptx: str
    resources: Resources
    dtype: torch.dtype
    out_dtype: torch.dtype
    layout: str

    def __call__(self, a: Tensor, b: Tensor, *, out: Tensor | None = None, **options: Any) -> Tensor:
        """a @ b in this configuration, for any sizes. Another layout or alignment compiles its twin."""
        if a.dtype != self.dtype:
            raise ArgumentError(f"a is {a.dtype}, but this kernel was built for {self.dtype}")
        if out is None and self.layout[2] == "N" and a.dim() == b.dim() == 2:
            out = a.new_empty((b.shape[1], a.shape[0]), dtype=self.out_dtype).T
        runner = executor.for_device(a.device)
        if a.is_cuda and not (runner and runner.machine.target == self.target):
            runner = executor.gpu(a.device.index, self.target)  # refuses a GPU that cannot run it
        if runner is None or runner.machine.target != self.target:
            rule = f"a {self.target} kernel cannot run on {a.device} tensors"
            raise UnsupportedError(rule, f"CUDA tensors, or `with estoc.simulate('{self.target}')`")
        with executor.using(a.device.type, runner):
            return products.matmul(
                a, b, out=out, out_dtype=self.out_dtype, **self.config.options(), **options
            )

    def __repr__(self) -> str:
        return f"Kernel({self.target}: {self.config}; {self.resources})"


def build(
    arch: str | Target,
    *,
    a: str | torch.dtype = "bf16",
    b: str | torch.dtype | None = None,
    out: str | torch.dtype | None = None,
    layout: str = "TN",
    alignment: int = ALIGNMENT,
    shape: tuple[int, int, int] = (4096, 4096, 4096),
    **choices: Any,
) -> Kernel:
    """Compose and compile a GEMM kernel for `arch`.

    `choices` may fix `tile`, `cluster`, `stages`, `schedule`, `swap` and `backend`. The rest is chosen as
    it would be for an M x N x K product of `shape`, whose lines start on multiples of `alignment` bytes.
    """
    target = archs.resolve(arch)
    dtype = samples.read_dtype("a", a)
    dtypes = (dtype, samples.read_dtype("b", b or dtype), samples.read_dtype("out", out or dtype))
    if alignment < dtype.itemsize or alignment & (alignment - 1):
        raise ArgumentError(f"alignment is in bytes, a power of two from {dtype.itemsize}, not {alignment}")
    if len(shape) != 3 or min(shape) < 1:
        raise ArgumentError(f"shape must be M, N and K, each at least 1, not {shape}")
    layout = samples.read_layout(layout)
    left, right, result = samples.product(shape, layout, dtypes, "meta", offset_bytes=alignment % ALIGNMENT)
    lowering.check(products.MATMUL, (left, right), result, None)
    problem = lowering.lower(products.MATMUL, (left, right), result, (False, False))
    assert problem is not None  # it has no batch
    choice = builder.choose(problem, Machine.typical(target), Options.read(choices))
    binary = cache.binary_for(choice.launch(target))
    return Kernel(target, choice.config, binary.ptx, binary.resources, dtype, dtypes[2], layout)
