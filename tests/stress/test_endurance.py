"""Many calls in one process: repeated, side by side, on ever new shapes, and short of memory."""

import contextlib
import gc
import os
import random
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from stress.examples import BF16, EXAMPLES, Maker

import estoc
from estoc import arch
from estoc.runtime import executor

MIB = 1 << 20
# Between them they use counters, partial sums, temporaries, tickets and merges.
MIXED = ("stream-K", "split-K", "unaligned", "quantising in blocks", "attention", "paged decoding")


@pytest.fixture
def on_hopper(hopper):
    if hopper.device != "cuda":
        pytest.skip("the examples name Hopper's tiles")


def as_bytes(results):
    tensors = results if isinstance(results, tuple) else (results,)
    return [each.detach().view(-1).view(torch.uint8) for each in tensors]


def differences(results, expected):
    """Counted on the device, without waiting. The results are wiped, so that they cannot serve again."""
    found = as_bytes(results)
    count = sum((each != other).any() for each, other in zip(found, expected, strict=True))
    for each in found:
        each.fill_(0xFF)
    return count


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.gpu] * (name not in MIXED[1:4])) for name in EXAMPLES]
)
def test_repeats_give_the_same_bits(hopper, name):
    """Two sets of inputs take turns, so a workspace never holds the right sums already."""
    make, repeats = (Maker("cuda"), 2000) if hopper.device == "cuda" else (Maker("cpu", 16), 2)
    calls = [EXAMPLES[name](make) for _ in range(2)]
    expected = [as_bytes(call()) for call in calls]
    assert not torch.equal(expected[0][0], expected[1][0])
    assert int(sum(differences(calls[turn % 2](), expected[turn % 2]) for turn in range(repeats))) == 0


@pytest.mark.gpu
def test_threads_capture_replay_and_drop_graphs_side_by_side(on_hopper):
    jobs = [[EXAMPLES[name](Maker("cuda")) for name in MIXED] for _ in range(4)]
    answers = [[as_bytes(call()) for call in calls] for calls in jobs]
    torch.cuda.synchronize()
    # PyTorch's graphs all share its generator's state, without a lock. Eager calls go on meanwhile.
    one_graph = threading.Lock()

    def work(calls, expected):
        wrong, graphs = 0, []
        with torch.cuda.stream(torch.cuda.Stream()):
            for turn in range(12):
                with one_graph:
                    graphs.append((torch.cuda.CUDAGraph(), []))
                    graphs[-1][0].capture_begin(capture_error_mode="thread_local")
                    graphs[-1][1].extend(call() for call in calls)
                    graphs[-1][0].capture_end()
                for index in list(range(len(graphs))) * 5:
                    with one_graph:
                        graphs[index][0].replay()
                    wrong += sum(map(differences, [call() for call in calls], expected))
                    wrong += sum(map(differences, graphs[index][1], expected))
                with one_graph:
                    del graphs[turn % 2 : turn % 2 + (len(graphs) > 2)]
            with one_graph:
                graphs.clear()
                return int(wrong)

    with ThreadPoolExecutor(len(jobs)) as pool:
        assert list(pool.map(work, jobs, answers)) == [0] * len(jobs)
    torch.cuda.empty_cache()


def new_calls(memory, rows, rng):
    """One of each kind on a shape of its own, and each time at new addresses."""

    def view(*shape):
        size = torch.Size(shape).numel()
        start = 8 * rng.randrange((len(memory) - size) // 8)
        return memory[start : start + size].view(shape)

    tile = {"tile": (64, 64, 64), "swap": False, "cluster": (1, 1), "splits": 2}
    offsets = torch.arange(1, 5, device=memory.device) * (rows // 4)
    return [
        lambda: estoc.linear(view(rows, 203), view(72, 203), **tile),
        lambda: estoc.grouped_linear(view(rows, 128), view(4, 72, 128), offsets, **tile),
        lambda: estoc.quantize(view(rows, 64), "mxfp4"),
        lambda: estoc.attention(view(1, 70, 1, 128), view(1, rows, 1, 128), view(1, rows, 1, 128)),
    ]


class Idle(executor.Executor):
    """An executor that keeps nothing and runs nothing."""

    machine = arch.Machine.typical(arch.resolve("sm_90a"))

    def prepare(self, launch):
        return lambda tensors, floats: None

    def counters(self):
        return None


def held(device):
    """Python's objects, the process's bytes, and on a GPU the bytes in tensors and in the allocator."""
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    on_gpu = (0, 0)
    if device == "cuda":
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        on_gpu = torch.cuda.memory_allocated(), torch.cuda.memory_reserved()
    return sys.getallocatedblocks(), pages * os.sysconf("SC_PAGE_SIZE"), *on_gpu


@pytest.mark.parametrize(
    ("device", "shapes", "repeats"), [("meta", 60, 1), pytest.param("cuda", 1000, 25, marks=pytest.mark.gpu)]
)
def test_new_shapes_and_addresses_leave_memory_flat(device, shapes, repeats, monkeypatch):
    """100,000 calls on 4,000 shapes. Without a GPU, fewer are planned and nothing is launched."""
    monkeypatch.setattr("estoc.runtime.memo._REMEMBERED", 12)  # so that it is full from the start
    monkeypatch.setattr("estoc.fmha.plan._build_for_other_lengths", lambda *arguments: None)
    memory, rng = torch.zeros(4 * MIB, dtype=BF16, device=device), random.Random(0)

    def run(sizes):
        for rows in sizes:
            for call in new_calls(memory, rows, rng) * repeats:
                call()
        return held(device)

    with executor.using("meta", Idle()):
        before = run(range(200, 200 + shapes, shapes // 20))  # loads the kernels
        after = run(range(200, 200 + shapes))
    objects, host, tensors, allocator = (new - old for new, old in zip(after, before, strict=True))
    assert objects < 2000 and host < 8 * MIB and tensors <= 0 and allocator <= 0, (before, after)


@contextlib.contextmanager
def room_for(more):
    """Only for this process, since others may share the GPU."""
    torch.cuda.empty_cache()
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + more) / total)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*MIXED, "grouped"])
def test_the_call_after_running_out_of_memory_works(on_hopper, name):
    """Results pile up until there is no room, which each limit makes happen at another allocation."""
    call = EXAMPLES[name](Maker("cuda"))
    expected = as_bytes(call())
    for more in range(0, 100 * MIB, 7 * MIB):
        kept = []
        with room_for(more), pytest.raises(torch.OutOfMemoryError):
            for _ in range(1000):
                kept += call(), torch.empty(MIB, dtype=torch.uint8, device="cuda")
        assert int(sum(differences(results, expected) for results in [*kept[::2], call()])) == 0
