"""How a layout cuts a tile among the blocks of a cluster. Each block holds only its own part."""

from collections.abc import Sequence
from typing import Any

from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role


class Spread(tuple[tuple[int, ...], ...]):
    """Gluon's cga_layout: for each bit of a block's rank, by how many parts it moves along each axis."""

    @staticmethod
    def of(layout: Any, axes: int) -> "Spread":
        """A layout describes the last axes. Those before them number buffers, and are never cut."""
        blocks = current_role().grid.launch.cluster
        if blocks == 1 or not hasattr(layout, "cga_layout"):
            return Spread()
        if 1 << len(layout.cga_layout) != blocks:
            raise SimulationError("invalid", f"{layout} is not a layout for a cluster of {blocks} blocks")
        return Spread((0,) * (axes - len(bit)) + tuple(bit) for bit in layout.cga_layout)

    @property
    def alike(self) -> int:
        """The bits of the rank in which blocks that hold the same part differ."""
        return sum(1 << place for place, bit in enumerate(self) if not any(bit))

    def parts(self, axis: int) -> int:
        return 1 << sum(bit[axis] != 0 for bit in self)

    def part_shape(self, whole: Sequence[int]) -> tuple[int, ...]:
        if any(length % self.parts(axis) for axis, length in enumerate(whole)):
            raise SimulationError("unsupported", f"{list(whole)} is too small to be spread as {self}")
        return tuple(length // self.parts(axis) for axis, length in enumerate(whole))

    def corner(self, rank: int, part_shape: Sequence[int]) -> tuple[int, ...]:
        """Where in the whole tile the part of block `rank` starts."""
        bits = [bit for place, bit in enumerate(self) if rank >> place & 1]
        return tuple(length * sum(bit[axis] for bit in bits) for axis, length in enumerate(part_shape))

    def keeping(self, axes: Sequence[int]) -> "Spread":
        return Spread(tuple(bit[axis] for axis in axes) for bit in self)
