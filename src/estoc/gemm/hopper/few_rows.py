"""The K step for FP4 weights times a handful of rows, where decoding is most of the work.

With `mma.sync` the activations are in registers too, so K may be taken in any order. Of each 64, a thread
takes 16 neighbours, and pairs each element of a word with the one in the word's other half. That takes
a third fewer instructions than the order that wgmma imposes, and a quarter of the scales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from estoc.device import pairs, tiles
from estoc.gemm.hopper import decoded, unpack
from estoc.gemm.hopper import ring as rings


@gluon.jit
def by_mma(
    mainloop: rings.Mainloop,
    ring: rings.Ring,
    step: gl.tensor,
    consumer: gl.constexpr,
    row_scales: gl.tuple,
    sums: gl.tuple,
) -> gl.tuple:
    dtype: gl.constexpr = ring.b[0].dtype
    layout: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8])
    stage = rings.stage_of(ring, step)
    words = unpack.as_words(rings.a_tile(mainloop, ring, 0, stage, consumer))
    total = gl.convert_layout(sums[0], layout, assert_trivial=True)
    for chunk in gl.static_range(mainloop.tile_k // 64):
        own = words.slice(chunk * 8, 8, 1).load(unpack.by_rows(mainloop.rows, 8, 2))
        word = _own_scales(mainloop.format, row_scales, chunk // 2)
        values = _weights(mainloop.format, own, word, chunk % 2, dtype)
        a = unpack.operand(values, dtype, gl.DotOperandLayout(0, layout, 2))
        b = _activations(rings.b_tile(mainloop, ring, 0, stage).slice(chunk * 64, 64))
        total = hopper.mma_v2(a, gl.convert_layout(b, gl.DotOperandLayout(1, layout, 2), True), total)
    return (tiles.like(total, sums[0]),)


@gluon.jit
def _weights(
    weight: decoded.Weight, words: gl.tensor, word: gl.tensor, byte: gl.constexpr, dtype: gl.constexpr
) -> gl.tensor:
    """The pairs of 64 elements, times the scale in that byte of `word`."""
    own = gl.split(gl.reshape(words, [words.shape[0], 4, 2]))
    groups: gl.tuple = ()
    for index in gl.static_range(2):
        four = _pairs(gl.convert_layout(own[index], unpack.pair_layout(), assert_trivial=True), dtype)
        groups += [decoded.scaled(weight, values, word, byte, dtype) for values in four]
    return tiles.side_by_side(groups, unpack.pair_layout())


@gluon.jit
def _own_scales(weight: decoded.Weight, row_scales: gl.tuple, span: gl.constexpr) -> gl.tensor:
    """The two that a thread needs in this span of 128."""
    if weight.e4m3_scales:
        return pairs.permute(row_scales[2 * span], row_scales[2 * span + 1], unpack.lane() * 0x11 + 0x40)
    else:
        return pairs.permute(row_scales[span], 0, unpack.lane() // 2 * 0x11 + 0x20)


@gluon.jit
def _pairs(word: gl.tensor, dtype: gl.constexpr) -> gl.tuple:
    """Nibbles 0 to 3 of both halves, in the form that `unpack.decode` gives."""
    if dtype == gl.bfloat16:  # the fields of two nibbles fit side by side
        low, high = pairs.select(word << 8, word << 2, 0x88008800), pairs.select(word, word >> 6, 0x88008800)
        return [each & 0x81C081C0 for each in (low << 4, low, high << 4, high)]
    else:
        moved = (word << 12, word << 8, word << 4, word)
        return [pairs.select(each, each >> 3, 0x80008000) & 0x8E008E00 for each in moved]


@gluon.constexpr_function
def _by_sixteen(cols: int) -> gl.DistributedLinearLayout:
    along = [[1, 0], [2, 0], [4, 0], [8, 0]] + [[0, 1 << bit] for bit in range(3, cols.bit_length() - 1)]
    lanes = [[16, 0], [32, 0], [0, 1], [0, 2], [0, 4]]
    return gl.DistributedLinearLayout(along, lanes, [[0, 0], [0, 0]], [], [64, cols])


@gluon.jit
def _activations(tile: gl.shared_memory_descriptor) -> gl.tensor:
    """K goes from (thread, word, half, nibble) to (word, nibble, thread, half)."""
    cols: gl.constexpr = tile.shape[1]
    values = gl.reshape(tile.load(_by_sixteen(cols)), [4, 2, 2, 4, cols])
    return gl.reshape(gl.permute(values, [1, 3, 0, 2, 4]), [64, cols])
