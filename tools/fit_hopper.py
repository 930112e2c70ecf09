"""Measure the Hopper kernel's candidates, and fit the cost model's rates to the times.

python tools/fit_hopper.py measure times.json --seed 1    # on an H100
python tools/fit_hopper.py fit times.json                 # anywhere, with SciPy; prints the rates
python tools/fit_hopper.py score times.json               # how much slower the choice is than the best

Quantised weights have a model of their own, whose times come from `measure --quantised`.
"""

import functools
import itertools
import json
import math
import random
import statistics
from pathlib import Path
from typing import Any

import numpy as np
import torch
import typer

import estoc
from estoc import arch
from estoc.bench import peers, shapes, timing
from estoc.gemm.builder import Choice
from estoc.gemm.plan import prepare
from estoc.ops import packed, rehearsal, samples
from estoc.runtime import executor

TARGET = arch.resolve("sm_90a")
MACHINE = arch.Machine.typical(TARGET)
COUNTS = {"aligned": 120, "any": 50, "deep": 24, "decode": 48, "large": 14}
FORMATS = ("nvfp4", "mxfp4", "mxfp8", "fp8_block", "nvfp4")
WEIGHTS = {"decode": 2, "large": 2.5}  # where a few per cent decide against cuBLAS

app = typer.Typer(help=__doc__, add_completion=False)


def operands(shape: shapes.Shape, weight: str, device: str) -> list[Any]:
    types = samples.read_types(("x", "weight"), "bf16", weight)
    return samples.layer(shape[:3], shape.layout, types, device, samples.random)


def candidates(shape: shapes.Shape, weight: str) -> list[Choice]:
    return estoc.explain(estoc.linear, *operands(shape, weight, "meta"), arch=TARGET).choices


def contenders(shape: shapes.Shape, weight: str) -> list[Choice]:
    """The best-predicted candidates, and the best of each tile that is not hopeless."""
    ranked = candidates(shape, weight)
    best = ranked[0].microseconds
    by_tile = {(choice.config.tile, choice.config.swap): choice for choice in reversed(ranked)}
    others = [choice for choice in by_tile.values() if choice.microseconds < 1.2 * best + 3]
    return list(dict.fromkeys(ranked[: 10 if best > 150 else 24 if best > 50 else 48] + others))


def _run(plan: executor.Run, x: torch.Tensor, weight: Any) -> torch.Tensor:
    out = x.new_empty(x.shape[0], weight.shape[0])
    _, data, extras = (None, weight, ()) if isinstance(weight, torch.Tensor) else packed.unpack(weight)
    plan((x, data, out, *extras), (1,))
    return out


def _drawn(seed: int, share: float, quantised: bool) -> list[tuple[str, shapes.Shape, str]]:
    """Each shape with the name of its set and the type of its weight."""
    if quantised:
        layers = shapes.layers(random.Random(seed), int(150 * share), 1, 1024)
        return [(name, shape, name) for shape, name in zip(layers, itertools.cycle(FORMATS))]
    sets = {name: shapes.draw(name, seed, int(count * share)) for name, count in COUNTS.items()}
    return [(name, shape, "bf16") for name, drawn in sets.items() for shape in drawn]


@app.command()
def measure(path: Path, seed: int = 0, share: float = 1, quantised: bool = False) -> None:
    drawn = [each for each in _drawn(seed, share, quantised) if math.prod(each[1][:3]) < 6e11]
    cases = [(name, shape, weight, contenders(shape, weight)) for name, shape, weight in drawn]
    tiles = [{(each.config.tile, each.config.swap): each for each in case[-1]} for case in cases]
    rehearsal.compile_all([choice.launch(TARGET) for choices in tiles for choice in choices.values()])

    records = []
    runner = executor.gpu(0, TARGET)
    for name, shape, weight, choices in cases:
        sets = timing.copies(operands(shape, weight, "cuda"))[:16]
        rivals = {str(choice): functools.partial(_run, prepare(choice, runner)) for choice in choices}
        times, is_right = timing.race(rivals, sets, rounds=3), peers.checker(*sets[-1], 2**-9)
        if wrong := [label for label, timed in times.items() if not is_right(timed.output)]:
            raise RuntimeError(f"wrong results for {shape}: {wrong}")
        measured = {label: timed.microseconds for label, timed in times.items()}
        records.append({"set": name, "shape": shape, "weight": weight, "times": measured})
        del times
        torch.cuda.empty_cache()
    path.write_text(json.dumps(records))


def _timed(paths: list[Path]) -> list[tuple[str, list[tuple[Choice, float]]]]:
    """For each shape, its set and its measured candidates, the best-predicted first."""
    found = []
    for record in (record for path in paths for record in json.loads(path.read_text())):
        choices, times = candidates(shapes.Shape(*record["shape"]), record["weight"]), record["times"]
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
            loads.append(choice.backend.priced_load(choice.config, choice.problem, choice.partition, MACHINE))
            copying = sum(each.microseconds(MACHINE) for each in choice.passes)
            # Candidates near the best count most.
            rows.append(
                (number, time, copying, 1 / (1 + (np.log(time / best) / 0.2) ** 2), WEIGHTS.get(name, 1))
            )
    estimate = choice.backend.model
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
