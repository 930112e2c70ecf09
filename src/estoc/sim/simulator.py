"""The executor that runs launches on CPU tensors."""

import contextlib
import ctypes
import dataclasses
import random
from collections.abc import Iterator, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from estoc import arch
from estoc.errors import ArgumentError
from estoc.runtime import executor
from estoc.runtime.launch import Float, Int, Launch, Pointer, TensorMap, Tma, map_leaves
from estoc.sim.formats import BY_TORCH_DTYPE, FP32, INT32, INT64
from estoc.sim.global_memory import Memory, extent
from estoc.sim.ops.tma import Descriptor
from estoc.sim.pointers import Pointers
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Grid
from estoc.sim.tensor import Tensor
from estoc.sim.translate import unwrap


class Simulator(executor.Executor):
    """An `Executor` for `target`, with `sms` SMs and room for `resident` blocks at once (one per SM)."""

    def __init__(
        self, target: arch.Target, *, sms: int | None = None, resident: int | None = None, seed: int = 0
    ) -> None:
        for name, count in (("sms", sms), ("resident", resident)):
            if count is not None and not (isinstance(count, Integral) and count >= 1):
                raise ArgumentError(f"{name}: must be at least 1, and an integer, not {count!r}")
        typical = arch.Machine.typical(target)
        self.machine = dataclasses.replace(typical, name=f"simulated {typical.name}", sms=sms or typical.sms)
        self.resident = resident or self.machine.sms
        self.launches = 0
        self.cancellations = 0  # programs that others took over by launch control
        self._rng = random.Random(seed)
        self._counters = torch.zeros(executor.COUNTERS, dtype=torch.int32, device="cpu")

    def counters(self) -> torch.Tensor:
        return self._counters

    def prepare(self, launch: Launch) -> executor.Run:
        return lambda tensors, floats: self._run(launch, tensors, floats)

    def _run(self, launch: Launch, tensors: Sequence[Any], floats: Sequence[float]) -> None:
        if launch.blocks < 1:
            raise SimulationError("invalid", f"{launch.kernel.__name__} is launched with no blocks")
        if launch.cluster > launch.target.chip.largest_cluster or launch.cluster.bit_count() != 1:
            raise SimulationError("invalid", f"{launch.target} has no clusters of {launch.cluster} blocks")
        self.launches += 1
        counters = self._counters.numpy()
        try:
            with np.errstate(all="ignore"):
                grid = Grid(launch, *_bind(launch, tensors, floats), self.resident, self._rng)
                grid.run()
            self.cancellations += grid.cancellations
            if counters.any():
                index = counters.nonzero()[0][0]
                message = f"{launch.kernel.__name__} left counter {index} at {counters[index]}, not zero"
                raise SimulationError("counters", message)
        finally:
            counters[:] = 0


def _bind(launch: Launch, tensors: Sequence[Any], floats: Sequence[float]) -> tuple[Any, list[Memory]]:
    """The launch's arguments as the kernel sees them, and the memories that they reach."""
    memories: dict[Any, Memory] = {}

    def memory(leaf: Pointer | TensorMap, parameter: str) -> Memory:
        tensor = tensors[leaf.slot]
        name = f"tensor {leaf.slot} (in `{parameter}`)"
        if tensor.device.type != "cpu":
            raise SimulationError("invalid", f"{name} is on {tensor.device}, not on the CPU")
        found = Memory(name, tensor, BY_TORCH_DTYPE[leaf.dtype])
        if (isinstance(leaf, TensorMap) or leaf.aligned) and found.address % 16:
            found.misaligned = True  # harmless in a slot that the kernel never uses
            return found
        # One tensor in two slots is one memory, so that races between them are seen.
        return memories.setdefault((found.address, found.bits.size, leaf.dtype), found)

    def bind(leaf: Any, parameter: str) -> Any:
        match leaf:
            case Pointer():
                found = memory(leaf, parameter)
                return Pointers(found.address, found.format, found)
            case Int():
                return Tensor(leaf.value, INT64 if leaf.bits == 64 else INT32)
            case Float():
                return Tensor.of(floats[leaf.slot], FP32)
            case TensorMap():
                return Tma(Descriptor(leaf, memory(leaf, parameter)), leaf.slot)
        return unwrap(leaf)

    def bind_all(parameter: str, tree: Any) -> Any:
        return map_leaves(lambda leaf: bind(leaf, parameter), tree)

    args = [bind_all(*each) for each in zip(launch.kernel.arg_names, launch.args, strict=True)]
    return args, list(memories.values())


class _PoisonFreshTensors(TorchFunctionMode):
    """A workspace or output could otherwise hold the right answer already, from the tensor before it."""

    _ALLOCATORS = (torch.empty, torch.empty_like, torch.empty_strided, torch.Tensor.new_empty)

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        if func in self._ALLOCATORS and type(result) is torch.Tensor and result.is_cpu and result.numel():
            size = extent(result.shape, result.stride()) * result.element_size()
            ctypes.memset(result.data_ptr(), 1 if result.dtype is torch.bool else 0xFF, size)
        return result


@contextlib.contextmanager
def simulate(
    target: str | arch.Target, *, sms: int | None = None, resident: int | None = None, seed: int = 0
) -> Iterator[Simulator]:
    """Send CPU tensors through `target`'s kernels, in the simulator.

    `sms` is the SM count that the builder plans for, `resident` is how many blocks run at once, and `seed`
    picks the order in which blocks, warp roles and copies take their turns.
    """
    simulator = Simulator(arch.resolve(target), sms=sms, resident=resident, seed=seed)
    with executor.using("cpu", simulator), _PoisonFreshTensors():
        yield simulator
