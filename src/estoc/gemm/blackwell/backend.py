"""The Blackwell kernel from the host: which configurations are legal, and their launch."""

from collections.abc import Iterator
from dataclasses import replace

import triton

from estoc.arch import Machine, Target, triton_version
from estoc.device.divide import divisor
from estoc.gemm import align, epilogue, fixup, mapped, output, scheduler
from estoc.gemm.blackwell import geometry
from estoc.gemm.blackwell.estimate import estimate
from estoc.gemm.blackwell.kernel import Mainloop, blackwell_gemm
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.runtime.launch import Launch

# In 3.8 a releasing atomic does not wait for the other blocks of the cluster, so the fix-up would race.
OLDEST_TRITON = (3, 9)

_LANES = geometry.LANES.value
_BOOKKEEPING_BYTES = 1024  # barriers, replies, and what Triton passes to the roles
_MOST_STAGES = 16
_MOST_PROGRAMS = 1 << 20  # beyond it each takes several tiles, which keeps the grid within its limit

_MENU = (
    Config("blackwell", (256, 256, 64), 2, "two_sm", cluster=(2, 1)),
    Config("blackwell", (256, 128, 64), 2, "two_sm", cluster=(2, 1)),
    Config("blackwell", (128, 128, 64), 2, "one_sm"),
    Config("blackwell", (128, 64, 64), 2, "one_sm"),
    Config("blackwell", (128, 64, 64), 2, "one_sm", swap=True),
    Config("blackwell", (128, 16, 128), 2, "one_sm", swap=True),
)


class Blackwell:
    name = "blackwell"
    kinds: tuple[Kind, ...] = ("dense",)

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not target.has("tcgen05"):
            return f"the Blackwell kernels need tcgen05, which sm_100a, 103a and 110a have and {target} lacks"
        if triton_version() < OLDEST_TRITON:
            needed = ".".join(map(str, OLDEST_TRITON))
            return f"the Blackwell kernels need Triton {needed} or later, and this is {triton.__version__}"
        return mapped.refusal(problem, "the Blackwell kernels")

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        # Nothing promises that MMAs of different shapes round alike.
        for config in _MENU[1:2] if batch_invariant else _MENU:
            yield replace(config, stages=self.most_stages(config, problem, target.chip.shared_bytes))

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("one_sm", "two_sm")

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        (m, n, k), (down, across), sms = config.tile, config.cluster, config.sms
        if config.schedule not in self.schedules():
            return f"the Blackwell kernels have no {config.schedule} schedule"
        if m != _LANES * sms:
            return f"each SM sums {_LANES} rows, so tile M is 128 for one_sm and 256 for two_sm, not {m}"
        if n not in (16, 32, 64, 128, 256) or n < 16 * sms:
            return f"a {config.schedule} tile's N is a power of two from {16 * sms} to 256, not {n}"
        if k not in (32, 64, 128, 256):
            return f"tile K is 32, 64, 128 or 256, not {k}"
        if down % sms:
            return f"the two SMs of a pair lie along M, so cluster M must be even, not {down}"
        most = target.chip.largest_cluster
        if config.blocks > most or config.blocks.bit_count() != 1:
            return f"a cluster on {target} is a power of two of blocks, up to {most}, not {down}x{across}"
        if max(config.cluster_tile) > 1024:
            return f"a cluster covers at most 1024 rows and columns, not {config.cluster_tile[:2]}"
        return config.stages_rule(self.most_stages(config, problem, target.chip.shared_bytes), target)

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        staging = (
            _buffers(config, problem) * _LANES * _chunk_cols(config, problem) * problem.out.dtype.itemsize
        )
        return min(_MOST_STAGES, (shared_bytes - _BOOKKEEPING_BYTES - staging) // config.stage_bytes(problem))

    def reading(self, problem: Problem) -> Reading:
        return align.reading(problem, lambda operand: operand.mappable)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        # A cluster must lie within one group of some 18 SMs, so those above a pair leave a few unused.
        usable = machine.sms if config.blocks <= 2 else machine.sms * 8 // 9
        return max(1, usable // config.blocks)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        return estimate(config, problem, partition, machine)

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        (_, n, k), (down, across), sms, blocks = config.tile, config.cluster, config.sms, config.blocks
        mainloop = Mainloop(
            a=mapped.argument(problem, problem.a, (_LANES, k), geometry.a_spread(down, across)),
            b=mapped.argument(problem, problem.b, (n // sms, k), geometry.b_spread(down, across, sms)),
            down=down,
            across=across,
            sms=sms,
            cols=n,
            tile_k=k,
            stages=config.stages,
            stage_bytes=config.stage_bytes(problem),
        )
        chunk = (_LANES, _chunk_cols(config, problem))
        writing = output.argument(problem, chunk, _buffers(config, problem), blocks)

        # The grid has a program for each tile, and those that start take over from those that have not.
        programs = max(partition.units, min(partition.whole_tiles, _MOST_PROGRAMS))
        schedule = scheduler.argument(partition)._replace(blocks=divisor(programs))

        # To the fix-up, each strip of columns is a role. A strip takes so many registers that no more blocks
        # fit on an SM than its tensor memory can serve.
        strip = (blocks * _LANES, geometry.strip_cols(n, problem))
        adding = fixup.argument(partition, problem, strip, deterministic, 64 * blocks)
        args = (mainloop, writing, schedule, adding, epilogue.argument(problem))
        return Launch(blackwell_gemm, args, target, programs, dependent=True, cluster=blocks)


def _chunk_cols(config: Config, problem: Problem) -> int:
    return min(config.tile[1], 128 // problem.out.dtype.itemsize)


def _buffers(config: Config, problem: Problem) -> int:
    return min(2, config.tile[1] // _chunk_cols(config, problem))


MAINLOOPS = (Blackwell(),)
