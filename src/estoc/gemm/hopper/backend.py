"""The Hopper kernel from the host: which configurations are legal, and their launch."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from estoc.arch import Machine, Target
from estoc.gemm import cost, epilogue, fixup, mapped, output, scheduler
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.hopper.kernel import Mainloop, hopper_gemm
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Matrix, Problem
from estoc.runtime.launch import Int, Launch

_CHUNK_BYTES = 8192
_BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes to the roles
_MOST_STAGES = 16
_MOST_SUMS = 128 * 128  # in one warpgroup's registers


class Hopper:
    name = "hopper"

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if not target.has("wgmma"):
            return f"the Hopper kernels need wgmma, which sm_90a has and {target} lacks"
        if problem.a.dtype not in (torch.float16, torch.bfloat16):
            return f"the Hopper kernels multiply float16 and bfloat16, not {problem.a.dtype}"
        if problem.out.dtype not in (torch.float16, torch.bfloat16, torch.float32):
            return f"the Hopper kernels do not write {problem.out.dtype}"
        return "TMA cannot describe an empty K" if problem.k == 0 else None

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for tile, schedule, swap in (
            ((128, 256, 64), "cooperative", False),
            ((128, 192, 64), "cooperative", False),
            ((128, 128, 64), "pingpong", False),
            ((64, 64, 64), "cooperative", False),
            ((64, 16, 128), "cooperative", True),
        ):
            config = Config(self.name, tile, 2, schedule, swap)
            seen = problem.swapped() if swap else problem
            yield replace(config, stages=self.most_stages(config, seen, target.chip.shared_bytes))

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("cooperative", "pingpong")

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        m, n, k = config.tile
        if config.schedule not in self.schedules():
            return f"the Hopper kernels have no {config.schedule} schedule"
        if config.cluster != (1, 1):
            return "the Hopper kernels do not use clusters, since Triton 3.6 has no multicast"
        if m not in (64, 128, 256):
            return f"wgmma takes 64 rows at a time, so tile M is 64, 128 or 256, not {m}"
        if n > 256 or (n != 16 and n % 32):
            return f"tile N is 16 or a multiple of 32 up to 256, not {n}"
        if k not in (32, 64, 128, 256):
            return f"tile K is 32, 64, 128 or 256, not {k}"
        if _rows(config) > 128 or _rows(config) * n > _MOST_SUMS:
            return f"one warpgroup's registers cannot hold the {_rows(config)}x{n} sums of this {config.schedule} tile"
        return config.stages_rule(self.most_stages(config, problem, target.chip.shared_bytes), target)

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        chunk = _rows(config) * _chunk_cols(config, problem) * problem.out.dtype.itemsize
        room = shared_bytes - _BOOKKEEPING_BYTES - _consumers(config) * _buffers(config, problem) * chunk
        return min(_MOST_STAGES, room // config.stage_bytes(problem))

    def reads(self, operand: Matrix) -> tuple[bool, ...]:
        return (not operand.mappable,)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        return machine.sms

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        return cost.microseconds(problem, partition, machine, config.tile[2])

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        _, n, k = config.tile
        rows, chunk_cols = _rows(config), _chunk_cols(config, problem)
        mainloop = Mainloop(
            a=mapped.argument(problem, problem.a, (rows, k)),
            b=tuple(mapped.argument(problem, problem.b, (width, k)) for width in _widths(n)),
            prefetch_steps=Int(config.prefetch),
            rows=rows,
            widths=_widths(n),
            tile_k=k,
            stages=config.stages,
            stage_bytes=config.stage_bytes(problem),
            consumers=_consumers(config),
            sharers=_sharers(config),
            registers=232,
        )
        writing = output.argument(problem, (rows, chunk_cols), _buffers(config, problem), config.tma_store)
        adding = fixup.argument(
            partition, problem.workspace_slot, _sharers(config), deterministic, registers=96
        )
        args = (mainloop, writing, scheduler.argument(partition), adding, epilogue.argument(problem))
        registers = 168 if _consumers(config) == 2 or rows * n > 64 * 128 else 128
        return Launch(hopper_gemm, args, target, partition.blocks, registers=registers, dependent=True)


def _widths(cols: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in reversed(range(cols.bit_length())) if cols >> bit & 1)


def _sharers(config: Config) -> int:
    return 2 if config.schedule == "cooperative" and config.tile[0] > 64 else 1


def _consumers(config: Config) -> int:
    return 2 if config.schedule == "pingpong" else _sharers(config)


def _rows(config: Config) -> int:
    return config.tile[0] // _sharers(config)


def _chunk_cols(config: Config, problem: Problem) -> int:
    return min(
        max(16, _CHUNK_BYTES // (_rows(config) * problem.out.dtype.itemsize)), *_widths(config.tile[1])
    )


def _buffers(config: Config, problem: Problem) -> int:
    return min(2, config.tile[1] // _chunk_cols(config, problem))
