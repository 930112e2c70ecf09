"""One attention workload: its inputs, estoc's call, and a check of the result against float64."""

import functools
import random
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import estoc

_SCORES_CHECKED = 1 << 28


@dataclass(frozen=True)
class Workload:
    batch: int
    queries: int
    heads: int
    size: int
    keys: int
    kv_heads: int
    dtype: torch.dtype = torch.bfloat16
    causal: bool = False
    window: int | None = None  # with causal: how many keys a query sees
    packed: tuple[int, ...] | None = None  # with causal: where sequences start, and the end
    page: int | None = None
    bias: bool = False
    backward: bool = False
    device: str = "cuda"
    softcap: float | None = None
    dropout: float = 0.0

    def __str__(self) -> str:
        parts = [f"{self.batch}x{self.queries}x{self.heads}x{self.size}"]
        if (self.keys, self.kv_heads) != (self.queries, self.heads):
            size = 2 * self.batch * self.keys * self.kv_heads * self.size * self.dtype.itemsize
            parts.append(f"on {self.keys}x{self.kv_heads} keys ({size / 1e6:.0f} MB)")
        parts += [name for name in ("causal", "packed", "bias", "backward") if getattr(self, name)]
        numbers = ("window", "page", "softcap", "dropout")
        return " ".join(parts + [f"{name} {getattr(self, name)}" for name in numbers if getattr(self, name)])

    def visible(self, device: str) -> tuple[Tensor, Tensor]:
        """For each query, the first key that it sees, and the one after its last."""
        position = torch.arange(self.queries, device=device) + self.keys - self.queries
        stop = (position + 1).clamp(min=0) if self.causal else torch.full_like(position, self.keys)
        first = (stop - (self.window or self.keys)).clamp(min=0)
        if self.packed:
            starts = torch.tensor(self.packed, device=device)
            first = first.maximum(starts[torch.bucketize(position, starts, right=True) - 1])
        return first, stop

    @property
    def flops(self) -> float:
        """Of the visible scores only. The backward pass counts as 2.5 forward ones."""
        first, stop = self.visible("cpu")
        return int((stop - first).sum()) * self.batch * self.heads * self.size * (14 if self.backward else 4)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        found: dict[str, Any] = {
            "causal": self.causal,
            "window": (self.window - 1, 0) if self.window else None,
            "softcap": self.softcap,
            "dropout": self.dropout,
        }
        if self.packed:
            found["q_starts"] = found["k_starts"] = torch.tensor(
                self.packed, dtype=torch.int32, device=self.device
            )
        if self.page:
            table = torch.randperm(
                self.batch * -(-self.keys // self.page), dtype=torch.int32, device=self.device
            )
            found["page_table"] = table.view(self.batch, -1)
            found["k_lengths"] = table.new_full([self.batch], self.keys)
        return found

    def inputs(self) -> list[Tensor | None]:
        """q, k, v, the bias, and the output's gradient."""
        rows = (self.batch, self.queries, self.heads, self.size)
        lead = (self.batch * -(-self.keys // self.page), self.page) if self.page else (self.batch, self.keys)
        keys = (*lead, self.kv_heads, self.size)
        bias = (self.batch, self.heads, self.queries, self.keys)
        shapes = (rows, keys, keys, bias if self.bias else None, rows if self.backward else None)
        return [
            torch.randn(shape, dtype=self.dtype, device=self.device) if shape else None for shape in shapes
        ]

    def attend(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, **options: Any) -> Tensor:
        return estoc.attention(q, k, v, bias=bias, **self.arguments, **options)

    def rehearse(self) -> None:
        blank = replace(self, device="meta")
        rival(blank.attend)(*blank.inputs())

    def describe(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, grad: Tensor | None) -> str:
        report = estoc.explain(estoc.attention, q, k, v, bias=bias, **self.arguments)
        return f"{report.forward}" + (f"; backward: {report.backward}" if self.backward else "")

    def checker(self, *inputs: Any) -> Callable[[tuple[Tensor, ...]], bool]:
        """Allows twice the error of PyTorch's operators in this type. It looks at the last few key heads.

        Each rival drops other weights, so with dropout a result must only stray as far as the definition's.
        """
        group = self.heads // self.kv_heads
        kept = max(1, min(self.kv_heads, _SCORES_CHECKED // (group * self.queries * self.keys)))

        def corner(tensor: Tensor, of_keys: bool) -> Tensor:
            if of_keys and self.page:
                tensor = tensor[self.arguments["page_table"][-1].long()].flatten(0, 1)[None, : self.keys]
            return tensor[-1:, :, -kept * (1 if of_keys else group) :]

        def plainly(dtype: torch.dtype, dropout: float = 0.0) -> tuple[Tensor, ...]:
            q, k, v, bias, grad = inputs
            tensors = (
                *(corner(each, index > 0) for index, each in enumerate((q, k, v))),
                None if bias is None else bias[-1:, -kept * group :],
                None if grad is None else corner(grad, False),
            )
            definition = rival(replace(self, dropout=dropout)._definition)
            return definition(*(each if each is None else each.to(dtype) for each in tensors))

        exact = plainly(torch.float64)

        def errors(results: Iterable[Tensor]) -> Tensor:
            each = [(result - truth).abs() for result, truth in zip(results, exact, strict=True)]
            return torch.stack([error.mean() if self.dropout else error.max() for error in each])

        usual = errors(plainly(self.dtype, self.dropout))
        least, most = (0.8, 1.25) if self.dropout else (0, 2)

        def is_right(results: tuple[Tensor, ...]) -> bool:
            found = errors(corner(result, index > 1) for index, result in enumerate(results))
            return bool(((least * usual <= found) & (found <= most * usual)).all())

        return is_right

    def _definition(self, q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None) -> Tensor:
        k, v = (each.repeat_interleave(self.heads // self.kv_heads, 2) for each in (k, v))
        scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * self.size**-0.5
        scores = self.capped(scores) + (0 if bias is None else bias)
        (first, stop), keys = self.visible(self.device), torch.arange(self.keys, device=self.device)
        hidden = (keys < first[:, None]) | (keys >= stop[:, None])
        weights = (
            scores.masked_fill(hidden & (stop > 0)[:, None], -torch.inf).softmax(3).masked_fill(hidden, 0)
        )
        return torch.einsum("bhqk,bkhd->bqhd", functional.dropout(weights, self.dropout), v)

    def capped(self, scores: Tensor) -> Tensor:
        return (scores / self.softcap).tanh() * self.softcap if self.softcap else scores


def rival(attend: Callable[..., Tensor]) -> Callable[..., tuple[Tensor, ...]]:
    """From a workload's inputs to the output, and with a backward pass to the gradients of q, k and v."""

    def run(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, grad: Tensor | None) -> tuple[Tensor, ...]:
        if grad is None:
            return (attend(q, k, v, bias),)
        leaves = [each.detach().requires_grad_() for each in (q, k, v)]
        out = attend(*leaves, bias)
        return out.detach(), *torch.autograd.grad(out, leaves, grad)

    return run


def packed_starts(total: int, shortest: int, longest: int, seed: int) -> tuple[int, ...]:
    rng, starts = random.Random(seed), [0]
    while starts[-1] < total:
        starts.append(min(total, starts[-1] + rng.randint(shortest, longest)))
    return tuple(starts)
