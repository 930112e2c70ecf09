"""What every skeleton's MMA step needs to know of split float32."""

from typing import Any, NamedTuple

from estoc.gemm.config import Config
from estoc.gemm.problem import Problem
from estoc.gemm.split import pieces, repair


class Format(NamedTuple):
    repair: repair.Repair
    products: Any
    pieces: Any  # of each operand


def argument(config: Config, problem: Problem) -> Format:
    products = pieces.products(problem.precision, config.swap)
    return Format(repair.argument(problem, config.tile[2]), products, pieces.count(problem.precision))
