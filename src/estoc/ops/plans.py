"""Find a call's plan by how its operands look."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from estoc.ops.nodes import under_torch_func
from estoc.ops.packed import PACKINGS, unpack
from estoc.runtime import executor, memo, operators

# "tf32" or "ieee", whichever of PyTorch's interfaces set it. Its public getters refuse a mix of them.
float32_setting = torch._C._get_fp32_precision_getter
_FLOAT32 = torch.float32


def planned[Plan](make: Callable[..., Plan], operands: Sequence[Any], *rest: Any) -> Plan:
    """`make(operands, *rest)`, once for all operands that look alike."""
    looks: list[Any] = [make, rest, executor.stand_in.get()]
    try:
        for x in operands:
            if x is None:
                looks.append(None)
            elif (kind := type(x)) in PACKINGS:
                looks.append(unpack(x)[0])
            else:
                looks += (kind, x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 31, x.is_neg())
        if getattr(operands[0], "dtype", None) is _FLOAT32:
            looks.append(float32_setting("cuda", "matmul"))
        return memo.plans[key := tuple(looks)]
    except KeyError:
        pass
    except (AttributeError, RuntimeError, TypeError):
        _refuse_transformed([each for each in operands if isinstance(each, torch.Tensor)])
        key = ()  # an option is a list, or this is no plain tensor and `make` will say so
    return memo.remember(key, make, operands, *rest)


def _refuse_transformed(tensors: Sequence[torch.Tensor]) -> None:
    if any(map(torch._C._functorch.is_functorch_wrapped_tensor, tensors)):
        raise under_torch_func() from None
    if any(map(torch._C._functorch.is_legacy_batchedtensor, tensors)):
        operators.refuse_batch()
