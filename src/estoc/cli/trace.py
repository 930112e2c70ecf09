"""What the scheduler really hands out, found by running it in the simulator with no mainloop."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from estoc.arch import Target
from estoc.errors import UnsupportedError
from estoc.gemm import scheduler
from estoc.gemm.partition import Partition, cdiv
from estoc.runtime.launch import Int, Launch, Pointer
from estoc.sim import Simulator

_MOST_TILES = 20_000


class Piece(NamedTuple):
    tile: int
    outer: int
    inner: int
    row: int
    col: int
    k_begin: int
    k_end: int


@triton.jit
def _record(schedule: scheduler.Schedule, table: tl.tensor, room: tl.tensor) -> None:
    for index in range(scheduler.count(schedule, tl.program_id(0))):
        work = scheduler.work(schedule, tl.program_id(0), index)
        fields = (work.tile, work.batch[0], work.batch[1], work.row, work.col, work.k_begin, work.k_end)
        for field in tl.static_range(len(fields)):
            tl.store(table + (tl.program_id(0) * room + index) * len(fields) + field, fields[field])


def assignments(partition: Partition) -> list[list[Piece]]:
    """Each block's pieces of work, in the order it takes them."""
    if partition.grid.tiles > _MOST_TILES:
        raise UnsupportedError(f"{partition.grid.tiles} tiles are too many to draw", f"{_MOST_TILES} tiles")
    room = (
        cdiv(partition.whole_tiles, partition.blocks) + cdiv(partition.split_tiles, partition.units or 1) + 1
    )
    table = torch.full((partition.blocks, room, len(Piece._fields)), -1, dtype=torch.int32, device="cpu")
    args = (scheduler.argument(partition), Pointer(0, torch.int32), Int(room))
    Simulator(Target(80)).prepare(Launch(_record, args, Target(80), partition.blocks))([table], ())
    return [[Piece(*row) for row in block if row[0] >= 0] for block in table.tolist()]
