"""Find the kernels that some calls need by making them on tensors without data, and compile those at once."""

import gc
import multiprocessing
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor

from estoc.arch import Machine
from estoc.errors import UnsupportedError
from estoc.runtime import cache, executor
from estoc.runtime.launch import Launch

_MOST_WORKERS = 16
_inherited: list[Launch] = []  # by a forked worker, since a launch cannot be pickled


class Recorder(executor.Executor):
    """It notes each launch, and runs nothing."""

    def __init__(self, machine: Machine) -> None:
        self.machine = machine
        self.launches: list[Launch] = []

    def prepare(self, launch: Launch) -> executor.Run:
        self.launches.append(launch)
        return lambda tensors, floats: None

    def counters(self) -> None:
        return None


def launches_of(
    calls: Iterable[Callable[[], object]], machine: Machine, device: str = "meta"
) -> list[Launch]:
    """What `calls`, which work on tensors of that device, would launch on `machine`."""
    recorder = Recorder(machine)
    with executor.using(device, recorder):
        for call in calls:
            try:
                call()
            except UnsupportedError:
                continue  # the real call will say so
    return recorder.launches


def compile_all(launches: list[Launch]) -> None:
    """Into the cache on disk. A kernel that fails here is compiled again, and raises, when it is used."""
    launches = list({cache.key(launch): launch for launch in launches}.values())
    workers = min(len(launches), len(os.sched_getaffinity(0)), _MOST_WORKERS)
    if workers < 2:
        return
    # Forked workers need not import PyTorch again. They never touch the GPU.
    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (launches,)) as pool:
        for index in range(len(launches)):
            pool.submit(_compile, index)


def _start(launches: list[Launch]) -> None:
    gc.freeze()  # the parent's garbage may hold CUDA objects
    _inherited[:] = launches


def _compile(index: int) -> None:
    cache.binary_for(_inherited[index])
