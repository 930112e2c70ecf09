"""The disk cache under many processes, damage, and folders that cannot be written."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl

from estoc.arch import Target
from estoc.runtime import cache
from estoc.runtime.launch import Int, Launch, Pointer

pytestmark = pytest.mark.compiles


@triton.jit
def fill(out, count, value: tl.constexpr):
    tl.store(out + tl.arange(0, 128), value, tl.arange(0, 128) < count)


def launch(count=5, value=1, target=80):
    return Launch(fill, (Pointer(0, torch.int32), Int(count), value), Target(target), 1)


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """An empty cache, and the list of launches that were really compiled."""
    done, real = [], cache.compile_launch
    monkeypatch.setenv("ESTOC_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(cache, "_binaries", {})
    monkeypatch.setattr(cache, "compile_launch", lambda each: done.append(each) or real(each))
    return done


def restart():
    cache._binaries.clear()


def test_sizes_share_a_binary_and_constants_and_targets_do_not(compiles):
    for each in (launch(), launch(count=64), launch(value=2), launch(target=86)):
        cache.binary_for(each)
    assert compiles == [launch(), launch(value=2), launch(target=86)]


def test_a_new_process_loads_from_disk(compiles):
    built = cache.binary_for(launch())
    restart()
    assert cache.binary_for(launch()) == built
    assert len(compiles) == 1


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[: len(data) // 2], lambda data: data[:900] + bytes(64) + data[964:]],
    ids=["empty", "truncated", "overwritten"],
)
def test_a_damaged_entry_is_rebuilt(compiles, damage):
    built = cache.binary_for(launch())
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        restart()
        assert cache.binary_for(launch()).ptx == built.ptx
    assert len(compiles) == 2


def test_a_folder_that_cannot_be_made_leaves_the_memory_cache(compiles):
    cache.folder().write_text("a file is in the way")
    assert cache.binary_for(launch()) is cache.binary_for(launch())
    assert len(compiles) == 1


def test_a_full_disk_leaves_nothing_behind(compiles, monkeypatch):
    def fail(self, name, data):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(cache.zipfile.ZipFile, "writestr", fail)
    assert cache.binary_for(launch()).cubin
    assert list(cache.folder().iterdir()) == []


RACE = """
import multiprocessing, os, signal
from estoc.runtime import cache
from test_cache import launch

def build(die):
    if die:
        write = cache._write
        cache._write = lambda *args: (write(*args), os.kill(os.getpid(), signal.SIGKILL))
    assert cache.binary_for(launch()).cubin

fork = multiprocessing.get_context("fork")
for group in ([True], [False] * 8):
    workers = [fork.Process(target=build, args=(die,)) for die in group]
    [worker.start() for worker in workers]
    [worker.join() for worker in workers]
    print(*(worker.exitcode for worker in workers))
"""


def test_eight_processes_on_a_cache_that_a_killed_one_left(tmp_path):
    paths = os.pathsep.join([str(Path(__file__).parent), *sys.path])
    environment = os.environ | {"ESTOC_CACHE_DIR": str(tmp_path), "PYTHONPATH": paths}
    done = subprocess.run(
        [sys.executable, "-c", RACE], env=environment, capture_output=True, text=True, check=True
    )
    assert done.stdout.split() == [str(-signal.SIGKILL)] + ["0"] * 8
    assert len(list(tmp_path.glob("*.zip"))) == 1
