"""Add up split-K parts through distributed shared memory, which is a microsecond quicker than the fix-up.

The teams that sum one tile form a cluster, and have no other work. When all have finished, their rings are
idle. Each block then sends every strip of columns into the ring of the part that answers for that strip.
"""

from typing import Any, NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import compat, ptx, remote, tiles
from estoc.device import team as teams
from estoc.gemm import epilogue as epilogues
from estoc.gemm import scheduler, strided
from estoc.gemm.config import Config
from estoc.gemm.hopper import geometry
from estoc.gemm.hopper.ring import Feed, Mainloop, Ring
from estoc.gemm.partition import Partition
from estoc.gemm.problem import Problem


class Gather(NamedTuple):
    slots: Any  # strips that the ring can hold for each consumer; zero if this kernel never gathers
    cols: Any  # of a strip
    in_a: Any  # whether they go to the first feed of a, or else to that of b


class Inbox(NamedTuple):
    barriers: Any  # all parts have finished; their strips have arrived
    address: Any
    ring_address: Any


COST = 0.6  # as a share of the fix-up's


def _suits(config: Config) -> bool:
    """Strips leave by thread stores, which for larger tiles take all that is gained."""
    return config.schedule == "cooperative" and config.tile[0] * config.tile[1] <= 128 * 96


def parts_of(config: Config, problem: Problem, partition: Partition, per_sm: int) -> int:
    """How many teams add up each tile within one cluster: all of its parts, or else one."""
    if partition.whole_tiles or not (partition.split_tiles and partition.aligned) or not _suits(config):
        return 1
    parts, places = partition.units // partition.split_tiles, partition.resident * config.blocks
    size = parts * config.blocks
    # A cluster lies within one GPC, so those above a pair cannot use every place.
    usable = places * (1 if size == 2 else 0.85 if size <= 4 else 0.73)
    fits = size <= teams.LARGEST and partition.blocks * config.blocks <= usable
    # A cluster's light blocks may be put on one SM, although there are idle ones.
    crowds = per_sm == 1 and geometry.is_light(config, problem)
    pays = parts > 2 or config.tile[0] * config.tile[1] <= 64 * 64
    return parts if fits and pays and not crowds else 1


def argument(config: Config, problem: Problem, a: Feed, b: Feed) -> Gather:
    wanted = max(8, triton.next_power_of_2(config.tile[1]) // 8, epilogues.least_cols(problem))
    width = min(wanted, geometry.chunk_cols(config, problem))
    size = 4 * geometry.rows(config) * width
    sharers = geometry.sharers(config)
    # Triton 3.8 can view a ring as strips only if it is a whole number of them.
    rings = (config.stages * sharers * _tile_bytes(a), config.stages * _tile_bytes(b))
    in_a, in_b = (0 if ring % size else ring // size // sharers for ring in rings)
    return Gather(max(in_a, in_b) if _suits(config) else 0, width, in_a >= in_b)


def _tile_bytes(feed: Feed) -> int:
    tensor = feed.matrix.tma
    return feed.repeats * tensor.block[-2] * tensor.block[-1] * tensor.dtype.itemsize


def has_room(gather: Gather, cols: int, parts: int) -> bool:
    return triton.cdiv(cols // gather.cols, parts) * parts <= gather.slots


@gluon.jit
def allocate(gather: Gather, mainloop: Mainloop, addresses: gl.tuple) -> Inbox:
    barriers = gl.allocate_shared_memory(gl.int64, [2, 1], mbarrier.MBarrierLayout())
    inbox = Inbox(barriers, compat.shared_address(barriers), addresses[0 if gather.in_a else 1][0])
    parts = mainloop.team.parts
    if (parts > 1) & ptx.is_leader():
        own = (mainloop.cols // gather.cols - teams.part(mainloop.team) + parts - 1) // parts
        ptx.init_barrier(inbox.address, (parts << teams.bits(mainloop.team)) * mainloop.sharers)
        ptx.init_barrier(inbox.address + 8, 1)
        ptx.expect(inbox.address + 8, own * parts * (4 * mainloop.sharers * mainloop.rows * gather.cols))
    return inbox


@gluon.jit
def finish(
    gather: Gather,
    mainloop: Mainloop,
    ring: Ring,
    inbox: Inbox,
    epilogue: epilogues.Epilogue,
    work: scheduler.Work,
    chunks: gl.tuple,
    role: gl.constexpr,
    fast_axis: gl.constexpr,
) -> None:
    parts, part, bits = mainloop.team.parts, teams.part(mainloop.team), teams.bits(mainloop.team)
    shape: gl.constexpr = [mainloop.rows, gather.cols]
    size: gl.constexpr = 4 * mainloop.rows * gather.cols
    ptx.arrive_in_team(inbox.address, 0, parts << bits, 1)
    mbarrier.wait(inbox.barriers.index(0), 0)

    # Strips are dealt to the parts in turn. A part keeps each of its own as one slot for every sender.
    owner, slot = 0, role * gather.slots + part
    for chunk in gl.static_range(len(chunks)):
        strips = tiles.column_chunks(chunks[chunk], gather.cols, tiles.wgmma_sums(gather.cols))
        for index in gl.static_range(len(strips)):
            rank = ptx.cluster_rank() + ((owner - part) << bits)
            remote.send(strips[index], inbox.ring_address, slot * size, inbox.address + 8, rank)
            last = owner == parts - 1
            owner, slot = gl.where(last, 0, owner + 1), gl.where(last, slot + parts, slot)

    dtype: gl.constexpr = chunks[0].dtype
    idle = ring.a[0] if gather.in_a else ring.b[0]
    count: gl.constexpr = compat.size_in_bytes(idle.shape, idle.dtype) // size
    slots = compat.reinterpret(idle, dtype, [count, mainloop.rows, gather.cols], tiles.swizzled(shape, dtype))
    layout: gl.constexpr = tiles.coalesced(shape, fast_axis, 4 if fast_axis else 2, 4)
    rows, cols = tiles.indices(mainloop.rows, gather.cols, layout)
    mbarrier.wait(inbox.barriers.index(1), 0)
    for strip in range(part, mainloop.cols // gather.cols, parts):
        first = role * gather.slots + strip - part
        total = slots.index(first).load(layout)
        for sender in range(1, parts):
            total += slots.index(first + sender).load(layout)
        epilogues.store(
            epilogue, strided.Block(work.batch, work.row, work.col + strip * gather.cols, rows, cols), total
        )
