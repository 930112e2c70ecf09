"""`estoc bench`: race estoc against its peers on this GPU."""

from pathlib import Path
from typing import Annotated

import typer

from estoc.cli import flags
from estoc.errors import ArgumentError, UnsupportedError


def bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            help="Suites, or low-precision, sparse, float32 or sweep for all of theirs. By default, all."
        ),
    ] = None,
    seed: Annotated[int, typer.Option(help="Draws the shapes and the data.")] = 0,
    count: Annotated[int | None, typer.Option(min=1, help="Cases in each suite.")] = None,
    rounds: Annotated[int, typer.Option(min=1, help="Timed replays of each rival.")] = 7,
    every_case: Annotated[bool, typer.Option("--details", help="Print each case too.")] = False,
    json: Annotated[Path | None, flags.output_file("Write every figure to this file.")] = None,
    plot: Annotated[Path | None, flags.output_file("Draw the ratios in this file.")] = None,
) -> None:
    """Time estoc beside its peers on seeded shapes, and check every timed output. Needs a GPU."""
    flags.check_output("json", json)
    flags.check_output("plot", plot, chart=True)

    import rich
    import torch
    from rich.progress import track

    from estoc.bench import harness
    from estoc.bench.suites import GROUPS, SUITES
    from estoc.runtime import executor

    names = [name for given in suites or SUITES for name in given.lower().replace(",", " ").split()]
    names = [member for name in names for member in GROUPS.get(name, [name])]
    for name in set(names) - SUITES.keys():
        raise ArgumentError(f"there is no suite {name!r}; the suites are {', '.join(SUITES)}")
    if not (torch.cuda.is_available() and executor.for_device(torch.device("cuda"))):
        raise UnsupportedError(
            "benchmarks need a GPU of sm_80 or later", "`estoc explain`, which predicts times"
        )

    torch.manual_seed(seed)
    gpu = torch.cuda.get_device_name()
    cases = [(name, case) for name in dict.fromkeys(names) for case in SUITES[name](seed, count)]
    harness.compile_kernels(case for _, case in cases)
    results = []
    for name, case in track(cases, gpu):
        results.append(harness.measure(name, case, rounds))
        if json:  # a run that is cut short keeps what it measured
            harness.write_json(results, gpu, seed, json)
    if every_case:
        rich.print(harness.details(results))
    rich.print(harness.summary(results))
    if any(result.costs for result in results):
        rich.print(harness.costs(results))
    if plot:
        harness.write_chart(results, gpu, plot)
    for rival in dict.fromkeys(name for result in results for name in result.wrong):
        labels = [result.label for result in results if rival in result.wrong]
        print(
            f"{rival} was outside the tolerance in {len(labels)} of {len(results)} cases, first {labels[0]}"
        )
    for rival in dict.fromkeys(name for result in results for name in result.refused):
        first, *others = (result for result in results if rival in result.refused)
        print(f"{rival} refused {1 + len(others)} cases, first {first.label}: {first.refused[rival]}")
    if any(harness.OURS in result.wrong for result in results):
        raise typer.Exit(1)
