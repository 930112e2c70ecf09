"""Run suites of cases: race estoc against its peers, check what was timed, and report."""

import functools
import json
import math
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
import triton
from rich.table import Table
from triton import TritonError

import estoc
from estoc.bench import timing
from estoc.ops import rehearsal
from estoc.runtime import executor

OURS = "estoc"
_LONG = 2e11  # FLOPs, from which a few calls outlast a graph's own overhead
_LONG_CALLS = 3


@dataclass(frozen=True)
class Entry:
    """A rival that is ready to be timed."""

    call: Callable[..., Any]
    arguments: Sequence[Any]
    is_right: Callable[[Any], bool]


@dataclass(frozen=True)
class Prepared:
    """A rival that first puts the case's inputs in a form of its own, which is not timed."""

    prepare: Callable[..., Entry]

    def __call__(self, *inputs: Any) -> Entry:
        return self.prepare(*inputs)


@dataclass(frozen=True)
class Case:
    label: str
    flops: float
    make_inputs: Callable[[], Sequence[Any]]
    # One of them is OURS. Those named "group: ..." count as one peer, the fastest of them.
    rivals: Mapping[str, Callable[..., Any]]
    checker: Callable[..., Callable[[Any], bool]] | None = None  # from the inputs, a test of an output
    describe: Callable[..., str] = lambda *inputs: ""  # from the inputs, the kernel that serves them
    rehearse: Callable[[], object] = lambda: None  # the calls that compile, on "meta" tensors
    bytes: int = 0  # that a call must move
    host: bool = False  # time the CPU's part of a call
    costs: bool = False  # record that too, and the memory that a call needs


@dataclass(frozen=True)
class Outcome:
    microseconds: dict[str, float]  # by rival
    agrees: bool  # our results with the peer's
    note: str


@dataclass(frozen=True)
class WholeCase:
    """A whole model, which makes its own rivals and times them."""

    label: str
    race: Callable[[int], Outcome]  # from the number of rounds
    rehearse: Callable[[], object]


# Each suite maps a seed, and a count if the usual one is not wanted, to its cases.
Suite = Callable[[int, int | None], Sequence[Case | WholeCase]]


@dataclass(frozen=True)
class Result:
    suite: str
    label: str
    flops: float
    kernel: str
    microseconds: dict[str, float]
    wrong: list[str]  # the rivals whose output failed the check
    refused: dict[str, str]  # those that would not run, with their reasons
    bytes: int
    costs: dict[str, timing.Costs] = field(default_factory=dict)

    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours."""
        ratios: dict[str, float] = {}
        for name, time in self.microseconds.items():
            if name != OURS:
                group = name.partition(": ")[0]
                ratios[group] = min(time / self.microseconds[OURS], ratios.get(group, math.inf))
        return ratios


def compile_kernels(cases: Iterable[Case | WholeCase]) -> None:
    runner = executor.for_device(torch.device("cuda"))
    assert runner is not None
    rehearsal.compile_all(rehearsal.launches_of((case.rehearse for case in cases), runner.machine))


def _measure_whole(suite: str, case: WholeCase, rounds: int) -> Result:
    try:
        outcome = case.race(rounds)
    except estoc.UnsupportedError as error:
        return Result(suite, case.label, 0, "", {}, [], {OURS: str(error)}, 0)
    torch.cuda.empty_cache()
    wrong = [] if outcome.agrees else [OURS]
    return Result(suite, case.label, 0, outcome.note, outcome.microseconds, wrong, {}, 0)


def measure(suite: str, case: Case | WholeCase, rounds: int) -> Result:
    if isinstance(case, WholeCase):
        return _measure_whole(suite, case, rounds)
    sets = timing.rotation(case.make_inputs) if case.checker else [case.make_inputs()]
    is_right = case.checker(*sets[-1]) if case.checker else None
    fewest = _LONG_CALLS if case.flops > _LONG else timing.FEWEST_CALLS
    entries: dict[str, Any] = {}
    recordings, times, refused = {}, {}, {}
    for name, rival in sorted(case.rivals.items(), key=lambda pair: pair[0] != OURS):
        try:
            if not isinstance(rival, Prepared):
                entries[name], recordings[name] = is_right, timing.Recording(rival, sets, fewest)
                continue
            entry = rival(*sets[-1])
            entries[name] = entry.is_right
            if case.host:
                call = functools.partial(entry.call, *entry.arguments)
                times[name] = timing.Timing(timing.host_microseconds(call), call())
            else:
                recordings[name] = timing.Recording(entry.call, timing.copies(entry.arguments), fewest)
        except (RuntimeError, TritonError) as error:
            if name == OURS and not isinstance(error, estoc.UnsupportedError):
                raise
            refused[name] = str(error).strip().partition("\n")[0]
            if name == OURS:
                return Result(suite, case.label, case.flops, "", {}, [], refused, case.bytes)
    times |= timing.replay(recordings, rounds)
    wrong = [name for name, timed in times.items() if not entries[name](timed.output)]
    microseconds = {name: timed.microseconds for name, timed in times.items()}
    del times, recordings, entries
    costs = {
        name: timing.costs(functools.partial(case.rivals[name], *sets[-1]), time)
        for name, time in microseconds.items()
        if case.costs
    }
    torch.cuda.empty_cache()  # the graphs' pools would otherwise pile up
    kernel = case.describe(*sets[-1])
    return Result(suite, case.label, case.flops, kernel, microseconds, wrong, refused, case.bytes, costs)


def _by_peer(results: Iterable[Result]) -> dict[tuple[str, str], list[tuple[float, Result]]]:
    groups: dict[tuple[str, str], list[tuple[float, Result]]] = {}
    for result in results:
        for peer, ratio in result.ratios().items():
            groups.setdefault((result.suite, peer), []).append((ratio, result))
    return groups


def summary(results: Sequence[Result]) -> Table:
    table = Table(
        "Suite", "Peer", "Cases", "Geomean", "Worst", "at", "Best", title="Peer's time / ours", box=None
    )
    for (suite, peer), rows in _by_peer(results).items():
        ratios = [ratio for ratio, _ in rows]
        worst = rows[ratios.index(min(ratios))][1].label
        mean = statistics.geometric_mean(ratios)
        table.add_row(
            suite, peer, str(len(rows)), f"{mean:.2f}", f"{min(ratios):.2f}", worst, f"{max(ratios):.2f}"
        )
    return table


def costs(results: Sequence[Result]) -> Table:
    """Against the peer that was fastest on the GPU. cuBLAS's own workspace is not counted."""
    table = Table("Suite", "Host time, peer's / ours", "Worst", "Most MiB beyond the peer's", box=None)
    for suite in dict.fromkeys(result.suite for result in results if len(result.costs) > 1):
        pairs = [
            (each.costs[min(each.costs.keys() - {OURS}, key=each.microseconds.__getitem__)], each.costs[OURS])
            for each in results
            if each.suite == suite and len(each.costs) > 1
        ]
        ratios = [peer.host_microseconds / ours.host_microseconds for peer, ours in pairs]
        more = max(ours.peak_bytes - peer.peak_bytes for peer, ours in pairs) / 2**20
        table.add_row(suite, f"{statistics.geometric_mean(ratios):.2f}", f"{min(ratios):.2f}", f"{more:.0f}")
    return table


def details(results: Sequence[Result]) -> Table:
    table = Table("Suite", "Case", "us", "Rate", "Peer's time / ours", "Kernel", box=None)
    for result in (each for each in results if each.microseconds):
        ours = result.microseconds[OURS]
        ratios = ", ".join(f"{peer} {ratio:.2f}" for peer, ratio in result.ratios().items())
        table.add_row(
            result.suite,
            result.label,
            f"{ours:.1f}",
            f"{result.bytes / ours / 1e3:.0f} GB/s"
            if result.bytes
            else f"{result.flops / ours / 1e6:.0f} TFLOP/s" * bool(result.flops),
            ratios,
            result.kernel,
        )
    return table


def write_json(results: Sequence[Result], gpu: str, seed: int, path: Path) -> None:
    versions = {"estoc": estoc.__version__, "torch": torch.__version__, "triton": triton.__version__}
    report = {
        "gpu": gpu,
        "versions": versions,
        "seed": seed,
        "results": [asdict(result) for result in results],
    }
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_chart(results: Sequence[Result], gpu: str, path: Path) -> None:
    from matplotlib.figure import Figure
    from matplotlib.ticker import NullFormatter, ScalarFormatter

    figure = Figure(figsize=(9, 6), layout="constrained")
    axes = figure.subplots()
    for (suite, peer), rows in _by_peer(each for each in results if each.flops or each.bytes).items():
        ratios = [ratio for ratio, _ in rows]
        label = f"{suite}, against {peer}: {statistics.geometric_mean(ratios):.2f}x"
        axes.scatter(
            [result.flops or result.bytes for _, result in rows], ratios, s=12, alpha=0.7, label=label
        )
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="FLOPs in one call, or bytes if it has none",
        ylabel="Peer's time / ours (above 1, estoc is faster)",
        title=gpu,
    )
    axes.set_yscale("log", base=2)
    axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.legend(title="Geometric mean", loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)
