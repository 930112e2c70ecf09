"""A user's own activation: checking it, running it without a GPU, and naming it in a graph."""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError

_PROBE = (4, 8)
_by_spelling: dict[str, Any] = {}
_traced: list[str | None] = []


class Spelled(NamedTuple):
    """Stands for a function while Dynamo traces."""

    name: str


def is_jit(function: Any) -> bool:
    from triton.runtime.jit import JITFunction

    return isinstance(function, JITFunction) and not function.is_gluon()


@functools.lru_cache(maxsize=1024)
def check(function: Any, types: tuple[torch.dtype, ...]) -> None:
    """Try it on a few numbers, so that a mistake is not first met deep in a kernel's compilation."""
    name = f"activation {function.__name__}"
    try:
        inspect.signature(function.fn).bind(*range(1 + len(types)))
    except TypeError:
        takes = ", ".join(function.arg_names)
        given = f"it is given the sums and {len(types)} from extras="
        raise ArgumentError(f"{name} takes ({takes}), but {given}") from None
    generator = torch.Generator().manual_seed(0)
    noise = 4 * torch.rand((1 + len(types), *_PROBE), generator=generator, dtype=torch.float32, device="cpu")
    inputs = [noise[0] - 2, *((each + 1).to(dtype) for each, dtype in zip(noise[1:], types, strict=True))]
    try:
        whole = evaluate(function, inputs)
        corner = evaluate(function, [each[1:3, 2:6] for each in inputs])
    except UnsupportedError:
        return  # only the compiler can judge it
    if not torch.allclose(whole[1:3, 2:6], corner, rtol=1e-4, equal_nan=True):
        raise ArgumentError(f"{name} is not elementwise: its result depends on an element's neighbours")


def evaluate(function: Any, inputs: Sequence[Tensor]) -> Tensor:
    """By the simulator's translation of its source. The inputs have one shape, and the result is float32."""
    import numpy as np

    from estoc import sim
    from estoc.sim import formats, tensor, translate

    def tile(values: Tensor) -> Any:
        values = (values.float() if values.is_floating_point() else values).detach().cpu().resolve_neg()
        return tensor.Tensor.of(values.numpy(), formats.BY_TORCH_DTYPE[values.dtype])

    name, result = f"activation {function.__name__}", None
    try:
        with np.errstate(all="ignore"):
            next(translate.call(function, *map(tile, inputs)))
    except StopIteration as stop:
        result = stop.value
    except Exception as error:
        if isinstance(error, sim.SimulationError) and error.kind == "unsupported":
            raise UnsupportedError(f"{name} cannot run on the CPU: {error}", "tensors on a GPU") from error
        if type(error) is LookupError:  # the operation asked which block it runs in
            rule = (
                "may not make tensors or ask where it runs; use plain numbers, as in tl.where(x > 0, x, 0.0)"
            )
            raise ArgumentError(f"{name} {rule}") from error
        raise ArgumentError(f"{name} failed, and may use only elementwise operations: {error!r}") from error
    if not isinstance(result, tensor.Tensor) or result.shape != inputs[0].shape:
        raise ArgumentError(f"{name} must return one tensor with the shape of its first argument")
    return torch.from_numpy(np.array(tensor.convert(result, formats.FP32).array)).to(inputs[0].device)


def spelling(function: Any) -> str:
    """It changes with the source, so a compiled graph is not reused for another function."""
    name = f"{function.__module__}:{function.__name__}:{function.cache_key[:16]}"
    _by_spelling[name] = function
    return name


def as_traced(function: Any) -> Any:
    """With a GPU present, Dynamo takes a jit function for a kernel, and lets traced code ask it nothing."""
    from torch._dynamo.comptime import comptime

    comptime(_note)
    name = _noted()
    return function if name is None else Spelled(name)


def _note(context: Any) -> None:
    variable = context.get_local("function")._i_will_not_complain_if_bc_breaks_VariableTracker()
    found = getattr(variable, "kernel", None) or getattr(variable, "value", None)
    _traced[:] = [spelling(found) if is_jit(found) else None]


def _noted() -> str | None:
    return _traced[0]


_noted._dynamo_marked_constant = True  # type: ignore[attr-defined]


def find(name: str) -> Any:
    """A loaded program finds the function in a module that has been imported."""
    module, attribute, _ = name.split(":")
    if name not in _by_spelling and is_jit(found := getattr(sys.modules.get(module), attribute, None)):
        spelling(found)
    if name not in _by_spelling:
        raise ArgumentError(f"this graph needs the activation {module}.{attribute}, imported and unchanged")
    return _by_spelling[name]
