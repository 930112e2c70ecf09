"""Which types multiply, and what they give."""

from collections.abc import Sequence

import torch

from estoc.errors import ArgumentError, UnsupportedError

FLOATS = (torch.float16, torch.bfloat16, torch.float32)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
BYTES = (torch.int8, torch.uint8)
WHOLE_EXTRAS = (torch.bool, *BYTES, torch.int16, torch.int32, torch.int64)  # for a user's activation
LARGEST_WHOLE = 2**24  # alpha and beta reach a kernel as float32


def results(a: torch.dtype, b: torch.dtype, linear: bool, packed: bool) -> tuple[torch.dtype, ...]:
    """The types that a product of these may have, the default first. Empty if they do not multiply."""
    narrow = [dtype for dtype in (a, b) if dtype in (*FP8, torch.int8)]
    own = (a,) if a == b and not packed else ()  # as PyTorch gives it
    if a in BYTES and b in BYTES:
        return (torch.int32, *FLOATS, *own)
    if (a in FP8 and b in FP8) or (len(narrow) == 2 and packed):
        return (torch.bfloat16, *FLOATS, *own)
    if linear and len(narrow) == 1:
        a = b = b if a in narrow else a
        if a not in (*FLOATS, torch.float64):
            return ()
    return () if a != b else (a, *FLOATS) if a in FLOATS else (a,)


def addends(a: torch.dtype, b: torch.dtype, out: torch.dtype) -> tuple[torch.dtype, ...]:
    if a.itemsize == b.itemsize == 1 and out in FLOATS:
        return (*FLOATS, torch.int32, a, b) if a in BYTES and b in BYTES else FLOATS
    return (max(a, b, key=lambda dtype: dtype.itemsize), out)


def check_for_kernels(operands: Sequence[torch.dtype], out: torch.dtype) -> None:
    for dtype in operands:
        if dtype not in (*FLOATS, *FP8, *BYTES):
            nearest = "float32" if dtype.is_floating_point else "int8"
            nearest = "float32 products of the real and imaginary parts" if dtype.is_complex else nearest
            raise UnsupportedError(f"there is no GPU kernel for {dtype} operands", nearest)
    if out not in (*FLOATS, torch.int32):
        nearest = "out_dtype=torch.bfloat16" if out.is_floating_point else "out_dtype=torch.int32"
        raise UnsupportedError(f"there is no GPU kernel for {out} output", nearest)


def check_whole(floats: Sequence[float]) -> None:
    for name, value in zip(("alpha", "beta"), floats, strict=False):
        if not abs(value) <= LARGEST_WHOLE or value != int(value):
            raise ArgumentError(
                f"{name} is {value!r}, but an int32 output is exact and so needs a whole number up to 2^24; "
                "pass a float out_dtype for any other"
            )
