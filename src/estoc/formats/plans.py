"""Converting weights where there are kernels. What depends only on layout is done once."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.formats.catalog import Format
from estoc.runtime import executor, memo
from estoc.runtime.memory import allocator

Parts = tuple[Tensor, Tensor, Tensor | None]  # data, scales and the global scale

_PLAIN = (Tensor, torch.nn.Parameter)


def quantize(tensor: Tensor, format: Format) -> Parts | None:
    """None where PyTorch's operators must do it."""
    if not _has_memory(tensor):
        return None
    tensor = tensor.resolve_neg() if tensor.is_neg() else tensor
    key = (format.name, format.element.name, *_describe(tensor))
    plan = memo.plans.get(key) or memo.remember(key, _quantizer, tensor, format)
    return plan(tensor)


def dequantize(
    format: Format, shape: torch.Size, parts: Parts, divides: bool, dtype: torch.dtype
) -> Tensor | None:
    """None where PyTorch's operators must do it."""
    data, scales, overall = parts
    tensors = (data, scales, scales if overall is None else overall)
    if dtype == torch.float64 or not all(map(_has_memory, tensors)):
        return None
    key = (format.name, format.element.name, shape, divides, dtype, *map(_describe, tensors))
    plan = memo.plans.get(key) or memo.remember(key, dequantizer, format, shape, tensors, divides, dtype)
    return plan(tensors)


def sparse(tensors: Sequence[Tensor], floats: bool | None) -> bool:
    """Run a kernel of `sparse_kernels` on these, whose first is a batch of matrices. False if none can."""
    if torch.compiler.is_compiling() or not all(map(_has_memory, tensors)):
        return False
    runner = executor.for_device(tensors[0].device)
    if not runner or max(tensors[0].shape[-1], tensors[2].numel()) >= 1 << 30:  # the kernels count in int32
        return False
    key = ("sparse", floats, *map(_describe, tensors))
    run = memo.plans.get(key) or memo.remember(key, _sparse_launch, tensors, floats, runner)
    run(tensors, ())
    return True


def _sparse_launch(tensors: Sequence[Tensor], floats: bool | None, runner: executor.Executor) -> executor.Run:
    from estoc.formats import sparse_kernels

    words, aligned = tensors[2].shape[-2], tensors[1].data_ptr() % 16 == 0
    return runner.prepare(sparse_kernels.launch(tensors[0], words, aligned, floats, runner.machine.target))


def _has_memory(tensor: Tensor) -> bool:
    """False for what stands in for a tensor while a program is traced or transformed."""
    return (
        type(tensor) in _PLAIN and torch._C._has_storage(tensor) and not torch._C._len_torch_dispatch_stack()
    )


def _describe(tensor: Tensor) -> tuple[Any, ...]:
    return (
        tensor.shape,
        tensor.stride(),
        tensor.dtype,
        tensor.device,
        tensor.data_ptr() & 15,
        executor.stand_in.get(),
    )


def _matrix(tensor: Tensor, cols: int) -> Tensor:
    """With its leading axes merged, and contiguous along its rows. A view, if it can be."""
    matrix = tensor.detach().reshape(-1, cols)
    return matrix if matrix.stride(1) == 1 or cols == 1 else matrix.contiguous()


def _new(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    return allocator(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], dtype, device)


def _quantizer(sample: Tensor, format: Format) -> Callable[[Tensor], Parts | None]:
    shape, device = sample.shape, sample.device
    runner = executor.for_device(device)
    if runner is None or not sample.numel():
        return lambda tensor: None
    from estoc.formats import quantize_kernels  # imports Triton, which `import estoc` should not wait for

    source = _matrix(sample, shape[-1])
    copies, aligned = source.data_ptr() != sample.data_ptr(), source.data_ptr() % 16 == 0
    launches = quantize_kernels.launches(
        format, shape, source.stride(0), source.dtype, aligned, runner.machine
    )
    runs = [runner.prepare(launch) for launch in launches]
    new_data = _new(format.data_shape(shape), torch.uint8, device)
    new_scales = _new(format.scale_shape(shape), format.scale_dtype, device)
    new_overall = _new((), torch.float32, device) if format.has_global_scale else None

    def plan(tensor: Tensor) -> Parts:
        data, scales, overall = new_data(), new_scales(), new_overall() if new_overall else None
        source = _matrix(tensor, shape[-1]) if copies else tensor
        slots = [source, data, scales, scales if overall is None else overall]
        if len(runs) > 1:
            slots.append(runner.counters())
        for run in runs:
            run(slots, ())
        return data, scales, overall

    return plan


def dequantizer(
    format: Format, shape: torch.Size, samples: Sequence[Tensor], divides: bool, dtype: torch.dtype
) -> Callable[[Sequence[Tensor]], Tensor | None]:
    """For the data, the scales, and the global scale or else the scales again, if they look like these."""
    device = samples[0].device
    runner = executor.for_device(device)
    if runner is None or not shape.numel():
        return lambda tensors: None
    from estoc.formats import dequantize_kernel

    types = format.scale_dtype, torch.float32 if format.has_global_scale else format.scale_dtype
    for part, wanted in zip(samples[1:], types, strict=True):
        if part.dtype != wanted:  # an assignment to `.data` has cast it
            raise ArgumentError(f"{format} needs scales of {wanted}, not {part.dtype}")
    scale_cols = samples[1].shape[-1] if samples[1].dim() else 1
    widths = (samples[0].shape[-1], scale_cols, 1 if format.has_global_scale else scale_cols)
    matrices = tuple(map(_matrix, samples, widths))
    copies = any(matrix.data_ptr() != part.data_ptr() for matrix, part in zip(matrices, samples, strict=True))
    launch = dequantize_kernel.launch(format, shape, matrices, divides, dtype, runner.machine.target)
    run, new_result = runner.prepare(launch), _new(shape, dtype, device)

    def plan(tensors: Sequence[Tensor]) -> Tensor:
        result = new_result()
        run([*(map(_matrix, tensors, widths) if copies else tensors), result], ())
        return result

    return plan
