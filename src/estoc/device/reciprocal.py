"""A reciprocal in one instruction. Triton's division takes several, to serve huge and subnormal divisors."""

import triton
import triton.language as tl


@triton.jit
def reciprocal(values: tl.tensor) -> tl.tensor:
    """Of float32, within one unit in the last place. Subnormal results become zero."""
    return tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", (values,), tl.float32, True, 1)
