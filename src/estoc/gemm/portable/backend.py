"""The portable kernel from the host: which configurations are legal, and their launch."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch

from estoc.arch import Machine, Target
from estoc.device.divide import divisor
from estoc.gemm import align, epilogue, fixup, scheduler, strided
from estoc.gemm.config import Config, KernelSchedule
from estoc.gemm.partition import Partition, cdiv
from estoc.gemm.portable import fma, narrow
from estoc.gemm.portable.kernel import Mainloop, multiply, portable_gemm
from estoc.gemm.problem import Kind, Problem
from estoc.gemm.reading import Reading
from estoc.runtime.launch import Launch

_TYPES = (torch.float16, torch.bfloat16, torch.float32)
_TILES_16_BIT = ((128, 128, 64), (128, 64, 64), (64, 64, 64), (32, 64, 128), (16, 64, 128))
_TILES_32_BIT = ((128, 64, 16), (64, 64, 16), (32, 32, 32))
_STAGES = 4
_ASYNCHRONOUS_MMA_BYTES = 200 * 1024  # chips with less shared memory keep one stage in registers
_BOOKKEEPING_BYTES = 1024


class Portable:
    name = "portable"
    kinds: tuple[Kind, ...] = ("dense", "fp32")

    def refusal(self, problem: Problem, target: Target) -> str | None:
        for name, matrix in (("operands", problem.a), ("output", problem.out)):
            if matrix.dtype not in _TYPES:
                return f"there is no GPU kernel for {matrix.dtype} {name}"
        return None

    def sizes(self, problem: Problem, target: Target) -> tuple[tuple[int, int, int], ...]:
        return _TILES_32_BIT if problem.a.dtype == torch.float32 else _TILES_16_BIT

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        tiles = self.sizes(problem, target)
        # Triton picks the instruction by tile, and different instructions round differently.
        middle = next((tile for tile in tiles if tile[:2] == (64, 64)), tiles[0])
        for tile in (middle,) if batch_invariant else tiles:
            config = Config(self.name, tile, 1 if fma.needs_turning(problem) else _STAGES, "multistage")
            most = self.most_stages(config, problem, target.chip.shared_bytes)
            yield replace(config, stages=min(config.stages, most))

    def schedules(self) -> tuple[KernelSchedule, ...]:
        return ("multistage",)

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        if config.schedule not in self.schedules():
            return f"the portable kernel has no {config.schedule} schedule"
        if config.cluster != (1, 1):
            return "the portable kernel does not use clusters"
        if any(side not in (16, 32, 64, 128, 256) for side in config.tile):
            return f"each side of a portable tile is a power of two from 16 to 256, and this is {config.tile}"
        if config.tile[0] * config.tile[1] > 128 * 128:
            return f"the sums of a {config.tile[0]}x{config.tile[1]} portable tile do not fit in registers"
        most = self.most_stages(config, problem, target.chip.shared_bytes)
        return (
            None if fma.serves(problem) and config.stages == 1 <= most else config.stages_rule(most, target)
        )

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        return (shared_bytes - _BOOKKEEPING_BYTES) // config.stage_bytes(problem)

    def reading(self, problem: Problem) -> Reading:
        # A quantised weight is never copied.
        return align.reading(problem, lambda x: x.vectorised or 0 in x.shape or x.dtype.itemsize == 1)

    def resident(self, config: Config, problem: Problem, machine: Machine) -> int:
        by_memory = machine.target.chip.shared_bytes // (config.stages * config.stage_bytes(problem) + 1024)
        by_registers = 8 // self.warps(config, problem)  # 8 warps have 255 registers each
        return machine.sms * max(1, min(by_memory, by_registers))

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """From the chip's data sheet, since it has been measured on none of the chips that it serves."""
        chip, grid, (m, n, k) = machine.target.chip, partition.grid, config.tile
        size = problem.a.dtype.itemsize
        flops = chip.tflops * 1e6 / chip.sms * (0.8 if size <= 2 else 0.06)
        # Small tiles reread their operands from shared memory and the L2 more often.
        step = 2 * m * n * k / flops * (1 + 16 / m + 16 / n)
        step = max(0.3, step * cdiv(min(partition.blocks, partition.resident), machine.sms))
        time = cdiv(partition.whole_tiles, partition.blocks) * (grid.k_steps * step + 1)
        if partition.units:
            steps = cdiv(partition.split_tiles * grid.k_steps, partition.units)
            adding = 3 + grid.partial_bytes / 3e4 * (1 + partition.units / partition.split_tiles / 16)
            time += cdiv(partition.units, partition.resident) * (steps * step + adding)
        memory = sum(map(problem.bytes_of, (problem.a, problem.b, problem.out))) / (chip.gbytes_per_s * 900)
        return 3 + (time**3 + memory**3) ** (1 / 3)

    def warps(self, config: Config, problem: Problem) -> int:
        return 8 if config.tile[0] * config.tile[1] >= 128 * 128 else 4

    def blocks(self, config: Config, problem: Problem, partition: Partition) -> int:
        """For whole tiles. With more than it can hold at once, the GPU itself balances its SMs."""
        return partition.grid.tiles if fma.serves(problem) else partition.blocks

    def is_crowded(self, config: Config, problem: Problem) -> bool:
        """Whether the fix-up takes registers that the kernel cannot spare, and is left out if unused."""
        return config.tile[0] * config.tile[1] >= 128 * 32 * self.warps(config, problem)

    def registers(self, config: Config, problem: Problem) -> tuple[int | None, int]:
        """The most that a thread may have, and how many the fix-up may load into at once."""
        return None, 32

    def step(self, config: Config, problem: Problem) -> tuple[Any, Any]:
        """What sums a piece of work, and its own arguments."""
        return (fma.multiply, fma.argument(config, problem)) if fma.serves(problem) else (multiply, ())

    def mainloop(self, config: Config, problem: Problem, target: Target) -> Mainloop:
        step, format = self.step(config, problem)
        ragged = problem.ragged_axis(problem.a)  # both have K there, or neither
        a = strided.argument(problem.a, ragged=ragged)
        b = strided.argument(problem.b.transposed(), ragged=min(ragged, 0))
        return Mainloop(a, b, format, step, config.tile[2], target.has("pdl"))

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        dependent, (most, loading) = target.has("pdl"), self.registers(config, problem)
        splits = bool(partition.units) or not self.is_crowded(config, problem)
        # The scheduler adds tiles to blocks in an int32.
        fixed = partition.units or problem.groups or partition.grid.tiles >= 1 << 30
        blocks = partition.blocks if fixed else self.blocks(config, problem, partition)
        args = (
            self.mainloop(config, problem, target)._replace(splits=splits),
            scheduler.argument(partition)._replace(blocks=divisor(blocks)),
            fixup.argument(partition, problem, config.tile[:2], deterministic, loading),
            epilogue.argument(problem, gluon=False),
        )
        warps = self.warps(config, problem)
        return Launch(portable_gemm, args, target, blocks, warps, config.stages, most, dependent)


class PortableNarrow(Portable):
    kinds = ("weight_only", "narrow")

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return narrow.refusal(problem)

    def sizes(self, problem: Problem, target: Target) -> tuple[tuple[int, int, int], ...]:
        return narrow.tiles(problem, target) or super().sizes(problem, target)

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        if config.swap and problem.kind == "weight_only":
            return "a product with a quantised weight cannot be swapped"
        return super().broken_rule(config, problem, target)

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        room = shared_bytes - _BOOKKEEPING_BYTES - narrow.decoded_bytes(config, problem)
        in_registers = shared_bytes < _ASYNCHRONOUS_MMA_BYTES and problem.kind == "narrow"
        return room // (config.stage_bytes(problem) + narrow.scale_bytes(config, problem)) + in_registers

    def mainloop(self, config: Config, problem: Problem, target: Target) -> Mainloop:
        return narrow.mainloop(config, problem, target)


MAINLOOPS = (Portable(), PortableNarrow())
