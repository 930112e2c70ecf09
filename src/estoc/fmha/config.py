"""The choices that make one attention kernel out of many, and what its launches share."""

from dataclasses import dataclass
from typing import NamedTuple

import torch

from estoc.fmha import softmax
from estoc.fmha.problem import Array, Slot
from estoc.runtime.launch import Pointer

SAVED = softmax.Saved(Pointer(Slot.lse, torch.float32, aligned=False), Pointer(Slot.delta, torch.float32))


@dataclass(frozen=True)
class Config:
    backend: str
    tile_m: int  # rows of queries
    tile_n: int  # keys
    k_width: int  # columns of q and k in a tile
    v_width: int
    stages: int
    shared_bytes: int  # an upper estimate
    share: float = 0.5  # of the tensor cores' peak that its inner loop reaches
    warps: int = 4
    resident: int = 1  # blocks on one SM
    parts: int = 1  # into which the result's columns are cut; each computes the scores anew
    pack: int = 1  # query heads that share a tile
    chunk: int = 0  # portable: columns read at a time, if a head is too wide to hold
    ahead: int = 0  # portable: keys that a block prefetches
    piece: int = 0  # portable: columns in each piece of a tile, for the multistage kernels; 0 for the plain
    held: int = 0  # multistage: how many of the tiles that stay are kept in registers
    staged_bias: bool = False  # Hopper: it comes by TMA
    out_width: int = 0  # Hopper: columns that leave by TMA at a time; 0 if threads store them
    q_stages: int = 1
    q_held: int = 0  # Hopper: pieces of q that stay in registers
    pieces: int = 1  # Hopper: 3 if float32 is cut into bfloat16 thirds beforehand
    registers: int = 232  # Hopper forward: of a consumer's threads
    exchanges: int = 2  # Hopper backward: buffers for score gradients
    lag: int = 0  # Hopper backward: steps by which dq trails

    def __str__(self) -> str:
        text = f"{self.backend}, {self.tile_m} queries x {self.tile_n} keys, {self.stages} stages"
        text += f", {self.pack} heads to a tile" if self.pack > 1 else ""
        text += ", in bfloat16 thirds" if self.pieces > 1 else ""
        return text + (f", columns in {self.parts} parts" if self.parts > 1 else "")


class BackwardArrays(NamedTuple):
    out: Array
    grad: Array
    grad_lse: bool
    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None


def padded(size: int, least: int) -> int:
    return max(least, 1 << (size - 1).bit_length())
