"""A function of some matrices, element by element, as a launch of its own."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl

from estoc.arch import Target
from estoc.device import passes
from estoc.device.divide import Divisor, divide_with_rest, divisor
from estoc.gemm import strided
from estoc.gemm.partition import cdiv
from estoc.gemm.problem import Matrix
from estoc.runtime.launch import Launch

_ROWS, _COLS = tl.constexpr(8), tl.constexpr(256)


def launch(function: Any, groups: Sequence[Sequence[Matrix]], target: Target) -> Launch:
    """`groups` are the function's inputs, what is added to its result, and its one or two outputs."""
    rows, cols = groups[2][0].shape
    down, across, dependent = cdiv(rows, _ROWS.value), cdiv(cols, _COLS.value), target.has("pdl")
    matrices = (tuple(map(strided.argument, group)) for group in groups)
    args = (function, *matrices, divisor(across), dependent)
    return Launch(elementwise, args, target, down * across, dependent=dependent)


@triton.jit
def elementwise(
    function: tl.constexpr,
    inputs: tl.tuple,
    addends: tl.tuple,
    outputs: tl.tuple,
    across: Divisor,
    dependent: tl.constexpr,
) -> None:
    top, left = divide_with_rest(tl.program_id(0), across)
    rows, cols = tl.arange(0, _ROWS)[:, None], tl.arange(0, _COLS)[None, :]
    block = strided.Block((top * 0, top * 0), top * _ROWS, left * _COLS, rows, cols)
    passes.begin(dependent)
    loaded: tl.tuple = ()
    for index in tl.static_range(len(inputs)):
        loaded += (strided.load(inputs[index], block).to(tl.float32),)
    results = function(*loaded)
    if len(outputs) == 1:
        for index in tl.static_range(len(addends)):
            results += strided.load(addends[index], block).to(tl.float32)
        strided.store(outputs[0], block, results.to(outputs[0].base.dtype.element_ty))
    else:
        for index in tl.static_range(len(outputs)):
            strided.store(outputs[index], block, results[index].to(outputs[index].base.dtype.element_ty))
