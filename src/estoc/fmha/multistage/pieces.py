"""Tiles as tuples of pieces, each 32 or 64 columns wide, so that a head is not padded to a power of two.

Each warp owns whole rows of every product, so one product's result is the next one's left operand as it
stands. In shared memory, a piece is a ring of [stages, rows, columns].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import ampere
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from estoc.device import compat, tiles
from estoc.fmha import views
from estoc.fmha.views import Lines, View


@gluon.constexpr_function
def sums_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def _operand(index: int, warps: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, sums_layout(warps), 2)


@gluon.constexpr_function
def _in_memory(piece: int, warps: int) -> gl.BlockedLayout:
    return tiles.coalesced([1, piece], 1, 8, warps)


@gluon.jit
def lines(rows: gl.constexpr, piece: gl.constexpr) -> gl.tensor:
    """A column of row numbers, from which to make the `Lines` that `fetch` and `store` take."""
    return tiles.indices(rows, piece, _in_memory(piece, gl.num_warps()))[0]


@gluon.jit
def allocate(
    view: View, stages: gl.constexpr, rows: gl.constexpr, width: gl.constexpr, piece: gl.constexpr
) -> gl.tuple:
    dtype: gl.constexpr = view.base.dtype.element_ty
    layout: gl.constexpr = gl.SwizzledSharedLayout(8, 64 // piece, piece // 8, [1, 0])
    rings: gl.tuple = ()
    for _ in gl.static_range(width // piece):
        rings += (gl.allocate_shared_memory(dtype, [stages, rows, piece], layout),)
    return rings


@gluon.jit
def zeros(rows: gl.constexpr, width: gl.constexpr, piece: gl.constexpr) -> gl.tuple:
    sums: gl.tuple = ()
    for _ in gl.static_range(width // piece):
        sums += (gl.zeros([rows, piece], gl.float32, sums_layout(gl.num_warps())),)
    return sums


@gluon.jit
def fetch(rings: gl.tuple, stage: gl.tensor, view: View, at: Lines) -> None:
    """Start copying. What lies outside the view becomes zeros."""
    piece: gl.constexpr = rings[0].shape[2]
    for index in gl.static_range(len(rings)):
        dims = index * piece + tiles.indices(1, piece, _in_memory(piece, gl.num_warps()))[1]
        compat.start_copy(rings[index].index(stage), at.starts + dims, at.valid & (dims < view.size))


@gluon.jit
def wait() -> None:
    """For every thread's copies and reads.

    Call it at the start of a basic block. At the end, ptxas would move the block's loads from shared memory
    ahead of it and the MMAs behind it, and spill the operands.
    """
    async_copy.commit_group()
    async_copy.wait_group(0)
    compat.barrier()


@gluon.jit
def hold(rings: gl.tuple, held: gl.constexpr) -> gl.tuple:
    """The left operand of `scores`: in registers if they have room, and else where it is."""
    tile: gl.tuple = ()
    for index in gl.static_range(len(rings)):
        buffer = rings[index].index(0)
        tile += (buffer.load(_operand(0, gl.num_warps())) if held else buffer,)
    return tile


@gluon.jit
def scores(left: gl.tuple, held: gl.constexpr, rings: gl.tuple, stage: gl.tensor) -> gl.tensor:
    """a . b for each row a of `left`, and each row b of the stage."""
    warps: gl.constexpr = gl.num_warps()
    rows: gl.constexpr = left[0].shape[0]
    cols: gl.constexpr = rings[0].shape[1]
    sums = gl.zeros([rows, cols], gl.float32, sums_layout(warps))
    for index in gl.static_range(len(rings)):
        a = left[index] if held else left[index].load(_operand(0, warps))
        sums = ampere.mma_v2(a, rings[index].index(stage).permute((1, 0)).load(_operand(1, warps)), sums)
    return sums


@gluon.jit
def add_product(sums: gl.tuple, weights: gl.tensor, rings: gl.tuple, stage: gl.tensor) -> gl.tuple:
    """One MMA deep at a time. Any deeper, each `ldmatrix` would feed two MMAs that cannot overlap."""
    warps: gl.constexpr = gl.num_warps()
    chunks = tiles.column_chunks(weights.to(rings[0].dtype), 16, _operand(0, warps))
    for chunk in gl.static_range(len(chunks)):
        added: gl.tuple = ()
        for index in gl.static_range(len(rings)):
            b = rings[index].index(stage).slice(16 * chunk, 16).load(_operand(1, warps))
            added += (ampere.mma_v2(chunks[chunk], b, sums[index]),)
        sums = added
    return sums


@gluon.jit
def scaled(sums: gl.tuple, factor: gl.tensor) -> gl.tuple:
    result: gl.tuple = ()
    for index in gl.static_range(len(sums)):
        result += (sums[index] * factor,)
    return result


@gluon.jit
def row_products(rings: gl.tuple, view: View, at: Lines) -> gl.tensor:
    """a . b for each row a of the first stage and the same row b of `view`, in the layout of `lines`."""
    piece: gl.constexpr = rings[0].shape[2]
    layout: gl.constexpr = _in_memory(piece, gl.num_warps())
    others: gl.tuple = ()
    for index in gl.static_range(len(rings)):
        others += (views.load(view, at, index * piece + tiles.indices(1, piece, layout)[1]),)
    wait()
    sums = gl.zeros(others[0].shape, gl.float32, layout)
    for index in gl.static_range(len(rings)):
        sums = gl.fma(rings[index].index(0).load(layout).to(gl.float32), others[index].to(gl.float32), sums)
    return gl.sum(sums, 1)[:, None]


@gluon.jit
def store(view: View, at: Lines, sums: gl.tuple, add: gl.constexpr = False) -> None:
    piece: gl.constexpr = sums[0].shape[1]
    layout: gl.constexpr = _in_memory(piece, gl.num_warps())
    for index in gl.static_range(len(sums)):
        rounded = gl.convert_layout(sums[index].to(view.base.dtype.element_ty), layout)
        views.store(view, at, index * piece + tiles.indices(1, piece, layout)[1], rounded, add)
