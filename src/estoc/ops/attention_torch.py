"""Attention by PyTorch's own operators, for devices that have no kernel here.

It follows the kernels: float32 arithmetic, the same dropout pattern, and memory linear in the length.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from estoc.fmha.request import Gradients, Operands, Results, Settings, Wishes

_SCORES_AT_ONCE = 1 << 24
_LOW_WORD = 0xFFFFFFFF


class _Piece(NamedTuple):
    """Some queries, with all the keys of their sequences."""

    batch: slice
    rows: slice
    cols: slice  # positions, which pages may scatter
    where: tuple[slice, slice] | tuple[Tensor, Tensor]  # of the keys in k
    shift: int  # from a row to the column on its diagonal


def wide_type(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)


def _without_autocast[Result](function: Callable[..., Result]) -> Callable[..., Result]:
    @functools.wraps(function)
    def run(*arguments: Any) -> Result:
        with torch._C._DisableAutocast():
            return function(*arguments)

    return run


def _pieces(operands: Operands, settings: Settings) -> Iterator[_Piece]:
    if operands.q.is_meta or not operands.q.numel():
        return
    q_starts, k_starts, lengths = (None if each is None else each.tolist() for each in operands[5:8])
    table, (_, heads, queries, keys) = operands.page_table, operands.score_shape
    alike = all(each is None for each in operands[5:9])
    together = max(1, _SCORES_AT_ONCE // max(1, heads * queries * keys)) if alike else 1
    for index in range(0, operands.sequences, together):
        own = slice(index, min(index + together, operands.sequences))
        top, bottom = (0, queries) if q_starts is None else q_starts[index : index + 2]
        first = 0 if k_starts is None else k_starts[index]
        end = first + lengths[index] if lengths else k_starts[index + 1] if k_starts else keys
        cols = slice(first, min(end, keys))
        where: tuple[slice, slice] | tuple[Tensor, Tensor] = (own if k_starts is None else slice(0, 1), cols)
        if table is not None:
            positions, size = torch.arange(first, cols.stop, device=table.device), max(1, operands.k.shape[1])
            where = (table[index, positions // size][None].long(), positions[None] % size)
        shift = end - bottom if settings.align == "bottom_right" else first - top
        step = max(1, _SCORES_AT_ONCE // max(1, heads * (end - first)))
        for row in range(top, bottom, step):
            rows = slice(row, min(row + step, bottom))
            yield _Piece(own if q_starts is None else slice(0, 1), rows, cols, where, shift)


def _numbers(span: slice, like: Tensor) -> Tensor:
    return torch.arange(span.start, span.stop, device=like.device)


def _tiles(operands: Operands, piece: _Piece) -> list[Tensor]:
    """q, k and v as [batch, head, row, dim], with the heads of k and v repeated."""
    group = operands.q.shape[2] // operands.k.shape[2]
    keys = [tensor[piece.where].repeat_interleave(group, 2) for tensor in (operands.k, operands.v)]
    return [
        each.transpose(1, 2).to(wide_type(each.dtype))
        for each in (operands.q[piece.batch, piece.rows], *keys)
    ]


def _part(tensor: Tensor, piece: _Piece) -> Tensor:
    """The view of a bias, or of its gradient, that broadcasts to the piece's scores."""
    tensor = tensor[(None,) * (4 - tensor.dim())]
    spans = (piece.batch, slice(None), piece.rows, piece.cols)
    return tensor[
        tuple(slice(None) if size == 1 else span for size, span in zip(tensor.shape, spans, strict=True))
    ]


def _logits(
    operands: Operands, settings: Settings, piece: _Piece, q: Tensor, k: Tensor
) -> tuple[Tensor, Tensor | float]:
    """The masked logits, and their derivative by q . k."""
    scale = settings.score_scale(q.shape[3])
    logits = q @ k.mT * scale
    slope: Tensor | float = scale
    if settings.softcap:
        squashed = (logits / settings.softcap).tanh()
        logits, slope = squashed * settings.softcap, (1 - squashed * squashed) * scale
    left, right = settings.reach(1 << 40)
    offset = _numbers(piece.cols, q) - (_numbers(piece.rows, q)[:, None] + piece.shift)
    visible = (offset >= -left) & (offset <= right)
    if operands.bias is not None:
        bias = _part(operands.bias, piece)
        logits, visible = (logits + bias, visible) if operands.additive else (logits, visible & bias)
    return logits.masked_fill(~visible, -math.inf), slope


def _mix(bits: Tensor) -> Tensor:
    """`fmha.scores._mix`, on int64."""
    bits = bits & _LOW_WORD
    bits = (bits ^ bits >> 16) * 0x21F0AAAD & _LOW_WORD
    bits = (bits ^ bits >> 15) * 0x735A2D97 & _LOW_WORD
    return bits ^ bits >> 15


def _dropout(operands: Operands, settings: Settings, piece: _Piece, like: Tensor) -> Tensor | float:
    """The factor on each weight, by the hash of `fmha.scores.kept`."""
    if not settings.dropout:
        return 1.0
    assert operands.seed is not None
    seed, heads = operands.seed.reshape(()), operands.q.shape[2]
    lane = (_numbers(piece.batch, like)[:, None] * heads + _numbers(slice(0, heads), like))[..., None, None]
    lane = _mix(_mix(seed ^ _mix(~seed >> 32)) + lane)
    row, key = _numbers(piece.rows, like)[:, None], _numbers(piece.cols, like)
    x = lane + row * 0x61C88647 + key * 0x6A09E667
    y = _mix(lane + seed) + row * 0x4498517B + key * 0x3C6EF373
    product = (x & _LOW_WORD) * (y & _LOW_WORD)
    bits = ((product >> 32 ^ product) & _LOW_WORD) * 0x735A2D97 & _LOW_WORD
    share = torch.tensor(min(settings.dropout, 1 - 2**-24), dtype=torch.float32, device="cpu")
    return (bits >= int(share * 2**32)).to(like.dtype) * settings.kept_scale


@_without_autocast
def forward(operands: Operands, settings: Settings, results: Results) -> None:
    out, lse, rest = results
    sinks = -math.inf if operands.sinks is None else operands.sinks[:, None, None]
    out.zero_()
    if lse is not None:
        lse[..., None] = sinks
    if rest is not None:
        rest.zero_()
    for piece in _pieces(operands, settings):
        q, k, v = _tiles(operands, piece)
        logits = torch.nn.functional.pad(_logits(operands, settings, piece, q, k)[0], (0, 1))
        logits[..., -1:] = sinks
        top = logits.amax(3, keepdim=True).nan_to_num(math.nan, math.inf, 0)
        weights = (logits - top).exp()
        total = weights.sum(3, keepdim=True)
        weights = weights[..., :-1] * _dropout(operands, settings, piece, q)
        out[piece.batch, piece.rows] = (weights @ v / total.masked_fill(total == 0, 1)).transpose(1, 2)
        rounded = top + total.log()
        if lse is not None:
            lse[piece.batch, :, piece.rows] = rounded[..., 0]
        if rest is not None:
            rest[piece.batch, :, piece.rows] = (top - rounded + total.log()).masked_fill(total == 0, 0)[
                ..., 0
            ]


@_without_autocast
def backward(
    operands: Operands,
    settings: Settings,
    grad: Tensor,
    out: Tensor,
    lse: Tensor,
    grad_lse: Tensor | None,
    wishes: Wishes,
) -> tuple[Gradients, Tensor]:
    """The gradients, the sinks' aside, and each row's sum of weight times gradient of weight."""
    wide = wide_type(operands.q.dtype)
    grad = grad.to(wide)
    delta = (grad * out).sum(3).transpose(1, 2) - (0 if grad_lse is None else grad_lse)
    dq, dk, dv = (torch.zeros_like(tensor, dtype=wide) for tensor in (operands.q, operands.k, operands.v))
    dbias = (
        torch.zeros_like(operands.bias, dtype=wide)
        if wishes.bias_grad and operands.bias is not None
        else None
    )
    lse = lse.masked_fill(lse == -math.inf, math.inf)
    for piece in _pieces(operands, settings):
        q, k, v = _tiles(operands, piece)
        logits, slope = _logits(operands, settings, piece, q, k)
        weights = (logits - lse[piece.batch, :, piece.rows, None]).exp()
        kept, dout = _dropout(operands, settings, piece, q), grad[piece.batch, piece.rows].transpose(1, 2)
        dweights, rows = dout @ v.mT * kept, (piece.batch, slice(None), piece.rows)
        if wishes.whole:  # this spares delta the output's rounding errors
            sink = 0 if operands.sinks is None else (operands.sinks[:, None] - lse[rows]).exp()
            mean = (weights * dweights).sum(3) / (weights.sum(3) + sink).clamp(min=0.5)
            delta[rows] = mean - (0 if grad_lse is None else grad_lse[rows])
        dlogits = weights * (dweights - delta[rows][..., None])
        if dbias is not None:
            _part(dbias, piece).add_(dlogits.sum_to_size(_part(dbias, piece).shape))
        dscores = dlogits * slope
        dq[piece.batch, piece.rows] = (dscores @ k).transpose(1, 2)
        for total, part in ((dk, dscores.mT @ q), (dv, (weights * kept).mT @ dout)):
            part = part.unflatten(1, (total.shape[2], -1)).sum(2).transpose(1, 2)
            if isinstance(piece.where[0], Tensor):  # a page may appear twice
                total.index_put_(piece.where, part, accumulate=True)
            else:
                total[piece.where] += part
    return Gradients(dq, dk, dv, dbias), delta
