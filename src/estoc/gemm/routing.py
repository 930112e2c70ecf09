"""A grouped product for the builder, which cannot see the offsets: what it refuses, and what it expects."""

import functools
import statistics
from dataclasses import replace

from estoc.arch import Machine
from estoc.gemm.config import Backend, Config
from estoc.gemm.partition import Deferred, Grid
from estoc.gemm.problem import Matrix, Problem

_SKEW = 0.25  # of a router's favour for one expert, as a share of the mean
_QUANTILES = (-1.15, -0.32, 0.32, 1.15)  # of a normal distribution, in the middle of each quarter


def refusal(name: str, problem: Problem) -> str | None:
    if not problem.groups:
        return None
    if name == "blackwell":
        return "the blackwell kernels do not take groups"
    if name == "hopper" and problem.groups.axis == 2 and (problem.a.fast_axis or problem.b.fast_axis):
        return "TMA ends a group only along an operand's slow axis"
    return None


def typical(problem: Problem, deviation: float = 0) -> Problem:
    """A plain batch, of the groups that are likely to have work. Their rows are so far from the mean."""
    if not problem.groups:
        return problem
    if problem.groups.axis == 1:
        return typical(problem.swapped(), deviation).swapped()
    along_k, count = problem.groups.axis == 2, problem.batches
    total = problem.k if along_k else problem.m
    busy = count if along_k else max(1, round(count * (1 - (1 - 1 / count) ** total)))
    mean = total / busy
    spread = (max(0, mean - 1) + (_SKEW * mean) ** 2) ** 0.5 if count > 1 else 0
    rows = max(1, min(total, round(mean + deviation * spread)))

    def member(matrix: Matrix) -> Matrix:
        shape = (matrix.shape[0], rows) if along_k else (rows, matrix.shape[1])
        return replace(matrix, shape=shape, batch_strides=(0, rows * matrix.strides[along_k]))

    a, b, out = member(problem.a), problem.b, problem.out
    b, out = (member(b), out) if along_k else (b, member(out))
    return replace(problem, a=a, b=b, out=out, batch=(1, busy), groups=None)


@functools.lru_cache(maxsize=8)
def _outcomes(problem: Problem) -> list[Problem]:
    return [typical(problem, deviation) for deviation in _QUANTILES]


def microseconds(
    backend: Backend, config: Config, problem: Problem, shares: Deferred, machine: Machine
) -> float:
    """The mean over a few sizes of group, so that no tile wins by fitting the average one exactly."""
    # As measured on an H100, groups gain nothing from clusters, and more than batches do from ping-pong.
    factor = (1.1 if config.blocks > 1 else 1) * (0.92 if config.schedule == "pingpong" else 1)
    return factor * statistics.fmean(
        backend.microseconds(config, each, shares.settled(Grid.over(each, config.cluster_tile)), machine)
        for each in _outcomes(problem)
    )
