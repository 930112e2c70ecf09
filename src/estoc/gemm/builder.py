"""Choose a kernel for a problem: list what is legal, price each candidate, take the cheapest."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

from estoc.arch import Machine, Target
from estoc.errors import UnsupportedError
from estoc.gemm import align, partition
from estoc.gemm.blackwell.backend import Blackwell
from estoc.gemm.config import Backend, Config
from estoc.gemm.hopper.backend import Hopper
from estoc.gemm.options import Options
from estoc.gemm.partition import Grid, Partition
from estoc.gemm.portable.backend import Portable
from estoc.gemm.problem import MAX_EXTENT, Matrix, Problem
from estoc.runtime import verdicts
from estoc.runtime.launch import Launch

_PROMISING = 1.5  # a tile's time, over the best tile's

# In order of preference. The last serves every target.
BACKENDS: dict[str, Backend] = {backend.name: backend for backend in (Hopper(), Blackwell(), Portable())}


@dataclass(frozen=True)
class Choice:
    config: Config
    problem: Problem  # as the kernel sees it: swapped if need be, and reading the copies
    copies: tuple[tuple[Matrix, Matrix], ...]  # each operand that is copied first, with its copy
    partition: Partition
    microseconds: float
    unsplit: bool = False  # although splitting was asked for

    def launch(self, target: Target, deterministic: bool = True) -> Launch:
        backend = BACKENDS[self.config.backend]
        return backend.launch(self.config, self.problem, self.partition, target, deterministic)

    def __str__(self) -> str:
        copied = " and ".join("ab"[source.slot] for source, _ in self.copies)
        return f"{self.config}; {self.partition}" + (f"; after an aligned copy of {copied}" if copied else "")


def choose(problem: Problem, machine: Machine, options: Options) -> Choice:
    return min(candidates(problem, machine, options), key=rank)


def rank(choice: Choice) -> tuple[bool, float]:
    return choice.unsplit, choice.microseconds


def candidates(problem: Problem, machine: Machine, options: Options) -> Iterator[Choice]:
    if (
        max(problem.m, problem.n, problem.k) > MAX_EXTENT
        or Grid.over(problem, (64, 16, 1)).tiles > MAX_EXTENT
    ):
        rule = f"M, N, K and the number of 64x16 output tiles must each be at most {MAX_EXTENT}"
        raise UnsupportedError(f"{rule}, and this is {problem}", "the same product in pieces")
    backend = pick_backend(problem, machine, options)
    decomposition = "data_parallel" if options.batch_invariant else options.decomposition
    splits = options.splits if decomposition != "stream_k" else None
    wants_split = splits > 1 if splits else decomposition in ("split_k", "stream_k")
    readings = list(_readings(backend, problem))
    preferred = _preferred_configs(backend, problem, machine, options)

    def priced(config: Config) -> Iterator[Choice]:
        for copies, frames in readings:
            seen = frames[config.swap]
            copying = align.microseconds(problem, [source for source, _ in copies], machine)
            grid, resident = Grid.over(seen, config.cluster_tile), backend.resident(config, seen, machine)
            for shares in partition.candidates(grid, resident, decomposition, splits):
                time = copying + backend.microseconds(config, seen, shares, machine)
                yield Choice(config, seen, copies, shares, time, wants_split and not shares.split_tiles)

    # Planning delays a shape's first call, so only promising tiles are priced in every cluster.
    families: dict[tuple[Any, ...], list[Config]] = {}
    for config in preferred or _configs(backend, problem, machine.target, options):
        families.setdefault((config.tile, config.schedule, config.swap), []).append(config)
    firsts = [list(priced(family[0])) for family in families.values()]
    times = [min(choice.microseconds for choice in choices) for choices in firsts]
    for family, choices, time in zip(families.values(), firsts, times, strict=True):
        yield from choices
        for config in family[1:] if time < _PROMISING * min(times) else ():
            yield from priced(config)


def hold(backend: str, machine: Machine) -> str | None:
    """Why a backend that can run on `machine` must be asked for by name there."""
    return verdicts.hold(f"gemm/{backend}", machine)


def refusal(backend: Backend, problem: Problem, target: Target) -> str | None:
    if problem.encoding and not isinstance(backend, Portable):
        return f"the {backend.name} kernels do not read quantised weights"
    return backend.refusal(problem, target)


def pick_backend(problem: Problem, machine: Machine, options: Options) -> Backend:
    if problem.encoding and options.swap:
        raise UnsupportedError("a product with a quantised weight cannot be swapped", "swap=False")
    if problem.encoding and problem.a.dtype.itemsize != 2:
        rule = f"there is no GPU kernel for {problem.a.dtype} times a quantised weight"
        raise UnsupportedError(rule, "float16 or bfloat16 activations")
    refusals = {name: refusal(backend, problem, machine.target) for name, backend in BACKENDS.items()}
    able = [name for name, reason in refusals.items() if not reason]
    if not able:
        raise UnsupportedError(str(refusals["portable"]), "float16, bfloat16 or float32 tensors")
    if options.backend and options.backend not in able:
        raise UnsupportedError(str(refusals[options.backend]), f"backend={able[0]!r}")
    scheduled = [name for name in able if options.schedule in BACKENDS[name].schedules()]
    if options.backend:
        return BACKENDS[options.backend]
    free = [name for name in scheduled or able if not hold(name, machine)]
    if not free:
        name = scheduled[0]
        rule = f"only the {name} kernel has that schedule, and {hold(name, machine)}"
        raise UnsupportedError(rule, f"backend={name!r}")
    return BACKENDS[free[0]]


def _readings(
    backend: Backend, problem: Problem
) -> Iterator[tuple[tuple[tuple[Matrix, Matrix], ...], tuple[Problem, Problem]]]:
    """Each way to get at the operands: the copies, and the problem that reads them, plain and swapped."""
    b_reads = (False,) if problem.encoding else backend.reads(problem.b)  # a quantised weight is never copied
    for wanted in product(backend.reads(problem.a), b_reads):
        operands, copies = [problem.a, problem.b], []
        for side, copied in enumerate(wanted):
            if copied:
                source = operands[side]
                operands[side] = align.aligned(problem, source, problem.copy_slot + side)
                copies.append((source, operands[side]))
        seen = replace(problem, a=operands[0], b=operands[1])
        yield tuple(copies), (seen, seen.swapped())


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
        starts = [replace(config, swap=False) for config in menu]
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
        replace(wanted, tile=tile, schedule=schedule, cluster=cluster)
        for tile, schedule, cluster in product(tiles, backend.schedules(), clusters)
    ]
    trials = [_deepest(backend, trial, frames, target) for trial in trials]
    best = min((c for c in trials if not backend.broken_rule(c, frames[c.swap], target)), key=distance)
    stages = min(best.stages, max(2, wanted.stages)) if best.tile == wanted.tile else best.stages
    return f"tile={best.tile}, cluster={best.cluster}, stages={stages}, schedule={best.schedule!r}"
