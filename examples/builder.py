"""Compose a kernel, look at it, and run it: on a Hopper GPU if there is one, and else in the simulator."""

import contextlib

import torch

import estoc

kernel = estoc.build("sm_90a", a="bf16", b="bf16", out="f32", tile=(128, 128, 64), cluster=(2, 1))
print(kernel)
print(f"{kernel.ptx.count('wgmma.mma_async')} MMA instructions in its PTX")

try:
    estoc.build("sm_90a", tile=(128, 256, 64), stages=6)
except estoc.UnsupportedError as refusal:
    print(f"Refused: {refusal}")

on_hopper = torch.cuda.is_available() and torch.cuda.get_device_capability() == (9, 0)
a, weight = (
    torch.randint(-4, 5, (rows, 512)).to("cuda" if on_hopper else "cpu", torch.bfloat16)
    for rows in (300, 200)
)
with contextlib.nullcontext() if on_hopper else estoc.simulate("sm_90a"):
    result = kernel(a, weight.T)
assert torch.equal(result, a.float() @ weight.float().T)
print(estoc.explain(estoc.linear, a, weight, arch="sm_90a"))
