"""One product's way from tensors to a launch. All that depends only on shapes and strides is done once."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from estoc.gemm.options import Options
from estoc.gemm.problem import Problem
from estoc.ops import lowering, overlap
from estoc.ops.lowering import Form
from estoc.runtime import executor, memory

_REMEMBERED = 2048
_calls: dict[tuple[Any, ...], "Call"] = {}

Compute = Callable[[Sequence[Tensor], Sequence[float]], None]


def run(
    form: Form,
    inputs: tuple[Tensor, ...],
    floats: tuple[float, ...],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
    kind: type["Call"] | None = None,
) -> Tensor:
    """`inputs` are the operands and then the addends; `floats` are alpha and then the addends' scales."""
    zeros = (floats[0] == 0, floats[-1] == 0 and len(floats) > 1)
    key: list[Any] = [form, out_dtype, zeros, executor.stand_in.get(), *options.items()]
    try:
        for x in inputs if out is None else (*inputs, out):
            key += (type(x), x.shape, x.stride(), x.dtype, x.device, x.data_ptr() & 15, x.is_neg())
        call = _calls.get(found := tuple(key))
    except (AttributeError, RuntimeError, TypeError):
        call, found = None, ()  # an option is a list, or this is no plain tensor and Call will say so
    if call is None:
        call = (kind or Call)(form, inputs, out, out_dtype, zeros, Options.read(options))
        if len(_calls) >= _REMEMBERED:
            for stale in list(_calls)[: _REMEMBERED // 4]:
                _calls.pop(stale, None)
        if found and (out is None or out.shape == call.shape):
            _calls[found] = call

    if out is None:
        out = call.allocate()
    else:
        call.accept(out, inputs)
    call.compute((inputs[0], inputs[1], out, *inputs[2:]), floats)
    return out


class Call:
    """What every call with the same shapes, strides, types and options shares. It keeps no tensor alive."""

    def __init__(
        self,
        form: Form,
        inputs: Sequence[Tensor],
        out: Tensor | None,
        out_dtype: torch.dtype | None,
        zeros: Sequence[bool],
        options: Options,
    ) -> None:
        self._form = form
        self.shape, self.dtype = lowering.check(form, inputs, out, out_dtype)
        self.device = inputs[0].device
        if out is None or out.shape != self.shape:
            out = torch.empty(self.shape, dtype=self.dtype, device="meta")
        overlap.check_distinct_elements(out)
        self.allocate = memory.allocator(self.shape, out.stride(), self.dtype, self.device)
        self._spans = [overlap.byte_span(tensor) for tensor in (*inputs, out)]
        self.compute = self._computation(inputs, out, zeros, options)

    def accept(self, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """Make ready to write into the caller's `out`."""
        if out.shape != self.shape:  # it is empty, so PyTorch's rule is to resize it
            fresh = self.allocate()
            out.set_(fresh.untyped_storage(), 0, fresh.shape, fresh.stride())
        if not out.is_meta:
            overlap.check_apart(out, inputs, self._form.names, self._spans)
        torch.autograd.graph.increment_version(out)

    def _computation(
        self, inputs: Sequence[Tensor], out: Tensor, zeros: Sequence[bool], options: Options
    ) -> Compute:
        form, runner = self._form, executor.for_device(self.device)
        if runner is None or out.numel() == 0:
            return lambda tensors, floats: with_pytorch(form, tensors, floats)
        problem = lowering.lower(form, inputs, out, zeros)
        if problem is None:
            return lambda tensors, floats: _with_copies(form, tensors, floats, options)
        return self._plan(problem, runner, options)

    def _plan(self, problem: Problem, runner: executor.Executor, options: Options) -> Compute:
        from estoc.gemm import builder, plan  # these import Triton, which `import estoc` should not wait for

        return plan.Plan(
            builder.choose(problem, runner.machine, options), runner, self.device, options.deterministic
        )


def with_pytorch(form: Form, tensors: Sequence[Tensor], floats: Sequence[float]) -> None:
    """For devices that have no kernel here. Like the kernels, it sums in float32 and rounds once."""
    a, b, out, *addends = tensors
    if out.numel() == 0:
        return
    lone = not addends and floats[0] == 1 and a.dtype == out.dtype
    wide = torch.promote_types(a.dtype, torch.float32) if a.is_floating_point() and not lone else a.dtype
    left, right = lowering.as_matrices(form, a.to(wide), b.to(wide))
    if floats[0] == 0:
        left, right = left[..., :0], right[..., :0, :]
    with torch._C._DisableAutocast():  # the types are settled already
        total = torch.matmul(left, right).reshape(out.shape) * floats[0]
    for addend, scale in zip(addends, floats[1:], strict=True):
        if scale != 0:
            total += addend.to(wide) * scale
    out.copy_(total)


def _with_copies(form: Form, tensors: Sequence[Tensor], floats: Sequence[float], options: Options) -> None:
    """For what `lower` cannot describe: copy it into one plain batch."""
    a, b, out, *addends = tensors
    results = [lowering.like_matrices(tensor.expand(out.shape), a, b) for tensor in (out, *addends)]
    operands = [side.expand(*results[0].shape[:-2], -1, -1) for side in lowering.as_matrices(form, a, b)]
    flat = tuple(tensor.resolve_neg()[None].flatten(0, -3) for tensor in (*operands, *results[1:]))
    out.copy_(run(_FLAT[len(addends)], flat, tuple(floats), None, out.dtype, vars(options)).view(out.shape))


_FLAT = [Form(("a", "b", "bias", "residual")[:count]) for count in (2, 3, 4)]
