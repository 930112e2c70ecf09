"""Run-time values in registers: scalars and tiles, with Triton's arithmetic.

Compile-time constants stay plain Python values.
"""

import operator
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import numpy as np
from triton.experimental.gluon import language as gl

from estoc.sim.formats import BOOL, FP32, INT64, Format, format_of, format_of_constant, promote
from estoc.sim.report import SimulationError


class TileType(NamedTuple):
    """What a kernel can ask of a tile's `.type`."""

    element_ty: Any
    shape: tuple[int, ...]
    layout: Any

    @property
    def scalar(self) -> Any:
        return self.element_ty

    @property
    def nbytes(self) -> int:
        return int(np.prod(self.shape)) * self.element_ty.primitive_bitwidth // 8


def _quotient(a: Any, b: Any) -> Any:
    return (a - _remainder(a, b)) // b


def _remainder(a: Any, b: Any) -> Any:
    """Takes the sign of the dividend, as in C."""
    if type(a) is int and type(b) is int and b:
        return a % abs(b) if a >= 0 else -(-a % abs(b))
    if np.asarray(b).dtype.kind != "f" and not np.all(b):
        raise SimulationError("invalid", "an integer is divided by zero")
    return np.fmod(a, b)


def _arithmetic(compute: Callable[[Any, Any], Any], divides: bool = False) -> tuple[Any, Any]:
    """An operator and its reflection."""

    def general(left: Any, right: Any) -> "Tensor":
        result = common_format(left, right)
        if divides and result.is_float:
            result = promote(result, FP32)
        return Tensor.of(compute(convert(left, result).data, convert(right, result).data), result)

    def forward(self: "Tensor", other: Any) -> Any:
        if type(self.data) is int:  # most of what a kernel does is index arithmetic, so skip numpy
            own = self.format
            if type(other) is int and own is not BOOL and own.wrap(other) == other:
                return Tensor(own.wrap(compute(self.data, other)), own)
            if type(other) is Tensor and other.format is own and type(other.data) is int:
                return Tensor(own.wrap(compute(self.data, other.data)), own)
        return general(self, other)

    return forward, lambda self, other: general(other, self)


def _comparison(compare: Callable[[Any, Any], Any]) -> Any:
    def method(self: "Tensor", other: Any) -> "Tensor":
        other = to_tensor(other)
        common = promote(self.format, other.format)
        return Tensor.of(compare(convert(self, common).data, convert(other, common).data), BOOL)

    return method


def _listed(items: tuple[Any, ...]) -> tuple[int, ...]:
    """Triton takes shapes and orders as one sequence or as separate arguments."""
    return tuple(items[0]) if len(items) == 1 and isinstance(items[0], tuple | list) else items


class Tensor:
    """Immutable. `data` is a Python int for an integer scalar, and otherwise an array."""

    __slots__ = ("data", "format")

    def __init__(self, data: Any, format: Format) -> None:
        self.data = data
        self.format = format

    @staticmethod
    def of(values: Any, format: Format) -> "Tensor":
        """Round or wrap `values` into `format`."""
        if format.is_float or getattr(values, "shape", None):
            return Tensor(format.round(values), format)
        return Tensor(format.wrap(int(values)), format)

    def rearranged(self, data: Any) -> Self:
        """A tensor of this type that holds some of this one's elements."""
        return type(self)(data if self.format.is_float or data.ndim else int(data), self.format)

    def __repr__(self) -> str:
        return f"{self.dtype}({self.data})"

    @property
    def array(self) -> np.ndarray:
        return np.asarray(self.data, self.format.held)

    @property
    def dtype(self) -> Any:
        return self.format.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return getattr(self.data, "shape", ())

    @property
    def numel(self) -> int:
        return self.array.size

    @property
    def type(self) -> Any:
        return TileType(self.dtype, self.shape, gl.AutoLayout()) if self.shape else self.dtype

    def __bool__(self) -> bool:
        return bool(self.data)

    def __index__(self) -> int:
        return operator.index(self.data)

    def to(self, dtype: Any, fp_downcast_rounding: str | None = None, bitcast: bool = False) -> "Tensor":
        if dtype.is_ptr():
            from estoc.sim.pointers import Pointers  # which builds on this module

            return Pointers(convert(self, INT64).data, format_of(dtype.element_ty), None)
        target = format_of(dtype)
        if fp_downcast_rounding not in (None, "rtne"):
            raise SimulationError("unsupported", f"rounding {fp_downcast_rounding!r} has no model")
        if not bitcast:
            return convert(self, target)
        if target.width != self.format.width:
            raise SimulationError("invalid", f"cannot bitcast {self.format} to {target}")
        return from_bits(self.format.encode(self.array).view(target.stored), target)

    def cast(self, *args: Any, **kwargs: Any) -> "Tensor":
        return self.to(*args, **kwargs)

    def __getitem__(self, index: Any) -> Self:
        return self.rearranged(self.array[index])

    def reshape(self, *shape: Any, can_reorder: bool = False) -> Self:
        return self.rearranged(self.array.reshape(_listed(shape)))

    def permute(self, *dims: Any) -> Self:
        return self.rearranged(self.array.transpose(_listed(dims)))

    def trans(self, *dims: Any) -> Self:
        return self.permute(*dims) if dims else self.rearranged(self.array.swapaxes(-1, -2))

    T = property(trans)

    def broadcast_to(self, *shape: Any) -> Self:
        return self.rearranged(np.broadcast_to(self.array, _listed(shape)))

    def expand_dims(self, axis: Any) -> Self:
        return self.rearranged(np.expand_dims(self.array, axis))

    def split(self) -> tuple[Self, Self]:
        if self.shape[-1] != 2:
            raise SimulationError("invalid", f"split needs a last dimension of 2, not {self.shape}")
        return self[..., 0], self[..., 1]

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(_quotient)
    __mod__, __rmod__ = _arithmetic(_remainder, divides=True)
    __and__, __rand__ = _arithmetic(operator.and_)
    __or__, __ror__ = _arithmetic(operator.or_)
    __xor__, __rxor__ = _arithmetic(operator.xor)
    __lshift__, __rlshift__ = _arithmetic(operator.lshift)
    __rshift__, __rrshift__ = _arithmetic(operator.rshift)
    __eq__ = _comparison(operator.eq)
    __ne__ = _comparison(operator.ne)
    __lt__ = _comparison(operator.lt)
    __le__ = _comparison(operator.le)
    __gt__ = _comparison(operator.gt)
    __ge__ = _comparison(operator.ge)

    def __truediv__(self, other: Any) -> "Tensor":
        result = promote(common_format(self, other), FP32)
        return Tensor.of(convert(self, result).data / convert(other, result).data, result)

    def __rtruediv__(self, other: Any) -> "Tensor":
        return convert(other, promote(self.format, FP32)) / self

    def __neg__(self) -> "Tensor":
        return Tensor.of(0 - self.data, self.format)

    def __invert__(self) -> "Tensor":
        return Tensor.of(~self.data, self.format)


def from_bits(bits: Any, format: Format) -> Tensor:
    values = format.decode(bits)
    return Tensor(values if format.is_float or values.ndim else int(values), format)


def to_tensor(value: Any) -> Tensor:
    return value if isinstance(value, Tensor) else convert(value, format_of_constant(value))


def convert(value: Any, target: Format) -> Tensor:
    """A tensor or a constant, as `target`."""
    if isinstance(value, Tensor):
        if value.format is target:
            return value
        value = value.data
    if target is BOOL:
        return Tensor.of(value != 0, target)
    if type(value) is int and not target.is_float:
        return Tensor(target.wrap(value), target)
    if not target.is_float and np.asarray(value).dtype.kind == "f":
        # cvt.rzi saturates, and turns NaN into zero.
        value = np.nan_to_num(np.asarray(value, np.float64))
        value = np.clip(value, target.low, np.nextafter(float(target.low + target.mask + 1), 0))
    return Tensor.of(value, target)


def common_format(left: Any, right: Any) -> Format:
    """A constant takes the tensor's type, unless it is of a higher kind (bool < integer < float)."""
    if not isinstance(left, Tensor):
        left, right = to_tensor(right), left
    own = left.format
    if isinstance(right, Tensor):
        return promote(own, right.format)
    if own.is_float or isinstance(right, bool):
        return own
    if isinstance(right, float) or own is BOOL:
        return promote(own, format_of_constant(right))
    if own.wrap(right) != right:
        raise SimulationError("invalid", f"the constant {right} does not fit {own}")
    return own
