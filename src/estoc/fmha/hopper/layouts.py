"""Register layouts of one consumer warpgroup, and the way its results leave."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import tiles
from estoc.fmha import views

ROWS = gl.constexpr(64)  # of one warpgroup's MMA
VECTOR = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def left_operand(result_cols: int) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(0, tiles.wgmma_sums(result_cols), 2)


@gluon.constexpr_function
def outgoing(cols: int) -> gl.DistributedLinearLayout:
    """The sums after one round of shuffles: four columns to a thread, so a store fills whole sectors."""
    registers = [[0, 1], [0, 2], [8, 0]] + [[0, 1 << bit] for bit in range(4, cols.bit_length() - 1)]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, cols])


@gluon.jit
def zeros(cols: gl.constexpr) -> gl.tensor:
    return gl.zeros([ROWS, cols], gl.float32, tiles.wgmma_sums(cols))


@gluon.jit
def store(
    view: views.View,
    batch: gl.tensor,
    head: gl.tensor,
    row: gl.tensor,
    col: gl.tensor,
    rows_left: gl.tensor,
    values: gl.tensor,
) -> None:
    """Straight from registers, for when the rings leave no shared memory, or TMA cannot write the view."""
    layout: gl.constexpr = outgoing(values.shape[1])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, layout))[:, None]
    dims = col + gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    rounded = gl.convert_layout(values.to(view.base.dtype.element_ty), layout)
    views.store(view, views.lines(view, batch, row + rows, head, rows < rows_left), dims, rounded)
