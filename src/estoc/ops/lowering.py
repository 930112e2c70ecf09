"""Check a product's tensors by PyTorch's rules, and describe them to the builder without copying them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError, UnsupportedError
from estoc.gemm.activation import Activation
from estoc.gemm.problem import ALIGNMENT, Matrix, Problem
from estoc.ops import dtypes, packed
from estoc.ops.packed import PACKINGS, type_name


@dataclass(frozen=True, eq=False)
class Form:
    """How one function spells a product."""

    names: tuple[str, ...]  # of the two operands, then of the addends that were given
    transposed: bool = False  # whether the second operand is N x K
    matrices_only: bool = False
    activation: Activation | None = None


def is_any_type(name: str) -> bool:
    """Whether this addend's type is free of the operands': a scale, or an extra."""
    return name.endswith(("_scale", "]"))


def addend_shapes(form: Form, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
    """What each addend broadcasts to, given the output's shape."""
    count, activation = len(form.names) - 2, form.activation
    if not activation or not activation.gated:
        return [shape] * count
    return [(*shape[:-1], 2 * shape[-1])] * activation.before + [shape] * (count - activation.before)


def check(
    form: Form,
    inputs: Sequence[Any],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    also: tuple[type, ...] = (),
) -> tuple[tuple[int, ...], torch.dtype]:
    """The output's shape and type, or an error that names the argument at fault.

    Tensors with a dispatch of their own are refused, unless their type is among `also`.
    """
    named = dict(zip(form.names, inputs, strict=True)) | ({} if out is None else {"out": out})
    (first, a), (second, b), *_ = named.items()
    for name, tensor in named.items():
        if type(tensor) in PACKINGS and form.transposed and name in form.names[:2]:
            for part in PACKINGS[type(tensor)].parts(tensor):
                check_plain(f"a part of {name}", part, also)
            # Checks the parts again, since an assignment to `.data` may have cast them.
            replace(tensor)  # type: ignore[type-var]
        else:
            check_plain(name, tensor, also)
        if tensor.device != a.device:
            raise ArgumentError(f"{name} is on {tensor.device}, but {first} is on {a.device}")
    packed.check_sparse(a, b, form.names)
    types = packed.dtype_of(a), packed.dtype_of(b)
    allowed = dtypes.results(*types, form.transposed, type(a) in PACKINGS or type(b) in PACKINGS)
    if not allowed:
        raise ArgumentError(f"{second} is {type_name(b)}, but {first} is {type_name(a)}")

    dtype = out_dtype or (allowed[0] if out is None else out.dtype)
    if not isinstance(dtype, torch.dtype):
        raise ArgumentError(f"out_dtype must be a torch.dtype, such as torch.float32, not {dtype!r}")
    if dtype not in allowed:
        name, operands = "out_dtype" if out_dtype else "out", dict.fromkeys(map(type_name, (a, b)))
        raise ArgumentError(f"{name} is {dtype!r}, which a product of {' and '.join(operands)} cannot give")

    shape = product_shape(form, a.shape, b.shape)
    if form.activation:
        shape = activated(form.activation, shape, b.shape, dtype)
    for name, addend, wanted in zip(form.names[2:], inputs[2:], addend_shapes(form, shape), strict=True):
        if is_any_type(name):
            known = (*dtypes.FLOATS, dtype, *(() if name.endswith("_scale") else dtypes.WHOLE_EXTRAS))
            if addend.dtype not in known:
                names = ", ".join(map(str, dict.fromkeys(known)))
                raise ArgumentError(f"{name} is {addend.dtype}, but must be one of {names}")
        elif addend.dtype not in dtypes.addends(*types, dtype):
            given = f"{first} is {type_name(a)} and the output {dtype}"
            raise ArgumentError(f"{name} is {addend.dtype}, but {given}")
        if _broadcast(addend.shape, wanted) != wanted:
            seen = slice(-1 if name == "row_scale" else None)  # it was given without its last axis
            raise ArgumentError(
                f"{name} has shape {tuple(addend.shape)[seen]}, which does not broadcast to {wanted[seen]}"
            )
    if out is not None:
        check_out(out, shape, dtype)
    return shape, dtype


def activated(
    activation: Activation, shape: tuple[int, ...], weight: Sequence[int], dtype: torch.dtype
) -> tuple[int, ...]:
    """The output's shape, from that of the sums."""
    if len(weight) != 2:
        raise ArgumentError(f"with an activation or scales, weight must be a matrix, not {tuple(weight)}")
    if not dtype.is_floating_point or dtype.itemsize == 1:
        raise ArgumentError(f"an activation or scales need a float out_dtype of 16 bits or more, not {dtype}")
    if not activation.gated:
        return shape
    if weight[0] % 2:
        rows = f"a gate's row and an up's for each output, but weight has {weight[0]} rows"
        raise ArgumentError(f"{activation.function} needs {rows}")
    return (*shape[:-1], shape[-1] // 2)


def check_out(out: Tensor, shape: Sequence[int], dtype: torch.dtype) -> None:
    if out.dtype != dtype:
        raise ArgumentError(f"out is {out.dtype}, but out_dtype is {dtype}")
    if out.shape != shape and out.numel():
        raise ArgumentError(f"out has shape {tuple(out.shape)}, but the product has shape {tuple(shape)}")


def product_shape(form: Form, a: Sequence[int], b: Sequence[int]) -> tuple[int, ...]:
    first, second = form.names[:2]
    for name, shape in ((first, a), (second, b)):
        if len(shape) == 0 or (form.matrices_only and len(shape) != 2):
            wanted = "2 dimensions" if form.matrices_only else "at least 1 dimension"
            raise ArgumentError(f"{name} must have {wanted}, but has shape {tuple(shape)}")
    if form.transposed and len(b) > 2:
        raise ArgumentError(f"{second} must have 1 or 2 dimensions, but has shape {tuple(b)}")
    k, *n = b[::-1] if form.transposed else b[-2:]
    batch = _broadcast(a[:-2], b[:-2])
    if a[-1] != k or batch is None:
        shapes = f"{first} {tuple(a)} and {second} {tuple(b)} cannot be multiplied"
        if a[-1] != k:
            raise ArgumentError(f"{shapes}: K is {a[-1]} in {first} and {k} in {second}")
        raise ArgumentError(f"{shapes}: their batch dimensions do not broadcast")
    return (*batch, *a[-2:-1], *n)


def _broadcast(first: Sequence[int], second: Sequence[int]) -> tuple[int, ...] | None:
    # torch.broadcast_shapes would import sympy, which takes most of a second.
    rank = max(len(first), len(second))
    pairs = list(zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in (first, second)), strict=True))
    return None if any(1 != x != y != 1 for x, y in pairs) else tuple(y if x == 1 else x for x, y in pairs)


def as_matrices(form: Form, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Views of shape [..., M, K] and [..., K, N]."""
    return a[None] if a.dim() == 1 else a, b[:, None] if b.dim() == 1 else b.mT if form.transposed else b


def like_matrices(result: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A view of a tensor of the product's shape, with the axes put back that vector operands dropped."""
    result = result.unsqueeze(-1) if b.dim() == 1 else result
    return result.unsqueeze(-2) if a.dim() == 1 else result


def lower(form: Form, inputs: Sequence[Any], out: Tensor, zeros: Sequence[bool]) -> Problem | None:
    """`zeros` says whether alpha and beta are zero.

    None if the kernels cannot read the tensors as they are: a batch of over two axes, or a lazy sign.
    """
    a, b, *addends = map(packed.stand_in, inputs)
    dtypes.check_for_kernels((a.dtype, b.dtype), out.dtype)
    # As in BLAS, such terms are not read, so a NaN there has no effect. Only addmm's one addend has a scale.
    addends = [] if any(zeros[1:]) else addends
    left, right = as_matrices(form, a, b)
    wanted = zip((out, *addends), (out.shape, *addend_shapes(form, out.shape)), strict=False)
    results = [like_matrices(tensor.expand(shape), a, b) for tensor, shape in wanted]
    (*batch, m, _), n = results[0].shape, right.shape[-1]
    k = 0 if zeros[0] else left.shape[-1]
    views = [left.expand(*batch, -1, -1), right.mT.expand(*batch, -1, -1), *results]
    strides = [
        [step if size > 1 else 0 for size, step in zip(v.shape, v.stride(), strict=True)] for v in views
    ]

    # M is one more batch axis, along which b stays put. Merging it with the others folds the batch into M.
    rows = tuple(0 if slot == 1 else steps[-2] for slot, steps in enumerate(strides))
    axes = _merge([*zip(batch, zip(*(steps[:-2] for steps in strides), strict=True), strict=True), (m, rows)])
    if axes and axes[-1][1][1] == 0:
        m, rows = axes.pop()
    if len(axes) > 2 or any(view.is_neg() for view in views):
        return None
    (outer, outer_steps), (inner, inner_steps) = [(1, (0,) * len(views))] * (2 - len(axes)) + axes

    matrices = []
    for slot, view in enumerate(views):
        shape = (m, k) if slot == 0 else (n, k) if slot == 1 else (m, view.shape[-1])
        steps = (strides[1][-2] if slot == 1 else rows[slot], strides[slot][-1])
        aligned = view.data_ptr() % ALIGNMENT == 0  # for a meta tensor, this is its offset
        matrices.append(
            Matrix(slot, view.dtype, shape, steps, (outer_steps[slot], inner_steps[slot]), aligned)
        )
    plain = Problem(matrices[0], matrices[1], matrices[2], tuple(matrices[3:]), (outer, inner))
    problem = packed.encode(replace(plain, activation=form.activation), inputs)
    # Where only one operand is narrow, the kernels want it second.
    return problem.swapped() if problem and a.dtype.itemsize < b.dtype.itemsize else problem


def _merge(axes: list[tuple[int, tuple[int, ...]]]) -> list[tuple[int, tuple[int, ...]]]:
    """Join neighbouring axes, each a size and every tensor's stride, that all tensors walk as one."""
    merged: list[tuple[int, tuple[int, ...]]] = []
    for size, steps in axes:
        if merged and merged[-1][1] == tuple(size * step for step in steps):
            merged[-1] = (merged[-1][0] * size, steps)
        elif size > 1:
            merged.append((size, steps))
    return merged


def check_plain(name: str, tensor: object, also: tuple[type, ...]) -> None:
    """Refuse anything whose values are not simply what lies at its address."""
    if type(tensor) in PACKINGS:
        rule = f"{name} is {type(tensor).__name__}, which only an operand of estoc.linear may be"
        raise UnsupportedError(rule, f"estoc.linear(x, weight), or a dense {name}")
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a torch.Tensor, not {type(tensor).__name__}")
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise UnsupportedError(f"{name} is sparse, nested or quantised", f"a dense {name}")
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not isinstance(tensor, also):
        raise UnsupportedError(
            f"{name} is a {type(tensor).__name__}, which has its own dispatch", "a plain tensor"
        )
