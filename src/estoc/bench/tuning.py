"""`estoc.tune`: choose a product's kernel by measuring, where the cost model only predicts."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from estoc.bench import timing
from estoc.errors import ArgumentError, UnsupportedError
from estoc.gemm import builder, fusion, plan
from estoc.gemm.builder import Choice
from estoc.gemm.problem import Problem
from estoc.ops import call, explain, fused, lowering, overlap, packed, products, rehearsal, tuned
from estoc.runtime import executor, memo

_FINALISTS = 3
_GAIN = 1.01  # under this, a measurement cannot tell two kernels apart


@dataclass(frozen=True)
class Tuning:
    problem: Problem
    choice: Choice
    microseconds: float
    untuned_microseconds: float  # of the cost model's choice
    candidates: int

    def __str__(self) -> str:
        times = f"{self.untuned_microseconds:.1f} -> {self.microseconds:.1f} us"
        return f"{self.problem}: {times}, the best of {self.candidates}: {self.choice}"


def tune(
    function: Callable[..., Any], *args: Any, candidates: int = 16, progress: bool = True, **kwargs: Any
) -> Tuning:
    """Time kernels for `function(*args, **kwargs)`, and keep the fastest for such calls on this GPU model.

    No argument is written to. The values matter, as they set the power drawn, so give realistic ones.
    """
    if function not in (products.matmul, products.addmm, products.linear):
        raise TypeError(f"function must be estoc.matmul, estoc.addmm or estoc.linear, not {function!r}")
    if type(candidates) is not int or candidates < 1:
        raise ArgumentError(f"candidates must be a positive integer, not {candidates!r}")
    form, inputs, given = explain.bind(function, args, kwargs)
    out, options = given.get("out"), given.get("options", {})
    if out is None and torch._C._is_any_autocast_enabled():
        cast, options = products.autocast_product(tuple(inputs), options)
        inputs = list(fused.uncast(form, cast, inputs))
    shape, dtype = lowering.check(form, inputs, out, given.get("out_dtype"))
    options, device = call.read_options(options, inputs), inputs[0].device
    runner = executor.for_device(device)
    if runner is None or not _can_time(device):
        raise UnsupportedError(f"tuning needs a GPU of sm_80 or later, not {device}", "tensors on such a GPU")
    out = torch.empty(shape, dtype=dtype, device=device) if out is None or out.shape != shape else out
    floats = (given.get("alpha", 1), *[given.get("beta", 1)] * (len(inputs) - 2))
    zeros = (floats[0] == 0, given.get("beta") == 0)
    problem = lowering.lower(form, inputs, out, zeros) if out.numel() else None
    if problem is None:
        rule = "this product is empty, or its tensors are first copied, so it has no kernel of its own"
        raise UnsupportedError(rule, "contiguous tensors that are not empty")

    choices = _shortlist(fusion.candidates(problem, runner.machine, options), candidates)
    target = runner.machine.target
    rehearsal.compile_all([choice.launch(target, options.deterministic) for choice in choices])
    tensors = list(packed.in_slots(inputs, out))
    runs = [
        functools.partial(_run, plan.prepare(choice, runner, options.deterministic), floats)
        for choice in choices
    ]
    times = _race(runs, tensors, str(problem), progress)
    best = min(times, key=times.__getitem__)
    best = best if times[best] * _GAIN < times[0] else 0
    tuned.keep(problem, runner.machine, options, choices[best])
    memo.forget()
    return Tuning(problem, choices[best], times[best], times[0], len(choices))


def _shortlist(choices: Any, count: int) -> list[Choice]:
    """The cost model's choice first. Half the places go to the best of each tile, which it may misjudge."""
    ranked = sorted(dict.fromkeys(choices), key=builder.rank)
    ranked = [choice for choice in ranked if choice.unsplit == ranked[0].unsplit]
    by_tile: dict[Any, Choice] = {}
    for choice in ranked:
        by_tile.setdefault((choice.config.tile, choice.config.schedule, choice.config.swap), choice)
    return list(dict.fromkeys([*list(by_tile.values())[: count // 2], *ranked]))[:count]


def _run(planned: executor.Run, floats: Sequence[float], *tensors: Tensor) -> None:
    planned(tensors, floats)


def _can_time(device: torch.device) -> bool:
    return device.type == "cuda"


def _race(
    runs: Sequence[Callable[..., None]], tensors: list[Tensor], label: str, progress: bool
) -> dict[int, float]:
    """Time each briefly, then the first and the fastest side by side. Gives those times, by index."""
    with torch.cuda.device(tensors[0].device):
        sets = timing.rotation(lambda: [twin(tensor) for tensor in tensors])
        steps = track(runs, label, console=Console(stderr=True), transient=True, disable=not progress)
        first = [timing.race({"": run}, sets, rounds=2)[""].microseconds for run in steps]
        finalists = {0, *sorted(range(len(runs)), key=first.__getitem__)[:_FINALISTS]}
        final = timing.race({str(index): runs[index] for index in finalists}, sets, rounds=9)
    return {index: final[str(index)].microseconds for index in finalists}


def twin(tensor: Tensor) -> Tensor:
    """A copy with the same strides and alignment, on which a plan depends."""
    lead = tensor.data_ptr() % 32 // tensor.itemsize
    span = overlap.byte_span(tensor) // tensor.itemsize
    memory = tensor.new_empty(lead + span)
    memory[lead:] = tensor.detach().as_strided((span,), (1,))
    return memory.as_strided(tensor.shape, tensor.stride(), lead)
