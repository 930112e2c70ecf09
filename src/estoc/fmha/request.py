"""What a caller asks of attention: the tensors, and everything else."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Operands(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None  # added to the scores, or if boolean, True where a key is visible
    sinks: Tensor | None = None
    q_starts: Tensor | None = None
    k_starts: Tensor | None = None
    k_lengths: Tensor | None = None
    page_table: Tensor | None = None
    seed: Tensor | None = None

    @property
    def sequences(self) -> int:
        return self.q.shape[0] if self.q_starts is None else self.q_starts.shape[0] - 1

    @property
    def keys(self) -> int:
        """How many positions a sequence's keys can lie at."""
        return self.k.shape[1] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def score_shape(self) -> tuple[int, int, int, int]:
        return self.q.shape[0], self.q.shape[2], self.q.shape[1], self.keys

    @property
    def additive(self) -> bool:
        return self.bias is not None and self.bias.dtype != torch.bool

    def rows_first(self, heads_first: bool) -> "Operands":
        """With q, k and v as [batch, row, head, dim], which all code below `ops` expects."""
        if not heads_first:
            return self
        return self._replace(q=self.q.transpose(1, 2), k=self.k.transpose(1, 2), v=self.v.transpose(1, 2))


class Settings(NamedTuple):
    causal: bool = False
    window: tuple[int | None, int | None] | None = None
    align: str = "bottom_right"
    scale: float | None = None
    softcap: float | None = None
    dropout: float = 0.0
    out_dtype: torch.dtype | None = None
    backend: str | None = None
    splits: int | None = None
    heads_first: bool = False  # tensors are [batch, head, row, dim]

    def reach(self, unbounded: int) -> tuple[int, int]:
        """How far a query sees to the left and right of its own position."""
        left, right = (
            unbounded if side is None else min(side, unbounded) for side in self.window or (None, None)
        )
        return left, 0 if self.causal else right

    def score_scale(self, head_size: int) -> float:
        return 1 / math.sqrt(head_size) if self.scale is None else float(self.scale)

    @property
    def kept_scale(self) -> float:
        return 1 / (1 - self.dropout) if self.dropout < 1 else 0.0


class Results(NamedTuple):
    out: Tensor
    lse: Tensor | None
    lse_rest: Tensor | None = None  # what rounding took from `lse`


def needs_lse_rest(additive: bool, dtype: torch.dtype) -> bool:
    """A bias near the type's minimum swallows the whole log of the sum, and float32 feels every bit."""
    return additive or dtype == torch.float32


class Wishes(NamedTuple):
    """What sets one backward pass apart from another on the same tensors."""

    grad_lse: bool
    bias_grad: bool
    deterministic: bool
    whole: bool  # the output came from these keys alone, so delta can be worked out again from them


class Gradients(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    bias: Tensor | None = None
    sinks: Tensor | None = None
