"""How a configuration is laid out on an SM: its roles, registers and shared memory."""

from estoc.gemm.config import Config
from estoc.gemm.problem import Problem

_STAGING_BYTES = 16384
_BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes to the roles
_MOST_STAGES = 16
# Two blocks fit on an SM below this, so the next kernel's can move in while this one's still runs.
LIGHT_BYTES = 113 * 1024


def widths(cols: int, widest: int = 256) -> tuple[int, ...]:
    """The powers of two that make up a tile's width."""
    whole, rest = divmod(cols, widest)
    return (widest,) * whole + tuple(1 << bit for bit in reversed(range(8)) if rest >> bit & 1)


def sharers(config: Config) -> int:
    """Consumers that work on the same tile."""
    return 2 if config.schedule == "cooperative" and config.tile[0] > 64 else 1


def consumers(config: Config) -> int:
    return 2 if config.schedule == "pingpong" else sharers(config)


def rows(config: Config) -> int:
    """Of one consumer's sums."""
    return config.tile[0] // sharers(config)


def registers(config: Config) -> tuple[int, int]:
    """For each thread at entry, and for a consumer's once the producer has given up all but 40."""
    return (128, 216) if consumers(config) == 1 and config.tile[1] <= 128 else (168, 232)


def chunk_cols(config: Config, problem: Problem) -> int:
    """Columns that pass through the epilogue at a time: a line of 128 bytes, if the tile allows."""
    tall = rows(config) * config.tile[1] > 128 * 128  # such sums leave few registers for the epilogue
    return min((64 if tall else 128) // problem.out.dtype.itemsize, *widths(config.tile[1]))


def buffers(config: Config, problem: Problem) -> int:
    """For each consumer. With two, a chunk is staged while the last one leaves."""
    chunk = rows(config) * chunk_cols(config, problem) * problem.out.dtype.itemsize
    return min(2, _STAGING_BYTES // chunk, config.tile[1] // chunk_cols(config, problem))


def most_stages(config: Config, problem: Problem, shared_bytes: int, stage_bytes: int) -> int:
    """As many as fit beside the epilogue's buffers."""
    chunk = rows(config) * chunk_cols(config, problem) * problem.out.dtype.itemsize
    room = shared_bytes - _BOOKKEEPING_BYTES - consumers(config) * buffers(config, problem) * chunk
    return min(_MOST_STAGES, room // stage_bytes)


def is_light(config: Config, problem: Problem) -> bool:
    most = most_stages(config, problem, LIGHT_BYTES, config.stage_bytes(problem))
    return registers(config)[0] == 128 and config.stages <= most
