"""Bring a warp together again after its leader has acted alone."""

import triton

from estoc.device.ptx import _emit


@triton.jit
def warp() -> None:
    """It lets ptxas use uniform registers in a loop around the leader's branch."""
    _emit("bar.warp.sync 0xffffffff; // $0", "=r", ())
