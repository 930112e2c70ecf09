"""Print how much of the GPU's memory bandwidth quantising and dequantising reach, for docs/formats.md."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

import estoc
from estoc import arch
from estoc.bench import timing
from estoc.formats.catalog import FORMATS

BF16 = torch.bfloat16
ELEMENTS = 32 << 20
SETS = 8


def measure(function: Callable[[Any], Any], inputs: Sequence[Any], moved: int) -> str:
    kept = []  # a result written over the last one could stay in the L2
    sets = [(each,) for each in inputs]
    time = timing.race({"": lambda each: kept.append(function(each))}, sets)[""].microseconds
    major, minor = torch.cuda.get_device_capability()
    return f"{time:5.1f} us {moved / time / 1e3 / arch.CHIPS[10 * major + minor].gbytes_per_s:4.0%}"


def matrices(k: int) -> list[torch.Tensor]:
    return [torch.randn(-(-ELEMENTS // k), k, dtype=BF16, device="cuda") for _ in range(SETS)]


def main() -> None:
    print(torch.cuda.get_device_name(), "copy", measure(torch.clone, matrices(4096), 4 * ELEMENTS))
    cases = [(name, 4096) for name in dict.fromkeys(format.name for format in FORMATS)]
    for name, k in cases + [("fp8_row", k) for k in (2880, 14336, 28672, 53248)] + [("mxfp4", 4100)]:
        quantize, inputs = functools.partial(estoc.quantize, format=name), matrices(k)
        results = list(map(quantize, inputs))
        once = inputs[0].nbytes + results[0].nbytes
        there = measure(quantize, inputs, once + inputs[0].nbytes * (name in ("fp8", "nvfp4")))
        back = measure(lambda q: q.dequantize(BF16), results, once)
        host = timing.host_microseconds(functools.partial(quantize, inputs[0][:16]))
        print(f"{name:10} K={k:<6} quantize {there}   dequantize {back}   host {host:.0f} us")


if __name__ == "__main__":
    main()
