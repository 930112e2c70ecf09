"""One product's way from tensors to a launch. All that depends only on shapes and strides is done once."""

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from estoc.errors import ArgumentError
from estoc.gemm.options import Options
from estoc.ops import activations, custom, dtypes, fused, lowering, overlap, packed, product_torch
from estoc.ops.lowering import Form
from estoc.ops.packed import PACKINGS
from estoc.ops.plans import float32_setting, planned
from estoc.runtime import executor, memory

SUMS_BYTES = 256 << 20  # that wait for a gate's own launch, at any one time


def run(
    form: Form,
    inputs: Sequence[Any],
    floats: Sequence[float],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> Tensor:
    """`inputs` are the operands and then the addends; `floats` are alpha and then the addends' scales."""
    return find(form, inputs, floats, out, out_dtype, options).run(inputs, floats, out)


def find(
    form: Form,
    inputs: Sequence[Any],
    floats: Sequence[float],
    out: Tensor | None,
    out_dtype: torch.dtype | None,
    options: dict[str, Any],
) -> "Call":
    zeros = (floats[0] == 0, floats[-1] == 0 and len(floats) > 1)
    return planned(Call, (*inputs, out), form, out_dtype, zeros, *options.items())


class Call:
    """What every call with the same shapes, strides, types and options shares. It keeps no tensor alive."""

    def __init__(
        self,
        tensors: Sequence[Any],
        form: Form,
        out_dtype: torch.dtype | None,
        zeros: Sequence[bool],
        *options: tuple[str, Any],
    ) -> None:
        *inputs, out = tensors
        self.form, self.carried = form, carried(dict(options))
        self.shape, self.dtype = lowering.check(form, inputs, out, out_dtype)
        self._options = read_options(dict(options), inputs)
        check_function(form, inputs)
        self.device = inputs[0].device
        self._exact = self.dtype == torch.int32 and packed.dtype_of(inputs[0]) in dtypes.BYTES
        if out is None or out.shape != self.shape:
            out = torch.empty(self.shape, dtype=self.dtype, device="meta")
        overlap.check_distinct_elements(out)
        self.allocate = memory.allocator_like(out, self.device)
        self._spans = [overlap.byte_span(packed.stand_in(tensor)) for tensor in (*inputs, out)]
        # A gradient takes its layout from its own operand, whose values need not be kept for that.
        self.blanks = [
            torch.empty_strided(each.shape, each.stride(), dtype=each.dtype, device="meta")
            for each in map(packed.stand_in, inputs[:2])
        ]
        self._plain = not any(type(operand) in PACKINGS for operand in inputs[:2])
        self.runner = executor.for_device(self.device) if out.numel() else None
        self.launch: executor.Run | None = None
        if self.runner and (problem := lowering.lower(form, inputs, out, zeros)):
            # They import Triton, which `import estoc` should not.
            from estoc.gemm import builder, fusion, plan
            from estoc.ops import tuned

            asked = (problem, self.runner.machine, self._options)
            with contextlib.suppress(fusion.UnfusedError):
                choice = tuned.winner(*asked) or min(fusion.candidates(*asked), key=builder.rank)
                self.launch = plan.prepare(choice, self.runner, self._options.deterministic)

    def run(self, inputs: Sequence[Any], floats: Sequence[float], out: Tensor | None = None) -> Tensor:
        if self._exact:
            dtypes.check_whole(floats)
        if out is None:
            out = self.allocate()
        else:
            self._accept(out, inputs)
        if not self.launch:
            self._fall_back(inputs, out, floats)
        elif self._plain:
            self.launch((inputs[0], inputs[1], out, *inputs[2:]), floats)
        else:
            self.launch(packed.in_slots(inputs, out), floats)
        return out

    def _accept(self, out: Tensor, inputs: Sequence[Tensor]) -> None:
        """Make ready to write into the caller's `out`."""
        if out.shape != self.shape:  # it is empty, so PyTorch's rule is to resize it
            fresh = self.allocate()
            out.set_(fresh.untyped_storage(), 0, fresh.shape, fresh.stride())
        if not out.is_meta:
            if not self._plain:
                inputs = self._check_parts(out, inputs)
            overlap.check_apart(out, inputs, self.form.names, self._spans)
        torch.autograd.graph.increment_version(out)

    def _check_parts(self, out: Tensor, inputs: Sequence[Any]) -> list[Tensor]:
        """Refuse an `out` that overlaps a packed operand. Gives the inputs with stand-ins for those."""
        for name, operand in zip(self.form.names, inputs, strict=True):
            for part in PACKINGS[type(operand)].parts(operand) if type(operand) in PACKINGS else ():
                overlap.check_apart(out, [part], [name], [overlap.byte_span(part), self._spans[-1]])
        return list(map(packed.stand_in, inputs))

    def _fall_back(self, inputs: Sequence[Any], out: Tensor, floats: Sequence[float]) -> None:
        if self.runner and self.form.activation and self.form.activation.gated:
            _gate_apart(self.form, inputs, out, vars(self._options))
        elif self.runner:
            _with_copies(self.form, inputs, out, floats, vars(self._options))
        elif out.numel() and not out.is_meta:
            product_torch.multiply(self.form, inputs, out, floats)


def carried(options: dict[str, Any]) -> dict[str, Any]:
    """For the gradients. Tiles and splits were chosen for the forward shape, but promises carry over."""
    return {name: options[name] for name in ("deterministic", "backend", "precision") if name in options}


def check_function(form: Form, inputs: Sequence[Any]) -> None:
    activation = form.activation
    if activation and not isinstance(activation.function, str | None):
        extras = inputs[2 + activation.before :][: activation.extras]
        custom.check(activation.function, tuple(each.dtype for each in extras))


def read_options(given: dict[str, Any], inputs: Sequence[Any]) -> Options:
    options = Options.read(given)
    types = [packed.dtype_of(operand) for operand in inputs[:2]]
    if types != [torch.float32] * 2:
        if options.precision:
            found = " and ".join(dict.fromkeys(map(packed.type_name, inputs[:2])))
            raise ArgumentError(f"precision={options.precision!r} is for float32 operands, not {found}")
    elif options.precision is None and float32_setting("cuda", "matmul") == "tf32":
        return replace(options, precision="tf32")
    return options


def _with_copies(
    form: Form, inputs: Sequence[Any], out: Tensor, floats: Sequence[float], options: dict[str, Any]
) -> None:
    """For what `lower` cannot describe: copy it into plain matrices, or into one plain batch of them."""
    a, b, *addends = inputs
    addends = [addend.resolve_neg().expand(out.shape) for addend in addends]
    if form.transposed:
        width = b.shape[:-1].numel()
        operands = [_as_matrix(a), _as_matrix(b)]
        addends = [addend.reshape(-1, width) for addend in addends]
    else:
        results = [lowering.like_matrices(tensor, a, b) for tensor in (out, *addends)]
        sides = [side.expand(*results[0].shape[:-2], -1, -1) for side in lowering.as_matrices(form, a, b)]
        operands = [side.resolve_neg()[None].flatten(0, -3) for side in sides]
        addends = [addend[None].flatten(0, -3) for addend in results[1:]]
        form = _BATCHED[len(addends)]
    out.copy_(run(form, (*operands, *addends), tuple(floats), None, out.dtype, options).view(out.shape))


def before_gate(form: Form, inputs: Sequence[Any]) -> tuple[Form, list[Any]]:
    """The product that gives a gate its input, with x and the addends as matrices."""
    assert form.activation
    (x, weight), count = inputs[:2], 2 + form.activation.before
    shape = (*x.shape[:-1], weight.shape[0])
    allowed = dtypes.addends(packed.dtype_of(x), packed.dtype_of(weight), torch.float32)
    addends = [each if each.dtype in allowed else each.float() for each in inputs[2:count]]
    addends = [each.resolve_neg().expand(shape).reshape(-1, shape[-1]) for each in addends]
    return fused.form(form.names[:count], None, False), [_as_matrix(x), _as_matrix(weight), *addends]


def _gate_apart(form: Form, inputs: Sequence[Any], out: Tensor, options: dict[str, Any]) -> None:
    """Two launches for each slab of rows. The sums between them are float32, so they are rounded once."""
    assert form.activation
    first, (x, weight, *addends) = before_gate(form, inputs)
    rows, name, interleaved = (
        out.view(-1, out.shape[-1]),
        form.activation.function,
        form.activation.interleaved,
    )
    residuals = [
        each.resolve_neg().expand(out.shape).reshape(rows.shape) for each in inputs[len(first.names) :]
    ]
    for top, end in packed.slabs(len(rows), 4 * weight.shape[0], SUMS_BYTES):
        part = slice(top, end)
        given = (packed.rows(x, top, end), weight, *(each[part] for each in addends))
        sums = run(first, given, (1,) * (len(given) - 1), None, torch.float32, options)
        activations.write(sums, name, interleaved, [each[part] for each in residuals], rows[part])
        del sums


def _as_matrix(operand: Any) -> Any:
    packing = PACKINGS.get(type(operand))
    return packing.flattened(operand) if packing else operand.resolve_neg()[None].flatten(0, -2)


_BATCHED = [Form(("a", "b")), Form(("a", "b", "c"))]
