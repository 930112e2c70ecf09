"""A case made of any call and its PyTorch counterpart, which in float64 is also the reference."""

import copy
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.bench.harness import OURS, Case

Call = Callable[..., Any]
Maker = Callable[[str], Sequence[Any]]  # from a device to the inputs


def case(
    label: str,
    flops: float,
    make: Maker,
    ours: Call,
    peers: Mapping[str, Call],
    reference: Call | None = None,
) -> Case:
    """Without a `reference`, the first peer serves, and ours is rehearsed."""
    return Case(
        label,
        flops,
        functools.partial(make, "cuda"),
        {OURS: ours, **peers},
        functools.partial(checker, reference or next(iter(peers.values()))),
        rehearse=lambda: None if reference else ours(*make("meta")),
        costs=True,
    )


def checker(reference: Call, *inputs: Any) -> Callable[[Any], bool]:
    """Element by element: one rounding, and twice the greatest error of PyTorch's own result."""
    exact, plain = _each(reference(*map(_widened, inputs))), _each(reference(*inputs))
    margins = [2 * (own - truth).abs().max() for own, truth in zip(plain, exact, strict=True)]

    def is_close(result: Tensor, truth: Tensor, margin: Tensor) -> bool:
        return bool(
            ((result - truth).abs_() <= truth.abs().mul_(torch.finfo(result.dtype).eps / 2) + margin).all()
        )

    return lambda results: all(is_close(*each) for each in zip(_each(results), exact, margins, strict=True))


def _each(results: Any) -> list[Tensor]:
    return [each.detach() for each in (results if isinstance(results, tuple) else (results,))]


def _widened(item: Any) -> Any:
    if isinstance(item, torch.nn.Module):
        return copy.deepcopy(item).double()
    return item.double() if isinstance(item, Tensor) and item.is_floating_point() else item


def with_gradients(function: Call, leaves: int) -> Call:
    """It takes the output's gradient last, and adds the gradients of the first `leaves` inputs."""

    def run(*inputs: Any) -> tuple[Tensor, ...]:
        tracked = [each.detach().requires_grad_() for each in inputs[:leaves]]
        out = function(*tracked, *inputs[leaves:-1])
        return out.detach(), *torch.autograd.grad(out, tracked, inputs[-1])

    return run


def normal(*shapes: Sequence[int], dtype: torch.dtype = torch.bfloat16) -> Maker:
    return lambda device: [torch.randn(shape, dtype=dtype, device=device) for shape in shapes]
