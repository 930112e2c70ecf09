"""What tests share: where they run, inputs, and comparisons."""

import functools
from dataclasses import dataclass

import torch

from estoc.arch import Machine, Target
from estoc.ops.rehearsal import Recorder
from estoc.runtime import cache


@functools.cache
def has_gpu():
    return torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 8


def poison_allocator():
    """Fresh pages read as zero and hide unwritten output, so leave NaNs in the blocks that come next."""
    sizes = [1 << 18] * 16 + [1 << 26]
    blocks = [torch.full((size,), 0xFF, dtype=torch.uint8, device="cuda") for size in sizes]
    del blocks


@dataclass(frozen=True)
class Site:
    device: str
    target: Target

    def integers(self, *shape, dtype=torch.bfloat16):
        """Small integers, whose products and sums are exact in float32 in any order."""
        return torch.randint(-4, 5, shape).to(self.device, dtype)

    def normal(self, *shape, dtype=torch.bfloat16):
        return torch.randn(shape).to(self.device, dtype)


def column_major(tensor):
    return tensor.mT.contiguous().mT


def assert_exact(result, expected):
    """`expected` is float64; the result must be its correct rounding, element by element."""
    torch.testing.assert_close(result, expected.to(result.dtype), rtol=0, atol=0, equal_nan=True)


def assert_product(result, a, b):
    assert_exact(result, a.double() @ b.double())


class Compiler(Recorder):
    """An executor that compiles each launch into the cache, and runs nothing."""

    def __init__(self, target):
        super().__init__(Machine.typical(target))

    @property
    def binaries(self):
        return [cache.binary_for(launch) for launch in self.launches]

    def prepare(self, launch):
        cache.binary_for(launch)
        return super().prepare(launch)
