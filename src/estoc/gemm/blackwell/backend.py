"""The Blackwell kernel from the host: which configurations are legal, and their launch."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
import triton

from estoc.arch import Machine, Target, triton_version
from estoc.device.divide import divisor
from estoc.gemm import align, epilogue, fixup, mapped, output, scheduler
from estoc.gemm.blackwell import direct, geometry
from estoc.gemm.blackwell.estimate import Costs, estimate
from estoc.gemm.blackwell.kernel import blackwell_gemm
from estoc.gemm.blackwell.ring import Feed, Mainloop, Step
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Matrix, Problem
from estoc.gemm.reading import Reading
from estoc.runtime.launch import Launch

# In 3.8 a releasing atomic does not wait for the other blocks of the cluster, so the fix-up would race.
OLDEST_TRITON = (3, 9)

_LANES = geometry.LANES.value
_BOOKKEEPING_BYTES = 1024  # barriers, replies, and what Triton passes to the roles
_MOST_STAGES = 16
_MOST_PROGRAMS = 1 << 20  # beyond it each takes several tiles, which keeps the grid within its limit

_OUTPUTS = (torch.float16, torch.bfloat16, torch.float32, torch.int32)

# For 16-bit operands. Other types keep the bytes of K.
_MENU = (
    Config("blackwell", (256, 256, 64), 2, "two_sm", cluster=(2, 1)),
    Config("blackwell", (256, 128, 64), 2, "two_sm", cluster=(2, 1)),
    Config("blackwell", (128, 128, 64), 2, "one_sm"),
    Config("blackwell", (128, 64, 64), 2, "one_sm"),
    Config("blackwell", (128, 64, 64), 2, "one_sm", swap=True),
    Config("blackwell", (128, 16, 128), 2, "one_sm", swap=True),
)


def target_rule(target: Target) -> str | None:
    """For attention's kernel too."""
    if not target.has("tcgen05"):
        return f"the Blackwell kernels need tcgen05, which sm_100a, 103a and 110a have and {target} lacks"
    if triton_version() < OLDEST_TRITON:
        needed = ".".join(map(str, OLDEST_TRITON))
        return f"the Blackwell kernels need Triton {needed} or later, and this is {triton.__version__}"
    return None


class Blackwell:
    """16-bit floats. Other formats override the feeds, the MMA step and the rules that they change."""

    name = "blackwell"
    kinds: tuple[Kind, ...] = ("dense",)
    widest_chunk = 64

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if rule := target_rule(target):
            return rule
        if problem.out.dtype not in _OUTPUTS:
            return f"the Blackwell kernels do not write {problem.out.dtype}"
        return "TMA cannot describe an empty K" if problem.k == 0 else self.operands_rule(problem, target)

    def operands_rule(self, problem: Problem, target: Target) -> str | None:
        return mapped.refusal(problem, "the Blackwell kernels")

    def tiles(self, problem: Problem) -> list[Config]:
        """The menu, without its stages."""
        size = problem.a.dtype.itemsize
        return [replace(each, tile=(*each.tile[:2], each.tile[2] * 2 // size)) for each in _MENU]

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        # Nothing promises that MMAs of different shapes round alike.
        for config in self.tiles(problem):
            seen = problem.swapped() if config.swap else problem
            if not self.tile_rule(config, seen) and (not batch_invariant or config.tile[:2] == (256, 128)):
                yield replace(config, stages=self.most_stages(config, seen, target.chip.shared_bytes))

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("one_sm", "two_sm")

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        (m, n, _), (down, across), sms = config.tile, config.cluster, config.sms
        if config.schedule not in self.schedules():
            return f"the Blackwell kernels have no {config.schedule} schedule"
        if m != _LANES * sms:
            return f"each SM sums {_LANES} rows, so tile M is 128 for one_sm and 256 for two_sm, not {m}"
        if n not in (16, 32, 64, 128, 256) or n < 16 * sms:
            return f"a {config.schedule} tile's N is a power of two from {16 * sms} to 256, not {n}"
        if rule := self.tile_rule(config, problem):
            return rule
        if down % sms:
            return f"the two SMs of a pair lie along M, so cluster M must be even, not {down}"
        most = target.chip.largest_cluster
        if config.blocks > most or config.blocks.bit_count() != 1:
            return f"a cluster on {target} is a power of two of blocks, up to {most}, not {down}x{across}"
        if max(config.cluster_tile) > 1024:
            return f"a cluster covers at most 1024 rows and columns, not {config.cluster_tile[:2]}"
        return config.stages_rule(self.most_stages(config, problem, target.chip.shared_bytes), target)

    def tile_rule(self, config: Config, problem: Problem) -> str | None:
        """What the operands' types and layouts ask of a tile."""
        (_, n, k), b = config.tile, problem.b
        depths = [depth for depth in (16, 32, 64, 128, 256) if 64 <= b.line_bytes(depth) <= 512]
        if k not in depths:
            return f"tile K for {b.type_name} is a power of two from {depths[0]} to {depths[-1]}, not {k}"
        if b.fast_axis == 0 and (part := n // config.sms * b.dtype.itemsize) < 32:
            return f"B is contiguous along tile N, so each SM takes at least 32 bytes of that, not {part}"
        return None

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        staging = math.prod(self._staging(config, problem)) * _LANES * problem.out.dtype.itemsize
        room = shared_bytes - _BOOKKEEPING_BYTES - staging
        return min(_MOST_STAGES, room // self.stage_bytes(config, problem))

    def _staging(self, config: Config, problem: Problem) -> tuple[int, int]:
        """The columns of a chunk on its way out, and how many buffers those have."""
        cols = min(self.strip_cols(config, problem), self.widest_chunk, 128 // problem.out.dtype.itemsize)
        return cols, min(2, config.tile[1] // cols)

    def stage_bytes(self, config: Config, problem: Problem) -> int:
        """What a stage takes of each block's shared memory."""
        return config.stage_bytes(problem)

    def passes(self, problem: Problem) -> float:
        """The tensor cores' time for each product, over that of 16-bit operands."""
        return max(side.line_bytes(8) for side in (problem.a, problem.b)) / 16

    def sum_buffers(self, config: Config) -> int:
        return 2

    def strip_cols(self, config: Config, problem: Problem) -> int:
        """How many of its row's sums a thread holds at once. A fuller epilogue needs registers too."""
        return min(config.tile[1], 64 if problem.addends or problem.factors or problem.activation else 128)

    def feeds(self, config: Config, problem: Problem) -> tuple[tuple[Feed, ...], tuple[Feed, ...]]:
        return (a_feed(config, problem, problem.a),), (b_feed(config, problem, problem.b),)

    def step(self, config: Config, problem: Problem) -> Step:
        return Step((), direct.multiply)

    def reading(self, problem: Problem) -> Reading:
        return align.reading(problem, lambda operand: operand.mappable)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        # A cluster must lie within one group of some 18 SMs, so those above a pair leave a few unused.
        usable = machine.sms if config.blocks <= 2 else machine.sms * 8 // 9
        return max(1, usable // config.blocks)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        strips, overlaps = config.tile[1] // self.strip_cols(config, problem), self.sum_buffers(config) > 1
        costs = Costs(self.passes(problem), self.stage_bytes(config, problem), strips, overlaps)
        return estimate(config, problem, partition, machine, costs)

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        n, (down, across), blocks = config.tile[1], config.cluster, config.blocks
        a, b = self.feeds(config, problem)
        maps = [feed.matrix.tma for feed in a + b]
        mainloop = Mainloop(
            a=a,
            b=b,
            step=self.step(config, problem),
            down=down,
            across=across,
            sms=config.sms,
            cols=n,
            sum_buffers=self.sum_buffers(config),
            stages=config.stages,
            stage_bytes=sum(math.prod(each.block) * each.dtype.itemsize for each in maps),
        )
        chunk_cols, buffers = self._staging(config, problem)
        writing = output.argument(problem, (_LANES, chunk_cols), buffers, blocks)

        # The grid has a program for each tile, and those that start take over from those that have not.
        programs = max(partition.units, min(partition.whole_tiles, _MOST_PROGRAMS))
        schedule = scheduler.argument(partition)._replace(blocks=divisor(programs))

        # To the fix-up, each strip of columns is a role. A strip takes so many registers that no more blocks
        # fit on an SM than its tensor memory can serve.
        strip = (blocks * _LANES, self.strip_cols(config, problem))
        adding = fixup.argument(partition, problem, strip, deterministic, 64 * blocks)
        args = (mainloop, writing, schedule, adding, epilogue.argument(problem))
        return Launch(blackwell_gemm, args, target, programs, dependent=True, cluster=blocks)


def a_feed(config: Config, problem: Problem, matrix: Matrix, form: str = "swizzled") -> Feed:
    tile = (_LANES, matrix.line_bytes(config.tile[2]) // matrix.dtype.itemsize)
    return feed(problem, matrix, tile, geometry.a_spread(*config.cluster), form=form)


def b_feed(config: Config, problem: Problem, matrix: Matrix, form: str = "swizzled") -> Feed:
    tile = (config.tile[1] // config.sms, matrix.line_bytes(config.tile[2]) // matrix.dtype.itemsize)
    return feed(problem, matrix, tile, geometry.b_spread(*config.cluster, config.sms), form=form)


def feed(
    problem: Problem, matrix: Matrix, tile: tuple[int, int], spread: list[list[int]], form: str = "swizzled"
) -> Feed:
    """`tile` is one block's part of a stage, and `form` is the tensor map's."""
    plain = mapped.argument(problem, matrix, tile, spread)
    # Padded FP4 wants whole sectors even of the strides of axes of size one.
    axes = zip(plain.tma.shape[:-1], plain.tma.strides, strict=False)
    strides = (*(step if size > 1 else 2 * matrix.vector for size, step in axes), 1)
    tensor = replace(plain.tma, strides=strides, form=form)
    return Feed(plain._replace(tma=tensor), 1, tile[1], multicast=not all(map(any, spread)))
