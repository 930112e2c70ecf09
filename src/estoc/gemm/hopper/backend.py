"""The Hopper kernel from the host: which configurations are legal, and their launch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from estoc.arch import Machine, Target
from estoc.device import team
from estoc.gemm import align, epilogue, fixup, mapped, output, scheduler
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.hopper import direct, estimate, gather, geometry, weaving
from estoc.gemm.hopper.kernel import hopper_gemm
from estoc.gemm.hopper.ring import Feed, Mainloop
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Matrix, Problem
from estoc.gemm.reading import Reading
from estoc.runtime.launch import Int, Launch

# A tile, and any of the words "swap", "pingpong" and "light".
Entry = tuple[tuple[int, int, int], str]

# Each entry is one binary for a given layout, so any one weight gets at most twelve. Clusters and
# decompositions are run-time arguments, and cost none.
_MENU = (
    ((128, 256, 64), ""),
    ((128, 192, 64), ""),
    ((128, 128, 64), "pingpong"),
    ((128, 96, 64), ""),
    ((128, 96, 64), "swap"),
    ((64, 128, 128), ""),
    ((64, 64, 128), ""),
    ((64, 16, 256), "swap"),
)
_WIDE = 2048  # from this N on, tiles along N alone can fill the GPU
_WIDE_MENU = (((128, 192, 64), "swap"), ((128, 160, 64), "swap"), ((64, 32, 256), "swap"))
_NARROW_MENU = (((128, 160, 64), ""), ((64, 64, 64), "light"), ((64, 32, 128), "light"))
_UNLESS_COPIED = (((64, 128, 64), "light"),)  # the copy's kernel takes its place


class Hopper:
    """16-bit floats. Other formats override the feeds, the MMA step and the rules that they change."""

    name = "hopper"
    kinds: tuple[Kind, ...] = ("dense",)
    model: Any = estimate
    narrow_widths: tuple[int, ...] = (16,)
    clusters: tuple[tuple[int, int], ...] = ((1, 1), (1, 2), (2, 1), (2, 2), (1, 4), (4, 1))

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not target.has("wgmma"):
            return f"the Hopper kernels need wgmma, which sm_90a has and {target} lacks"
        return "TMA cannot describe an empty K" if problem.k == 0 else self.format_refusal(problem)

    def format_refusal(self, problem: Problem) -> str | None:
        return mapped.refusal(problem, "the Hopper kernels")

    def tiles(self, problem: Problem) -> tuple[Entry, ...]:
        entries = _MENU + (_WIDE_MENU if problem.n >= _WIDE else _NARROW_MENU)
        return entries + (_UNLESS_COPIED if problem.b.slot < problem.copy_slot else ())

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        frames = (problem, problem.swapped())
        for tile, kind in self.tiles(problem):
            config = Config(
                self.name, tile, 2, "pingpong" if "pingpong" in kind else "cooperative", "swap" in kind
            )
            if config.swap and tile[1] <= 32 and problem.m > 32:
                continue  # these are for a handful of rows
            seen = frames[config.swap]
            room = geometry.LIGHT_BYTES if "light" in kind else target.chip.shared_bytes
            stages = self.most_stages(config, seen, room)
            if self.broken_rule(replace(config, stages=stages), seen, target):
                continue  # a menu serves several formats
            for down, across in self.clusters:
                # Every block of a cluster should have a part of the output.
                if seen.m > (down - 1) * tile[0] and seen.n > (across - 1) * tile[1] and tile[1] >= 8 * down:
                    yield replace(config, stages=stages, cluster=(down, across))

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("cooperative", "pingpong")

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        m, n, _ = config.tile
        if config.schedule not in self.schedules():
            return f"the Hopper kernels have no {config.schedule} schedule"
        if not set(config.cluster) <= {1, 2, 4} or config.blocks > team.LARGEST:
            return f"a cluster has sides of 1, 2 or 4 and at most {team.LARGEST} blocks, not {config.cluster}"
        if n < 8 * config.cluster[0]:
            return f"a tile {n} wide is too narrow to be fetched in {config.cluster[0]} parts"
        if m not in (64, 128, 256):
            return f"wgmma takes 64 rows at a time, so tile M is 64, 128 or 256, not {m}"
        if n > 256 or (n not in self.narrow_widths and n % 32):
            narrow = ", ".join(map(str, self.narrow_widths))
            return f"tile N is {narrow} or a multiple of 32 up to 256, not {n}"
        if rule := self.tile_rule(config, problem):
            return rule
        if geometry.rows(config) > 128 or geometry.rows(config) * n > self.most_sums(problem):
            sums = f"the {geometry.rows(config)}x{n} sums of this {config.schedule} tile"
            return f"one warpgroup's registers cannot hold {sums}"
        return config.stages_rule(self.most_stages(config, problem, target.chip.shared_bytes), target)

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        k = config.tile[2]
        return None if k in (32, 64, 128, 256) else f"tile K is 32, 64, 128 or 256, not {k}"

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        return geometry.most_stages(config, problem, shared_bytes, self.stage_bytes(config, problem))

    def reading(self, problem: Problem) -> Reading:
        return align.reading(problem, lambda operand: operand.mappable)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        # A cluster lies within one GPC, and GPCs differ in size from chip to chip. Larger ones strand SMs.
        stranded = machine.sms // 11 if config.blocks > 2 else 0
        return max(1, (machine.sms - stranded) // config.blocks) * self.per_sm(config, problem)

    def per_sm(self, config: Config, problem: Problem) -> int:
        return 1

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        return self.model.microseconds(
            self.priced_load(config, problem, partition, machine), self.model.RATES
        )

    def priced_load(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> Any:
        load = self.load(config, problem, partition, machine)
        gathers = gather.parts_of(config, problem, partition, self.per_sm(config, problem)) > 1
        return load._replace(split=gather.COST) if gathers else load

    def load(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> Any:
        return estimate.load_of(config, problem, partition, machine)

    def most_sums(self, problem: Problem) -> int:
        """In one warpgroup's registers."""
        return 128 * 128

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        return config.stage_bytes(problem)

    def registers(self, config: Config, problem: Problem) -> tuple[int, int]:
        return geometry.registers(config)

    def widths(self, config: Config, problem: Problem) -> tuple[int, ...]:
        return geometry.widths(config.tile[1])

    def alternates(self, config: Config, problem: Problem) -> bool:
        return False

    def lead(self, config: Config, problem: Problem) -> int:
        """K steps of `a` to pull into the L2 while the last kernel ends. It pays if memory is the limit."""
        streams = problem.a.dtype.itemsize == 1 and config.swap and config.tile[1] <= 32
        return config.stages * problem.a.line_bytes(8) // 12 if streams else 0

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        k, widths = config.tile[2], self.widths(config, problem)
        return a_feeds(config, problem, problem.a, k), b_feeds(config, problem, problem.b, k, widths)

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        """The MMA step, and its own arguments."""
        return direct.multiply, ()

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        _, n, k = config.tile
        rows, chunk_cols = geometry.rows(config), geometry.chunk_cols(config, problem)
        at_entry, in_consumers = self.registers(config, problem)
        (a, b), (multiply, format) = self.feeds(config, problem), self.step(config, problem)
        a, b = weaving.weave(problem, a, b)
        gathering = gather.argument(config, problem, a[0], b[0])
        if problem.groups:  # the host cannot make a cluster of parts that only the device counts
            gathering = gathering._replace(slots=0)
        parts = gather.parts_of(config, problem, partition, self.per_sm(config, problem))
        parts = parts if gather.has_room(gathering, n, parts) else 1
        mainloop = Mainloop(
            a=a,
            b=b,
            team=team.argument(*config.cluster, parts),
            lead=Int(self.lead(config, problem)),
            format=format,
            multiply=multiply,
            rows=rows,
            cols=n,
            widths=self.widths(config, problem),
            tile_k=k,
            stages=config.stages,
            stage_bytes=Int(self.stage_bytes(config, problem) - sum(map(_unfetched_bytes, b))),
            consumers=geometry.consumers(config),
            sharers=geometry.sharers(config),
            registers=in_consumers,
            alternates=self.alternates(config, problem),
        )
        writing = output.argument(problem, (rows, chunk_cols), geometry.buffers(config, problem))
        writing = writing._replace(crowded=in_consumers == 240 and bool(problem.b.encoding))
        adding = fixup.argument(partition, problem, (rows, n), deterministic, registers=128)
        adding = adding._replace(roles=Int(adding.roles))  # it depends on the team
        args = (
            mainloop,
            writing,
            scheduler.argument(partition),
            adding,
            epilogue.argument(problem),
            gathering,
        )
        return Launch(
            hopper_gemm,
            args,
            target,
            partition.blocks // parts,
            registers=at_entry,
            dependent=True,
            team=config.blocks * parts,
        )


def _unfetched_bytes(feed: Feed) -> int:
    tensor = feed.matrix.tma
    return tensor.lines and (tensor.block[-2] - tensor.lines) * tensor.block[-1] * tensor.dtype.itemsize


def without_padding(config: Config, feed: Feed) -> Feed:
    """For a feed along K. TMA is slow to fill lines with zeros, and stale ones reach only unused sums."""
    tensor = feed.matrix.tma
    lines = tensor.shape[-2] - feed.offset
    if config.blocks > 1 or tensor.shape[-2] >= config.tile[1] or lines >= tensor.block[-2]:
        return feed
    return feed._replace(matrix=feed.matrix._replace(tma=replace(tensor, lines=max(1, lines))))


def a_feeds(config: Config, problem: Problem, matrix: Matrix, depth: int) -> tuple[Feed, ...]:
    tile = (geometry.rows(config), depth)
    return (Feed(mapped.argument(problem, matrix, tile, parts=config.cluster[1]), 0, depth),)


def b_feeds(
    config: Config, problem: Problem, matrix: Matrix, depth: int, widths: tuple[int, ...] = ()
) -> tuple[Feed, ...]:
    widths = widths or geometry.widths(config.tile[1])
    maps = [mapped.argument(problem, matrix, (width, depth), parts=config.cluster[0]) for width in widths]
    return tuple(Feed(each, sum(widths[:index]), depth) for index, each in enumerate(maps))
