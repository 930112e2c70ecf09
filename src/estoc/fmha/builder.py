"""Choose the kernels for an attention problem, and how to split its work. Needs no GPU."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from estoc.arch import Machine
from estoc.device.divide import divisor
from estoc.errors import UnsupportedError
from estoc.fmha import extents, output, schedule, scores, sequences, thirds
from estoc.fmha.blackwell import backend as blackwell
from estoc.fmha.config import BackwardArrays, Config, padded
from estoc.fmha.hopper import backend as hopper
from estoc.fmha.multistage import shapes as multistage
from estoc.fmha.portable import backend as portable
from estoc.fmha.problem import MAX_LENGTH, Array, Problem, Slot
from estoc.fmha.schedule import Grid
from estoc.runtime import verdicts
from estoc.runtime.launch import Launch

# In order of preference. The last serves every target.
BACKENDS: dict[str, Any] = {backend.NAME: backend for backend in (hopper, blackwell, portable)}

QUERY_COUNTS = (1, 2, portable.FEW_QUERIES, 1024)  # between them they meet every choice of tiles
BACKWARD_LENGTHS = (16, 64, 1024, 1 << 18)  # likewise

_MOST_ROWS = 1 << 30
_SHARE_OF_BANDWIDTH = 0.88
_HOPPER_LEAD = 1.55  # the padding that its backward kernel can afford on short sequences
_HOPPER_LEAD_WITHOUT_TMA = 1.25  # if it cannot stage the bias
_TICKET_US = 2.0  # to start on a ticket, and to store its result
_MERGE_US = 3.0
_MERGE_ROW_US = 0.9  # of an SM, for each row of a few queries
_STEP_US = 0.4  # that a block with few queries spends on a step, beside reading
_MOST_SHARES = 2.7  # of the bandwidth, as multiples of an SM's, that one block can draw
_UNCLAIMED = 0.15  # of the bandwidth that empty slots leave, the share that other blocks fail to take up
_UNEVEN_US = 200.0  # the longest ticket, where lengths that the host cannot see may differ widely


@dataclass(frozen=True)
class Forward:
    config: Config
    grid: Grid
    microseconds: float

    @property
    def partial_floats(self) -> int:
        each = output.partial_floats(self.config.tile_m, padded(self.config.v_width, 16))
        return self.grid.split_items * self.grid.splits * each

    @property
    def temporaries(self) -> list[tuple[int, torch.dtype]]:
        """The sizes of the mask's extents and of float32's pieces, in the order of their slots."""
        problem = self.grid.problem
        pieces = thirds.arrays(problem) if self.config.pieces > 1 else []
        sizes = [(each.shape[0] * each.strides[0], each.dtype) for each in pieces]
        return [(extents.size(problem, False), torch.int32), *sizes]

    @property
    def workspace_bytes(self) -> int:
        return 4 * self.partial_floats + sum(size * dtype.itemsize for size, dtype in self.temporaries)

    def launches(self, out: Array, with_lse: bool, machine: Machine) -> list[Launch]:
        """In order. The last merges split items. Those that this length does not need have no blocks."""
        config, grid, problem = self.config, self.grid, self.grid.problem
        result = output.argument(
            problem, out, with_lse, config.tile_m, padded(config.v_width, 16), config.pack
        )
        # Few rows come in many splits, and many rows in few.
        height, depth = (1, 64) if config.tile_m <= 16 else (8, 4)
        scoring = scores.argument(problem)._replace(bias=False)
        strips = -(-min(config.tile_m, problem.queries * config.pack) // height)
        shared = (result, scoring, sequences.argument(problem), schedule.argument(grid, machine))
        args, blocks = (*shared, divisor(strips), height, depth), grid.split_items * strips
        merge = Launch(
            output.attention_merge, args, machine.target, blocks, dependent=machine.target.has("pdl")
        )
        before = extents.launches(problem, False, machine)
        before += thirds.launches(problem, machine) if config.pieces > 1 else []
        return [*before, BACKENDS[config.backend].forward_launch(config, grid, out, result, machine), merge]

    def __str__(self) -> str:
        grid = self.grid
        split = (
            f", the last {grid.split_items} split {grid.splits} ways along the keys"
            if grid.split_items
            else ""
        )
        return f"{self.config}; {grid.items} tiles{split}"


@dataclass(frozen=True)
class Backward:
    problem: Problem
    config: Config  # for dk and dv
    dq_config: Config | None  # None if the same kernel sums dq too

    @property
    def dq_sums(self) -> int:
        return 0 if self.dq_config else hopper.dq_sums(self.problem, self.config)

    def launches(self, arrays: BackwardArrays, whole: bool, machine: Machine) -> list[Launch]:
        problem, backend = self.problem, BACKENDS[self.config.backend]
        launches = extents.launches(problem, True, machine)
        if whole:
            given, arrays = arrays.grad, arrays._replace(grad=absorbed(arrays.grad))
            launches.append(portable.absorb_launch(problem, given, arrays.grad, machine))
        launches += extents.launches(problem, False, machine) if self.dq_config else []
        if self.dq_config and self.dq_config.piece:  # that kernel makes delta too
            launches.append(portable.dq_launch(self.dq_config, problem, arrays, machine))
            return launches + backend.backward_launches(self.config, problem, arrays, machine, False)
        cleared = range(0) if self.dq_config else hopper.cleared_first(problem, self.config)
        launches.append(portable.delta_launch(problem, arrays, machine, cleared))
        balanced = whole and not problem.sinks and not arrays.grad_lse  # a row's gradients sum to zero
        if balanced and self.dq_config and problem.q.dtype == torch.float32:
            launches.append(
                portable.dq_launch(
                    self.dq_config, problem, arrays._replace(dbias=None), machine, refines=True
                )
            )
        launches += backend.backward_launches(self.config, problem, arrays, machine, not self.dq_config)
        return launches + (
            [portable.dq_launch(self.dq_config, problem, arrays, machine)] if self.dq_config else []
        )

    def __str__(self) -> str:
        return f"{self.config}; dq " + (
            f"apart: {self.dq_config}" if self.dq_config else "by atomic additions"
        )


def absorbed(grad: Array) -> Array:
    """Where the output's gradient goes once it has absorbed the rounding of lse. Rows start on 16 bytes."""
    size = grad.shape[3]
    blank = torch.empty(*grad.shape[:3], size + -size % 8, dtype=grad.dtype, device="meta")
    return Array.of(Slot.absorbed, blank[..., :size])


def objections(problem: Problem, machine: Machine, backward: bool) -> dict[str, str | None]:
    """For each backend, why it is not to serve this problem."""
    found = {name: backend.refusal(problem, machine.target, backward) for name, backend in BACKENDS.items()}
    for name in () if backward or problem.settings.backend else (hopper.NAME, blackwell.NAME):
        if not found[name] and problem.typical_lengths[0] <= portable.FEW_QUERIES:
            found[name] = (
                "with so few queries, the portable kernel's tiles of several heads read the keys faster"
            )
        found[name] = found[name] or verdicts.hold(f"fmha/{name}", machine)
    if (
        backward
        and not problem.settings.backend
        and not found[hopper.NAME]
        and _mostly_padding(problem, machine)
    ):
        found[hopper.NAME] = "its tiles would be mostly padding, and the portable kernels have smaller ones"
    return found


def _mostly_padding(problem: Problem, machine: Machine) -> bool:
    if not (multistage.takes(problem) and multistage.is_short(problem)):
        return False
    configs = [each.backward_config(problem, machine.target, True) for each in (hopper, portable)]
    large, small = (multistage.work(problem, c.tile_m, c.tile_n) * (c.k_width + c.v_width) for c in configs)
    by_threads = problem.bias and problem.bias.strides[1] and not configs[0].staged_bias
    return large > small * (_HOPPER_LEAD_WITHOUT_TMA if by_threads else _HOPPER_LEAD)


def _pick(problem: Problem, machine: Machine, backward: bool) -> Any:
    rows = problem.q.shape[0] * problem.queries * problem.heads
    packed = problem.sequences if problem.q_starts or problem.packed_keys else 0
    longest = max(problem.queries, problem.keys, packed, problem.k.shape[3], problem.v.shape[3])
    if longest > MAX_LENGTH or rows > _MOST_ROWS:
        rule = f"lengths, head sizes and the number of packed sequences must be at most {MAX_LENGTH}"
        rule += f", and batch x heads x queries at most {_MOST_ROWS}"
        raise UnsupportedError(f"{rule}, and this is {problem}", "the same attention in pieces")
    found, wanted = objections(problem, machine, backward), problem.settings.backend
    if backward and wanted == blackwell.NAME:
        wanted = portable.NAME
    if found["portable"]:
        raise UnsupportedError(found["portable"], "float16, bfloat16 or float32 tensors")
    if wanted and found[wanted]:
        raise UnsupportedError(str(found[wanted]), "backend='portable'")
    return BACKENDS[wanted or next(name for name, objection in found.items() if not objection)]


def choose_forward(problem: Problem, machine: Machine) -> Forward:
    return min(forward_choices(problem, machine), key=lambda each: each.microseconds)


def forward_choices(problem: Problem, machine: Machine) -> list[Forward]:
    return [
        _split(config, Grid(problem, False, config.tile_m // config.pack, config.pack, config.parts), machine)
        for config in _pick(problem, machine, False).forward_configs(problem, machine.target)
    ]


def choose_backward(problem: Problem, machine: Machine, bias_grad: bool, deterministic: bool) -> Backward:
    if deterministic and problem.shared_keys:
        rule = (
            "the gradient of paged or gappy keys is summed by atomic additions, which are not deterministic"
        )
        raise UnsupportedError(rule, "padded or packed keys")
    backend = _pick(problem, machine, True)
    with_dq = backend is hopper and not bias_grad and not deterministic
    config = backend.backward_config(problem, machine.target, with_dq)
    return Backward(problem, config, None if with_dq else portable.dq_config(problem, machine.target))


def _split(config: Config, grid: Grid, machine: Machine) -> Forward:
    """Split the items of the last, partial wave, if the SMs that this wakes outweigh the merging."""
    problem, chip = grid.problem, machine.target.chip
    (queries, keys), slots = problem.typical_lengths, machine.sms * config.resident
    left, right = problem.reach
    longest = -(-min(keys, left + right + grid.tile) // config.tile_n)
    items = grid.lanes * problem.sequences * -(-queries // grid.tile) if grid.packed else grid.items
    triangle = min(1, 1 - (min(queries, keys) - grid.tile) / keys / 2) if right < keys <= left else 1

    columns, size = config.k_width + config.v_width, problem.q.dtype.itemsize
    flops = 2 * config.tile_m * config.tile_n * columns * (6 if size == 4 else 1)
    step = flops / (1e6 * chip.tflops * config.share)
    bandwidth = 1e3 * chip.gbytes_per_s * _SHARE_OF_BANDWIDTH
    reading = config.tile_n * columns * size / bandwidth
    starved = queries <= grid.tile and reading > step  # no other tile shares these keys
    step = reading if starved else step
    item = longest * step * chip.sms * config.resident
    partial = 2 * 4 * min(queries * config.pack, config.tile_m) * config.v_width / bandwidth

    ticket = _TICKET_US * max(1, config.tile_m / 128)

    few = queries <= portable.FEW_QUERIES

    def in_waves(count: int, each: float) -> float:
        """Blocks that wait for memory go faster in a part-empty wave."""
        full, rest = divmod(count, slots)
        alone = (_STEP_US / step + machine.sms / _MOST_SHARES) / slots
        last = min(1, max(alone, _UNCLAIMED + (1 - _UNCLAIMED) * rest / slots)) if few and starved else 1
        return full * (each + ticket) + (last * each + ticket if rest else 0)

    def priced(split_items: int, splits: int) -> Forward:
        whole, tickets = items - split_items, split_items * splits
        time = in_waves(whole, item)
        if triangle < 1:
            time = max(whole / slots * triangle, min(1, whole)) * (item + ticket)
        if split_items:
            time += in_waves(tickets, item * -(-longest // splits) / longest)
            time += _MERGE_US + tickets * partial
            time += (
                few * split_items * min(queries * config.pack, config.tile_m) * _MERGE_ROW_US / machine.sms
            )
        count = grid.items if split_items == items else split_items
        return Forward(config, replace(grid, split_items=count, splits=splits), time)

    if problem.settings.splits:
        return priced(items * (problem.settings.splits > 1), problem.settings.splits)
    if (problem.k_lengths or problem.k_starts) and queries <= grid.tile and item > 2 * _UNEVEN_US:
        fewest = min(longest, 64, int(item / _UNEVEN_US))
        counts = range(fewest, min(longest, max(2 * fewest, slots // items)) + 1)
        return min((priced(items, splits) for splits in counts), key=lambda each: each.microseconds)
    # Uneven items end with the shortest, so they are split only if they cannot fill the machine.
    tail = items % slots if items < slots or (triangle > 0.9 and not grid.packed) else 0
    counts = range(2, min(longest, max(8, slots // tail)) + 1) if tail else range(0)
    return min(
        [priced(0, 1), *(priced(tail, splits) for splits in counts)], key=lambda each: each.microseconds
    )
