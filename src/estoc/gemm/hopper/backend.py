"""The Hopper kernel from the host: which configurations are legal, and their launch."""

from estoc.arch import Target
from estoc.gemm import epilogue, fixup, mapped, scheduler
from estoc.gemm.config import Config
from estoc.gemm.hopper.kernel import Mainloop, Output, hopper_gemm
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Problem
from estoc.runtime.launch import Int, Launch

_CHUNK_BYTES = 8192
_BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes to the roles


def _widths(cols: int) -> tuple[int, ...]:
    return tuple(1 << bit for bit in reversed(range(cols.bit_length())) if cols >> bit & 1)


def _sharers(config: Config) -> int:
    return 2 if config.schedule == "cooperative" and config.tile[0] > 64 else 1


def _consumers(config: Config) -> int:
    return 2 if config.schedule == "pingpong" else _sharers(config)


def _chunk_cols(config: Config, problem: Problem) -> int:
    rows = config.tile[0] // _sharers(config)
    return min(_CHUNK_BYTES // (rows * problem.out.dtype.itemsize), *_widths(config.tile[1]))


def _stage_bytes(config: Config, problem: Problem) -> int:
    m, n, k = config.tile
    return (m + n) * k * problem.a.dtype.itemsize


def _buffer_bytes(config: Config, problem: Problem) -> int:
    rows = config.tile[0] // _sharers(config)
    return _consumers(config) * rows * _chunk_cols(config, problem) * problem.out.dtype.itemsize


def _buffers(config: Config, problem: Problem) -> int:
    return min(2, config.tile[1] // _chunk_cols(config, problem))


def most_stages(config: Config, problem: Problem, budget: int) -> int:
    room = budget - _BOOKKEEPING_BYTES - _buffers(config, problem) * _buffer_bytes(config, problem)
    return room // _stage_bytes(config, problem)


def launch(
    config: Config, problem: Problem, partition: Partition, target: Target, workspace: int, deterministic: bool
) -> Launch:
    m, n, k = config.tile
    consumers, sharers = _consumers(config), _sharers(config)
    rows, chunk_cols, out = m // sharers, _chunk_cols(config, problem), problem.out
    mainloop = Mainloop(
        a=mapped.argument(problem, problem.a, (rows, k)),
        b=tuple(mapped.argument(problem, problem.b, (width, k)) for width in _widths(n)),
        prefetch_steps=Int(config.prefetch),
        rows=rows,
        widths=_widths(n),
        tile_k=k,
        stages=config.stages,
        stage_bytes=_stage_bytes(config, problem),
        consumers=consumers,
        sharers=sharers,
        registers=232,
    )
    by_tma = out.vectorised and config.tma_store
    output = Output(
        by_tma=by_tma,
        matrix=by_tma and mapped.argument(problem, out, (rows, chunk_cols)),
        fast_axis=out.fast_axis,
        vector=out.vector if out.vectorised else 1,
        chunk_cols=chunk_cols,
        buffers=_buffers(config, problem),
    )
    adding = fixup.argument(partition, workspace, sharers, deterministic, registers=96)
    args = (mainloop, output, scheduler.argument(partition), adding, epilogue.argument(problem))
    registers = 168 if consumers == 2 else 128
    return Launch(hopper_gemm, args, target, partition.blocks, registers=registers, dependent=True)
