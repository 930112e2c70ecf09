"""The MMA step for block-scaled operands. Each side has two feeds: its codes, and its scales in atoms.

PTX puts an MMA after the copy of its scales, but does not put the next copy after that MMA. So each stage has
its own scales in tensor memory too, and the stage's barriers guard them.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import blackwell

from estoc.gemm.blackwell import atoms, geometry
from estoc.gemm.blackwell import ring as rings


class Scales(NamedTuple):
    count: Any  # in a row, for one K step
    dtype: Any  # by which Triton tells NVFP4 from MX


@gluon.constexpr_function
def _spread(feed: Any) -> list[list[int]]:
    return [list(bit[2:]) for bit in feed.cga_layout]


@gluon.constexpr_function
def _element(dtype: gl.dtype) -> str:
    return {gl.uint8: "e2m1", gl.float8e4nv: "e4m3", gl.float8e5: "e5m2"}[dtype]


@gluon.jit
def allocate(mainloop: rings.Mainloop) -> gl.tuple:
    """Triton cannot index scales in tensor memory, so each stage's are allocations of their own."""
    held: gl.tuple = ()
    for _ in gl.static_range(mainloop.stages):
        a = _allocate(mainloop.a[1], mainloop.down * geometry.LANES, mainloop.step.format)
        held += ((a, _allocate(mainloop.b[1], mainloop.across * mainloop.cols, mainloop.step.format)),)
    return held


@gluon.jit
def _allocate(feed: rings.Feed, rows: gl.constexpr, scales: Scales) -> blackwell.tensor_memory_descriptor:
    layout: gl.constexpr = blackwell.TensorMemoryScalesLayout(_spread(feed.matrix.tma.descriptor.layout))
    return blackwell.allocate_tensor_memory(scales.dtype, [rows, scales.count], layout)


@gluon.jit
def multiply(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    stage: gl.tensor,
    sums: blackwell.tensor_memory_descriptor,
    adds: gl.tensor,
) -> None:
    a, b = rings.a_tile(mainloop, ring, 0, stage), rings.b_tile(mainloop, ring, 0, stage)
    a_words, b_words = ring.a[1].index(stage), ring.b[1].index(stage)
    for each in gl.static_range(mainloop.stages):
        if stage == each:
            a_scales, b_scales = ring.held[each]
            _copy(a_words, a_scales)
            _copy(b_words, b_scales)
            blackwell.tcgen05_mma_scaled(
                a, b, sums, a_scales, b_scales, _element(a.dtype), _element(b.dtype), use_acc=adds
            )


@gluon.jit
def _copy(words: gl.shared_memory_descriptor, scales: blackwell.tensor_memory_descriptor) -> None:
    layout: gl.constexpr = atoms.layout(scales.shape, scales.layout.cga_layout)
    blackwell.tcgen05_copy(words.reinterpret(scales.dtype, scales.shape, layout), scales)
