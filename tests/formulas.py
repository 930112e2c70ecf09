"""The activations from their definitions, in float64."""

import math

import torch


def _gelu(x):
    return x * torch.special.erfc(-x / math.sqrt(2)) / 2


def _gelu_tanh(x):
    return x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))) / 2


def _silu(x):
    return x * torch.sigmoid(x)


def _clamp(x, low=-math.inf):
    """A value that is exactly at a limit has no gradient."""
    return torch.where((low < x) & (x < 7), x, x.detach().clamp(low, 7))


def _gated(of_gate, of_up=lambda up: up):
    def formula(sums, interleaved):
        gate, up = sums.unflatten(-1, (-1, 2)).unbind(-1) if interleaved else sums.chunk(2, -1)
        return of_gate(gate) * of_up(up)

    return formula


FORMULAS = {
    "relu": lambda x, _: x.relu(),
    "gelu": lambda x, _: _gelu(x),
    "gelu_tanh": lambda x, _: _gelu_tanh(x),
    "silu": lambda x, _: _silu(x),
    "swiglu": _gated(_silu),
    "geglu": _gated(_gelu),
    "geglu_tanh": _gated(_gelu_tanh),
    "swiglu_clamped": _gated(lambda x: _silu(1.702 * _clamp(x)) / 1.702, lambda up: _clamp(up, -7) + 1),
}


def _wide(operand):
    return operand.double() if isinstance(operand, torch.Tensor) else operand.dequantize(torch.float64)


def expected(x, weight, bias=None, *, activation=None, interleaved=False, residual=None, **others):
    sums = _wide(x) @ _wide(weight).T
    if "row_scale" in others:
        sums = sums * others["row_scale"].double()[..., None]
    if "column_scale" in others:
        sums = sums * others["column_scale"].double()
    sums = sums if bias is None else sums + bias.double()
    result = FORMULAS[activation](sums, interleaved) if activation else sums
    return result if residual is None else result + residual.double()


def assert_rounded(result, wanted):
    """Within one rounding to its type, of a value that float32 arithmetic has moved a little."""
    rtol = torch.finfo(result.dtype).eps / 2 + 1e-5
    torch.testing.assert_close(result.double(), wanted, rtol=rtol, atol=1e-4)
