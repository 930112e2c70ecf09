"""The narrow numbers that quantised tensors are made of, and how their codes are packed into bytes."""

import functools
import math
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad


@dataclass(frozen=True)
class Element:
    """A sign, an exponent and a mantissa, from the top bit down. With no exponent, two's complement."""

    name: str
    exponent_bits: int
    mantissa_bits: int
    largest: float
    signed: bool = True

    @property
    def bits(self) -> int:
        return self.signed + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << self.exponent_bits) // 2 - 1

    def row_bytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def encode(self, values: Tensor) -> Tensor:
        """The nearest code to each float32 value. Ties go to even, what is too large saturates, NaN is 0."""
        values = values.nan_to_num(0).clamp(-self.largest, self.largest)
        if not self.exponent_bits:
            return values.round().to(torch.int8).view(torch.uint8)
        lowest = 1 - self.bias
        exponent = (biased_exponent(values) - 127).clamp(min=lowest)
        per_step = ((127 + self.mantissa_bits - exponent) << 23).view(torch.float32)
        # A mantissa that rounds up carries into the exponent by itself.
        codes = ((exponent - lowest) << self.mantissa_bits) + (values.abs() * per_step).round().int()
        return codes.to(torch.uint8) | values.signbit().to(torch.uint8) << self.bits - 1

    def decode(self, codes: Tensor) -> Tensor:
        return _values(self, codes.device)[codes.int()]

    def pack(self, codes: Tensor) -> Tensor:
        """Each row becomes a string of bits, lowest first, which zeros fill to a whole byte."""
        return _regroup(codes, self.bits, 8)[..., : self.row_bytes(codes.shape[-1])]

    def unpack(self, data: Tensor, count: int) -> Tensor:
        return _regroup(data, 8, self.bits)[..., :count]


E4M3 = Element("e4m3", 4, 3, 448)
E5M2 = Element("e5m2", 5, 2, 57344)
E2M3 = Element("e2m3", 2, 3, 7.5)
E3M2 = Element("e3m2", 3, 2, 28)
E2M1 = Element("e2m1", 2, 1, 6)
INT8 = Element("int8", 0, 7, 127)
UINT8 = Element("uint8", 0, 8, 255, signed=False)  # only as a plain operand
BY_DTYPE = {torch.float8_e4m3fn: E4M3, torch.float8_e5m2: E5M2, torch.int8: INT8}
DTYPES = {element: dtype for dtype, element in BY_DTYPE.items()}


def biased_exponent(values: Tensor) -> Tensor:
    return values.view(torch.int32) >> 23 & 0xFF


@functools.cache
def _values(element: Element, device: torch.device) -> Tensor:
    """What each code stands for."""
    if element in DTYPES:
        return torch.arange(256, dtype=torch.uint8, device="cpu").view(DTYPES[element]).float().to(device)
    steps = 1 << element.mantissa_bits
    sizes = [
        math.ldexp(mantissa / steps + bool(exponent), max(exponent, 1) - element.bias)
        for exponent in range(1 << element.exponent_bits)
        for mantissa in range(steps)
    ]
    return torch.tensor(sizes + [-size for size in sizes], dtype=torch.float32, device=device)


def _regroup(fields: Tensor, old: int, new: int) -> Tensor:
    """Cut rows of `old`-bit fields into `new`-bit ones."""
    if old == new:
        return fields
    word = math.lcm(old, new)
    groups = pad(fields, (0, -fields.shape[-1] % (word // old))).unflatten(-1, (-1, word // old))
    words = groups[..., 0].int()
    for index in range(1, word // old):
        words |= groups[..., index].int() << old * index
    parts = [(words >> shift & (1 << new) - 1).to(torch.uint8) for shift in range(0, word, new)]
    return torch.stack(parts, -1).flatten(-2)
