"""Try one family of kernels on the executor at hand: is it right, and is it faster than the portable one?"""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import torch

import estoc
from estoc.bench import cases, timing
from estoc.errors import UnsupportedError
from estoc.fmha import builder as attention_builder
from estoc.gemm import builder as gemm_builder
from estoc.runtime import executor, verdicts

_REPEATS = {"cuda": 10, "cpu": 1}  # a race does not show every time
_PRODUCTS = ((8192, 8192, 8192), (2048, 2048, 2048), (512, 512, 32768), (256, 4096, 14336), (16, 4096, 14336))


class _Operation(NamedTuple):
    function: Callable[..., Any]
    backends: list[str]
    cases: Callable[[str, str], Iterator[cases.Case]]
    timed: list[list[tuple[int, ...]]]  # for each race, the shapes of the function's arguments


# By their folders in the package.
_OPERATIONS = {
    "gemm": _Operation(
        estoc.linear, list(gemm_builder.BACKENDS), cases.products, [[(m, k), (n, k)] for m, n, k in _PRODUCTS]
    ),
    "fmha": _Operation(
        estoc.attention,
        list(attention_builder.BACKENDS),
        cases.attention,
        [[(2, 4096, 16, 128)] * 3, [(16, 1024, 16, 64)] * 3],
    ),
}
FAMILIES = tuple(f"{name}/{backend}" for name, each in _OPERATIONS.items() for backend in each.backends)


@dataclass(frozen=True)
class Outcome:
    result: Literal["passed", "FAILED", "skipped"]
    note: str
    cases: int = 0
    speedup: float | None = None  # over the portable kernel: a geometric mean
    machine: str = ""


def run(family: str, device: str) -> Outcome:
    """On a real GPU, this also settles whether an untried family becomes the default."""
    runner = executor.for_device(torch.device(device))
    assert runner is not None
    name, backend = family.split("/")
    machine, operation = runner.machine, _OPERATIONS[name]
    outcome = partial(Outcome, machine=f"{machine.name} ({machine.target}, {machine.sms} SMs)")
    try:
        probe = [torch.empty(shape, dtype=torch.bfloat16, device="meta") for shape in operation.timed[0]]
        estoc.explain(operation.function, *probe, arch=machine.target, backend=backend)
    except UnsupportedError as refusal:
        return outcome("skipped", refusal.rule)

    on_probation = machine.real and family in verdicts.UNTRIED
    family += "/dense" * (name == "gemm")
    if on_probation:
        verdicts.record(family, machine, approved=False)  # first, since a kernel that hangs never returns
    torch.manual_seed(0)
    count = 0
    for count, case in enumerate(operation.cases(backend, device), 1):
        if not all(_holds(case) for _ in range(_REPEATS[device])):
            return outcome("FAILED", f"wrong result: {case.name}", count)

    speedup = _speedup(operation, backend) if machine.real and backend != "portable" else None
    note = "" if machine.real else "in the simulator"
    if on_probation:
        faster = speedup is not None and speedup > 1
        verdicts.record(family, machine, approved=faster)
        note = "now the default on this GPU model" if faster else f"runs only with backend={backend!r}"
    return outcome("passed", note, count, speedup)


def _holds(case: cases.Case) -> bool:
    result = case.call()
    right = torch.allclose(result, case.expected.to(result.dtype), rtol=0, atol=case.tolerance)
    result.fill_(torch.nan)  # the next output may get this memory
    return right


def _speedup(operation: _Operation, backend: str) -> float:
    def arguments(shapes: list[tuple[int, ...]]) -> list[torch.Tensor]:
        return [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for shape in shapes]

    rivals = {name: partial(operation.function, backend=name) for name in (backend, "portable")}
    races = (timing.race(rivals, timing.rotation(partial(arguments, each))) for each in operation.timed)
    return statistics.geometric_mean(r["portable"].microseconds / r[backend].microseconds for r in races)
