"""Bound the temporaries of split float32 operands, by computing a large product in slabs."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import product

from estoc.gemm.partition import PARTIAL_BYTES, cdiv
from estoc.gemm.problem import Matrix, Problem
from estoc.gemm.reading import Reading

MOST_BYTES = (1 << 30) - PARTIAL_BYTES
_ROWS = 128  # slabs start on multiples of this, which keeps them aligned and their tiles full

Sizes = tuple[int, int, int, int]  # the two batch axes, M and N


@dataclass(frozen=True)
class Slab:
    problem: Problem
    windows: tuple[tuple[int, int, int], ...]  # a slot, with the first of its elements here and their span


def refusal(problem: Problem, read: Callable[[Problem], Reading]) -> str | None:
    if problem.kind != "fp32" or not (size := _bytes(read(problem))):
        return None
    if size > MOST_BYTES and (problem.groups or problem.pairing(1) > 1):
        return "the temporaries would pass 1 GiB, and a grouped or gated product cannot be cut in slabs"
    # Three padded pieces of both operands. This leaves out M, so that the same kernel serves every batch.
    if 2 * _ROWS * (problem.k + 64) * 6 <= MOST_BYTES:
        return None
    return f"with a K of {problem.k}, the temporaries of even {_ROWS} rows could pass 1 GiB"


def cut(problem: Problem, read: Callable[[Problem], Reading]) -> tuple[Slab, ...]:
    """None at all if the whole product is within the bound."""
    if problem.kind != "fp32" or _bytes(read(problem)) <= MOST_BYTES:
        return ()
    whole = sizes = (*problem.batch, problem.m, problem.n)
    while _bytes(read(_part(problem, sizes))) > MOST_BYTES:
        sizes = min(_halved(sizes), key=lambda each: _bytes(read(_part(problem, each))))
    corners = product(*(range(0, extent, size) for extent, size in zip(whole, sizes, strict=True)))
    return tuple(_slab(problem, corner, sizes) for corner in corners)


def _bytes(reading: Reading) -> int:
    copies = (copy for each in reading.passes for _, copy in each.pairs)
    return sum(reading.problem.span(copy) * copy.dtype.itemsize for copy in copies)


def _halved(sizes: Sizes) -> Iterator[Sizes]:
    for axis, unit in enumerate((1, 1, _ROWS, _ROWS)):
        if sizes[axis] > unit:
            yield (*sizes[:axis], cdiv(sizes[axis], 2 * unit) * unit, *sizes[axis + 1 :])  # type: ignore[misc]


def _part(problem: Problem, sizes: Sizes) -> Problem:
    outer, inner, m, n = sizes

    def resized(matrix: Matrix, shape: tuple[int, int]) -> Matrix:
        steps = zip((outer, inner, *shape), (*matrix.batch_strides, *matrix.strides), strict=True)
        kept = [step if size > 1 else 0 for size, step in steps]
        # Where the slab is one matrix of a batch, any of them must do.
        dropped = (step for step, left in zip(matrix.batch_strides, kept, strict=False) if not left)
        aligned = matrix.base_aligned and not any(step % matrix.vector for step in dropped)
        return Matrix(matrix.slot, matrix.dtype, shape, (kept[2], kept[3]), (kept[0], kept[1]), aligned)

    a, b = resized(problem.a, (m, problem.k)), resized(problem.b, (n, problem.k))
    out, *addends = (resized(matrix, (m, n)) for matrix in (problem.out, *problem.addends))
    return replace(problem, a=a, b=b, out=out, addends=tuple(addends), batch=(outer, inner))


def _slab(problem: Problem, corner: tuple[int, ...], sizes: Sizes) -> Slab:
    whole, (outer, inner, row, col) = (*problem.batch, problem.m, problem.n), corner
    part = _part(problem, tuple(map(min, sizes, map(int.__sub__, whole, corner))))  # type: ignore[arg-type]
    places = [(row, 0), (col, 0), *[(row, col)] * (1 + len(problem.addends))]
    windows = []
    for source, matrix, place in zip(_matrices(problem), _matrices(part), places, strict=True):
        steps = zip((outer, inner, *place), (*source.batch_strides, *source.strides), strict=True)
        start = sum(index * step for index, step in steps)
        windows.append((source.slot, start, part.span(matrix)))
    return Slab(part, tuple(windows))


def _matrices(problem: Problem) -> tuple[Matrix, ...]:
    return problem.a, problem.b, problem.out, *problem.addends
