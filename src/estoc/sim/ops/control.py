"""The grid, roles, loops, assertions and hints."""

import functools
from collections.abc import Iterator
from typing import Any

import triton.language as tl
from triton.experimental.gluon import language as gl

from estoc.device import compat
from estoc.sim.formats import INT32, promote
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role, fork
from estoc.sim.tensor import Tensor, to_tensor
from estoc.sim.translate import Steps, models


@models(tl.program_id)
def program_id(axis: int) -> Tensor:
    block, team = current_role().block, current_role().grid.launch.team
    return Tensor(0 if axis else block.index * team + block.rank % team, INT32)


@models(tl.num_programs)
def num_programs(axis: int) -> Tensor:
    launch = current_role().grid.launch
    return Tensor(1 if axis else launch.blocks * launch.team, INT32)


@models(gl.num_ctas)
def num_ctas() -> int:
    return current_role().grid.launch.cluster


@models(gl.num_warps)
def num_warps() -> int:
    return current_role().warps


@models(gl.warp_specialize)
def warp_specialize(functions_and_args: Any, worker_num_warps: Any, worker_num_regs: Any = None) -> Steps:
    return fork(functions_and_args, (current_role().warps, *worker_num_warps))


@models(compat.barrier, tl.debug_barrier)
def barrier(*, cluster: bool = False) -> Steps:
    current_role().gather_threads()
    if cluster:
        yield from current_role().meet()


@models(range, tl.range)
def run_time_range(*bounds: Any, **pipelining: Any) -> Iterator[Tensor]:
    format = functools.reduce(promote, (to_tensor(bound).format for bound in bounds), INT32)
    if len(bounds) == 3 and isinstance(bounds[2], Tensor) and int(bounds[2]) <= 0:
        raise SimulationError("invalid", "Triton counts upwards unless the step is a negative constant")
    # Not a generator, which the caller would take for a role's steps.
    return map(functools.partial(Tensor, format=format), range(*bounds))


models(tl.static_range)(range)
models(tl.tuple)(tuple)


@models(tl.constexpr)
def constexpr(value: Any) -> Any:
    return value


@models(tl.static_assert, tl.device_assert)
def check(cond: Any, msg: str = "") -> None:
    if not to_tensor(cond).array.all():
        raise SimulationError("invalid", f"an assertion fails. {msg}".strip())


@models(tl.assume)
def assume(cond: Any) -> None:
    if not cond:
        raise SimulationError("broken promise", "the assumption is false")


@models(tl.multiple_of)
def multiple_of(input: Tensor, values: Any) -> Tensor:
    """Checked for scalars only: for a tile, its meaning depends on what the compiler infers."""
    if not input.shape:
        value = int(input.to(tl.int64))
        if value % (values[0] if isinstance(values, tuple) else values):
            raise SimulationError("broken promise", f"{value} is not a multiple of {values}")
    return input


@models(tl.max_contiguous, tl.max_constancy)
def hint(input: Tensor, values: Any) -> Tensor:
    return input


@models(print, tl.device_print, tl.static_print)
def show(*values: Any) -> None:
    print(f"{current_role().name}:", *values)
