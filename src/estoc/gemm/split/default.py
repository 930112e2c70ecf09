"""How float32 operands are multiplied when the caller names no precision. Each way is as exact as FMA."""

from estoc.arch import Machine
from estoc.gemm.options import Options
from estoc.gemm.problem import Precision, Problem

_FEWEST_TERMS = 1 << 20  # in all; fewer do not pay for a second launch


def precisions(problem: Problem, machine: Machine, options: Options) -> tuple[Precision | None, ...]:
    """In order of preference, for the first that suits the options. None is FMA."""
    if options.precision or problem.kind != "fp32":
        return (options.precision,)
    chip = machine.target.chip
    fma_tflops = chip.sms * (64 if chip.sm == 80 else 128) * 2 * 1.5e-3  # lanes, at about 1.5 GHz
    terms = problem.batches * problem.m * problem.n * problem.k
    # A shorter chain of FMAs rounds less than the tensor cores do. Ampere's keep one bit fewer.
    shortest = 64 if "tma" in chip.features else 128
    large = problem.k >= shortest and (options.batch_invariant or terms >= _FEWEST_TERMS)
    return ("bf16x6", None) if large and chip.tflops / 6 > 1.5 * fma_tflops else (None, "bf16x6")
