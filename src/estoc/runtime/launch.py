"""One kernel launch, described without any tensor, so that a GPU or the simulator can run it.

Arguments are nested tuples, named or plain. Their leaves are the four classes below, which reach the
kernel as run-time values; any other leaf is a compile-time constant: a number, bool, dtype or jit function
(Triton 3.6 trips over strings and None inside tuples). A `slot` indexes the tensors, or the
floats, that are handed over on each call.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import torch

from estoc.arch import Target
from estoc.errors import UnsupportedError


def _check_size(size: int, most: int, what: str) -> None:
    """The last defence. The builders refuse the common causes, in the caller's own terms."""
    if size > most:
        raise UnsupportedError(f"the call needs {size} {what}, but at most {most} fit", "the same in pieces")


@dataclass(frozen=True)
class Pointer:
    slot: int
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


@dataclass(frozen=True)
class Int:
    value: int
    multiple: int = 1  # a promise to the compiler, which then vectorises
    bits: int = 32

    def __post_init__(self) -> None:
        _check_size(self.value, (1 << self.bits - 1) - 1, "tiles, rows or elements in one index")
        if self.value % self.multiple or self.value < -(1 << self.bits - 1):
            raise OverflowError(f"{self.value} is not an int{self.bits} multiple of {self.multiple}")


@dataclass(frozen=True)
class Float:
    slot: int


@dataclass(frozen=True)
class TensorMap:
    """A tensor as the copy engine (TMA) sees it. The kernel receives it as a `Tma`."""

    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in elements; the last is 1
    block: tuple[int, ...]  # what one block of a cluster holds
    spread: tuple[tuple[int, ...], ...] = ()  # Gluon's cga_layout: how far each bit of its rank moves it
    parts: int = 1  # a team fetches a block in this many equal runs of lines
    # In shared memory. Padded FP4 has a gap of 8 bytes after every 16 codes, and `block` leaves out the gaps.
    form: Literal["swizzled", "plain", "padded_fp4"] = "swizzled"
    lines: int = 0  # if not zero, a load takes only the block's first so many
    tf32: bool = False  # round float32 to nearest on the way in; the tensor cores would truncate it
    woven: bool = False  # a block's lines run over all of the first three axes, the last two of them whole

    def __post_init__(self) -> None:
        _check_size(max(self.shape), 2**31 - 1, "elements along one axis of a TMA map")
        _check_size(max(self.strides) * self.dtype.itemsize, 2**40 - 16, "bytes in one stride of a TMA map")

    @property
    def cluster_block(self) -> tuple[int, ...]:
        """What the whole cluster moves at once, which is the shape that Gluon sees."""
        return tuple(n << sum(bool(bit[axis]) for bit in self.spread) for axis, n in enumerate(self.block))

    @property
    def swizzle_bytes(self) -> int:
        """The widest swizzle that a block's rows allow. Wider blocks move as several boxes of this width."""
        if self.form != "swizzled":
            return 0 if self.form == "plain" else 128
        return min(128, self.block[-1] * self.dtype.itemsize)


class Tma(NamedTuple):
    descriptor: Any
    symbol: Any  # the descriptor's place among the PTX parameters, for the instructions that Gluon lacks


@dataclass(frozen=True)
class Launch:
    kernel: Any  # a @triton.jit or @gluon.jit function
    args: tuple[Any, ...]
    target: Target
    blocks: int
    warps: int = 4  # of the default partition, in a warp-specialised kernel
    stages: int = 1  # Triton's own software pipeline
    registers: int | None = None  # per thread, at entry
    dependent: bool = False  # may start before the previous kernel ends, so it must wait for that itself
    cluster: int = 1  # with more, each of the `blocks` programs is a cluster of this many
    team: int = 1  # the same, but Gluon does not know, so one binary serves every size
    older_assembler: bool = False  # ptxas 12, where Triton would take 13

    def __post_init__(self) -> None:
        _check_size(self.blocks * self.cluster * self.team, 2**31 - 1, "blocks in one launch")


def leaves(tree: Any, path: tuple[int, ...] = ()) -> Iterator[tuple[tuple[int, ...], Any]]:
    """Every leaf with its path, in the order of the kernel's parameters."""
    if isinstance(tree, tuple):
        for index, child in enumerate(tree):
            yield from leaves(child, (*path, index))
    else:
        yield path, tree


def slot_count(launches: Sequence[Launch], kinds: Any = Pointer | TensorMap) -> int:
    """How many tensors, or with `Float` how many floats, their slots index."""
    arguments = (leaf for launch in launches for _, leaf in leaves(launch.args))
    return 1 + max((leaf.slot for leaf in arguments if isinstance(leaf, kinds)), default=-1)


def map_leaves(change: Callable[[Any], Any], tree: Any) -> Any:
    """The same nest of tuples with `change` applied to each leaf, in order."""
    if not isinstance(tree, tuple):
        return change(tree)
    children = [map_leaves(change, child) for child in tree]
    return type(tree)(*children) if hasattr(tree, "_fields") else tuple(children)
