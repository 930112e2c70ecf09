"""Measure the Hopper kernel's candidates, and fit the cost model's rates to the times.

python tools/fit_hopper.py measure times.json --seed 1    # on an H100
python tools/fit_hopper.py fit times.json                 # anywhere, with SciPy; prints the rates
python tools/fit_hopper.py score times.json               # how much slower the choice is than the best
"""

import functools
import json
import multiprocessing
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

import estoc
from estoc import arch
from estoc.bench import gemm, shapes, timing
from estoc.gemm.builder import Choice
from estoc.gemm.hopper import estimate
from estoc.gemm.plan import Plan
from estoc.ops import samples
from estoc.runtime import cache, executor
from estoc.runtime.launch import Launch

TARGET = arch.resolve("sm_90a")
MACHINE = arch.Machine.typical(TARGET)
COUNTS = {"aligned": 120, "any": 50, "deep": 24, "decode": 48, "large": 14}
WEIGHTS = {"decode": 2, "large": 2.5}  # where a few per cent decide against cuBLAS

app = typer.Typer(help=__doc__, add_completion=False)
_launches: list[Launch] = []  # shared with the compiling processes by fork


def candidates(shape: shapes.Shape) -> list[Choice]:
    a, b, _ = samples.product(shape[:3], shape.layout + "T", (torch.bfloat16,) * 3, "meta")
    return estoc.explain(estoc.matmul, a, b, arch=TARGET).choices


def contenders(shape: shapes.Shape) -> list[Choice]:
    """The best-predicted candidates, and the best of each tile that is not hopeless."""
    ranked = candidates(shape)
    best = ranked[0].microseconds
    by_tile = {(choice.config.tile, choice.config.swap): choice for choice in reversed(ranked)}
    others = [choice for choice in by_tile.values() if choice.microseconds < 1.2 * best + 3]
    return list(dict.fromkeys(ranked[: 10 if best > 150 else 24 if best > 50 else 48] + others))


def _compile(index: int) -> None:
    cache.binary_for(_launches[index])


def _run(plan: Plan, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    out = a.new_empty(a.shape[0], b.shape[1])
    plan((a, b, out), (1,))
    return out


@app.command()
def measure(path: Path, seed: int = 0, share: float = 1) -> None:
    drawn = [
        (name, shape)
        for name, count in COUNTS.items()
        for shape in shapes.draw(name, seed, int(count * share))
    ]
    cases = [(name, shape, contenders(shape)) for name, shape in drawn if shape.m * shape.n * shape.k < 6e11]
    launches = (
        choice.launch(TARGET)
        for _, _, choices in cases
        for choice in {c.config.tile + (c.config.swap,): c for c in choices}.values()
    )
    _launches[:] = {cache.key(launch): launch for launch in launches}.values()
    with multiprocessing.get_context("fork").Pool() as pool:
        pool.map(_compile, range(len(_launches)), 1)

    device, records = torch.device("cuda", 0), []
    runner = executor.gpu(0, TARGET)
    for name, shape, choices in cases:
        sets = timing.rotation(functools.partial(gemm.inputs, shape))[:16]
        rivals = {str(choice): functools.partial(_run, Plan(choice, runner, device)) for choice in choices}
        times, is_right = timing.race(rivals, sets, rounds=3), gemm.checker(*sets[-1])
        if wrong := [label for label, timed in times.items() if not is_right(timed.output)]:
            raise RuntimeError(f"wrong results for {shape}: {wrong}")
        records.append(
            {"set": name, "shape": shape, "times": {label: t.microseconds for label, t in times.items()}}
        )
        del times
        torch.cuda.empty_cache()
    path.write_text(json.dumps(records))


def _timed(paths: list[Path]) -> list[tuple[str, list[tuple[Choice, float]]]]:
    """For each shape, its set and its measured candidates, the best-predicted first."""
    found = []
    for record in (record for path in paths for record in json.loads(path.read_text())):
        choices, times = candidates(shapes.Shape(*record["shape"])), record["times"]
        found.append(
            (record["set"], [(choice, times[str(choice)]) for choice in choices if str(choice) in times])
        )
    return found


@app.command()
def score(paths: list[Path]) -> None:
    regrets: dict[str, list[float]] = {}
    for name, timed in _timed(paths):
        for group in (name, "all"):
            regrets.setdefault(group, []).append(timed[0][1] / min(time for _, time in timed))
    for name, ratios in regrets.items():
        mean = statistics.geometric_mean(ratios)
        print(f"{name}: {len(ratios)} shapes, chosen / best {mean:.3f}, worst {max(ratios):.2f}")


@app.command()
def fit(paths: list[Path]) -> None:
    from scipy.optimize import least_squares

    loads, rows = [], []
    for number, (name, timed) in enumerate(_timed(paths)):
        best = min(time for _, time in timed)
        for choice, time in timed:
            loads.append(estimate.load_of(choice.config, choice.problem, choice.partition, MACHINE))
            copying = sum(each.microseconds(MACHINE) for each in choice.passes)
            # Candidates near the best count most.
            rows.append(
                (number, time, copying, 1 / (1 + (np.log(time / best) / 0.2) ** 2), WEIGHTS.get(name, 1))
            )
    load = estimate.Load(*np.array(loads, dtype=float).T)
    numbers, times, copying, near, weight = np.array(rows).T
    shape = numbers.astype(int)
    near /= np.bincount(shape, near)[shape]
    start = np.log(estimate.RATES)

    def residuals(logs: Any) -> Any:
        error = np.log((estimate.microseconds(load, estimate.Rates(*np.exp(logs))) + copying) / times)
        # An error that all of a shape's candidates share does not change the choice.
        error -= 0.7 * np.bincount(shape, near * error)[shape]
        return np.concatenate([weight * np.sqrt(20 * near) * error, 0.05 * (logs - start)])

    fitted = least_squares(residuals, start, loss="soft_l1", f_scale=0.05, max_nfev=60).x
    for name, rate in zip(estimate.Rates._fields, np.exp(fitted), strict=True):
        print(f"{name} = {rate:.3g}")


if __name__ == "__main__":
    app()
