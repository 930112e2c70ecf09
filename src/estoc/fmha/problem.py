"""An attention problem without its data: all that choosing and launching a kernel depends on."""

from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor

from estoc.fmha.request import Operands, Settings

MAX_LENGTH = 1 << 28  # sums of a few positions must fit in int32

# Where each tensor lies among those handed to a launch. The commonest come first.
Slot: Any = IntEnum(  # type: ignore[misc]
    "Slot",
    "q k v out lse counters partials bias sinks q_starts k_starts k_lengths page_table seed lse_rest "
    "query_extents q_thirds k_thirds v_thirds key_extents grad grad_lse delta dq dk dv dbias dq_sums "
    "absorbed",
    start=0,
)


@dataclass(frozen=True)
class Array:
    slot: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis that is broadcast or of size one; the last is then 1
    aligned: bool  # the first element, to 16 bytes

    @staticmethod
    def of(slot: int, tensor: Tensor) -> "Array":
        strides = [
            stride if size > 1 else 0 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
        ]
        if tensor.dim() and tensor.shape[-1] == 1:
            strides[-1] = 1
        dtype = torch.uint8 if tensor.dtype == torch.bool else tensor.dtype
        return Array(slot, dtype, tuple(tensor.shape), tuple(strides), tensor.data_ptr() % 16 == 0)

    @staticmethod
    def like_scores(slot: int, tensor: Tensor, shape: tuple[int, ...]) -> "Array":
        """A bias or its gradient, as [batch, row, head, key]."""
        return Array.of(slot, tensor.expand(shape).transpose(1, 2))

    def with_rows(self, rows: int) -> "Array":
        """Only to choose and build kernels with: the other strides stay, so entries may overlap."""
        grows = rows > 1 and (self.strides[1] or self.shape[1] == 1)
        stride = (self.strides[1] or self.shape[3]) if grows else 0
        shape, strides = (self.shape[0], rows, *self.shape[2:]), (self.strides[0], stride, *self.strides[2:])
        return replace(self, shape=shape, strides=strides)

    @property
    def span(self) -> int:
        """Elements from the first to the last."""
        return 1 + sum((size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def vector(self) -> int:
        return 16 // self.dtype.itemsize

    @property
    def vectorised(self) -> bool:
        """Whether each line is contiguous and starts on a 16-byte boundary."""
        whole = all(stride % self.vector == 0 for stride in self.strides[:-1])
        return whole and self.aligned and self.strides[-1] == 1

    @property
    def broadcast(self) -> bool:
        return any(size > 1 and not stride for size, stride in zip(self.shape, self.strides, strict=True))

    @property
    def mappable(self) -> bool:
        """Whether the copy engine (TMA) can read it."""
        return self.vectorised and (self.strides[1] > 0 or self.shape[1] == 1)


@dataclass(frozen=True)
class Problem:
    """Arrays of four axes are [batch, row, head, dim]."""

    settings: Settings
    sequences: int
    keys: int  # positions that a sequence's keys can lie at
    q: Array
    k: Array
    v: Array
    bias: Array | None
    sinks: Array | None
    q_starts: Array | None
    k_starts: Array | None
    k_lengths: Array | None
    page_table: Array | None
    seed: Array | None

    @staticmethod
    def of(operands: Operands, settings: Settings) -> "Problem":
        arrays: dict[str, Any] = {
            name: None if tensor is None else Array.of(Slot[name], tensor)
            for name, tensor in operands._asdict().items()
        }
        if operands.bias is not None:
            arrays["bias"] = Array.like_scores(Slot.bias, operands.bias, operands.score_shape)
        return Problem(settings, operands.sequences, operands.keys, **arrays)

    def with_queries(self, count: int) -> "Problem":
        """The same with `count` queries in each sequence."""
        rows = count * (self.sequences if self.q_starts else 1)
        return replace(self, q=self.q.with_rows(rows), bias=self.bias and self.bias.with_rows(rows))

    def with_lengths(self, count: int) -> "Problem":
        """Only to choose tiles with: `count` queries and keys in each sequence."""
        keys = count * (self.sequences if self.keys_in_one_row else 1)
        return replace(self, q=self.with_queries(count).q, keys=keys)

    @property
    def keys_in_one_row(self) -> bool:
        return bool(self.k_starts and not self.page_table)

    @property
    def queries(self) -> int:
        return self.q.shape[1]

    @property
    def heads(self) -> int:
        return self.q.shape[2]

    @property
    def group(self) -> int:
        return self.heads // self.k.shape[2]

    @property
    def packed_keys(self) -> bool:
        return bool(self.k_starts and not self.k_lengths)

    @property
    def shared_keys(self) -> bool:
        """Whether two sequences may use the same row of k."""
        return bool(self.page_table or (self.k_starts and self.k_lengths))

    @property
    def typical_lengths(self) -> tuple[int, int]:
        """A guess at one sequence's queries and keys, since the true lengths may be on the device."""
        queries = -(-self.queries // self.sequences) if self.q_starts else self.queries
        return queries, -(-self.keys // self.sequences) if self.keys_in_one_row else self.keys

    @property
    def reach(self) -> tuple[int, int]:
        return self.settings.reach(self.queries + self.keys)

    @property
    def additive(self) -> bool:
        return self.bias is not None and self.bias.dtype != torch.uint8

    @property
    def has_extras(self) -> bool:
        """Whether scores need more than a scale and the band, which takes registers."""
        return bool(self.bias or self.settings.softcap or self.settings.dropout)

    @property
    def floats(self) -> tuple[float, ...]:
        """The launch's floats: see `scores.Scoring`."""
        settings = self.settings
        scale = settings.score_scale(self.q.shape[3])
        return scale, float(settings.softcap or 0), float(settings.dropout), settings.kept_scale

    def __str__(self) -> str:
        sizes = "/".join(map(str, dict.fromkeys((self.q.shape[3], self.v.shape[3]))))
        parts = [
            f"{str(self.q.dtype).removeprefix('torch.')} attention of {self.sequences} sequence(s)",
            f"{self.queries} queries on {self.keys} keys",
            f"{self.heads} heads on {self.k.shape[2]} of size {sizes}",
        ]
        parts += [name for name in ("causal", "window", "softcap", "dropout") if getattr(self.settings, name)]
        parts += ["bias" if self.additive else "mask"] if self.bias else []
        return ", ".join(parts + [name for name in Operands._fields[4:9] if getattr(self, name)])
