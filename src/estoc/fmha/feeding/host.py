"""What the tuned kernels' launches share."""

from typing import Any

import torch

from estoc.arch import Machine
from estoc.fmha import schedule, scores, sequences, thirds
from estoc.fmha.config import Config
from estoc.fmha.feeding import mapped
from estoc.fmha.feeding.feed import Feed
from estoc.fmha.problem import Array, Problem, Slot
from estoc.fmha.schedule import Grid
from estoc.runtime.launch import Launch, Pointer

BOOKKEEPING_BYTES = 1024  # barriers, and what Triton passes to the roles
COUNTER = Pointer(Slot.counters, torch.int32)


def refusal(problem: Problem) -> str | None:
    for name, array in (("q", problem.q), ("k", problem.k), ("v", problem.v)):
        if not array.mappable:
            return f"TMA needs distinct, contiguous rows that start on 16 bytes, and those of {name} are not"
    ragged = [problem.q] if problem.q_starts else []
    ragged += [problem.k, problem.v] if problem.k_starts or problem.k_lengths else []
    if not all(map(mapped.can_be_ragged, ragged)):
        return "TMA can clip at a sequence's end only if batch entries lie a whole number of rows apart"
    if problem.page_table and (problem.k_starts or problem.k.shape[1] % 64):
        return "TMA reads pages of a multiple of 64 rows, from their first row"
    return None


def stages_output(problem: Problem) -> bool:
    """Whether TMA can write it from 16-bit tiles."""
    dtype = problem.q.dtype
    return dtype.itemsize == 2 and problem.settings.out_dtype in (None, dtype) and problem.v.shape[3] % 8 == 0


def maps(problem: Problem, config: Config, q_rows: int) -> dict[str, Any]:
    ragged_queries, ragged_keys = bool(problem.q_starts), bool(problem.k_starts or problem.k_lengths)
    bias, pieces = problem.bias if config.staged_bias else None, config.pieces
    problem = thirds.as_pieces(problem) if pieces > 1 else problem
    return {
        "q": mapped.argument(problem.q, q_rows, config.k_width, ragged_queries, pieces),
        "k": mapped.argument(problem.k, config.tile_n, config.k_width, ragged_keys, pieces),
        "v": mapped.argument(problem.v, config.tile_n, config.v_width, ragged_keys, pieces),
        "bias": mapped.argument(bias, q_rows, config.tile_n, ragged_queries) if bias else False,
    }


def _scoring(problem: Problem, config: Config) -> scores.Scoring:
    scoring = scores.argument(problem)
    return scoring._replace(bias=False) if config.staged_bias else scoring


def launch(
    kernel: Any,
    args: tuple[Any, ...],
    config: Config,
    grid: Grid,
    machine: Machine,
    registers: int | None = None,
) -> Launch:
    problem = grid.problem
    shared = (_scoring(problem, config), sequences.argument(problem), schedule.argument(grid, machine))
    blocks = min(machine.sms, grid.tickets)
    return Launch(
        kernel,
        (*args, *shared),
        machine.target,
        blocks,
        registers=registers,
        dependent=True,
        older_assembler=machine.target.has("wgmma"),  # ptxas 13 spills in these kernels' inner loops
    )


def forward_inputs(problem: Problem, config: Config, out: Array, rows: int) -> tuple[Feed, Any, bool]:
    """For consumers of so many `rows`: the feed, the output's map, and whether there is one."""
    feed = Feed(
        **maps(problem, config, rows),
        counter=COUNTER,
        consumers=config.tile_m // rows,
        staged_bias=config.staged_bias,
        stages=config.stages,
        q_stages=config.q_stages,
    )
    staged = config.out_width > 0
    return feed, staged and mapped.argument(out, rows, config.out_width, bool(problem.q_starts)), staged
