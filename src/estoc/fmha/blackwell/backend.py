"""The Blackwell forward kernel from the host: what it takes, its tiles, and its launch."""

import torch

from estoc.arch import Machine, Target
from estoc.fmha.blackwell import forward
from estoc.fmha.config import Config, padded
from estoc.fmha.feeding import host
from estoc.fmha.output import Output
from estoc.fmha.portable import backend as portable
from estoc.fmha.problem import Array, Problem
from estoc.fmha.schedule import Grid
from estoc.gemm.blackwell.backend import target_rule
from estoc.runtime.launch import Launch

NAME = "blackwell"
_TILE_M = forward.CONSUMERS.value * forward.ROWS.value


def refusal(problem: Problem, target: Target, backward: bool) -> str | None:
    if backward:
        return "the Blackwell kernel is a forward pass only"
    if rule := target_rule(target):
        return rule
    if problem.q.dtype not in (torch.float16, torch.bfloat16):
        return f"the Blackwell kernel multiplies float16 and bfloat16, not {problem.q.dtype}"
    if (size := max(problem.k.shape[3], problem.v.shape[3])) > 128:
        return f"the Blackwell kernel takes heads up to 128, not {size}"
    return host.refusal(problem) or portable.refusal(problem, target, backward)


def forward_configs(problem: Problem, target: Target) -> list[Config]:
    k_width, v_width = (padded(array.shape[3], 64) for array in (problem.k, problem.v))
    # More keys would not fit a thread's registers.
    tile_n, q_stages = 32 if problem.settings.softcap else 64, 2 if k_width == 64 else 1
    out_width = forward.CHUNK.value * host.stages_output(problem)
    fixed, stage = 2 * _TILE_M * (q_stages * k_width + out_width), 2 * tile_n * (k_width + v_width)
    stages = min(4, (target.chip.shared_bytes - host.BOOKKEEPING_BYTES - fixed) // stage)
    needed = fixed + stages * stage + host.BOOKKEEPING_BYTES
    return [
        Config(
            NAME, _TILE_M, tile_n, k_width, v_width, stages, needed, out_width=out_width, q_stages=q_stages
        )
    ]


def forward_launch(config: Config, grid: Grid, out: Array, output: Output, machine: Machine) -> Launch:
    inputs = forward.Inputs(*host.forward_inputs(grid.problem, config, out, forward.ROWS.value))
    return host.launch(forward.blackwell_attention_forward, (inputs, output), config, grid, machine)
