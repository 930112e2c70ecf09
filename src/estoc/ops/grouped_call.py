"""A grouped product's way from tensors to a launch. What depends only on shapes and strides is done once."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.formats.quantized import Quantized
from estoc.formats.sparse import Sparse
from estoc.gemm.options import Options
from estoc.gemm.problem import ALIGNMENT, Factor, Groups, Matrix, Problem
from estoc.ops import activations, call, dtypes, fused, lowering, packed, product_torch
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import planned
from estoc.runtime import executor, memory

PLAIN = {biased: fused.form(("x", "weight", *["bias"] * biased), None, False) for biased in (False, True)}


def run(
    form: Form, inputs: Sequence[Any], offsets: Tensor, out_dtype: torch.dtype | None, options: dict[str, Any]
) -> Tensor:
    """`inputs` are a, b and perhaps a bias.

    With a batch as b, each group of a's rows is multiplied by its own b.T. Else each gives its a.T @ b.
    """
    return planned(Call, tensors := (*inputs, offsets), form, out_dtype, *options.items()).run(tensors)


class Call:
    """What every call with the same shapes, strides, types and options shares. It keeps no tensor alive."""

    def __init__(self, tensors: Sequence[Any], form: Form, out_dtype: Any, *options: tuple[str, Any]) -> None:
        *inputs, offsets = tensors
        self._asked = form, out_dtype, dict(options)
        shape, self.dtype = check(form, inputs, offsets, out_dtype)
        out, chosen = torch.empty(shape, dtype=self.dtype, device="meta"), read_options(dict(options))
        call.check_function(form, inputs)
        self.allocate = memory.allocator_like(out, offsets.device)
        runner = executor.for_device(offsets.device)
        self.launch: executor.Run | None = None
        self._copies, self._unfused = bool(runner) and not all(map(_is_plain, tensors)), False
        if runner and not self._copies and (problem := lower(form, inputs, offsets, out)):
            from estoc.gemm import builder, fusion, plan  # they import Triton

            try:
                choice = min(fusion.candidates(problem, runner.machine, chosen), key=builder.rank)
                self.launch = plan.prepare(choice, runner, chosen.deterministic)
            except fusion.UnfusedError:
                self._unfused = True

    def run(self, tensors: Sequence[Any], floats: Sequence[float] = (1, 1)) -> Tensor:
        """`tensors` are the inputs and then the offsets."""
        if self.launch:
            self.launch(packed.in_slots(tensors, out := self.allocate()), floats)
            return out
        (*inputs, offsets), (form, out_dtype, options) = tensors, self._asked
        if self._copies:
            return run(form, list(map(_plain, inputs)), _plain(offsets), out_dtype, options)
        out = self.allocate()
        if self._unfused:
            _gate_apart(form, inputs, offsets, out, options)
        elif not out.is_meta:
            _with_pytorch(form, inputs, offsets, out)
        return out


def read_options(given: dict[str, Any]) -> Options:
    options = Options.read(given)
    if options.precision:
        raise UnsupportedError("groups of float32 are multiplied by FMA, with no precision=", "bfloat16")
    return options


def check_weight(weight: Any) -> None:
    if isinstance(weight, Sparse):
        raise UnsupportedError("a grouped product takes no Sparse weight", "a dense or quantised one")
    if not isinstance(weight, Tensor | Quantized):
        raise TypeError(f"weight must be a torch.Tensor or Quantized, not {type(weight).__name__}")
    if len(weight.shape) != 3 or weight.shape[0] == 0:
        wanted = "[experts, N, K], with at least one expert"
        raise ArgumentError(f"weight must have shape {wanted}, not {tuple(weight.shape)}")


def check(
    form: Form, inputs: Sequence[Any], offsets: Tensor, out_dtype: Any, also: tuple[type, ...] = ()
) -> tuple[tuple[int, ...], torch.dtype]:
    """The output's shape and type, or an error that names the argument at fault."""
    a, b, *biases = inputs
    if len(b.shape) == 2:  # only gradients come here
        return (offsets.shape[0], a.shape[1], b.shape[1]), out_dtype or a.dtype
    experts, n, _ = b.shape
    for name, tensor in (("offsets", offsets), *zip(form.names[1:], inputs[1:], strict=True)):
        if name != "weight" or type(tensor) not in PACKINGS:
            lowering.check_plain(name, tensor, also)
    if offsets.dtype not in (torch.int32, torch.int64) or offsets.shape != (experts,):
        found = f"{offsets.dtype} {tuple(offsets.shape)}"
        raise ArgumentError(f"offsets must be int32 or int64, one for each of {experts} experts, not {found}")
    if biases and biases[0].shape != (experts, n):
        raise ArgumentError(f"bias must have shape {(experts, n)}, not {tuple(biases[0].shape)}")
    shape, dtype = lowering.check(form, [a, *(each[0] for each in inputs[1:])], None, out_dtype, also)
    if len(shape) != 2:
        raise ArgumentError(f"x must have shape [rows, K], not {tuple(a.shape)}")
    if offsets.device != a.device:
        raise ArgumentError(f"offsets is on {offsets.device}, but x is on {a.device}")
    if isinstance(a, Quantized) and a.format.block[0] > 1:
        raise UnsupportedError(f"x is {a.format}, whose blocks of rows groups would cut", "'fp8_group'")
    return shape, dtype


def _is_plain(operand: Any) -> bool:
    """Whether the kernels read it as it lies. Groups start on any row, so rows must be the slow axis."""
    if not isinstance(operand, Tensor) or operand.is_neg():
        return not isinstance(operand, Tensor)
    if operand.dim() == 2 and operand.numel():
        (rows, cols), (down, across) = operand.shape, operand.stride()
        return (across == 1 or cols == 1) and (down >= cols or rows == 1)
    return operand.dim() != 1 or operand.is_contiguous()


def _plain(operand: Any) -> Any:
    return operand if _is_plain(operand) else operand.resolve_neg().contiguous()


def lower(form: Form, inputs: Sequence[Any], offsets: Tensor, out: Tensor) -> Problem | None:
    """The slots are a, b, out, the bias, the offsets and the other parts. None if there is no product."""
    a, b, *biases = map(_plain, inputs)
    dtypes.check_for_kernels((packed.dtype_of(a), packed.dtype_of(b)), out.dtype)
    if not out.numel() or not a.shape[0]:
        return None
    batch, slot = (1, len(offsets)), 3 + len(biases)
    if len(b.shape) == 2:
        left, right = (_by_rows(_matrix(index, side)).transposed() for index, side in enumerate((a, b)))
        return Problem(
            left, right, _matrix(2, out), (), batch, extras=1, groups=Groups(slot, offsets.dtype, 2)
        )

    shape = a.shape[0], b.shape[1]
    left, row_factors, extra = _operand(a, 0, slot + 1, shape)
    right, col_factors, extra = _operand(b, 1, extra, shape)
    problem = Problem(
        left if isinstance(a, Quantized) else _by_rows(left),
        right,
        _by_rows(_matrix(2, out)),
        tuple(_matrix(3, bias[:, None].expand(-1, *shape)) for bias in biases),
        batch,
        (*row_factors, *col_factors),
        extras=extra - slot,
        activation=form.activation,
        groups=Groups(slot, offsets.dtype, 0),
    )
    # Where only one operand is narrow, the kernels want it second.
    return problem.swapped() if left.dtype.itemsize < right.dtype.itemsize else problem


def _matrix(slot: int, tensor: Tensor) -> Matrix:
    *batch, down, across = (
        step * (size > 1) for size, step in zip(tensor.shape, tensor.stride(), strict=True)
    )
    shape, aligned = (tensor.shape[-2], tensor.shape[-1]), tensor.data_ptr() % ALIGNMENT == 0
    return Matrix(slot, tensor.dtype, shape, (down, across), (0, sum(batch)), aligned)


def _by_rows(matrix: Matrix) -> Matrix:
    """With strides that keep its rows the slow axis, even if it has only one row or column."""
    return replace(matrix, strides=(matrix.strides[0] or matrix.shape[1], 1))


def _operand(operand: Any, slot: int, extra: int, shape: tuple[int, int]) -> tuple[Matrix, list[Factor], int]:
    """Its matrix, its factors of an output of `shape`, and the slot after its last part."""
    if type(operand) not in PACKINGS:
        return _matrix(slot, operand), [], extra
    packing, batched = PACKINGS[type(operand)], len(operand.shape) == 3
    parts = dict(zip((slot, extra, extra + 1), packing.parts(operand), strict=False))
    described = packing.matrix(operand[0] if batched else operand, slot, extra)
    assert described  # one matrix has no axes to merge

    def for_all(matrix: Matrix) -> Matrix:
        part = parts[matrix.slot]
        step = part.stride(0) if batched and part.dim() and len(part) > 1 else 0
        return replace(matrix, batch_strides=(0, step))

    data, scales = described
    if data.encoding:
        data = replace(data, encoding=replace(data.encoding, scales=for_all(data.encoding.scales)))
    factors = []
    for scale in scales:
        steps = (0, scale.step) if slot else (scale.step, 0)
        matrix = Matrix(scale.slot, torch.float32, shape, steps, base_aligned=scale.aligned)
        factors.append(Factor(for_all(matrix), scale.divides))
    return for_all(data), factors, extra + len(parts) - 1


def before_gate(inputs: Sequence[Any]) -> tuple[Form, list[Any]]:
    """The float32 product that gives a gate its input."""
    return PLAIN[len(inputs) > 2], [*inputs[:2], *(bias.float() for bias in inputs[2:])]


def _gate_apart(
    form: Form, inputs: Sequence[Any], offsets: Tensor, out: Tensor, options: dict[str, Any]
) -> None:
    """Two launches for each slab of rows, whose offsets the kernel clamps. Every gate gives zero at zero."""
    assert form.activation
    first, (x, *others) = before_gate(inputs)
    step = max(1, call.SUMS_BYTES // (8 * out.shape[1]))
    for top in range(0, len(out), step):
        end, ends = min(top + step, len(out)), offsets.clamp(min=0) - top if top else offsets
        sums = run(first, (packed.rows(x, top, end), *others), ends, torch.float32, options)
        activations.write(sums, form.activation.function, form.activation.interleaved, (), out[top:end])
        del sums


def _with_pytorch(form: Form, inputs: Sequence[Any], offsets: Tensor, out: Tensor) -> None:
    """For devices that have no kernel here, and for products with no rows."""
    out.zero_()
    if executor.for_device(out.device):
        return
    (a, b, *_), ends = inputs, offsets.tolist()
    for index, (start, end) in enumerate(zip([0, *ends], ends, strict=False)):
        if not start <= end <= a.shape[0]:
            rule = f"offsets must rise from 0 to at most x's {a.shape[0]} rows"
            raise ArgumentError(f"{rule}, but offsets[{index}] is {end}" + f" after {start}" * (end < start))
        if start == end or not out.numel():
            continue
        if len(b.shape) == 2:
            product_torch.multiply(form, (a[start:end].T, b[start:end].T), out[index], (1,))
        else:
            own = packed.rows(a, start, end), *(each[index] for each in inputs[1:])
            product_torch.multiply(form, own, out[start:end], (1,) * (len(own) - 1))
