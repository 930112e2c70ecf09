"""The launches that a call would make on any target, without running them."""

import contextlib

import torch

import estoc
from estoc import arch
from estoc.ops import rehearsal
from estoc.runtime import executor


class Recorder(rehearsal.Recorder):
    def __init__(self, target):
        super().__init__(arch.Machine.typical(arch.resolve(target)))


@contextlib.contextmanager
def recording(target, device="cpu"):
    recorder = Recorder(target)
    with executor.using(device, recorder):
        yield recorder.launches


def launches(target, arguments, backward=True):
    with recording(target, arguments["q"].device.type) as found, torch.no_grad():
        out, lse = estoc.attention(**arguments, return_lse=True)
        if backward:
            bias_grad = "bias" in arguments and arguments["bias"].requires_grad
            estoc.attention_backward(out, out, lse, **arguments, bias_grad=bias_grad)
    return found
