"""2:4 products on every other chip, from the host. Both kernels read the compressed weight in place."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from estoc.arch import Machine, Target
from estoc.formats import codes
from estoc.formats.elements import E4M3, E5M2
from estoc.gemm import align, epilogue, fixup, output, scheduler, strided, transpose
from estoc.gemm.config import Config
from estoc.gemm.partition import Partition
from estoc.gemm.portable.backend import Portable
from estoc.gemm.portable.kernel import Mainloop
from estoc.gemm.problem import Kind, Matrix, Problem
from estoc.gemm.reading import Reading
from estoc.gemm.sparse import expanding, multistage, operands
from estoc.runtime.launch import Launch

_FP8 = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2}
_MOST_STAGES = 6


class Expanding(Portable):
    kinds: tuple[Kind, ...] = ("sparse",)
    tiles: tuple[tuple[int, int], ...] = ((64, 64), (64, 16))  # rows of the weight, and of x

    def refusal(self, problem: Problem, target: Target) -> str | None:
        return None

    def reading(self, problem: Problem) -> Reading:
        return Reading(problem)

    def depth(self, problem: Problem) -> int:
        return 32 if problem.a.dtype == torch.float32 else 64

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for m, n in self.tiles[:1] if batch_invariant else self.tiles:
            yield Config(self.name, (m, n, self.depth(problem)), 3, "multistage", True)

    def broken_rule(self, config: Config, problem: Problem, target: Target) -> str | None:
        if config.tile[0] < 64 or config.tile[2] != self.depth(problem):
            wanted = f"an M of 64 or more and a K of {self.depth(problem)}"
            return f"a portable tile for sparse {problem.a.dtype} has {wanted}, and this is {config.tile}"
        return operands.frame_rule(config) or super().broken_rule(config, problem, target)

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        # Expanded operands pass through shared memory on their way to the tensor cores.
        expanded = 128 * (config.tile[0] + config.tile[1])
        return (shared_bytes - 1024 - expanded) // operands.stage_bytes(config, problem)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        dtype = torch.float32 if problem.a.dtype == torch.float32 else torch.float16
        a, b = (replace(side, dtype=dtype) for side in (problem.a, problem.b))
        return super().microseconds(config, replace(problem, a=a, b=b), partition, machine)

    def mainloop(self, config: Config, problem: Problem, target: Target) -> Mainloop:
        assert problem.a.metadata
        sides = (problem.a, problem.b.transposed())
        codings = tuple(codes.coding(_FP8[side.dtype], target) for side in sides if side.dtype in _FP8)
        kept, dense = (
            strided.argument(replace(side, dtype=torch.uint8) if codings else side) for side in sides
        )
        format = expanding.Format(strided.argument(problem.a.metadata, vectors=False), codings)
        return Mainloop(kept, dense, format, expanding.multiply, config.tile[2], target.has("pdl"))


class PortableSparse(Expanding):
    tiles = ((128, 64), (256, 64), (128, 32), (64, 16))

    def refusal(self, problem: Problem, target: Target) -> str | None:
        if problem.a.dtype in _FP8:
            return "the warp-level sparse MMA sums FP8 in too few bits"
        return operands.tensor_core_rule(problem)

    def reading(self, problem: Problem) -> Reading:
        first = transpose.reading(problem)
        return first.then(align.reading(first.problem, lambda operand: operand.vectorised))

    def depth(self, problem: Problem) -> int:
        return 4 * multistage.LINE_WORDS.value // problem.a.dtype.itemsize

    def menu(self, problem: Problem, target: Target, batch_invariant: bool) -> Iterator[Config]:
        for config in super().menu(problem, target, batch_invariant=False):  # every tile rounds alike
            # Two blocks share an SM where that leaves each three stages.
            stages = self.most_stages(config, problem.swapped(), target.chip.shared_bytes // 2)
            yield replace(config, stages=max(3, min(_MOST_STAGES, stages)))

    def most_stages(self, config: Config, problem: Problem, shared_bytes: int) -> int:
        return (shared_bytes - 1024) // operands.stage_bytes(config, problem)

    def microseconds(self, config: Config, problem: Problem, partition: Partition, machine: Machine) -> float:
        """A step takes about as long as a dense 16-bit one that is 40 deep."""
        a = replace(problem.a, dtype=torch.float16)
        config = replace(config, tile=(*config.tile[:2], 40))
        return Portable.microseconds(self, config, replace(problem, a=a), partition, machine)

    def launch(
        self, config: Config, problem: Problem, partition: Partition, target: Target, deterministic: bool
    ) -> Launch:
        assert problem.a.metadata
        (m, n, _), dependent = config.tile, target.has("pdl")
        matrices = map(_as_words, (problem.a, problem.b, problem.a.metadata.transposed()))
        writing = output.argument(problem, (m, min(n, 32, 4096 // m)), 1)._replace(by_tma=False, matrix=False)
        args = (
            multistage.Mainloop(*matrices, operands.element(problem.a), config.stages, dependent),  # type: ignore[call-arg]
            writing,
            scheduler.argument(partition),
            fixup.argument(partition, problem, (m, n), deterministic, registers=32),
            epilogue.argument(problem),
        )
        return Launch(multistage.sparse_gemm, args, target, partition.blocks, dependent=dependent)


def _as_words(matrix: Matrix) -> strided.Strided:
    sizes = (matrix.shape[1], matrix.strides[0], *matrix.batch_strides)
    length, pitch, outer, inner = (size * matrix.dtype.itemsize // 4 for size in sizes)
    return strided.argument(
        Matrix(matrix.slot, torch.int32, (matrix.shape[0], length), (pitch, 1), (outer, inner))
    )
