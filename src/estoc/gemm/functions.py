"""The activations and their gradients, in float32. Each keeps a NaN, and is good to a few roundings."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from estoc.device.reciprocal import reciprocal

_LOG2_E = tl.constexpr(1.4426950408889634)
_LINEAR = tl.constexpr(1.5957691216057308)  # gelu_tanh(x) = x * sigmoid(_LINEAR * x + _CUBIC * x^3)
_CUBIC = tl.constexpr(1.5957691216057308 * 0.044715)
_SLOPE, _LIMIT = tl.constexpr(1.702), tl.constexpr(7.0)  # gpt-oss's


@triton.jit
def _logistic(exponent: tl.tensor) -> tl.tensor:
    """1 / (1 + 2^exponent). The form with tanh.approx is shorter, but loses every bit of a small result."""
    return reciprocal(1.0 + tl.exp2(exponent))


@triton.jit
def _normal_tail(t: tl.tensor) -> tl.tensor:
    """The chance that a normal variable exceeds t, for t from 0 to 14. The fit is within 2e-8."""
    power = tl.fma(t, -1.86920175e-06, 2.92563398e-05)
    power = tl.fma(power, t, -0.000144708386)
    power = tl.fma(power, t, -0.000221746657)
    power = tl.fma(power, t, 0.00715496833)
    power = tl.fma(power, t, -0.0525467881)
    power = tl.fma(power, t, -0.459195539)
    power = tl.fma(power, t, -1.15110622)
    return tl.exp2(tl.fma(power, t, -1.0))


@triton.jit
def _tanh_share(x: tl.tensor) -> tl.tensor:
    return _logistic(x * tl.fma(x * x, -_CUBIC * _LOG2_E, -_LINEAR * _LOG2_E))


@triton.jit
def _clamped(gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    up = tl.maximum(tl.minimum(up, _LIMIT, tl.PropagateNan.ALL), -_LIMIT, tl.PropagateNan.ALL)
    return tl.minimum(gate, _LIMIT, tl.PropagateNan.ALL), up + 1.0


@triton.jit
def identity(x: tl.tensor) -> tl.tensor:
    return x


@triton.jit
def relu(x: tl.tensor) -> tl.tensor:
    return tl.maximum(x, 0.0, tl.PropagateNan.ALL)


@triton.jit
def gelu(x: tl.tensor) -> tl.tensor:
    t = tl.minimum(tl.abs(x), 14.0)  # where the tail is zero
    return relu(x) - t * _normal_tail(t)


@triton.jit
def gelu_tanh(x: tl.tensor) -> tl.tensor:
    return x * _tanh_share(x)


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * _logistic(x * -_LOG2_E)


@triton.jit
def swiglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return silu(gate) * up


@triton.jit
def geglu(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gelu(gate) * up


@triton.jit
def geglu_tanh(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    return gelu_tanh(gate) * up


@triton.jit
def swiglu_clamped(gate: tl.tensor, up: tl.tensor) -> tl.tensor:
    gate, up = _clamped(gate, up)
    return gate * _logistic(gate * (-_SLOPE * _LOG2_E)) * up


@triton.jit
def _through_relu(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    return tl.where(x <= 0, 0.0, grad)


@triton.jit
def _through_gelu(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    tail = _normal_tail(tl.minimum(tl.abs(x), 14.0))
    density = tl.exp2(x * x * (-0.5 * _LOG2_E)) * 0.3989422804014327
    return grad * (tl.where(x < 0, tail, 1.0 - tail) + x * density)


@triton.jit
def _through_gelu_tanh(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    share = _tanh_share(x)
    return grad * share * (1.0 + x * (1.0 - share) * (_LINEAR + 3 * _CUBIC * x * x))


@triton.jit
def _through_silu(grad: tl.tensor, x: tl.tensor) -> tl.tensor:
    share = _logistic(x * -_LOG2_E)
    return grad * share * (1.0 + x * (1.0 - share))


@triton.jit
def _through_swiglu(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return _through_silu(grad * up, gate), grad * silu(gate)


@triton.jit
def _through_geglu(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return _through_gelu(grad * up, gate), grad * gelu(gate)


@triton.jit
def _through_geglu_tanh(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    return _through_gelu_tanh(grad * up, gate), grad * gelu_tanh(gate)


@triton.jit
def _through_swiglu_clamped(grad: tl.tensor, gate: tl.tensor, up: tl.tensor) -> tl.tuple:
    low, factor = _clamped(gate, up)
    of_gate = tl.where(gate < _LIMIT, _through_silu(grad * factor, low * _SLOPE), 0.0)
    return of_gate, tl.where(tl.abs(up) < _LIMIT, grad * low * _logistic(low * (-_SLOPE * _LOG2_E)), 0.0)


class Function(NamedTuple):
    forward: Any
    backward: Any  # takes the result's gradient and then the inputs, and gives their gradients


BY_NAME = {
    "relu": Function(relu, _through_relu),
    "gelu": Function(gelu, _through_gelu),
    "gelu_tanh": Function(gelu_tanh, _through_gelu_tanh),
    "silu": Function(silu, _through_silu),
    "swiglu": Function(swiglu, _through_swiglu),
    "geglu": Function(geglu, _through_geglu),
    "geglu_tanh": Function(geglu_tanh, _through_geglu_tanh),
    "swiglu_clamped": Function(swiglu_clamped, _through_swiglu_clamped),
}
