"""Time rivals on one GPU, fairly: by graph replay, taking turns, on inputs that are not in the L2."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from estoc.ops.packed import PACKINGS

_MOST_SETS = 48
FEWEST_CALLS = 8
_HOST_ROUND = 5000  # microseconds of the GPU's time


@dataclass(frozen=True)
class Timing:
    microseconds: float  # for one call; the median of the rounds
    output: Any  # what the timed replays computed from the last set of inputs


class Costs(NamedTuple):
    host_microseconds: float
    peak_bytes: int  # from PyTorch's allocator, the result included


def rotation(make: Callable[[], Sequence[Any]]) -> list[Sequence[Any]]:
    """Sets of inputs, enough that one has left the L2 before it comes round again."""
    first = make()
    return [first, *(make() for _ in range(_set_count(first) - 1))]


def copies(inputs: Sequence[Any]) -> list[Sequence[Any]]:
    """The same for inputs that are slow to make."""
    return [inputs, *([_clone(item) for item in inputs] for _ in range(_set_count(inputs) - 1))]


def _set_count(inputs: Sequence[Any]) -> int:
    size = sum(getattr(item, "nbytes", 0) for item in inputs)
    return min(_MOST_SETS, -(-3 * _l2_bytes() // max(1, size)))


def _clone(item: Any) -> Any:
    if packing := PACKINGS.get(type(item)):
        parts = [part.clone() for part in packing.parts(item)]
        return packing.assemble(packing.spelling(item), item.shape[-1], parts)
    return item.clone() if isinstance(item, torch.Tensor) else item


class Recording:
    """A rival's calls over its sets of inputs, as one CUDA graph."""

    def __init__(
        self, rival: Callable[..., Any], sets: Sequence[Sequence[Any]], fewest: int = FEWEST_CALLS
    ) -> None:
        self.calls = list(sets) * -(-fewest // len(sets))
        self.graph, self.output = _capture(rival, self.calls)


def race(
    rivals: Mapping[str, Callable[..., Any]], sets: Sequence[Sequence[Any]], rounds: int = 7
) -> dict[str, Timing]:
    return replay({name: Recording(rival, sets) for name, rival in rivals.items()}, rounds)


def replay(rivals: Mapping[str, Recording], rounds: int) -> dict[str, Timing]:
    events: dict[str, list[tuple[Any, Any]]] = {name: [] for name in rivals}
    for lap in range(1 + rounds):
        # The clock follows the power drawn just before, so the order alternates.
        for name in list(rivals)[:: -1 if lap % 2 else 1]:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            _evictor().max()  # small inputs would otherwise stay in the L2 from the last replay
            start.record()
            rivals[name].graph.replay()
            end.record()
            events[name].append((start, end))
    torch.cuda.synchronize()
    laps = {name: [start.elapsed_time(end) for start, end in pairs[1:]] for name, pairs in events.items()}
    return {
        name: Timing(1e3 * statistics.median(laps[name]) / len(rival.calls), rival.output)
        for name, rival in rivals.items()
    }


def host_microseconds(call: Callable[[], Any], calls: int = 200, rounds: int = 9) -> float:
    """The CPU's time for one call. Rounds are short, so that the GPU's queue never pushes back."""
    laps = []
    for _ in range(1 + rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        laps.append(time.perf_counter() - start)
    return 1e6 * statistics.median(laps[1:]) / calls


def costs(call: Callable[[], Any], gpu_microseconds: float) -> Costs:
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    call()
    peak = torch.cuda.max_memory_allocated() - before
    calls = max(2, min(50, int(_HOST_ROUND / gpu_microseconds)))
    return Costs(host_microseconds(call, calls, rounds=3), peak)


def _capture(rival: Callable[..., Any], calls: Sequence[Sequence[Any]]) -> tuple[torch.cuda.CUDAGraph, Any]:
    graph, stream = torch.cuda.CUDAGraph(), _side_stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        rival(*calls[0])  # compiles, and makes any library handles
        graph.capture_begin()
        try:
            for inputs in calls[:-1]:
                rival(*inputs)
            output = rival(*calls[-1])
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, output


@functools.cache
def _side_stream() -> torch.cuda.Stream:
    return torch.cuda.Stream()


def _l2_bytes() -> int:
    return torch.cuda.get_device_properties(None).L2_cache_size


@functools.cache
def _evictor() -> torch.Tensor:
    """Reading it fills the L2 with clean lines, which cost the next kernel no write-backs."""
    return torch.zeros(3 * _l2_bytes() // 4, device="cuda")
