"""Global memory: the bytes of a launch's CPU tensors, and the check that accesses to them are ordered."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch

from estoc.sim.formats import Format
from estoc.sim.ordering import Access, Clock
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import Role


def extent(shape: Any, strides: Any) -> int:
    """The number of elements from the first to the last."""
    return 0 if 0 in shape else 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))


class Memory:
    """One tensor's extent, as elements of `format`. It remembers who last wrote and read each."""

    def __init__(self, name: str, tensor: torch.Tensor, format: Format) -> None:
        self.name = name
        self.format = format
        self.address = tensor.data_ptr()
        self.bits = np.empty(0, format.stored)
        if size := extent(tensor.shape, tensor.stride()) * tensor.element_size() // format.size:
            # Not `.numpy()`, which would forbid resizing the tensor for good.
            layout = {"data": (self.address, False), "shape": (size,), "typestr": format.stored.str}
            self.bits = np.asarray(SimpleNamespace(__array_interface__=layout, tensor=tensor))
        self.misaligned = False
        self.released: dict[int, Clock] = {}  # what an acquire of each element learns
        self._accesses: list[Any] = [None]
        # Indices into `_accesses`. Both appear with the first write, so that inputs cost nothing.
        self._writers: Any = None
        self._readers: Any = None

    @property
    def written(self) -> bool:
        return self._writers is not None

    def holds(self, start: int, stop: int) -> bool:
        return self.address <= start and stop <= self.address + self.bits.nbytes

    def admit(self, role: Role, what: str) -> None:
        if self.misaligned:
            raise SimulationError("broken promise", f"{self.name} is not aligned to 16 bytes")
        if not role.may_touch_global:
            message = f"in a dependent launch, this {what} of {self.name} needs wait_for_previous_kernel"
            raise SimulationError("early access", message)

    def follow_writes(self, role: Role, what: str, offsets: np.ndarray) -> None:
        if self.written:
            self._follow(role, what, self._writers[offsets])

    def read(self, role: Role, offsets: np.ndarray, access: Access) -> None:
        if self.written:
            self.follow_writes(role, access.what, offsets)
            self._readers[offsets] = self._number(access)

    def write(self, role: Role, offsets: np.ndarray, access: Access) -> None:
        if not self.written:
            self._writers = np.zeros(self.bits.size, np.int32)
            self._readers = np.zeros(self.bits.size, np.int32)
        self.follow_writes(role, access.what, offsets)
        self._follow(role, access.what, self._readers[offsets])
        self._writers[offsets] = self._number(access)

    def _number(self, access: Access) -> int:
        self._accesses.append(access)
        return len(self._accesses) - 1

    def _follow(self, role: Role, what: str, numbers: np.ndarray) -> None:
        if not numbers.any():
            return
        for number in numbers.flat[:1] if numbers.min() == numbers.max() else np.unique(numbers):
            earlier = self._accesses[number]
            if earlier and earlier.timeline is not role.threads and not role.clock.follows(earlier):
                raise SimulationError(
                    "race",
                    f"this {what} of {self.name} needs a barrier, a release and an acquire after {earlier}",
                )
