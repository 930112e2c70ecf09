"""The parts that every bias class is made of: a band, a layout of sequences, and pages.

A class states its parts. `materialize`, `to` and the arguments for estoc's attention follow from them.
"""

import copy
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.ops.attention_checks import require_tensor
from estoc.xformers.ops.fmha.seqinfo import Device, _SeqLenInfo, integer, moved


class AttentionBias:
    """A mask that is described instead of stored. By itself it says which band of keys a query sees."""

    _causal: ClassVar[bool] = False
    _align: ClassVar[str] = "bottom_right"

    def __post_init__(self) -> None:
        self._window()  # refuses a bad size

    def _window(self) -> tuple[int, int] | None:
        return None

    def _lower(self, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        """Add this mask to the `arguments` of estoc's attention. Returns k and v as it must see them."""
        arguments["causal"], arguments["align"] = self._causal, self._align
        arguments["window"] = self._window()
        return k, v

    def _band(self, queries: int, keys: int, device: Device) -> Tensor:
        """Which keys each query of one sequence sees."""
        shift = keys - queries if self._align == "bottom_right" else 0
        ahead = torch.arange(keys, device=device) - torch.arange(queries, device=device)[:, None] - shift
        left, right = self._window() or (math.inf, math.inf)
        return (ahead >= -left) & (ahead <= (0 if self._causal else right))

    def _visible(self, queries: int, keys: int, device: Device) -> Tensor:
        return self._band(queries, keys, device)

    def materialize(
        self, shape: Sequence[int], dtype: torch.dtype = torch.float32, device: Device = "cpu"
    ) -> Tensor:
        """The tensor that this mask adds to scores of `shape`: 0 where a key is visible, else -inf."""
        if len(shape) < 2:
            raise ArgumentError(f"shape must be [..., queries, keys], not {list(shape)}")
        visible = self._visible(shape[-2], shape[-1], device)
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -math.inf)
        mask = mask.expand(*shape[:-1], visible.shape[1])
        return mask if isinstance(self, Sequences) else mask.contiguous()

    def to(self, device: Device) -> Self:
        """The same mask, with its tensors on `device`."""
        result = copy.copy(self)
        done: dict[int, Any] = {}  # queries and keys may share one description, and then still do
        for name, value in vars(self).items():
            if isinstance(value, Tensor | _SeqLenInfo):
                if id(value) not in done:
                    done[id(value)] = moved(value, device) if isinstance(value, Tensor) else value.to(device)
                setattr(result, name, done[id(value)])
        return result


class LastKeys(AttentionBias):
    """A causal band of `_window_size` keys."""

    _causal = True
    _window_size: int

    def _window(self) -> tuple[int, int]:
        return integer("window_size", self._window_size, 1) - 1, 0


class NearKeys(AttentionBias):
    """A band that reaches to both sides."""

    window_left: int
    window_right: int

    def _window(self) -> tuple[int, int]:
        return integer("window_left", self.window_left), integer("window_right", self.window_right)


@dataclass(eq=False)
class Sequences(AttentionBias):
    """Packed queries, each sequence of which sees its own keys only."""

    q_seqinfo: _SeqLenInfo
    k_seqinfo: Any

    def __post_init__(self) -> None:
        super().__post_init__()
        queries, keys = len(self.q_seqinfo.seqstart_py) - 1, sum(1 for _ in self._key_spans())
        if queries != keys:
            raise ArgumentError(f"k_seqinfo has {keys} sequences, but q_seqinfo has {queries}")

    def _key_spans(self) -> Iterable[tuple[int, int]]:
        return self.k_seqinfo.intervals()

    def _lengths(self) -> Iterator[tuple[int, int]]:
        """Each sequence's numbers of queries and keys."""
        for (top, bottom), (first, end) in zip(self.q_seqinfo.intervals(), self._key_spans(), strict=True):
            yield bottom - top, end - first

    def _lower(self, q: Tensor, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        arguments["q_starts"] = starts = self.q_seqinfo.seqstart
        batch, rows, _, _ = q.shape
        if batch != 1:
            raise ArgumentError(f"with {type(self).__name__}, query must have batch size 1, not {batch}")
        if rows < (total := self.q_seqinfo.seqstart_py[-1]):
            raise ArgumentError(f"attn_bias describes {total} queries, but query has {rows}")
        if not starts.device == self.k_seqinfo.seqstart.device == q.device:
            raise ArgumentError(f"attn_bias is not on {q.device} like query; use attn_bias.to(query.device)")
        super()._lower(q, k, v, arguments)
        return self._lower_keys(k, v, arguments)

    def _lower_keys(self, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        if k.shape[1] < (total := self.k_seqinfo.seqstart_py[-1]):
            raise ArgumentError(f"attn_bias describes {total} keys, but key has {k.shape[1]}")
        arguments["k_starts"] = self.k_seqinfo.seqstart
        arguments["k_lengths"] = getattr(self.k_seqinfo, "seqlen", None)
        return k, v

    def _columns(self, keys: int) -> tuple[int, list[Tensor]]:
        """The mask's width, and the columns of each sequence's keys."""
        if keys != (total := self.k_seqinfo.seqstart_py[-1]):
            raise ArgumentError(f"shape has {keys} keys, but the mask has {total}")
        return keys, [torch.arange(*span, device="cpu") for span in self._key_spans()]

    def _visible(self, queries: int, keys: int, device: Device) -> Tensor:
        if queries != (total := self.q_seqinfo.seqstart_py[-1]):
            raise ArgumentError(f"shape has {queries} queries, but the mask has {total}")
        width, columns = self._columns(keys)
        visible = torch.zeros(queries, width, dtype=torch.bool, device=device)
        for (top, bottom), own in zip(self.q_seqinfo.intervals(), columns, strict=True):
            # Added, as a page may appear twice.
            visible[top:bottom].index_add_(1, own.to(device), self._band(bottom - top, len(own), device))
        return visible


def in_blocks(k: Tensor, v: Tensor, count: int, rows: int) -> tuple[Tensor, Tensor]:
    """From [1, count * rows, heads, size] to [count, rows, heads, size]."""
    _, _, heads, size = k.shape
    return k.view(count, rows, heads, size), v.view(count, rows, heads, v.shape[3])


def page_room(block_tables: Tensor, page_size: int) -> int:
    """How many keys one row of the table holds."""
    require_tensor("block_tables", block_tables)
    if block_tables.dim() != 2 or block_tables.dtype not in (torch.int32, torch.int64):
        given = f"{block_tables.dtype} of shape {list(block_tables.shape)}"
        raise ArgumentError(f"block_tables must be int32 or int64, [sequences, pages], not {given}")
    return block_tables.shape[1] * integer("page_size", page_size, 1)


@dataclass(eq=False)
class Pages(Sequences):
    """Keys in pages: position j of sequence b is in page `block_tables[b, j // page_size]`."""

    block_tables: Tensor
    page_size: int

    def __post_init__(self) -> None:
        super().__post_init__()
        room, spans = page_room(self.block_tables, self.page_size), list(self._key_spans())
        if len(self.block_tables) != len(spans):
            raise ArgumentError(f"block_tables has {len(self.block_tables)} rows for {len(spans)} sequences")
        for first, end in spans:
            if not 0 <= first <= end <= room:
                raise ArgumentError(f"keys {first} to {end} lie outside block_tables, whose rows hold {room}")

    def _lower_keys(self, k: Tensor, v: Tensor, arguments: dict[str, Any]) -> tuple[Tensor, Tensor]:
        pages, rest = divmod(k.shape[1], self.page_size)
        if rest:
            raise ArgumentError(f"key has {k.shape[1]} rows, which page_size {self.page_size} must divide")
        if self.block_tables.device != k.device:
            raise ArgumentError(f"block_tables is on {self.block_tables.device}, but key is on {k.device}")
        arguments["page_table"], arguments["k_lengths"] = self.block_tables, self.k_seqinfo.seqlen
        return in_blocks(k, v, pages, self.page_size)

    def _columns(self, keys: int) -> tuple[int, list[Tensor]]:
        """Given the size of the whole table, as xFormers asks, the mask ends with the highest page."""
        table, size = self.block_tables.cpu().long(), self.page_size
        if keys == table.numel() * size and keys:
            keys = (int(table.max()) + 1) * size
        positions = (torch.arange(*span, device="cpu") for span in self._key_spans())
        columns = [row[own // size] * size + own % size for row, own in zip(table, positions, strict=True)]
        if any(((own < 0) | (own >= keys)).any() for own in columns):
            raise ArgumentError(f"block_tables names a page outside the {keys} keys of shape")
        return keys, columns
