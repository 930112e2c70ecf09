"""Zeroed counters for kernels whose blocks meet: one set for each stream, and for each stream of each graph.

Kernels return their counters to zero, so a set is cleared only once. It cannot come from PyTorch's
allocator: a graph's pool reuses memory within the graph, which would dirty it on every replay.
"""

import ctypes
import threading
from dataclasses import dataclass
from typing import Any

from cuda.bindings import driver as cu

from estoc.runtime.driver import check, setting_up
from estoc.runtime.executor import COUNTERS

_SET_BYTES = 4 * COUNTERS
_SETS_PER_ALLOCATION = 128
_PER_THREAD_STREAM = 2  # one handle that names a different stream in each thread
_libc = ctypes.CDLL(None)


@dataclass(frozen=True)
class CounterSet:
    address: int

    def data_ptr(self) -> int:
        return self.address


class CounterPool:
    def __init__(self, context: Any) -> None:
        self._context = context
        self._lock = threading.Lock()
        self._free: list[CounterSet] = []
        self._owned: dict[tuple[int, int], CounterSet] = {}  # by stream and capture
        self._graph_gone: dict[tuple[int, int], Any] = {}

    def for_stream(self, stream: int) -> CounterSet:
        capture, graph = 0, None
        # The legacy default stream cannot capture.
        if stream and check(cu.cuStreamIsCapturing(stream)):
            _, capture, graph, *_ = check(cu.cuStreamGetCaptureInfo(stream))
        owner = (threading.get_ident() if stream == _PER_THREAD_STREAM else stream, int(capture))
        return self._owned.get(owner) or self._lend(owner, graph)

    def _lend(self, owner: tuple[int, int], graph: Any) -> CounterSet:
        with self._lock, setting_up(self._context):
            if owner not in self._owned:
                if not self._free:
                    self._free = self._reclaim() or self._allocate()
                if graph is not None:
                    self._graph_gone[owner] = _watch(graph)
                self._owned[owner] = self._free.pop()
            return self._owned[owner]

    def _reclaim(self) -> list[CounterSet]:
        gone = [owner for owner, signal in self._graph_gone.items() if _libc.sem_trywait(signal) == 0]
        for owner in gone:
            del self._graph_gone[owner]
        return [self._owned.pop(owner) for owner in gone]

    def _allocate(self) -> list[CounterSet]:
        size = _SET_BYTES * _SETS_PER_ALLOCATION
        base = int(check(cu.cuMemAlloc(size)))
        # On a stream of its own, the clearing is neither captured nor queued behind the caller's work.
        stream = check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING))
        check(cu.cuMemsetD8Async(base, 0, size, stream))
        check(cu.cuStreamSynchronize(stream))
        check(cu.cuStreamDestroy(stream))
        return [CounterSet(address) for address in range(base, base + size, _SET_BYTES)]


def _watch(graph: Any) -> Any:
    """A semaphore that the driver posts once the graph and all its launches are gone.

    The driver calls back on its own thread, where running Python could deadlock, so it calls libc.
    """
    semaphore = (ctypes.c_uint64 * 8)()
    _libc.sem_init(semaphore, 0, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(semaphore))  # the post may come after Python has shut down
    post = cu.CUhostFn(ctypes.cast(_libc.sem_post, ctypes.c_void_p).value)
    no_sync = cu.CUuserObject_flags.CU_USER_OBJECT_NO_DESTRUCTOR_SYNC
    watcher = check(cu.cuUserObjectCreate(ctypes.addressof(semaphore), post, 1, no_sync))
    check(
        cu.cuGraphRetainUserObject(graph, watcher, 1, cu.CUuserObjectRetain_flags.CU_GRAPH_USER_OBJECT_MOVE)
    )
    return semaphore
