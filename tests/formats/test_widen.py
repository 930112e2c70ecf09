"""The pass that widens a narrow operand loses nothing."""

import pytest
import torch
from support import assert_exact

import estoc
from estoc.formats.catalog import E8M0, find
from estoc.formats.elements import DTYPES
from estoc.gemm import widen
from estoc.gemm.problem import Encoding, Matrix, Problem
from estoc.runtime import executor

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


def widened(site, source, tensors, dtype, batch=(1, 1)):
    """The copy's description, and its contents with their padding."""
    reading = widen.reading(Problem(source, source, source, batch=batch), 0, dtype)
    copy, (step,) = reading.problem.a, reading.passes
    assert copy.vectorised and copy.fast_axis == 1
    result = torch.empty_strided(
        (batch[1], *copy.shape), (copy.batch_strides[1], *copy.strides), dtype=dtype, device=site.device
    )
    runner = executor.for_device(torch.device(site.device))
    runner.prepare(step.launch(site.target))([*tensors, *[result] * copy.slot], ())
    return copy, result


@pytest.mark.parametrize("dtype", [E4M3, torch.float8_e5m2, torch.int8, torch.uint8], ids=str)
def test_plain_operands_in_both_layouts(site, dtype):
    stored = torch.randint(256, (2, 70, 300), dtype=torch.uint8).view(dtype).to(site.device)
    for x in (stored, stored.mT):
        source = Matrix(0, dtype, x.shape[1:], x.stride()[1:], (0, x.stride(0)))
        _, result = widened(site, source, [x], BF16, (1, 2))
        assert_exact(result[..., : x.shape[2]], x.double())
        assert not result[..., x.shape[2] :].any()


@pytest.mark.parametrize("k", [320, 301])
@pytest.mark.parametrize("name", ["mxfp8", "mxfp8 e5m2", "mxfp6", "mxfp6 e3m2", "mxfp4", "nvfp4"])
def test_block_scaled_operands(site, name, k):
    format, shape = find(*name.split()), torch.Size((19, k))
    data = torch.randint(256, format.data_shape(shape), dtype=torch.uint8)  # spare bits too
    least, most = (10, 238) if format.scale_dtype == E8M0 else (0, 128)
    scales = torch.randint(least, most, format.scale_shape(shape), dtype=torch.uint8)
    one = torch.tensor(1.0) if format.has_global_scale else None
    q = estoc.Quantized(format, shape, data, scales.view(format.scale_dtype), one).to(site.device)
    encoding = Encoding(format, Matrix(1, torch.uint8, scales.shape, scales.stride()), k)
    source = Matrix(0, DTYPES.get(format.element, torch.uint8), data.shape, data.stride(), encoding=encoding)
    _, result = widened(site, source, [q.data, q.scales], BF16)
    torch.testing.assert_close(
        result[0, :, :k].double(), q.dequantize(torch.float64), rtol=0, atol=0, equal_nan=True
    )
    assert not result[..., k:].nan_to_num(0).any()
    if name.startswith("mxfp6") and site.target.has("fp8"):
        copy, result = widened(site, source, [q.data, q.scales], E4M3)
        again = estoc.Quantized(copy.encoding.format, shape, result[0, :, :k].view(torch.uint8), q.scales)
        assert torch.equal(again.dequantize(), q.dequantize())
