"""Ragged products for compute-sanitizer, with every tensor in an allocation of exactly its own size.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --report-api-errors no python tools/memcheck.py

API errors are left out because cuda-bindings probes the driver for entry points that it may lack.
"""

import itertools

import torch

import estoc

SHAPES = ((1, 1, 1), (131, 77, 203), (70, 1002, 1001), (200, 328, 1352))
HOPPER = (
    {"tile": (128, 96, 64), "cluster": (2, 2), "swap": False},
    {"tile": (64, 64, 128), "cluster": (1, 1)},
)
KERNELS = (*HOPPER, {"backend": "portable", "tile": (64, 64, 64)})
SPLITS = ({"decomposition": "data_parallel"}, {"decomposition": "stream_k"}, {"splits": 4})

for (m, n, k), kernel, split in itertools.product(SHAPES, KERNELS, SPLITS):
    x, weight, bias = (torch.randint(-2, 3, size).half() for size in ((k, m), (n, k), (n,)))
    result = estoc.linear(x.cuda().T, weight.cuda(), bias.cuda(), **kernel, **split).cpu()
    assert torch.equal(result, (x.T.float() @ weight.T.float() + bias).half())
print("every product was exact")
