"""Argument checks for attention. Every message names the argument at fault."""

import math
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.fmha.request import Operands, Settings

INDEX_NAMES = ("q_starts", "k_starts", "k_lengths", "page_table")
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def require(holds: Any, message: str) -> None:
    if not holds:
        raise ArgumentError(message)


def require_tensor(name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    require(value.layout == torch.strided and not value.is_nested, f"{name} must be a dense tensor")


def check(operands: Operands, settings: Settings) -> None:
    """All that can be told from shapes, types and settings."""
    for name, tensor in operands._asdict().items():
        if tensor is not None or name in ("q", "k", "v"):
            require_tensor(name, tensor)
            home = operands.q.device
            allowed = tensor.device == home or (name in INDEX_NAMES and tensor.is_cpu)
            require(allowed, f"{name} is on {tensor.device}, but q is on {home}")
    for name, tensor in zip("qkv", operands[:3], strict=True):
        assert tensor is not None
        require(tensor.dim() == 4, f"{name} must be [batch, length, heads, size], not {list(tensor.shape)}")
    operands = operands.rows_first(settings.heads_first)
    _check_settings(settings)
    _check_heads(operands)
    _check_sequences(operands)
    _check_extras(operands)


def _check_settings(settings: Settings) -> None:
    require(settings.causal in (False, True), f"causal must be True or False, not {settings.causal!r}")
    aligned = settings.align in ("bottom_right", "top_left")
    require(aligned, f"align must be 'bottom_right' or 'top_left', not {settings.align!r}")
    window = settings.window
    if window is not None:
        pair = isinstance(window, tuple | list) and len(window) == 2
        valid = pair and all(side is None or (isinstance(side, int) and side >= 0) for side in window)
        require(valid, f"window must be (left, right), each None or an integer from 0 up, not {window!r}")
    for name in ("scale", "softcap", "dropout"):
        value = getattr(settings, name)
        if value is not None or name == "dropout":
            if not isinstance(value, Real):
                raise TypeError(f"{name} must be a Python number, not {type(value).__name__}")
            require(math.isfinite(value), f"{name} must be finite, not {value}")
    require(
        settings.softcap is None or settings.softcap > 0, f"softcap must be positive, not {settings.softcap}"
    )
    require(0 <= settings.dropout <= 1, f"dropout must be from 0 to 1, not {settings.dropout}")
    require(
        settings.out_dtype in (None, *_FLOATS),
        f"out_dtype must be a float type, such as torch.float32, not {settings.out_dtype!r}",
    )
    known = settings.backend in (None, "hopper", "blackwell", "portable")
    require(known, f"backend must be 'hopper', 'blackwell' or 'portable', not {settings.backend!r}")
    splits = settings.splits
    counted = splits is None or (isinstance(splits, int) and splits >= 1)
    require(counted, f"splits must be an integer from 1 up, not {splits!r}")


def _check_heads(operands: Operands) -> None:
    q, k, v = operands.q, operands.k, operands.v
    require(q.dtype in _FLOATS, f"q must be float16, bfloat16, float32 or float64, not {q.dtype}")
    for name, tensor in (("k", k), ("v", v)):
        require(tensor.dtype == q.dtype, f"{name} is {tensor.dtype}, but q is {q.dtype}")
    require(q.shape[3] > 0, "q has heads of size 0")
    require(k.shape[3] == q.shape[3], f"k has heads of size {k.shape[3]}, but q has {q.shape[3]}")
    for axis, what in enumerate(("batch size", "length", "head count")):
        require(v.shape[axis] == k.shape[axis], f"v has {what} {v.shape[axis]}, but k has {k.shape[axis]}")
    grouped = q.shape[2] % k.shape[2] == 0 if k.shape[2] else q.shape[2] == 0
    require(grouped, f"k has {k.shape[2]} heads, which does not divide q's {q.shape[2]}")


def _check_sequences(operands: Operands) -> None:
    for name in INDEX_NAMES:
        tensor = getattr(operands, name)
        if tensor is not None:
            dims = 2 if name == "page_table" else 1
            require(
                tensor.dtype in (torch.int32, torch.int64),
                f"{name} must be int32 or int64, not {tensor.dtype}",
            )
            require(
                tensor.dim() == dims, f"{name} must have {dims} dimension(s), not shape {list(tensor.shape)}"
            )
    if operands.q_starts is not None:
        require(len(operands.q_starts) > 0, "q_starts needs one entry for each sequence, and one for the end")
        require(len(operands.q) == 1, f"with q_starts, q must have batch size 1, not {len(operands.q)}")
    count, batch = operands.sequences, len(operands.k)
    for name in ("k_lengths", "page_table"):
        if (tensor := getattr(operands, name)) is not None:
            require(len(tensor) == count, f"{name} has {len(tensor)} entries for {count} sequences")
    if operands.k_starts is not None:
        given = len(operands.k_starts)
        if operands.k_lengths is None:
            require(operands.page_table is None, "k_starts with page_table needs k_lengths too")
            require(
                given == count + 1, f"k_starts has {given} entries; {count} packed sequences need {count + 1}"
            )
        require(given in (count, count + 1), f"k_starts has {given} entries for {count} sequences")
    if operands.page_table is not None:
        return
    if operands.k_starts is not None:
        require(batch == 1, f"with k_starts, k must have batch size 1, not {batch}")
    else:
        require(batch == count, f"k has batch size {batch}, but there are {count} sequences of queries")


def check_broadcast(name: str, tensor: Tensor, shape: tuple[int, ...]) -> None:
    sides = zip(reversed(tensor.shape), reversed(shape), strict=False)
    fits = tensor.dim() <= len(shape) and all(size == 1 or size == full for size, full in sides)
    require(fits, f"{name} of shape {list(tensor.shape)} does not broadcast to the scores, {list(shape)}")


def _check_extras(operands: Operands) -> None:
    bias, sinks, seed = operands.bias, operands.sinks, operands.seed
    if bias is not None:
        allowed = (torch.bool, torch.float32, operands.q.dtype)
        require(bias.dtype in allowed, f"bias must be float32 or {operands.q.dtype} like q, not {bias.dtype}")
        check_broadcast("bias" if operands.additive else "mask", bias, operands.score_shape)
    if sinks is not None:
        heads = operands.q.shape[2]
        require(sinks.dtype in _FLOATS, f"sinks must be a float tensor, not {sinks.dtype}")
        require(
            sinks.shape == (heads,),
            f"sinks must have shape [{heads}], one for each head, not {list(sinks.shape)}",
        )
    if seed is not None:
        require(seed.dtype == torch.int64 and seed.numel() == 1, "seed must be a tensor of one int64")


def check_indices(operands: Operands) -> None:
    """The values of those index tensors that lie on the host. Kernels clamp the others."""
    q_starts, k_starts, lengths, table = (
        tensor.long() if tensor is not None and tensor.is_cpu else None for tensor in operands[5:9]
    )
    keys = operands.keys
    for name, values, limit in (
        ("q_starts", q_starts, operands.q.shape[1]),
        ("k_starts", k_starts, keys),
        ("k_lengths", lengths, keys),
    ):
        if values is not None:
            require(((values >= 0) & (values <= limit)).all(), f"{name} must lie from 0 to {limit}")
            if name == "q_starts" or (name == "k_starts" and operands.k_lengths is None):
                require((values.diff() >= 0).all(), f"{name} must not decrease")
    if (k_starts is None and operands.k_starts is not None) or (
        lengths is None and operands.k_lengths is not None
    ):
        return
    zero = torch.zeros(1, dtype=torch.int64, device="cpu")
    first = zero if k_starts is None else k_starts[: operands.sequences]
    end = torch.full_like(first, keys) if lengths is None else first + lengths
    require((end <= keys).all(), f"k_starts + k_lengths must be at most {keys}")
    if table is not None:
        pages, size = operands.k.shape[:2]
        rows = torch.arange(table.shape[1], device="cpu") * size
        used = (rows < end[:, None]) & (rows + size > first[:, None]) & (end > first)[:, None]
        require(
            (~used | (table >= 0) & (table < pages)).all(), f"page_table names a page outside k's {pages}"
        )


def check_saved(operands: Operands, settings: Settings, **tensors: Tensor | None) -> None:
    """The forward results and their gradients, as handed to `attention_backward`."""
    batch, queries, heads, _ = operands.q.shape
    for name, tensor in tensors.items():
        if tensor is not None or name != "grad_lse":
            require_tensor(name, tensor)
            assert tensor is not None
            shape = [batch, heads, queries] if "lse" in name else [batch, queries, heads, operands.v.shape[3]]
            require(list(tensor.shape) == shape, f"{name} must have shape {shape}, not {list(tensor.shape)}")
            require(tensor.dtype in _FLOATS, f"{name} must be a float tensor, not {tensor.dtype}")
            require(
                tensor.device == operands.q.device,
                f"{name} is on {tensor.device}, but q is on {operands.q.device}",
            )
    require(not settings.dropout or operands.seed is not None, "seed: dropout needs the forward call's seed")
