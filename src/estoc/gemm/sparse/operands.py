"""What the sparse mainloops agree on. The sparse operand is the kernel's `a`, so products are swapped."""

import triton.language as tl

from estoc.gemm.config import Config
from estoc.gemm.problem import Matrix, Problem
from estoc.runtime.compiler import TYPE_NAMES


def element(matrix: Matrix) -> tl.dtype:
    return tl.str_to_ty(TYPE_NAMES[matrix.dtype], None)


def weight_rule(problem: Problem) -> str | None:
    """Why the weight cannot be read in place."""
    assert problem.b.metadata
    if problem.b.base_aligned and problem.b.metadata.base_aligned:
        return None
    return "the sparse tensor cores need the weight's values and metadata to start on 16 bytes"


def tensor_core_rule(problem: Problem) -> str | None:
    """Why the sparse tensor cores cannot compute this product."""
    if problem.a.dtype.itemsize == 4 and problem.precision != "tf32":
        return "the sparse tensor cores round float32 to TF32, which needs precision='tf32'"
    return "the sparse tensor cores need a K of at least 1" if problem.k == 0 else weight_rule(problem)


def frame_rule(config: Config) -> str | None:
    return None if config.swap else "the sparse operand lies along tile M, so a sparse product has swap=True"


def stage_bytes(config: Config, problem: Problem) -> int:
    """With a nibble of metadata for each group."""
    m, _, k = config.tile
    return config.stage_bytes(problem) + m * k // (4 if problem.a.dtype.itemsize == 4 else 8)
