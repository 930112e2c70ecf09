"""Choose a kernel for a problem: list what is legal, price each candidate, take the cheapest."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.errors import UnsupportedError
from estoc.gemm import families, partition, routing, slabs
from estoc.gemm.blackwell import mainloops as blackwell
from estoc.gemm.config import Backend, Config
from estoc.gemm.hopper import mainloops as hopper
from estoc.gemm.options import BACKENDS, Options
from estoc.gemm.partition import Grid, Partition
from estoc.gemm.portable import backend as portable
from estoc.gemm.portable import thin
from estoc.gemm.portable.by_warps import ByWarps
from estoc.gemm.problem import MAX_EXTENT, Matrix, Problem
from estoc.gemm.reading import Pass
from estoc.gemm.sparse.hopper import HopperSparse
from estoc.gemm.sparse.portable import Expanding, PortableSparse
from estoc.gemm.split import default
from estoc.gemm.split.hopper import HopperSplit
from estoc.gemm.split.portable import PortableSplit
from estoc.runtime import ragged, verdicts
from estoc.runtime.launch import Launch

_PROMISING = 1.5  # a tile's time, over the best tile's
_THIN = thin.Thin()

# Of those with one name, the first that does not refuse a product serves it.
_MAINLOOPS: tuple[Backend, ...] = (
    HopperSparse(),
    HopperSplit(),
    *hopper.MAINLOOPS,
    *blackwell.MAINLOOPS,
    PortableSparse(),
    Expanding(),
    PortableSplit(),
    ByWarps(),
    *portable.MAINLOOPS,
)


@dataclass(frozen=True)
class Choice:
    config: Config
    problem: Problem  # as the kernel sees it: swapped if need be, and reading the passes' temporaries
    passes: tuple[Pass, ...]
    partition: Partition
    microseconds: float
    unsplit: bool = False  # although splitting was asked for
    backend: Backend = field(kw_only=True, compare=False)
    parts: tuple[tuple[slabs.Slab, "Choice"], ...] = ()  # of a product in slabs; the rest describes the first

    @property
    def copies(self) -> list[tuple[Matrix, Matrix]]:
        return [pair for each in self.passes for pair in each.pairs]

    def launch(self, target: Target, deterministic: bool = True) -> Launch:
        return self.backend.launch(self.config, self.problem, self.partition, target, deterministic)

    def __str__(self) -> str:
        passes = "".join(f"; after {each}" for each in self.passes)
        in_slabs = f"; in {len(self.parts)} slabs" if self.parts else ""
        precision = f"; as {self.problem.precision}" if self.problem.precision else ""
        return f"{self.config}; {self.partition}{precision}{passes}{in_slabs}"


def choose(problem: Problem, machine: Machine, options: Options) -> Choice:
    return min(candidates(problem, machine, options), key=rank)


def rank(choice: Choice) -> tuple[bool, float]:
    return choice.unsplit, choice.microseconds


def candidates(problem: Problem, machine: Machine, options: Options) -> Iterator[Choice]:
    _check_sizes(problem)
    _check_integer_sums(problem)
    thin_rule = _THIN.refusal(replace(problem, precision=options.precision), machine.target)
    if options.schedule == "thin":
        if thin_rule or options.batch_invariant or options.backend not in (None, _THIN.name):
            rule = thin_rule or "the thin schedule is the portable backend's, and is not batch-invariant"
            raise UnsupportedError(rule, "the same call without a schedule")
        return _priced(_THIN, problem, machine, options)
    refusals = []
    for precision in (None,) if problem.groups else default.precisions(problem, machine, options):
        asked = replace(problem, precision=precision, fast_accum=options.fast_accum, swap=options.swap)
        try:
            choices = _in_slabs(pick_backend(asked, machine, options), asked, machine, options)
        except UnsupportedError as error:
            refusals.append(error)
            continue
        if not thin_rule and thin.competes(problem, options, copies=bool(choices[0].passes)):
            choices += _priced(_THIN, problem, machine, options)
        return iter(choices)
    raise refusals[0]


def _check_sizes(problem: Problem) -> None:
    sides, rule = (problem.m, problem.n, problem.k), None
    if max(*sides, Grid.over(problem, (64, 16, 1)).tiles) > MAX_EXTENT:
        rule = f"M, N, K and the number of 64x16 output tiles must each be at most {MAX_EXTENT}"
    # TMA ends a group only within so many rows, and the loop that clears spare rows steps past the last.
    if problem.groups and max(sides[problem.groups.axis], problem.batches) > ragged.LINES:
        rule = f"a grouped product has at most {ragged.LINES} rows, and as many experts"
    if rule:
        raise UnsupportedError(f"{rule}, and this is {problem}", "the same product in pieces")


def _check_integer_sums(problem: Problem) -> None:
    """An int32 output wraps as PyTorch's does, but a float one would hide that its sum had."""
    if problem.sum_dtype == torch.int32 and problem.out.dtype.is_floating_point:
        a, b = (255 if side.dtype == torch.uint8 else 128 for side in (problem.a, problem.b))
        if problem.k > (most := (2**31 - 1) // (a * b)):
            rule = f"int32 sums of these operands may overflow past a K of {most}, and this is {problem}"
            raise UnsupportedError(rule, "the same product in pieces along K")


def _in_slabs(backend: Backend, problem: Problem, machine: Machine, options: Options) -> list[Choice]:
    cut = () if problem.groups else slabs.cut(problem, backend.reading)
    if not cut:
        return list(_priced(backend, problem, machine, options))
    distinct = {slab.problem for slab in cut}
    best = {each: min(_priced(backend, each, machine, options), key=rank) for each in distinct}
    parts = tuple((slab, best[slab.problem]) for slab in cut)
    return [replace(parts[0][1], parts=parts, microseconds=sum(choice.microseconds for _, choice in parts))]


def _priced(backend: Backend, problem: Problem, machine: Machine, options: Options) -> Iterator[Choice]:
    decomposition = "data_parallel" if options.batch_invariant else options.decomposition
    splits = options.splits if decomposition != "stream_k" else None
    wants_split = splits > 1 if splits else decomposition in ("split_k", "stream_k")
    reading = backend.reading(problem)
    problem, passing = reading.problem, sum(each.microseconds(machine) for each in reading.passes)
    frames = (problem, problem.swapped())
    typical = routing.typical(problem)
    preferred = _preferred_configs(backend, typical, machine, options)

    def priced(config: Config) -> Iterator[Choice]:
        seen = frames[config.swap]
        grid, resident = Grid.over(seen, config.cluster_tile), backend.resident(config, seen, machine)
        resident = max(1, min(resident, 2**31 - grid.tiles))  # the scheduler adds the two in an int32
        if problem.groups:
            later = partition.deferred(grid, resident, seen.k, decomposition, splits)
            time = passing + routing.microseconds(backend, config, seen, later, machine)
            yield Choice(config, seen, reading.passes, later, time, backend=backend)
            return
        for shares in partition.candidates(grid, resident, decomposition, splits):
            time = passing + backend.microseconds(config, seen, shares, machine)
            unsplit = wants_split and not shares.split_tiles
            yield Choice(config, seen, reading.passes, shares, time, unsplit, backend=backend)

    # Planning delays a shape's first call, so only promising tiles are priced in every cluster.
    by_tile: dict[tuple[Any, ...], list[Config]] = {}
    for config in preferred or _configs(backend, typical, machine.target, options):
        by_tile.setdefault((config.tile, config.schedule, config.swap), []).append(config)
    firsts = [list(priced(family[0])) for family in by_tile.values()]
    times = [min(choice.microseconds for choice in choices) for choices in firsts]
    for family, choices, time in zip(by_tile.values(), firsts, times, strict=True):
        yield from choices
        for config in family[1:] if time < _PROMISING * min(times) else ():
            yield from priced(config)


def hold(backend: str, problem: Problem, machine: Machine) -> str | None:
    """Why a backend that can run on `machine` must be asked for by name there."""
    return verdicts.hold(families.name(backend, problem), machine)


def mainloop(name: str, problem: Problem, target: Target) -> Backend | None:
    """The first of that name that takes `problem`, or else the first that says why not."""
    named = [each for each in _MAINLOOPS if each.name == name and problem.kind in each.kinds]
    return min(named, key=lambda each: bool(each.refusal(problem, target)), default=None)


def refusal(name: str, problem: Problem, target: Target) -> str | None:
    if backend := mainloop(name, problem, target):
        own = routing.refusal(name, problem) or backend.refusal(problem, target)
        return own or slabs.refusal(problem, backend.reading)
    return f"the {name} kernels do not multiply {problem.a.type_name} by {problem.b.type_name}"


def pick_backend(problem: Problem, machine: Machine, options: Options) -> Backend:
    refusals = {name: refusal(name, problem, machine.target) for name in BACKENDS}
    able = [name for name, reason in refusals.items() if not reason]
    backends = {name: found for name in able if (found := mainloop(name, problem, machine.target))}
    if not able:
        raise UnsupportedError(str(refusals["portable"]), "float16, bfloat16 or float32 tensors")
    if options.backend and options.backend not in able:
        raise UnsupportedError(str(refusals[options.backend]), f"backend={able[0]!r}")
    scheduled = [name for name in able if options.schedule in backends[name].schedules()]
    if options.backend:
        return backends[options.backend]
    free = [name for name in scheduled or able if not hold(name, problem, machine)]
    if not free:
        name = scheduled[0]
        rule = f"only the {name} kernel has that schedule, and {hold(name, problem, machine)}"
        raise UnsupportedError(rule, f"backend={name!r}")
    return backends[free[0]]


def _preferred_configs(
    backend: Backend, problem: Problem, machine: Machine, options: Options
) -> list[Config]:
    """Those with the preferred cluster, if it is legal, the GPU has room, and each of its tiles has work."""
    if options.preferred_cluster is None:
        return []
    try:
        legal = _configs(
            backend, problem, machine.target, replace(options, cluster=options.preferred_cluster)
        )
    except UnsupportedError:
        return []

    def fits(config: Config) -> bool:
        sizes = (problem.m, problem.n)[:: -1 if config.swap else 1]
        filled = all(sizes[axis] > config.cluster_tile[axis] - config.tile[axis] for axis in (0, 1))
        return filled and config.blocks <= machine.sms

    return list(filter(fits, legal))


def _configs(backend: Backend, problem: Problem, target: Target, options: Options) -> list[Config]:
    """The backend's menu, with whatever the caller fixed written over it."""
    menu = list(backend.menu(problem, target, options.batch_invariant))
    names = ("tile", "cluster", "stages", "schedule", "swap")
    fixed = {name: getattr(options, name) for name in names if getattr(options, name) is not None}
    if not fixed:
        return menu
    frames = (problem, problem.swapped())
    shape = {name: value for name, value in fixed.items() if name != "stages"}
    wanted = [config for config in menu if replace(config, **shape) == config]
    if not wanted:
        swap = all(config.swap for config in menu)  # some mainloops work in no other frame
        starts = [replace(config, swap=swap) for config in menu]
        wanted = [_deepest(backend, replace(start, **shape), frames, target) for start in starts]
    wanted = list(dict.fromkeys(replace(config, **fixed) for config in wanted))
    rules = [backend.broken_rule(config, frames[config.swap], target) for config in wanted]
    if all(rules):
        raise UnsupportedError(str(rules[0]), _nearest(backend, wanted[0], menu, frames, target))
    return [config for config, rule in zip(wanted, rules, strict=True) if not rule]


def _deepest(backend: Backend, config: Config, frames: tuple[Problem, Problem], target: Target) -> Config:
    return replace(
        config, stages=max(2, backend.most_stages(config, frames[config.swap], target.chip.shared_bytes))
    )


def _nearest(
    backend: Backend, wanted: Config, menu: list[Config], frames: tuple[Problem, Problem], target: Target
) -> str:
    """The legal configuration that changes the least, as arguments."""

    def distance(config: Config) -> float:
        ratios = (max(a, b) / min(a, b) for a, b in zip(config.tile, wanted.tile, strict=True))
        return sum(ratios) + 0.01 * (config.schedule != wanted.schedule)

    tiles = dict.fromkeys([wanted.tile, *(config.tile for config in menu)])
    clusters = dict.fromkeys([wanted.cluster, *(config.cluster for config in menu)])
    trials = [
        replace(wanted, tile=tile, schedule=schedule, cluster=cluster, swap=swap)
        for swap in (wanted.swap, not wanted.swap)
        for tile, schedule, cluster in product(tiles, backend.schedules(), clusters)
    ]
    trials = [_deepest(backend, trial, frames, target) for trial in trials]
    best = min((c for c in trials if not backend.broken_rule(c, frames[c.swap], target)), key=distance)
    stages = min(best.stages, max(2, wanted.stages)) if best.tile == wanted.tile else best.stages
    swap = f", swap={best.swap}" if best.swap != wanted.swap else ""
    return f"tile={best.tile}, cluster={best.cluster}, stages={stages}, schedule={best.schedule!r}{swap}"
