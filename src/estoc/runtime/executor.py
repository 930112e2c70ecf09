"""Who runs a launch: the GPU that holds the tensors, or a stand-in such as the simulator."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple, Protocol

import torch

from estoc import arch
from estoc.errors import UnsupportedError
from estoc.runtime.launch import Launch, slot_count

# Takes the call's tensors and floats, which the launch's slots index.
Run = Callable[[Sequence[Any], Sequence[float]], None]

COUNTERS = 4096


class Slots(NamedTuple):
    """What fills the slots of launches that run in a chain."""

    given: Sequence[int]  # the call's tensors, in their order; any more are ignored
    spare: int  # one of those, which also stands in the slots that no kernel follows
    temporaries: Mapping[int, tuple[int, torch.dtype]] = {}  # so many elements, which may be none
    counters: int | None = None


class Executor(Protocol):
    machine: arch.Machine

    def prepare(self, launch: Launch) -> Run:
        """Do all the work that does not depend on the call's addresses."""

    def counters(self) -> Any:
        """`COUNTERS` int32 zeros that no concurrent launch shares. A kernel leaves them zero again."""

    def chain(self, launches: Sequence[Launch], slots: Slots) -> Run:
        """Prepare launches that run one after another, with temporaries that last for one call."""
        runs, count = [self.prepare(launch) for launch in launches], slot_count(launches)

        def run_all(tensors: Sequence[Any], floats: Sequence[float]) -> None:
            held = dict(zip(slots.given, tensors[: len(slots.given)], strict=True))
            check_real(held.values())
            spare = held[slots.spare]
            for slot, (size, dtype) in slots.temporaries.items():
                held[slot] = torch.empty(size, dtype=dtype, device=spare.device) if size else spare
            if slots.counters is not None:
                held[slots.counters] = self.counters()
            filled = [held.get(slot, spare) for slot in range(count)]
            for run in runs:
                run(filled, floats)

        return run_all


def check_real(tensors: Iterable[Any]) -> None:
    """Refuse a launch that would follow a null address, or that a recorded graph would leave out."""
    if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY):
        raise UnsupportedError(
            "make_fx cannot record a kernel's launch", 'tracing_mode="fake", or torch.export'
        )
    for each in tensors:
        if not isinstance(each, torch.Tensor) or each.is_meta:
            continue
        if each.numel() and each.data_ptr() == each.storage_offset() * each.itemsize:
            found = f"a {type(each).__name__} of shape {tuple(each.shape)} has no memory for a kernel to read"
            causes = "it wraps other tensors, is a lazy zero, or its storage was freed"
            raise UnsupportedError(f"{found}: {causes}", "a plain tensor that holds its values")


def check_not_traced() -> None:
    """Before planning. Under TorchScript's tracer sizes are tensors, so no plan is ever found."""
    if torch.jit.is_tracing():
        raise UnsupportedError("TorchScript's tracer cannot record a kernel's launch", "torch.export")


stand_in: ContextVar[tuple[str, Executor] | None] = ContextVar("stand_in", default=None)


@contextlib.contextmanager
def using(device_type: str, executor: Executor) -> Iterator[None]:
    """Send tensors on "cpu" or "cuda" to `executor` inside the block."""
    token = stand_in.set((device_type, executor))
    try:
        yield
    finally:
        stand_in.reset(token)


def for_device(device: torch.device) -> Executor | None:
    """None where estoc has no kernels, and PyTorch computes."""
    chosen = stand_in.get()
    if chosen and chosen[0] == device.type:
        return chosen[1]
    if device.type != "cuda" or torch.version.hip:
        return None
    return _own_gpu(torch.cuda.current_device() if device.index is None else device.index)


@functools.cache
def _own_gpu(index: int) -> Executor | None:
    major, minor = torch.cuda.get_device_capability(index)
    target = arch.for_device(10 * major + minor)
    return gpu(index, target) if target else None


@functools.cache
def gpu(index: int, target: arch.Target) -> Executor:
    from estoc.runtime.gpu import Gpu  # loads the driver's bindings

    return Gpu(index, target)
