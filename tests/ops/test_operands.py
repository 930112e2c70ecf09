"""Narrow, quantised and float32 operands: which types multiply, what they give, and how they are lowered."""

import contextlib
from dataclasses import replace

import pytest
import torch
from support import assert_exact, column_major

import estoc
from estoc.formats.catalog import FORMATS
from estoc.ops import lowering, packed, products, samples

E4M3, E5M2, BF16, F32 = torch.float8_e4m3fn, torch.float8_e5m2, torch.bfloat16, torch.float32


def small(*shape, dtype):
    return torch.randint(-4, 5, shape).to(dtype)


def any_bytes(*shape, dtype):
    return torch.randint(256, shape, dtype=torch.uint8).view(dtype)


def lowered(x, weight):
    out = torch.empty(*x.shape[:-1], weight.shape[0], dtype=BF16, device="meta")
    return lowering.lower(products.LINEAR, (x, weight), out, (False, False))


@pytest.mark.parametrize("first", [torch.int8, torch.uint8])
@pytest.mark.parametrize("second", [torch.int8, torch.uint8])
def test_integers_give_exact_int32(first, second):
    a, b = any_bytes(5, 3000, dtype=first), any_bytes(3000, 7, dtype=second)
    c = torch.randint(-(2**28), 2**28, (7,), dtype=torch.int32)
    exact = a.long() @ b.long()
    assert estoc.matmul(a, b).dtype == torch.int32
    assert torch.equal(estoc.matmul(a, column_major(b)), exact.int())
    assert torch.equal(estoc.addmm(c, a, b, alpha=3.0, beta=-5), (3 * exact - 5 * c.long()).int())
    assert torch.equal(estoc.linear(a, b.T, out_dtype=F32), exact.float())


def test_an_int32_output_needs_whole_scales():
    a, c = small(4, 4, dtype=torch.int8), small(4, dtype=torch.int32)
    estoc.addmm(c, a, a, alpha=2**24)
    for name, value in (("alpha", 0.5), ("beta", 2**24 + 1), ("alpha", float("nan"))):
        with pytest.raises(ValueError, match=f"{name} is .* whole number"):
            estoc.addmm(c, a, a, **{name: value})
    assert_exact(estoc.addmm(c, a, a, alpha=0.5, out_dtype=F32), c + a.double() @ a.double() / 2)


def test_the_cpu_also_gives_the_operands_own_type():
    a, b = any_bytes(4, 9, dtype=torch.int8), small(4, 4, dtype=E4M3)
    assert torch.equal(estoc.matmul(a, a.T, out=torch.empty(4, 4, dtype=torch.int8)), a @ a.T)
    assert torch.equal(estoc.matmul(b, b, out_dtype=E4M3).float(), (b.float() @ b.float()).to(E4M3).float())
    with pytest.raises(estoc.UnsupportedError, match=r"int8 output.*out_dtype=torch\.int32"):
        estoc.explain(estoc.matmul, a, a.T, out_dtype=torch.int8, arch="sm_90a")


@pytest.mark.parametrize(
    ("first", "second"), [(E4M3, E4M3), (E4M3, E5M2), (BF16, E5M2), (E4M3, BF16), (BF16, torch.int8)]
)
def test_narrow_floats_give_bfloat16(first, second):
    x, weight, bias = small(2, 5, 64, dtype=first), small(9, 64, dtype=second), small(9, dtype=BF16)
    with torch.autocast("cpu", BF16):
        result = estoc.linear(x, weight, bias)
    assert result.dtype == BF16
    assert_exact(result, x.double() @ weight.double().T + bias)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda of: estoc.matmul(of(E4M3), of(torch.int8)), "b is torch.int8, but a is torch.float8_e4m3fn"),
        (lambda of: estoc.matmul(of(BF16), of(E4M3)), "b is torch.float8_e4m3fn, but a is"),
        (lambda of: estoc.linear(of(BF16), of(torch.uint8)), "weight is torch.uint8"),
        (lambda of: estoc.linear(of(torch.uint8), estoc.quantize(of(F32), "fp8")), "x is torch.uint8"),
        (lambda of: estoc.matmul(of(E4M3), of(E4M3), out_dtype=torch.int32), "cannot give"),
        (lambda of: estoc.addmm(of(F32), of(torch.int8), of(torch.int8)), "c is torch.float32"),
        (lambda of: estoc.matmul(of(BF16), of(BF16), precision="tf32"), "is for float32 operands"),
        (lambda of: estoc.matmul(of(F32), of(F32), precision="fast"), "precision must be one of"),
    ],
)
def test_types_that_do_not_fit(call, message):
    with pytest.raises(ValueError, match=message):
        call(lambda dtype: small(8, 8, dtype=dtype))


@pytest.mark.parametrize("dtype", [torch.float64, torch.complex64, torch.int32])
def test_what_no_gpu_kernel_multiplies(site, dtype):
    a = site.integers(8, 8, dtype=dtype)
    with pytest.raises(estoc.UnsupportedError, match=f"no GPU kernel for {dtype} operands"):
        estoc.matmul(a, a)


@pytest.mark.parametrize("format", FORMATS, ids=str)
def test_a_quantised_batch(format):
    x, weight = (
        estoc.quantize(torch.randn(shape), format.name, element=format.element.name)
        for shape in ((2, 3, 5, 200), (7, 200))
    )
    result = estoc.linear(x, weight)
    assert result.dtype == BF16
    torch.testing.assert_close(result, (x.dequantize() @ weight.dequantize().T).bfloat16())

    rows = packed.PACKINGS[estoc.Quantized].flattened(x)
    assert torch.equal(rows.dequantize(), x.dequantize().view(30, 200))
    assert (lowered(x, weight) is None) == (format.block[0] > 1)
    problem = lowered(rows, weight)
    assert (problem.m, problem.n, problem.k, problem.batches, problem.kind) == (30, 7, 200, 1, "narrow")
    slots = [side.encoding.scales.slot for side in (problem.a, problem.b) if side.encoding]
    slots += [factor.matrix.slot for factor in problem.factors]
    assert sorted(slots) == list(range(3, 3 + problem.extras))


def test_a_quantised_x_times_a_plain_weight(site):
    x, weight = estoc.quantize(site.integers(2, 20, 64), "nvfp4"), site.integers(24, 64)
    x = replace(x, global_scale=2.0 ** site.integers(2, 20, dtype=F32))
    bias, residual = site.integers(24), site.integers(20, 2, 24).transpose(0, 1)
    expected = x.dequantize(torch.float64) @ weight.double().T + bias
    assert_exact(estoc.linear(x, weight, bias, out_dtype=F32), expected)
    assert_exact(estoc.linear(x, weight, bias, residual=residual, out_dtype=F32), expected + residual)


@pytest.mark.parametrize("name", ["bf16", "f32", "e4m3", "int8", "fp8", "fp8_row:e5m2", "int8_row"])
def test_a_sparse_weight(name):
    types = samples.read_types(("x", "weight"), f"sparse_{name}", None)
    x, weight = map(samples.converted, (small(2, 5, 70, dtype=F32), small(9, 70, dtype=F32)), types)
    assert samples.type_of(weight) == types[1]
    result = estoc.linear(x, weight)
    assert result.dtype == samples.default_result(*types) == {"f32": F32, "int8": torch.int32}.get(name, BF16)
    torch.testing.assert_close(result, (packed.dense(x, F32) @ weight.dequantize().T).to(result.dtype))
    problem = lowered(x, weight)
    assert (problem.m, problem.n, problem.k, problem.kind) == (10, 9, 70, "sparse")
    slots = [problem.b.metadata.slot, *(factor.matrix.slot for factor in problem.factors)]
    assert sorted(slots) == list(range(3, 3 + problem.extras))


def test_what_a_sparse_weight_does_not_multiply():
    x = torch.randn(8, 64).bfloat16()
    wide, narrow = (estoc.sparsify(each, prune=True) for each in (x, estoc.quantize(x, "fp8")))
    for other in (x, estoc.quantize(x, "mxfp8"), estoc.quantize(x, "int8_row")):
        with pytest.raises(ValueError, match=r"estoc.quantize\(x, 'fp8_row'\)"):
            estoc.linear(other, narrow)
    with pytest.raises(ValueError, match="multiplies the same type"):
        estoc.linear(x.half(), wide)
    with pytest.raises(estoc.UnsupportedError, match="x is Sparse"):
        estoc.linear(wide, x)
    with torch.autocast("cpu", torch.float16):
        assert torch.equal(estoc.linear(x.float(), wide), estoc.linear(x, wide))


def test_a_weight_whose_memory_moves_is_looked_at_again():
    x, weight = torch.ones(3, 32), estoc.quantize(torch.ones(4, 32), "mxfp4")
    before = packed.unpack(weight)[0]
    weight.data.data = column_major(weight.data)
    assert packed.unpack(weight)[0] is not before
    assert estoc.linear(x, weight).eq(32).all()


@contextlib.contextmanager
def float32_setting(name):
    torch.set_float32_matmul_precision(name)
    try:
        yield
    finally:
        torch.set_float32_matmul_precision("highest")


def test_precision_follows_pytorchs_setting_and_reaches_the_backward_pass(monkeypatch):
    from estoc.gemm import builder

    seen, candidates = [], builder.candidates

    def spy(problem, machine, options):
        seen.append(options.precision)
        return candidates(problem, machine, options)

    monkeypatch.setattr(builder, "candidates", spy)
    a, b = small(8, 16, dtype=F32), small(16, 24, dtype=F32)
    with estoc.simulate("sm_80"):
        estoc.matmul(a, b)
        with float32_setting("high"):
            estoc.matmul(a, b)
            estoc.matmul(a.bfloat16(), b.bfloat16())
            estoc.matmul(a.requires_grad_(), b, precision="bf16x9").sum().backward()
        with torch.autocast("cpu", torch.float16):
            estoc.matmul(a, b, precision="bf16x9")
    assert seen == [None, "tf32", None, "bf16x9", "bf16x9", None]


@pytest.mark.compiles
def test_build_takes_a_format():
    kernel = estoc.build("sm_80", a="bf16", b="mxfp4", out="f32", tile=(64, 64, 64))
    x, weight = small(8, 64, dtype=BF16), estoc.quantize(small(24, 64, dtype=BF16), "mxfp4")
    with estoc.simulate("sm_80"):
        assert_exact(kernel(x, weight), x.double() @ weight.dequantize().double().T)
        with pytest.raises(ValueError, match="b is mxfp8, but this kernel was built for mxfp4"):
            kernel(x, estoc.quantize(x, "mxfp8"))


def test_scales_that_are_exchanged_in_place_are_looked_at_again(hopper):
    """By `.data`, as FSDP's mixed precision casts a model's buffers."""
    x, weight = hopper.integers(8, 256), estoc.quantize(hopper.normal(16, 256), "fp8_group")
    wanted = estoc.linear(x, weight)
    weight.scales.data = weight.scales.T.contiguous().T
    torch.testing.assert_close(estoc.linear(x, weight), wanted)
    weight.scales.data = weight.scales.bfloat16()
    with pytest.raises(ValueError, match="needs scales of"):
        estoc.linear(x, weight)
    with pytest.raises(ValueError, match="needs scales of"):
        weight.dequantize()
