"""Families: the kernels that `estoc check` passes or fails together, since they use the same instructions."""

import torch

from estoc.gemm.problem import Problem


def operands(problem: Problem) -> str:
    """The second part of a family's name, for the operands as the caller gave them."""
    if problem.kind == "fp32":
        return "tf32" if problem.precision == "tf32" else "fp32"
    if problem.kind != "narrow":
        return problem.kind
    names = {side.encoding.format.name for side in (problem.a, problem.b) if side.encoding}
    if "nvfp4" in names:
        return "nvfp4"
    if names:
        return "mx" if any(name.startswith("mx") for name in names) else "fp8_block"
    return "int8" if problem.sum_dtype == torch.int32 else "fp8"


def name(backend: str, problem: Problem) -> str:
    return f"gemm/{backend}/{operands(problem)}"
