"""Register layouts of one consumer warpgroup, and the way its results leave."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from estoc.device import ptx, tiles, warps
from estoc.fmha import scores, softmax, views

ROWS = gl.constexpr(64)  # of one warpgroup's MMA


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
def idle() -> None:
    """The role of the warps that fill up a warpgroup."""
    ptx.retire()


@gluon.constexpr_function
def _by_thread() -> gl.DistributedLinearLayout:
    lanes = [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout([[8, 0]], lanes, [[16, 0], [32, 0]], [], [64, 4])


@gluon.jit
def thread_sums(tile: gl.tensor) -> gl.tensor:
    """[64, 4]: what each of a row's four threads holds of its sum. This takes no shuffles."""
    sums = gl.sum(gl.sum(tile.reshape(ROWS, tile.shape[1] // 8, 4, 2), 1), 2)
    return gl.convert_layout(sums, _by_thread(), assert_trivial=True)


@gluon.jit
def pack(tile: gl.tensor, dtype: gl.constexpr) -> gl.tensor:
    """Rounded, in words of two neighbours. Carried as halves, they would be copied about, and spill."""
    low, high = gl.split(tile.reshape(ROWS, tile.shape[1] // 2, 2))
    return warps.pack(low, high, dtype)


@gluon.jit
def unpack(words: gl.tensor, dtype: gl.constexpr, layout: gl.constexpr) -> gl.tensor:
    halves = gl.join(words.to(gl.int16), (words >> 16).to(gl.int16)).to(dtype, bitcast=True)
    return gl.convert_layout(halves.reshape(ROWS, 2 * words.shape[1]), layout, assert_trivial=True)


@gluon.jit
def any_in_row(shares: gl.tensor, cols: gl.constexpr) -> gl.tensor:
    """Whether any of a row's `thread_sums` is past the headroom."""
    past = gl.max(gl.where(shares <= softmax.HEADROOM, 0, 1), 1)
    return gl.convert_layout(past, gl.SliceLayout(1, tiles.wgmma_sums(cols)), assert_trivial=True) != 0


@gluon.jit
def scale_rows(sums: gl.tensor, shares: gl.tensor, factor: gl.tensor) -> gl.tuple:
    of_sums = gl.convert_layout(factor, gl.SliceLayout(1, tiles.wgmma_sums(sums.shape[1])), True)
    of_shares = gl.convert_layout(factor, gl.SliceLayout(1, _by_thread()), True)
    return sums * of_sums[:, None], shares * of_shares[:, None]


@gluon.jit
def _held_before(cols: gl.tensor, end: gl.tensor) -> gl.tensor:
    """A bit for each of a row's columns that this thread holds, set for those before `end`."""
    left = gl.minimum(gl.maximum(end - (cols & 6), 0), 128)
    return ((left * 0 + 1).to(gl.int64) << (left >> 3) * 2 + gl.minimum(left & 7, 2)).to(gl.int32) - 1


@gluon.jit
def hide_outside(logits: gl.tensor, cols: gl.tensor, begin: gl.tensor, end: gl.tensor) -> gl.tensor:
    """Keep those with begin <= cols < end, where `cols` numbers up to 128 columns of an accumulator.

    A thread's columns agree in bits 1 and 2, so the compiler is left with one word for each row.
    """
    bits = _held_before(cols, end) & ~_held_before(cols, begin)
    return warps.where_set(bits, (cols * 0 + 1) << (cols >> 3 << 1 | cols & 1), logits, scores.HIDDEN)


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
