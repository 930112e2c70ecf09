"""Making, rearranging and reducing register tiles, and elementwise functions.

A layout says only which part of a tile each block of a cluster holds.
"""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.experimental.gluon import language as gl

from estoc.sim.formats import BF16, BOOL, FP32, INT32, UINT32, format_of, promote
from estoc.sim.pointers import Pointers
from estoc.sim.report import SimulationError
from estoc.sim.scheduler import current_role
from estoc.sim.spread import Spread
from estoc.sim.tensor import Tensor, common_format, convert, to_tensor
from estoc.sim.translate import Steps, call, models, resolve


@models(tl.arange, gl.arange)
def arange(start: int, end: int, layout: Any = None) -> Tensor:
    spread = Spread.of(layout, 1)
    (length,) = spread.part_shape([end - start])
    start += spread.corner(current_role().block.rank, [length])[0]
    return Tensor(np.arange(start, start + length, dtype=np.int32), INT32)


@models(tl.full, gl.full)
def full(shape: Any, value: Any, dtype: Any, layout: Any = None) -> Tensor:
    return convert(value, format_of(dtype)).broadcast_to(Spread.of(layout, len(shape)).part_shape(shape))


@models(gl.convert_layout, gl.set_auto_layout)
def convert_layout(value: Tensor, layout: Any, assert_trivial: bool = False) -> Tensor:
    return value


models(gl.to_tensor)(to_tensor)


def _as_method(name: str) -> Callable[..., Any]:
    return lambda input, *args, **kwargs: getattr(to_tensor(input), name)(*args, **kwargs)


for _name in ("cast", "reshape", "permute", "trans", "broadcast_to", "expand_dims", "split"):
    models(getattr(tl, _name))(_as_method(_name))


@models(tl.broadcast)
def broadcast(input: Tensor, other: Tensor) -> tuple[Tensor, Tensor]:
    shape = np.broadcast_shapes(input.shape, other.shape)
    return input.broadcast_to(shape), other.broadcast_to(shape)


@models(tl.join)
def join(a: Tensor, b: Tensor) -> Tensor:
    return a.rearranged(np.stack(np.broadcast_arrays(a.array, b.array), axis=-1))


@models(tl.where)
def where(condition: Any, x: Any, y: Any) -> Tensor:
    condition = convert(condition, BOOL)
    if not isinstance(x, Pointers):
        common = common_format(x, y)
        x, y = convert(x, common), convert(y, common)
    if not (condition.shape or x.shape or y.shape):
        return x if condition else y
    if isinstance(x, Pointers) and x.memory is not y.memory:
        x = Pointers(x.data, x.pointee, None)
    return x.rearranged(np.where(condition.array, x.array, y.array))


def _extremum(on_ints: Any, skipping_nan: Any, keeping_nan: Any) -> Callable[..., Tensor]:
    def model(x: Any, y: Any, propagate_nan: Any = tl.PropagateNan.NONE) -> Tensor:
        x, y = to_tensor(x), to_tensor(y)
        common = promote(*(FP32 if each.format is BF16 else each.format for each in (x, y)))
        a, b = convert(x, common).data, convert(y, common).data
        if type(a) is int and type(b) is int:
            return Tensor(on_ints(a, b), common)
        return Tensor.of(
            (keeping_nan if propagate_nan == tl.PropagateNan.ALL else skipping_nan)(a, b), common
        )

    return model


minimum = models(tl.minimum)(_extremum(min, np.fmin, np.minimum))
maximum = models(tl.maximum)(_extremum(max, np.fmax, np.maximum))


def _builtin(on_constants: Any, on_tensors: Any) -> Callable[..., Any]:
    def model(*values: Any) -> Any:
        run_time = any(isinstance(value, Tensor) for value in values)
        return functools.reduce(on_tensors, values) if run_time else on_constants(*values)

    return model


models(min)(_builtin(min, minimum))
models(max)(_builtin(max, maximum))


@models(tl.fma)
def fma(x: Any, y: Any, z: Any) -> Tensor:
    operands = [to_tensor(each) for each in (x, y, z)]
    common = functools.reduce(promote, (each.format for each in operands))
    a, b, c = (convert(each, common).data for each in operands)
    return Tensor.of(np.multiply(a, b, dtype=np.float64) + c, common)  # FP64 holds the product exactly


@models(tl.abs)
def absolute(x: Tensor) -> Tensor:
    return Tensor.of(abs(x.data), x.format)


@models(tl.div_rn, tl.fdiv)
def divide(x: Any, y: Any, ieee_rounding: bool = False) -> Tensor:
    return to_tensor(x) / y


@models(tl.umulhi)
def umulhi(x: Any, y: Any) -> Tensor:
    common = promote(to_tensor(x).format, to_tensor(y).format)
    if common.width != 32:
        raise SimulationError("unsupported", f"umulhi of {common} has no model")
    a, b = (convert(each, UINT32).array.astype(np.uint64) for each in (x, y))
    return Tensor.of(a * b >> np.uint64(32), common)


def _elementwise(function: Callable[[Any], Any]) -> Callable[[Any], Tensor]:
    def model(x: Any) -> Tensor:
        x = to_tensor(x)
        if x.format.width < 32 or not x.format.is_float:
            raise SimulationError("invalid", f"this function takes fp32 or fp64, not {x.format}")
        return Tensor.of(function(x.data), x.format)

    return model


for _operation, _function in (
    (tl.exp, np.exp),
    (tl.exp2, np.exp2),
    (tl.log, np.log),
    (tl.log2, np.log2),
    (tl.sqrt, np.sqrt),
    (tl.rsqrt, lambda x: 1 / np.sqrt(x)),
    (tl.floor, np.floor),
    (tl.ceil, np.ceil),
    (tl.erf, lambda x: torch.from_numpy(np.array(x)).erf().numpy()),
):
    models(_operation)(_elementwise(_function))


def _reduction(combine: np.ufunc) -> Callable[..., Tensor]:
    def model(input: Tensor, axis: int | None = None, *, keep_dims: bool = False) -> Tensor:
        format = input.format
        if format.width < 32 and not (format.is_float and combine is np.add):
            format = FP32 if format.is_float else INT32
        return Tensor.of(combine.reduce(convert(input, format).data, axis, keepdims=keep_dims), format)

    return model


models(tl.sum)(_reduction(np.add))
models(tl.max)(_reduction(np.fmax))
models(tl.min)(_reduction(np.fmin))

# Triton offers these as methods too.
for _name in ("sum", "max", "min", "abs", "exp", "exp2", "log", "log2", "sqrt", "rsqrt"):
    setattr(Tensor, _name, resolve(getattr(tl, _name)))


@models(tl.reduce)
def reduce(input: Tensor, axis: int, combine_fn: Any) -> Steps:
    rest = input.rearranged(np.moveaxis(input.array, axis, 0))
    while (half := rest.shape[0] // 2) > 0:
        rest = yield from call(combine_fn, rest[:half], rest[half:])
    return rest[0]
