"""Hopper's 2:4 sparse warpgroup MMA, which Gluon lacks. Operands are given by their shared addresses.

One instruction takes 32 bytes from each of 64 lines of kept values, and 64 bytes from each line of the
dense operand. Both are swizzled and contiguous in K. Metadata is as `formats.sparse` has it: [words, rows].
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_NAMES = gl.constexpr(
    {"fp16": "f16", "bf16": "bf16", "fp32": "tf32", "fp8e4nv": "e4m3", "fp8e5": "e5m2", "int8": "s8"}
)


class Tile(NamedTuple):
    """A stage, as one warpgroup sees it. All are constants."""

    kept: Any  # element types
    dense: Any
    rows: Any
    cols: Any
    line_bytes: Any  # of the dense operand; the values have half


@gluon.constexpr_function
def _descriptor(name: str, base: str, lines: int, line_bytes: int, top: int, offset: int) -> str:
    """`base` is the address, over 16, of a tile that lies in boxes of at most 128 bytes a line."""
    width = min(128, line_bytes)
    start = (offset // width * lines + top) * width + offset % width
    high = {128: 1, 64: 2, 32: 3}[width] << 30 | 8 * width >> 4  # the swizzle, and the step to row 8
    return f"add.u32 low, {base}, {start >> 4}; mov.b64 {name}, {{low, {high:#x}}};"


@gluon.constexpr_function
def share(rows: int, line_bytes: int, half: int) -> tuple[int, range]:
    """A stage is multiplied in halves: of its 128 rows, or else of its K. Their top row and instructions."""
    count = line_bytes // 64
    return (64 * half, range(count)) if rows > 64 else (0, range(half * count // 2, (half + 1) * count // 2))


@gluon.constexpr_function
def _text(
    kept: gl.dtype, dense: gl.dtype, rows: int, cols: int, line_bytes: int, half: int, pack: int
) -> str:
    size, count = dense.primitive_bitwidth // 8, cols // 2
    a, b, metadata, keep = (f"${2 * count + pack * index}" for index in range(4))
    top, instructions = share(rows, line_bytes, half)
    per_word = 1 if size == 1 else 2  # instructions, each of which hears half of the threads
    lines = [
        "{ .reg .b32 low, a, b, code<8>; .reg .b16 upper, lower; .reg .b64 da, db; .reg .pred keep;",
        f"bfe.u32 a, {a}, 4, 14; bfe.u32 b, {b}, 4, 14; setp.ne.u32 keep, {keep}, 0;",
    ]
    for word in sorted({index // per_word for index in instructions}):
        at = f"{metadata} + {8 * (word * rows + top)}"
        if size == 1:
            lines.append(f"ld.shared.b32 code{word}, [{at}];")
        else:  # a thread speaks for 16 bits of two rows, 8 apart
            lines.append(f"ld.shared.b16 upper, [{at}]; ld.shared.b16 lower, [{at} + 64];")
            lines.append(f"mov.b32 code{word}, {{upper, lower}};")
    lines.append("wgmma.fence.sync.aligned;")
    sums = ", ".join(f"${index}" for index in range(count))
    types = f"{'s32' if dense.is_int() else 'f32'}.{_NAMES.value[kept.name]}.{_NAMES.value[dense.name]}"
    signs = "" if dense.is_int() else ", 1, 1, 0, 0" if size == 2 else ", 1, 1"
    for index in instructions:
        adds = "keep" if index == instructions[0] else 1
        lines += [
            _descriptor("da", "a", rows, line_bytes // 2, top, 32 * index),
            _descriptor("db", "b", cols, line_bytes, 0, 64 * index),
            f"wgmma.mma_async.sp.sync.aligned.m64n{cols}k{64 // size}.{types} {{{sums}}}, da, db, "
            f"code{index // per_word}, {index % per_word}, {adds}{signs};",
        ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _in_place(dtype: gl.dtype, count: int, others: int) -> str:
    """Constraints that keep the sums in their registers."""
    return ",".join(["=r" if dtype.is_int() else "=f"] * count + [*map(str, range(count))] + ["r"] * others)


@gluon.constexpr_function
def _waiting(pending: int) -> str:
    return f"wgmma.wait_group.sync.aligned {pending};"


@gluon.jit
def metadata_offset(tile: Tile) -> gl.tensor:
    """Where this thread's part of the metadata lies, from that of the first of 64 rows."""
    thread = gl.inline_asm_elementwise("mov.u32 $0, %tid.x;", "=r", (), gl.int32, True, 1)
    row = (thread >> 5 & 3) * 16 + (thread >> 2 & 7)
    if tile.dense.primitive_bitwidth == 8:
        return (row + (thread & 1) * 8) * 8 + (thread & 2) * 2
    else:
        return row * 8 + (thread & 3) * 2


@gluon.jit
def start(
    tile: Tile,
    sums: gl.tuple,
    values: gl.tensor,
    dense: gl.tensor,
    metadata: gl.tensor,
    half: gl.constexpr,
    keep: gl.tensor,
) -> gl.tuple:
    """Multiply a half of a stage, as one group of MMAs. `sums` are column chunks, added to if `keep`."""
    pack: gl.constexpr = sums[0].shape[1] // 2
    return gl.inline_asm_elementwise(
        _text(tile.kept, tile.dense, tile.rows, tile.cols, tile.line_bytes, half, pack),
        _in_place(sums[0].dtype, tile.cols // 2, 4 * pack),
        sums + (values, dense, metadata, keep.to(gl.int32)),
        _types(sums[0].dtype, len(sums)),
        False,
        pack,
    )


@gluon.jit
def wait(pending: gl.constexpr, sums: gl.tuple) -> gl.tuple:
    """`sums` of a group that is not among the last `pending`, ready to be read."""
    pack: gl.constexpr = sums[0].shape[1] // 2
    constraints: gl.constexpr = _in_place(sums[0].dtype, len(sums) * pack, 0)
    return gl.inline_asm_elementwise(
        _waiting(pending), constraints, sums, _types(sums[0].dtype, len(sums)), False, pack
    )


@gluon.constexpr_function
def _types(dtype: gl.dtype, count: int) -> tuple[gl.dtype, ...]:
    return (dtype,) * count
