"""The GEMM kernels under hostile schedules, and against the GPU.

Inputs are small integers, so every sum is exact in FP32 whatever its order.
"""

import pytest
import torch

import estoc
from estoc import arch
from estoc.sim import simulate

DECOMPOSITIONS = ["heuristic", "data_parallel", "split_k", "stream_k"]


def operands(m, n, k, dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(0)
    a, b = (torch.randint(-4, 5, shape, generator=generator).to(dtype) for shape in ((m, k), (n, k)))
    return a, b.T


def exact(a, b):
    return (a.double() @ b.double()).to(a.dtype)


@pytest.mark.parametrize("resident", [1, 2, 7])
@pytest.mark.parametrize("decomposition", DECOMPOSITIONS)
@pytest.mark.parametrize(("target", "backend"), [("sm_90a", "hopper"), ("sm_80", "portable")])
def test_no_decomposition_needs_its_blocks_resident(target, backend, decomposition, resident):
    for seed, shape in enumerate([(264, 392, 520), (40, 64, 2048), (67, 45, 523)]):
        a, b = operands(*shape)
        with simulate(target, sms=7, resident=resident, seed=seed) as simulator:
            out = estoc.matmul(a, b, backend=backend, decomposition=decomposition)
        assert simulator.launches
        assert torch.equal(out, exact(a, b))


@pytest.mark.gpu
@pytest.mark.parametrize("decomposition", DECOMPOSITIONS)
@pytest.mark.parametrize("shape", [(256, 256, 512), (200, 328, 1000), (9, 131, 77)], ids=str)
@pytest.mark.parametrize(
    ("backend", "dtype"),
    [
        ("hopper", torch.bfloat16),
        ("hopper", torch.float16),
        ("portable", torch.bfloat16),
        ("portable", torch.float32),
    ],
    ids=str,
)
def test_the_simulator_gives_the_gpus_bits(backend, dtype, shape, decomposition):
    gpu = torch.cuda.get_device_properties(0)
    target = arch.for_device(10 * gpu.major + gpu.minor)
    if backend == "hopper" and not target.has("wgmma"):
        pytest.skip("not a Hopper GPU")
    a, b = operands(*shape, dtype)
    c = operands(shape[0], 1, shape[1], dtype)[0]
    # A third is inexact, so the epilogue has to round alike too.
    options = {"alpha": 1 / 3, "beta": -2.0, "backend": backend, "decomposition": decomposition}
    real = estoc.addmm(c.cuda(), a.cuda(), b.cuda(), **options).cpu()
    with simulate(target, sms=gpu.multi_processor_count) as simulator:
        simulated = estoc.addmm(c, a, b, **options)
    assert simulator.launches
    assert torch.equal(simulated.contiguous().view(torch.uint8), real.contiguous().view(torch.uint8))
