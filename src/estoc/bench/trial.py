"""Try one family of kernels on the executor at hand: is it right, and is it faster than the portable one?"""

import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

import estoc
from estoc.arch import Machine
from estoc.bench import cases, timing
from estoc.errors import ArgumentError, UnsupportedError
from estoc.fmha import builder as attention_builder
from estoc.gemm import builder as gemm_builder
from estoc.ops import rehearsal, samples
from estoc.runtime import executor, verdicts

_REPEATS = {"cuda": 10, "cpu": 1}  # a race does not show every time
_PRODUCTS = ((8192, 8192, 8192), (2048, 2048, 2048), (512, 512, 32768), (256, 4096, 14336), (16, 4096, 14336))
_HEADS = ((2, 4096, 16, 128), (16, 1024, 16, 64))


class _Family(NamedTuple):
    function: partial[Any]
    backend: str
    cases: Callable[[str], Iterator[cases.Case]]  # on a device
    timed: list[Callable[[str], list[Any]]]  # for each race, the function's arguments on a device


def _products(backend: str, operands: str) -> _Family:
    first = cases.OPERANDS[operands][0]
    timed = [partial(samples.layer, shape, "TN", first.types, make=samples.random) for shape in _PRODUCTS]
    function = partial(estoc.linear, precision=first.precision)
    return _Family(function, backend, partial(cases.products, operands, backend), list(timed))


def _attention(backend: str) -> _Family:
    def inputs(shape: tuple[int, ...], device: str) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=torch.bfloat16, device=device) for _ in "qkv"]

    timed = [partial(inputs, shape) for shape in _HEADS]
    return _Family(partial(estoc.attention), backend, partial(cases.attention, backend), list(timed))


FAMILIES = {
    f"gemm/{backend}/{operands}": _products(backend, operands)
    for backend in gemm_builder.BACKENDS
    for operands in cases.OPERANDS
} | {f"fmha/{backend}": _attention(backend) for backend in attention_builder.BACKENDS}


@dataclass(frozen=True)
class Outcome:
    result: Literal["passed", "FAILED", "skipped"]
    note: str
    cases: int = 0
    speedup: float | None = None  # over the portable kernel: a geometric mean
    machine: str = ""


def named(names: Sequence[str]) -> list[str]:
    """The families whose names begin with any of these, or all of them."""
    groups = [[each for each in FAMILIES if f"{each}/".startswith(f"{name.rstrip('/')}/")] for name in names]
    for name, group in zip(names, groups, strict=True):
        if not group:
            known = ", ".join(dict.fromkeys("/".join(each.split("/")[:2]) for each in FAMILIES))
            operands = f"a gemm one may go on with /{', /'.join(cases.OPERANDS)}"
            raise ArgumentError(f"family: {name!r} is not one of {known}; {operands}")
    return [each for each in FAMILIES if not names or any(each in group for group in groups)]


def _machine(device: str) -> Machine:
    runner = executor.for_device(torch.device(device))
    assert runner is not None
    return runner.machine


def _describe(machine: Machine) -> str:
    return f"{machine.name} ({machine.target}, {machine.sms} SMs)"


def skipped(names: Sequence[str], device: str) -> dict[str, Outcome]:
    """Those of these families that cannot run there. It launches nothing."""
    machine, found = _machine(device), {}
    for name in names:
        function, backend, _, timed = FAMILIES[name]
        try:
            estoc.explain(
                function.func, *timed[0]("meta"), **function.keywords, arch=machine.target, backend=backend
            )
        except UnsupportedError as refusal:
            found[name] = Outcome("skipped", refusal.rule, machine=_describe(machine))
    return found


def run(name: str, device: str) -> Outcome:
    """On a real GPU, this also settles whether an untried family becomes the default."""
    machine, family = _machine(device), FAMILIES[name]
    outcome = partial(Outcome, machine=_describe(machine))
    on_probation = machine.real and verdicts.untried(name)
    if on_probation:
        verdicts.record(name, machine, approved=False)  # first, since a kernel that hangs never returns
    torch.manual_seed(0)
    every, count = list(family.cases(device)), 0
    if machine.real:
        rehearsal.compile_all(rehearsal.launches_of([case.call for case in every], machine, device))
    for count, case in enumerate(every, 1):
        if not all(holds(case) for _ in range(_REPEATS[device])):
            return outcome("FAILED", f"wrong result: {case.name}", count)

    speedup = _speedup(family) if machine.real and family.backend != "portable" else None
    note = "" if machine.real else "in the simulator"
    if on_probation:
        faster = speedup is not None and speedup > 1
        verdicts.record(name, machine, approved=faster)
        note = "now the default on this GPU model" if faster else f"runs only with backend={family.backend!r}"
    return outcome("passed", note, count, speedup)


def holds(case: cases.Case) -> bool:
    result = case.call()
    right = torch.allclose(result, case.expected.to(result.dtype), 0, case.tolerance, equal_nan=True)
    result.fill_(torch.nan if result.is_floating_point() else -1)  # the next output may get this memory
    return right


def _speedup(family: _Family) -> float:
    rivals = {name: partial(family.function, backend=name) for name in (family.backend, "portable")}
    calls = [partial(rival, *make("meta")) for make in family.timed for rival in rivals.values()]
    rehearsal.compile_all(rehearsal.launches_of(calls, _machine("cuda")))
    races = (timing.race(rivals, timing.copies(make("cuda"))) for make in family.timed)
    return statistics.geometric_mean(
        r["portable"].microseconds / r[family.backend].microseconds for r in races
    )
