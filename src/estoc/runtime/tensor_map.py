"""Encode a `TensorMap` for the copy engine."""

import ctypes

from cuda.bindings import driver as cu

from estoc.runtime.driver import check
from estoc.runtime.launch import TensorMap

BYTES = 128

# Any aligned address will do: each call puts in the real one.
_PLACEHOLDER = 1 << 20


def encode(tensor: TensorMap, destination: int) -> None:
    """Write the map's 128 bytes at `destination`. Reads outside the tensor give zeros; writes are dropped."""
    size = tensor.dtype.itemsize
    box = (
        *tensor.block[:-2],
        tensor.lines or tensor.block[-2] // tensor.parts,
        tensor.swizzle_bytes // size or tensor.block[-1],
    )
    if tensor.woven:
        box = (box[2] // (tensor.shape[1] * tensor.shape[2]), *tensor.shape[1:3], box[3])
    swizzle = f"{tensor.swizzle_bytes}B" if tensor.swizzle_bytes else "NONE"
    element, shape = "TFLOAT32" if tensor.tf32 else f"UINT{8 * size}", tensor.shape
    if tensor.form == "padded_fp4":  # the driver counts codes, not bytes
        element, shape = "16U4_ALIGN16B", (*shape[:-1], 2 * shape[-1])
    encoded = check(
        cu.cuTensorMapEncodeTiled(
            getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
            len(box),
            _PLACEHOLDER,
            [cu.cuuint64_t(extent) for extent in reversed(shape)],
            [cu.cuuint64_t(stride * size) for stride in reversed(tensor.strides[:-1])],
            [cu.cuuint32_t(extent) for extent in reversed(box)],
            [cu.cuuint32_t(1)] * len(box),
            cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
            getattr(cu.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}"),
            cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
            cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
        )
    )
    ctypes.memmove(destination, encoded.getPtr(), BYTES)
    span = size * (1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.strides, strict=True)))
    if span < 128 * 1024 and check(cu.cuDriverGetVersion()) <= 13010:
        # Drivers up to 13.1 can set a bit that is only valid from 128 KiB; CUTLASS and Triton clear it too.
        ctypes.c_uint64.from_address(destination + 8).value &= ~(1 << 21)
