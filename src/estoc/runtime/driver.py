"""Small wrappers over the CUDA driver."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from cuda.bindings import driver as cu


def check(result: tuple[Any, ...]) -> Any:
    """The value of a driver call, or its error as an exception."""
    status, *values = result
    if status:
        error = torch.OutOfMemoryError if status == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY else RuntimeError
        raise error(f"{status.name}: {cu.cuGetErrorString(status)[1].decode()}")
    return values[0] if len(values) == 1 else values


@contextlib.contextmanager
def setting_up(context: Any) -> Iterator[None]:
    """Enter `context` and allow allocation there, even while this thread captures a graph."""
    check(cu.cuCtxPushCurrent(context))
    mode = check(cu.cuThreadExchangeStreamCaptureMode(cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
    try:
        yield
    finally:
        cu.cuThreadExchangeStreamCaptureMode(mode)
        cu.cuCtxPopCurrent()
