"""The kernels that quantise and dequantise give the bits of the CPU path."""

import re
from dataclasses import replace

import pytest
import torch
from conftest import visit
from support import column_major

import estoc
from estoc import arch
from estoc.formats import quantize_kernels
from estoc.formats.catalog import FORMATS, find
from estoc.runtime import cache, executor

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
every_format = pytest.mark.parametrize("format", FORMATS, ids=str)


def quantize(tensor, format):
    return estoc.quantize(tensor, format.name, element=format.element.name)


def on_cpu(function, *args):
    """By PyTorch's operators, even inside a simulation."""
    with executor.using("cpu", None):
        return function(*args)


def assert_same_bits(found, wanted):
    assert found.shape == wanted.shape and found.dtype == wanted.dtype
    found, wanted = (each.cpu().reshape(-1).view(torch.uint8) for each in (found, wanted))
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)


def check_dequantize(q, dtype):
    found, wanted = q.dequantize(dtype).cpu(), on_cpu(q.to("cpu").dequantize, dtype)
    assert torch.equal(found.isnan(), wanted.isnan())
    assert_same_bits(*(each.masked_fill(each.isnan(), 0) for each in (found, wanted)))


def check(tensor, format):
    found, wanted = quantize(tensor, format), on_cpu(quantize, tensor.cpu(), format)
    for name, part in wanted.parts.items():
        assert_same_bits(found.parts[name], part)
    check_dequantize(found, tensor.dtype)


def hard_values(*shape):
    """Rows of very different sizes, with blocks of both zeros."""
    values = torch.randn(shape) * 2.0 ** torch.randint(-12, 12, (*shape[:-1], 1))
    values[..., 3, :], values[..., 5, :32], values[..., 6, ::7] = 0, -0.0, -0.0
    return values


@every_format
def test_whole_vectors(site, format):
    for size in (1, 2.0**-134, 2.0**-45, 2.0**112):
        check((hard_values(2, 131, 144) * size).to(site.device, BF16), format)
    for bad in (torch.nan, -torch.nan, torch.inf, -torch.inf):
        values = hard_values(9, 144)
        values[1, 3] = values[4, 140] = bad
        check(values.to(site.device, BF16), format)


@pytest.mark.parametrize("name", ["fp8", "fp8_block", "int8_row", "mxfp6", "nvfp4"])
def test_odd_sizes_and_strides(hopper, name):
    values = (hard_values(2, 131, 150) / 64).to(hopper.device, F16)
    for tensor in (values[..., 1:140], values[:, :130, :137], values.mT, values[0, :1, :1].expand(3, 2)):
        check(tensor, find(name))


@every_format
def test_quotients_on_and_beside_every_tie(site, format):
    """In float32, where a quotient that is off by its last bit would give another code."""
    element = format.element
    steps = element.decode(torch.arange(1 << element.bits)).nan_to_num(0, 0, 0).unique()
    ties = ((steps[1:] + steps[:-1]) / 2).clamp(min=-element.largest)
    rows = 4096 if site.device == "cuda" else 64
    values = ties[torch.randint(len(ties), (rows, 256))]
    values[:, ::16] = element.largest
    peaks = values.abs() * torch.rand(rows if format.block[0] == 1 else 1, 1).add(1)
    q = on_cpu(quantize, peaks, format)
    unit = element.pack(element.encode(torch.ones(rows, 256)))
    near = values * on_cpu(replace(q, data=unit).dequantize)
    near = (near.view(torch.int32) + torch.randint(-1, 2, near.shape, dtype=torch.int32)).view(F32)
    near[:, ::16] = peaks[:, ::16]
    check(near.to(site.device), format)


@pytest.mark.parametrize(
    ("k", "dtype"), [(1040, F16), (14336, BF16), (28672, F32), (70000, BF16), (40001, F16)]
)
def test_long_rows(hopper, k, dtype):
    values = torch.randn(3, k)
    values[0, -1], values[1, 0] = 9, -11
    check(values.to(hopper.device, dtype), find("fp8_row"))


@pytest.mark.parametrize("name", ["fp8_row e5m2", "mxfp8", "mxfp6 e3m2", "mxfp4", "nvfp4"])
def test_dequantising_any_bytes_in_any_layout(site, name):
    format, shape = find(*name.split()), torch.Size((2, 40, 96))
    data = torch.randint(256, format.data_shape(shape), dtype=torch.uint8)
    scales = torch.randint(256, format.scale_shape(shape), dtype=torch.uint8)
    scales = scales.float().sub(128).exp() if format.scale_dtype == F32 else scales.view(format.scale_dtype)
    factor = torch.randn(shape[:-1]).mul(30).exp() if format.has_global_scale else None
    q = estoc.Quantized(format, shape, data, scales, factor, factor is not None).to(site.device)
    check_dequantize(q, F32)
    check_dequantize(replace(q, data=column_major(q.data), scales=column_major(q.scales)), F32)
    check_dequantize(replace(q, data=torch.cat([q.data, q.data], -1)[..., 1 : 1 + data.shape[-1]]), F32)


@pytest.mark.parametrize("name", ["mxfp6", "mxfp6 e3m2", "mxfp4", "nvfp4"])
def test_blackwell_converts_in_hardware(name):
    with visit("sm_100a") as site:
        check(hard_values(40, 160).to(site.device, BF16), find(*name.split()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["nvfp4", "fp8_row"])
def test_a_graph_replays_it(name):
    x, graph = torch.randn(3000, 4096, dtype=BF16, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = estoc.quantize(x, name).dequantize(BF16)
    for size in (100, 0.01):
        x.normal_().mul_(size)
        graph.replay()
        assert_same_bits(result, estoc.quantize(x.cpu(), name).dequantize(BF16))


@pytest.mark.compiles
@pytest.mark.parametrize(
    ("target", "name", "instruction"),
    [
        ("sm_80", "fp8_block", None),
        ("sm_89", "fp8_row", "e4m3x2.f32"),
        ("sm_100a", "nvfp4", "e2m1x2.f32"),
        ("sm_120a", "mxfp6", "e2m3x2.f32"),
    ],
)
def test_it_compiles_to_vector_loads_and_few_divisions(target, name, instruction):
    machine = arch.Machine.typical(arch.resolve(target))
    for launch in quantize_kernels.launches(find(name), (4096, 4096), 4096, BF16, True, machine):
        binary = cache.binary_for(launch)
        assert "ld.global.v4" in binary.ptx and not binary.resources.spill_bytes
        assert len(re.findall(r"div\.\w+\.f32", binary.ptx)) <= 4
    assert instruction is None or instruction in binary.ptx
