"""The warp-level 2:4 sparse MMA of sm_80 and later, which Gluon lacks. Four warps lie along the rows.

Operands are held as int32 words, in which the fragments of all types are alike. Inline PTX is elementwise,
so each operand is spread over the sums' own axes, which gives a thread four registers of each for every
16 x 8 block. Those axes are: block of rows, half, row; block of columns, pair, column.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

SUMS = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [4, 1], [16, 8]))
KEPT = gl.constexpr(gl.DotOperandLayout(0, SUMS.value, 1))
DENSE = gl.constexpr(gl.DotOperandLayout(1, SUMS.value, 1))
_AXES = gl.constexpr(
    gl.BlockedLayout([1, 2, 1, 1, 1, 2], [1, 1, 8, 1, 4, 1], [4, 1, 1, 1, 1, 1], [5, 1, 4, 2, 3, 0])
)
_SHAPES = gl.constexpr(
    {
        "fp16": "k32.row.col.f32.f16.f16.f32",
        "bf16": "k32.row.col.f32.bf16.bf16.f32",
        "fp32": "k16.row.col.f32.tf32.tf32.f32",
        "int8": "k64.row.col.s32.s8.s8.s32",
    }
)


@gluon.constexpr_function
def metadata_layout(rows: int) -> gl.DistributedLinearLayout:
    """Of one int64 for each row, as twice as many int32. A thread holds the same half of two rows."""
    blocks = [[128 << bit] for bit in range((rows // 64).bit_length() - 1)]
    return gl.DistributedLinearLayout(
        [[16], *blocks], [[0], [1], [2], [4], [8]], [[32], [64]], [], [2 * rows]
    )


@gluon.constexpr_function
def _text(dtype: gl.dtype, index: int) -> str:
    # Of the two rows that a thread holds, it speaks for 16 bits of each, or with 8-bit types for one.
    odd, even, selector = (0x7654, 0x3210, 0) if dtype.is_int() else (0x7632, 0x5410, index % 2)
    return (
        "{ .reg .b32 pick, code; .reg .pred odd; mov.u32 pick, %laneid; and.b32 pick, pick, 1; "
        f"setp.ne.u32 odd, pick, 0; selp.b32 pick, {odd}, {even}, odd; prmt.b32 code, $16, $18, pick; "
        f"mma.sp::ordered_metadata.sync.aligned.m16n8{_SHAPES.value[dtype.name]} "
        f"{{$0, $1, $2, $3}}, {{$8, $10, $9, $11}}, {{$12, $13, $14, $15}}, "
        f"{{$4, $5, $6, $7}}, code, {selector}; }}"
    )


@gluon.constexpr_function
def _constraints(dtype: gl.dtype) -> str:
    kind = "r" if dtype.is_int() else "f"
    return ",".join([f"={kind}"] * 4 + [kind] * 4 + ["r"] * 12)


@gluon.jit
def _spread(tile: gl.tensor, axis: gl.constexpr) -> gl.tensor:
    return gl.expand_dims(gl.convert_layout(tile, gl.SliceLayout(axis, _AXES), assert_trivial=True), axis)


@gluon.jit
def multiply(
    kept: gl.tensor,
    dense: gl.tensor,
    metadata: gl.tensor,
    sums: gl.tensor,
    dtype: gl.constexpr,
    index: gl.constexpr,
) -> gl.tensor:
    """`kept` is rows x 8 words and `dense` 16 words x columns.

    A word of `metadata` serves two such products, of which this is number `index`, or one of int8.
    """
    down: gl.constexpr = sums.shape[0] // 16
    across: gl.constexpr = sums.shape[1] // 8
    a = _spread(gl.permute(gl.reshape(kept, [down, 2, 8, 2, 4]), [0, 1, 2, 4, 3]), 3)
    b = _spread(gl.permute(gl.reshape(dense, [2, 2, 4, across, 8]), [0, 4, 3, 2, 1]), 0)
    lanes: gl.constexpr = gl.BlockedLayout([1, 2, 1, 1, 1], [1, 1, 8, 2, 2], [4, 1, 1, 1, 1], [1, 4, 3, 2, 0])
    halves = gl.convert_layout(
        gl.reshape(metadata, [down, 2, 8, 2]), gl.SliceLayout(4, lanes), assert_trivial=True
    )
    codes = gl.expand_dims(halves, 4) + gl.zeros([down, 2, 8, 2, 2], gl.int32, lanes)
    codes = _spread(gl.reshape(gl.join(codes, codes), [down, 2, 8, 4, 2]), 3)
    blocks = gl.convert_layout(gl.reshape(sums, [down, 2, 8, across, 4, 2]), _AXES, assert_trivial=True)
    blocks = gl.inline_asm_elementwise(
        _text(dtype, index), _constraints(dtype), (blocks, a, b, codes), sums.dtype, True, 4
    )
    return gl.convert_layout(gl.reshape(blocks, sums.shape), SUMS, assert_trivial=True)
