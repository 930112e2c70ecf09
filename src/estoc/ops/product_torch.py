"""A product by PyTorch's operators, for devices that have no kernel here."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.gemm.activation import Activation
from estoc.ops import activations, custom, dtypes, lowering, packed
from estoc.ops.lowering import Form


def multiply(form: Form, inputs: Sequence[Any], out: Tensor, floats: Sequence[float]) -> None:
    """Like the kernels, it sums in float32 or exactly, and rounds once."""
    a, b, *addends = inputs
    first, second = packed.dtype_of(a), packed.dtype_of(b)
    if first in dtypes.BYTES and second in dtypes.BYTES:
        # float64 holds these sums exactly, and every device multiplies it.
        wide, after = torch.float64, torch.float32 if out.is_floating_point() else torch.int64
    elif torch.float64 in (first, second):
        wide = after = torch.float64
    else:
        plain = first == second == out.dtype and first.itemsize > 1
        lone = plain and not addends and floats[0] == 1 and not form.activation
        wide = after = first if lone or not out.is_floating_point() else torch.float32
    left, right = lowering.as_matrices(form, packed.dense(a, wide), packed.dense(b, wide))
    if floats[0] == 0:
        left, right = left[..., :0], right[..., :0, :]
    if out.dtype == torch.int32 and after == torch.int64:
        floats = [int(value) for value in floats]
    with torch._C._DisableAutocast():  # the types are settled already
        total = torch.matmul(left, right).to(after) * floats[0]
    if form.activation:
        out.copy_(_finish(form.activation, total.view(*out.shape[:-1], -1), addends))
        return
    total = total.reshape(out.shape)
    for addend, scale in zip(addends, floats[1:], strict=True):
        if scale != 0:
            total += addend.to(after) * scale
    out.copy_(total)


def _finish(activation: Activation, sums: Tensor, addends: Sequence[Tensor]) -> Tensor:
    """The epilogue."""
    function, ends = activation.function, activation.before + activation.extras
    for index, addend in enumerate(addends[: activation.before]):
        sums = sums * addend.to(sums.dtype) if index < activation.scales else sums + addend.to(sums.dtype)
    if isinstance(function, str):
        sums = activations.with_pytorch([sums], function, activation.interleaved)
    elif function is not None:
        extras = (each.expand(sums.shape) for each in addends[activation.before : ends])
        sums = custom.evaluate(function, [sums, *extras])
    for addend in addends[ends:]:
        sums = sums + addend.to(sums.dtype)
    return sums
