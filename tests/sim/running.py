"""Launch a small test kernel without the builder."""

import torch

from estoc.runtime.launch import Float, Int, Launch, Pointer
from estoc.sim import simulate


def launch(executor, kernel, *args, blocks=1, dependent=False):
    """Tensors become pointers, numbers run-time values, and a list is a ready leaf with its tensor."""
    tensors, floats = [], []

    def describe(arg):
        if isinstance(arg, torch.Tensor):
            tensors.append(arg)
            return Pointer(len(tensors) - 1, arg.dtype)
        if isinstance(arg, float):
            floats.append(arg)
            return Float(len(floats) - 1)
        if isinstance(arg, list):
            tensors.append(arg[1])
            return arg[0]
        return Int(arg) if type(arg) is int else arg

    leaves = tuple(map(describe, args))
    plan = Launch(kernel, leaves, executor.machine.target, blocks, dependent=dependent)
    executor.prepare(plan)(tensors, floats)


def run(kernel, *args, blocks=1, dependent=False, target="sm_90a", **machine):
    with simulate(target, **machine) as simulator:
        launch(simulator, kernel, *args, blocks=blocks, dependent=dependent)
