"""Blocks that share the loads of neighbouring tiles by multicast, which spares the L2.

A team is a cluster whose shape is a run-time argument. Ranks run down its first column, then the next.
Several teams may share a cluster, in order of rank, to sum one part of K each.
A stage of its channel is free once the consumers of every block have released it.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from estoc.device import channel as channels
from estoc.device import compat, ptx
from estoc.runtime.launch import Int

LARGEST = 8
_ARRIVALS = gl.constexpr(LARGEST)  # for each consumer; a smaller team arrives several times


class Team(NamedTuple):
    down_bits: Any  # log2 of its height
    across_bits: Any
    first_row: Any  # a mask of the blocks in it, or zero if there is only one
    first_column: Any
    parts: Any  # teams in the cluster


class Turn(NamedTuple):
    """A block's share in fetching a tile that its whole row, or column, needs."""

    part: Any
    part_bits: Any  # log2 of the number of parts
    receivers: Any  # a mask of blocks, or zero for this one alone


class Channel(NamedTuple):
    barriers: channels.Channel
    full: Any  # their addresses
    empty: Any


def argument(down: int, across: int, parts: int = 1) -> Team:
    first_row = sum(1 << column * down for column in range(across)) if across > 1 else 0
    first_column = (1 << down) - 1 if down > 1 else 0
    return Team(*map(Int, (down.bit_length() - 1, across.bit_length() - 1, first_row, first_column, parts)))


@gluon.jit
def allocate(stages: gl.constexpr, consumers: gl.constexpr) -> Channel:
    """Gluon would make the warps meet after each barrier's initialisation, which delays the first load."""
    full = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    empty = gl.allocate_shared_memory(gl.int64, [stages, 1], mbarrier.MBarrierLayout())
    channel = Channel(
        channels.Channel(full, empty), compat.shared_address(full), compat.shared_address(empty)
    )
    if ptx.is_leader():
        for stage in gl.static_range(stages):
            ptx.init_barrier(channel.full + 8 * stage, 1)
            ptx.init_barrier(channel.empty + 8 * stage, consumers * _ARRIVALS)
    return channel


@gluon.jit
def keep(channel: Channel) -> None:
    """Call this last. Triton cannot see uses by address, and would give the barriers' room to others."""
    channel.barriers.empty._keep_alive()
    channel.barriers.full._keep_alive()


@gluon.jit
def bits(team: Team) -> gl.tensor:
    """log2 of its size."""
    return team.down_bits + team.across_bits


@gluon.jit
def part(team: Team) -> gl.tensor:
    return ptx.cluster_rank() >> bits(team)


@gluon.jit
def number(team: Team) -> gl.tensor:
    """Among all teams of the launch."""
    return ptx.cluster_index() * team.parts + part(team)


@gluon.jit
def _first(team: Team) -> gl.tensor:
    return part(team) << bits(team)


@gluon.jit
def join(team: Team) -> None:
    if (bits(team) > 0) | (team.parts > 1):
        ptx.join_team()


@gluon.jit
def place(team: Team) -> gl.tuple:
    rank = ptx.cluster_rank() - _first(team)
    across = rank >> team.down_bits
    return rank - (across << team.down_bits), across


@gluon.jit
def turns(team: Team) -> gl.tuple:
    """For what this block's row shares, and for what its column shares."""
    down, across = place(team)
    along_row = Turn(across, team.across_bits, team.first_row << (_first(team) + down))
    return along_row, Turn(
        down, team.down_bits, team.first_column << (_first(team) + (across << team.down_bits))
    )


@gluon.jit
def _wait_until_free(channel: Channel, step: gl.tensor) -> None:
    empty = channel.empty + 8 * channels.stage(channel.barriers, step)
    ptx.wait(empty, channels.phase(channel.barriers, step) ^ 1)


@gluon.jit
def acquire(channel: Channel, step: gl.tensor, size: gl.tensor) -> gl.tensor:
    """Leader: wait until the stage is free everywhere, and return the barrier that `size` bytes complete."""
    _wait_until_free(channel, step)
    full = channel.full + 8 * channels.stage(channel.barriers, step)
    ptx.expect(full, size)
    return full


@gluon.jit
def release(team: Team, channel: Channel, step: gl.tensor, pred: gl.tensor = True) -> None:
    """Consumer: hand the stage back to every producer. Every MMA that reads it must have finished."""
    empty = channel.empty + 8 * channels.stage(channel.barriers, step)
    ptx.arrive_in_team(empty, _first(team), gl.where(pred, 1 << bits(team), 0), _ARRIVALS >> bits(team))


@gluon.jit
def leave(team: Team, channel: Channel, steps: gl.tensor) -> None:
    """Leader: keep the block, and so its barriers, alive until the others have arrived for the last time."""
    if bits(team) > 0:
        for step in range(steps, steps + channel.barriers.full.shape[0]):
            _wait_until_free(channel, step)
