"""Short kernels that run between others."""

import triton
import triton.language as tl

from estoc.device import ptx


@triton.jit
def begin(dependent: tl.constexpr) -> None:
    """Let the next kernel get ready even while this one waits for the previous."""
    if dependent:
        ptx.let_next_kernel_start()
        ptx.wait_for_previous_kernel()
