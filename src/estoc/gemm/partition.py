"""The ways to share a grid of tiles among blocks. The scheduler carries one of them out."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from estoc.gemm.problem import Decomposition, Groups, Problem
from estoc.runtime.executor import COUNTERS

# With one set of counters, a launch's workspace stays within 32 MiB.
PARTIAL_BYTES = (32 << 20) - 4 * COUNTERS

_MAX_UNITS = COUNTERS // 2
_SMALLEST_ROLE, _MOST_ROLES = 64 * 8, 16  # in sums; and two in each block of the largest Hopper cluster

# Of K, in a grouped product. The fitted models price a fix-up at 1000 to 2000, and a thin wave runs faster.
_WORTH_SAVING = 3072
_SHORTEST_PART = 512


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


class Cut(NamedTuple):
    """The axis that groups share."""

    groups: Groups
    members: int
    length: int
    tile: int


@dataclass(frozen=True)
class Grid:
    tile_m: int
    tile_n: int
    tiles_m: int
    tiles_n: int
    k_steps: int
    batch: tuple[int, int]
    cut: Cut | None = None  # with one, the grid has the most tiles that any offsets could give

    @staticmethod
    def over(problem: Problem, tile: tuple[int, int, int]) -> "Grid":
        m, n, k = tile
        # An empty sum still takes one step, of masked loads.
        counts = [cdiv(problem.m, m), cdiv(problem.n, n), cdiv(problem.k, k) or 1]
        if not problem.groups:
            return Grid(m, n, counts[0], counts[1], counts[2], problem.batch)
        axis = problem.groups.axis
        cut = Cut(problem.groups, problem.batches, (problem.m, problem.n, problem.k)[axis], tile[axis])
        filled = min(cut.members, cut.length)
        # Along K no work may look like a part of a tile, however short its group is.
        counts[axis] = 1 if axis == 2 else filled + (cut.length - filled) // cut.tile
        return Grid(m, n, counts[0], counts[1], counts[2], problem.batch if axis == 2 else (1, 1), cut)

    @property
    def tiles(self) -> int:
        return self.tiles_m * self.tiles_n * self.batch[0] * self.batch[1]

    @property
    def partial_bytes(self) -> int:
        return 4 * self.tile_m * self.tile_n

    @property
    def most_split_tiles(self) -> int:
        """Each has a counter for every role that may hold a share of it."""
        return COUNTERS // min(_MOST_ROLES, max(2, cdiv(self.tile_m * self.tile_n, _SMALLEST_ROLE)))


@dataclass(frozen=True)
class Partition:
    grid: Grid
    resident: int  # blocks that the GPU holds at once
    split_tiles: int = 0
    units: int = 0

    @property
    def whole_tiles(self) -> int:
        return self.grid.tiles - self.split_tiles

    @property
    def blocks(self) -> int:
        return max(self.units, min(self.whole_tiles, self.resident))

    @property
    def aligned(self) -> bool:
        """Whether no unit crosses from one tile to the next."""
        return not self.split_tiles or self.units % self.split_tiles == 0

    @property
    def decomposition(self) -> Decomposition:
        return "data_parallel" if not self.split_tiles else "split_k" if self.aligned else "stream_k"

    @property
    def claim_from(self) -> int | None:
        """The fewest parts for which blocks linger to share the adding. Pointless if some must queue."""
        return 3 if self.blocks <= self.resident else None

    @property
    def slots(self) -> int:
        """How many partial tiles the workspace holds."""
        return self.units if self.aligned else 2 * self.units - 1

    @property
    def workspace_bytes(self) -> int:
        return self.slots * self.grid.partial_bytes

    def __str__(self) -> str:
        tiles = f"{self.split_tiles} of {self.grid.tiles} tiles"
        match self.decomposition:
            case "split_k":
                return f"split_k ({tiles} in {self.units // self.split_tiles} parts, {self.blocks} blocks)"
            case "stream_k":
                return f"stream_k ({tiles} over {self.units} blocks)"
        return f"data_parallel ({self.grid.tiles} tiles on {self.blocks} blocks)"


@dataclass(frozen=True)
class Deferred(Partition):
    """Of a grouped product. The device counts the tiles, and splits the last wave over at most `units`."""

    most_parts: int = 1  # of a tile
    fewest_parts: int = 1  # without room for these, the wave stays whole
    streams: bool = False

    @property
    def aligned(self) -> bool:
        return not self.streams

    @property
    def decomposition(self) -> Decomposition:
        return "data_parallel" if not self.units else "stream_k" if self.streams else "split_k"

    def settled(self, grid: Grid) -> Partition:
        """What `scheduler.surveyed` makes of it, if the groups turn out to have these tiles."""
        last = grid.tiles % self.blocks
        units = min(self.units, last * self.most_parts)
        units -= 0 if self.streams or not last else units % last
        if units > last and units >= last * self.fewest_parts:
            return Partition(grid, self.resident, last, units)
        return Partition(grid, self.resident)

    def __str__(self) -> str:
        last = f", a thin last wave in up to {self.most_parts} parts" if self.units else ""
        return f"{self.decomposition} (at most {self.grid.tiles} tiles on {self.blocks} blocks{last})"


def deferred(
    grid: Grid, resident: int, depth: int, decomposition: Decomposition, splits: int | None
) -> Deferred:
    """`depth` is K. Groups along K are never split."""
    streams, most, fewest = decomposition == "stream_k", splits or grid.k_steps, 1
    if decomposition == "heuristic" and not splits:
        most, fewest = depth // _SHORTEST_PART, cdiv(depth, max(1, depth - _WORTH_SAVING))
    most, room = min(most, grid.k_steps), min(PARTIAL_BYTES // grid.partial_bytes, _MAX_UNITS)
    units = min(resident, grid.tiles * most, (room + 1) // 2 if streams else room)
    if (
        decomposition == "data_parallel"
        or min(most, units) < max(2, fewest)
        or not _fits_int32(grid, units, units)
    ):
        return Deferred(grid, resident)
    return Deferred(grid, resident, 0, units, most, fewest, streams)


def split_k(grid: Grid, resident: int, tiles: int, splits: int) -> Partition:
    """Cut the last `tiles` tiles in `splits` parts each, as far as K and the workspace allow."""
    room = min(PARTIAL_BYTES // grid.partial_bytes, _MAX_UNITS)
    splits = min(splits, grid.k_steps, room)
    tiles = min(tiles, room // splits, grid.most_split_tiles)
    while splits > 1 and not _fits_int32(grid, tiles, tiles * splits):
        tiles, splits = (tiles // 2, splits) if tiles > 1 else (1, splits // 2)
    return (
        Partition(grid, resident, tiles, tiles * splits)
        if tiles and splits > 1
        else Partition(grid, resident)
    )


def stream_k(grid: Grid, resident: int, tiles: int) -> Partition:
    """Share the K steps of the last `tiles` tiles evenly among the resident blocks."""
    units = min(resident, tiles * grid.k_steps, (PARTIAL_BYTES // grid.partial_bytes + 1) // 2)
    if not 0 < tiles <= grid.most_split_tiles or units == tiles or not _fits_int32(grid, tiles, units):
        return Partition(grid, resident)
    return Partition(grid, resident, tiles, units)


def _fits_int32(grid: Grid, tiles: int, units: int) -> bool:
    return tiles * grid.k_steps * (units + 1) < 2**31


def candidates(
    grid: Grid, resident: int, decomposition: Decomposition, splits: int | None
) -> Iterator[Partition]:
    """The partitions worth pricing. Splitting pays only in the last wave, which would leave SMs idle."""
    last_wave = grid.tiles % resident
    if splits:
        yield split_k(grid, resident, grid.tiles, splits)
        return
    if decomposition in ("heuristic", "data_parallel"):
        yield Partition(grid, resident)
    if decomposition in ("heuristic", "split_k"):
        most = min(resident // last_wave, grid.k_steps) if last_wave else 1
        for count in sorted({most, most * 3 // 4, most // 2, most // 4, min(most, 2)} - {0, 1}):
            yield split_k(grid, resident, last_wave, count)
        if decomposition == "split_k" and most < 2:
            yield split_k(grid, resident, last_wave or grid.tiles, 2)
    if decomposition in ("heuristic", "stream_k"):
        yield stream_k(grid, resident, last_wave)
        if last_wave and grid.tiles > resident:  # with a full wave more, no tile has over two parts
            yield stream_k(grid, resident, last_wave + resident)
