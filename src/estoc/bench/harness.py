"""Run suites of cases: race estoc against its peers, check what was timed, and report."""

import json
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
import triton
from rich.table import Table

import estoc
from estoc.bench import timing

OURS = "estoc"


@dataclass(frozen=True)
class Case:
    label: str
    flops: float
    make_inputs: Callable[[], Sequence[Any]]
    rivals: Mapping[str, Callable[..., Any]]  # one of them is OURS
    checker: Callable[..., Callable[[Any], bool]]  # from the inputs, a test of an output
    describe: Callable[..., str]  # from the inputs, the kernel that serves them


# Each suite maps a seed, and a count if the usual one is not wanted, to its cases.
Suite = Callable[[int, int | None], list[Case]]


@dataclass(frozen=True)
class Result:
    suite: str
    label: str
    flops: float
    kernel: str
    microseconds: dict[str, float]
    wrong: list[str]  # the rivals whose output failed the check

    def ratios(self) -> dict[str, float]:
        """Each peer's time over ours."""
        return {
            name: time / self.microseconds[OURS] for name, time in self.microseconds.items() if name != OURS
        }


def measure(suite: str, case: Case, rounds: int) -> Result:
    sets = timing.rotation(case.make_inputs)
    times = timing.race(case.rivals, sets, rounds)
    is_right = case.checker(*sets[-1])
    wrong = [name for name, timed in times.items() if not is_right(timed.output)]
    microseconds = {name: timed.microseconds for name, timed in times.items()}
    del times
    torch.cuda.empty_cache()  # the graphs' pools would otherwise pile up
    return Result(suite, case.label, case.flops, case.describe(*sets[-1]), microseconds, wrong)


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


def details(results: Sequence[Result]) -> Table:
    table = Table("Suite", "Case", "us", "TFLOP/s", "Peer's time / ours", "Kernel", box=None)
    for result in results:
        ours = result.microseconds[OURS]
        ratios = ", ".join(f"{peer} {ratio:.2f}" for peer, ratio in result.ratios().items())
        table.add_row(
            result.suite,
            result.label,
            f"{ours:.1f}",
            f"{result.flops / ours / 1e6:.0f}",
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
    for (suite, peer), rows in _by_peer(results).items():
        ratios = [ratio for ratio, _ in rows]
        label = f"{suite}, against {peer}: {statistics.geometric_mean(ratios):.2f}x"
        axes.scatter([result.flops for _, result in rows], ratios, s=12, alpha=0.7, label=label)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set(
        xscale="log",
        xlabel="FLOPs in one call",
        ylabel="Peer's time / ours (above 1, estoc is faster)",
        title=gpu,
    )
    axes.set_yscale("log", base=2)
    axes.yaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    figure.legend(title="Geometric mean", loc="outside lower center", ncols=2)
    figure.savefig(path, dpi=110)
