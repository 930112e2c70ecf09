"""The calls by which `estoc check` judges a family of kernels, each with its reference."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

import estoc
from estoc.ops import packed, samples

_DECOMPOSITIONS: tuple[dict[str, Any], ...] = (
    {"decomposition": "data_parallel"},
    {"decomposition": "stream_k"},
    {"splits": 2, "deterministic": False},
    {"splits": 5},
)


class Case(NamedTuple):
    name: str
    call: Callable[..., Tensor]
    expected: Tensor  # in float64
    tolerance: float = 0  # beyond rounding to the result's type


class Operands(NamedTuple):
    """The types of x and of the weight, by name."""

    a: str
    b: str
    precision: str | None = None

    @property
    def types(self) -> tuple[samples.Type, samples.Type]:
        return samples.read_types(("a", "b"), self.a, self.b)

    def __str__(self) -> str:
        return f"{self.a} x {self.b}" + (f" as {self.precision}" if self.precision else "")


# By the names that `gemm.families` gives them. The first of each is timed; the rest use other code.
OPERANDS = {
    "dense": [Operands("bf16", "bf16")],
    "fp32": [Operands("f32", "f32", precision) for precision in ("bf16x6", "bf16x9", "bf16x3")],
    "tf32": [Operands("f32", "f32", "tf32")],
    "fp8": [Operands("fp8_row", "fp8_row"), Operands("e5m2", "e4m3")],
    "int8": [Operands("int8", "int8"), Operands("int8_row", "int8_row")],
    "fp8_block": [Operands("fp8_group", "fp8_block")],
    "mx": [
        Operands(*names)
        for names in (("mxfp8", "mxfp8"), ("mxfp4", "mxfp4"), ("mxfp8:e5m2", "mxfp4"), ("mxfp4", "mxfp6"))
    ],
    "nvfp4": [Operands("nvfp4", "nvfp4")],
    "weight_only": [Operands("bf16", name) for name in ("nvfp4", "mxfp4", "fp8_block", "int8_row")],
    "sparse": [Operands(name, f"sparse_{name}") for name in ("bf16", "e4m3", "int8")],
}


def products(operands: str, backend: str, device: str) -> Iterator[Case]:
    """Of small integers and scales that are powers of two, whose sums are exact in any order."""
    # Ragged sizes, which on a GPU fill it several times over. With this K, FP4 multiplies FP8 in place.
    m, n, k = shape = (3344, 3728, 896) if device == "cuda" else (272, 144, 384)
    for index, each in enumerate(OPERANDS[operands]):
        make = partial(linear, each, device, backend=backend, precision=each.precision)
        case = make(shape, "TN")
        assert isinstance(case.call, partial)
        choices = estoc.explain(estoc.linear, *case.call.args, **case.call.keywords).choices
        for config in dict.fromkeys(choice.config for choice in choices):
            for how in _DECOMPOSITIONS[-1 if index else 0 :]:
                call = partial(case.call, **config.options(), **how)
                yield Case(f"{each}, {config}, {how}", call, case.expected)
        if not index:
            yield make(shape, "TN", preferred_cluster=(2, 2), splits=3)
            yield make((m - 1, n + 3, k + (8 if operands == "sparse" else 6)), "TN")
        if all(isinstance(type, torch.dtype) for type in each.types):
            yield make(shape, "NT")
    if operands == "dense":
        yield from _with_addends(backend, device, shape)
        yield _gated(linear(OPERANDS["dense"][0], device, shape, "TN", backend=backend))
    if operands in ("dense", "fp32") and backend == "portable":
        for thin in ((m, 9, 13), (1, n + 3, k + 5), (9, 13, 50 * k)):
            yield linear(OPERANDS[operands][0], device, thin, "TN", schedule="thin")
    if operands == "fp32":
        yield from _every_piece(backend, device)
    if operands in ("fp32", "fp8"):
        yield _long_sums(backend, device, torch.float32 if operands == "fp32" else torch.float8_e4m3fn)


def linear(operands: Operands, device: str, shape: tuple[int, int, int], layout: str, **options: Any) -> Case:
    x, weight = samples.layer(shape, layout, operands.types, device, partial(samples.exact, largest=4))
    dtype = torch.int32 if samples.default_result(*operands.types) == torch.int32 else torch.float32
    exact = packed.dense(x, torch.float64) @ packed.dense(weight, torch.float64).T
    call = partial(estoc.linear, x, weight, out_dtype=dtype, **options)
    return Case(f"{operands}, {layout}, {shape}, {options}", call, exact)


def _gated(plain: Case) -> Case:
    exact = torch.nn.functional.silu(plain.expected[:, 0::2]) * plain.expected[:, 1::2]
    call = partial(plain.call, activation="swiglu", interleaved=True)
    return Case(f"SwiGLU of {plain.name}", call, exact, 2**-16 * float(exact.abs().max()))


def _with_addends(backend: str, device: str, shape: tuple[int, int, int]) -> Iterator[Case]:
    (m, n, k), types = shape, (torch.float16, torch.float16, torch.float32)
    for layout, sizes in (("NTN", shape), ("TTT", (m - 1, n + 3, k + 5))):
        a, b, c = (each.random_(-4, 5) for each in samples.product(sizes, layout, types, device))
        added = partial(estoc.addmm, c, a, b, alpha=2, beta=-3, out=torch.empty_like(c), backend=backend)
        yield Case(f"addmm, {layout}, {sizes}", added, 2 * a.double() @ b.double() - 3 * c.double())

    a, b = a.new_empty(3, 1, 136, 72).random_(-4, 5), a.new_empty(1, 2, 72, 136).random_(-4, 5)
    yield Case("a broadcast batch", partial(estoc.matmul, a, b, backend=backend), a.double() @ b.double())


def _long_sums(backend: str, device: str, dtype: torch.dtype) -> Case:
    """Tensor cores truncate, and some keep only 14 bits. Terms of one sign show what that leaves."""
    values = torch.rand(2, 64, 4096, device=device)
    a, b = values if dtype == torch.float32 else (values * 5).floor().to(dtype)
    exact, precision = a.double() @ b.double().T, "bf16x6" if dtype == torch.float32 else None
    call = partial(
        estoc.linear, a, b, out_dtype=torch.float32, backend=backend, precision=precision, splits=1
    )
    return Case("long sums of one sign", call, exact, 2**-19 * float(exact.max()))


def _every_piece(backend: str, device: str) -> Iterator[Case]:
    """Small integers have one bfloat16 piece. Here each sum is one product that just fills a float32."""
    for bits in ((23, 1), (1, 23), (11, 11)):
        a, b = (torch.randint(1 - 2**n, 2**n, (272, 272), device=device).float() for n in bits)
        b *= torch.eye(272, device=device).roll(40, 0)
        a[3, 5] = torch.inf  # the kernel must mend this row
        exact = a.double() @ b.double()
        for precision in ("bf16x6", "bf16x9"):
            call = partial(estoc.matmul, a, b, backend=backend, precision=precision)
            yield Case(f"values of {bits} bits as {precision}", call, exact)


def _plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    if causal:
        scores = scores + scores.new_full(scores.shape[2:], -torch.inf).triu(1)
    return torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1), v)


def _with_gradients(attend: Callable[..., Tensor], tensors: Tensor) -> Tensor:
    """`tensors` stacks q, k, v and the output's gradient; the result the output and three gradients."""
    inputs = [tensor.detach().requires_grad_() for tensor in tensors[:3]]
    out = attend(*inputs)
    return torch.stack([out.detach(), *torch.autograd.grad(out, inputs, tensors[3])])


def attention(backend: str, device: str) -> Iterator[Case]:
    batch, length, heads = (3, 1100, 12) if device == "cuda" else (1, 136, 1)
    for size, causal, dtype in ((64, False, torch.float16), (128, True, torch.bfloat16)):
        tensors = torch.randn(4, batch, length, heads, size, dtype=dtype, device=device)
        plain = partial(_with_gradients, partial(_plain_attention, causal=causal))
        exact = plain(tensors.double())
        call = partial(_with_gradients, partial(estoc.attention, causal=causal, backend=backend), tensors)
        # Twice the error that PyTorch's own operators make in this type.
        yield Case(
            f"head size {size}, {causal=}", call, exact, 2 * float((plain(tensors) - exact).abs().max())
        )
