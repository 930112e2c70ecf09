"""Stores into the shared memory of another block of the cluster."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import tiles


@gluon.jit
def send(tile: gl.tensor, buffer: gl.tensor, offset: gl.tensor, barrier: gl.tensor, rank: gl.tensor) -> None:
    """Write an accumulator of up to 32 columns, swizzled, `offset` bytes into block `rank`'s `buffer`.

    Its bytes count towards that block's `barrier`, so no fence is needed.
    """
    rows, cols = tiles.indices(tile.shape[0], tile.shape[1], tiles.wgmma_sums(tile.shape[1]))
    place = 4 * (rows * tile.shape[1] + cols)
    place ^= (place >> 3) & (4 * tile.shape[1] - 16)
    text: gl.constexpr = "st.async.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [$2], {$4, $5}, [$6];"
    operands = (
        _in_block(buffer + offset, rank) + place,
        tile.to(gl.int32, bitcast=True),
        _in_block(barrier, rank),
    )
    gl.inline_asm_elementwise(text, "=r,=r,r,r,r,r,r,r", operands, gl.int32, False, 2)


@gluon.jit
def _in_block(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    text: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return gl.inline_asm_elementwise(text, "=r,r,r", (address, rank), gl.int32, True, 1)
