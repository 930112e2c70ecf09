"""Instructions that Triton and Gluon lack, each wrapped once."""

import triton
import triton.language as tl

from estoc.device import compat
from estoc.runtime.launch import Tma


@triton.jit
def _emit(text: tl.constexpr, constraints: tl.constexpr, args: tl.tuple) -> None:
    # Triton insists on a result, so $0 is a dummy.
    tl.inline_asm_elementwise(text, constraints, args, tl.int32, False, 1)


@triton.jit
def wait_for_previous_kernel() -> None:
    """A dependent launch must pass this before it reads or writes global memory."""
    _emit("griddepcontrol.wait; // $0", "=r", ())


@triton.jit
def let_next_kernel_start() -> None:
    """Once every block has said so, the next dependent launch may take any room that is free."""
    _emit("griddepcontrol.launch_dependents; // $0", "=r", ())


@triton.jit
def retire() -> None:
    """End a role's warps for good, as its last act. Every role of the kernel must, or none.

    Triton would send them back to a dispatch loop. ptxas then takes them for divergent, and spills.
    """
    _emit("exit; // $0", "=r", ())
    tl.assume(tl.program_id(0) < 0)  # never true, which tells LLVM too that nothing follows


@triton.jit
def unknown_zero() -> tl.tensor:
    """What is computed from it cannot be hoisted out of a loop, where it would hold registers."""
    return tl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", (), tl.int32, False, 1)


@triton.jit
def cluster_rank() -> tl.tensor:
    """This block's place in its cluster. Never branch on it: Gluon expects a cluster to move as one."""
    return tl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", (), tl.int32, True, 1)


@triton.jit
def prefetch(pointers: tl.tensor, mask: tl.tensor) -> None:
    """Pull these addresses into the L2. The L2 is coherent, so this is safe at any time."""
    _emit(
        "{ .reg .pred inside; setp.ne.u32 inside, $2, 0; @inside prefetch.global.L2 [$1]; } // $0",
        "=r,l,r",
        (pointers.to(tl.int64), mask.to(tl.int32)),
    )


@triton.jit
def prefetch_span(first: tl.tensor, last: tl.tensor) -> None:
    """For the leader: the copy engine pulls everything between two addresses into the L2."""
    start = first.to(tl.int64) & -16
    size = ((last.to(tl.int64) | 15) + 1 - start).to(tl.int32)
    _emit("cp.async.bulk.prefetch.L2.global [$1], $2; // $0", "=r,l,r", (start, size))


@triton.constexpr_function
def _on_map(symbol: int, instructions: str) -> str:
    address = f"mov.b64 map, this_kernel_param_{symbol}; cvta.param.u64 map, map;"
    return f"{{ .reg .b64 map; .reg .pred p; {address} {instructions}; }} // $0"


@triton.jit
def prefetch_map(symbol: tl.constexpr) -> None:
    """Fetch a tensor map ahead of its first use."""
    _emit(_on_map(symbol, "elect.sync _|p, 0xffffffff; @p prefetch.tensormap [map]"), "=r", ())


# The rest serves teams: clusters that Gluon knows nothing of, whose size is set at launch. Buffers and
# barriers are given by their `compat.shared_address`, so Triton puts no barrier of its own around these.


@triton.jit
def cluster_index() -> tl.tensor:
    return tl.inline_asm_elementwise("mov.u32 $0, %clusterid.x;", "=r", (), tl.int32, True, 1)


@triton.jit
def is_leader() -> tl.tensor:
    """True in one thread of the block's first warp. Nothing under it may make the warps meet."""
    text: tl.constexpr = (
        "{ .reg .pred first, one; .reg .b32 warp; mov.u32 warp, %tid.x; shr.u32 warp, warp, 5; "
        "shfl.sync.idx.b32 warp, warp, 0, 31, 0xffffffff; setp.eq.u32 first, warp, 0; "
        "elect.sync _|one, 0xffffffff; and.pred one, one, first; selp.b32 $0, 1, 0, one; }"
    )
    return tl.inline_asm_elementwise(text, "=r", (), tl.int32, False, 1) != 0


@triton.jit
def rejoin_warp() -> None:
    """After the leader has acted alone. It lets ptxas use uniform registers in a loop around that branch."""
    _emit("bar.warp.sync 0xffffffff; // $0", "=r", ())


@triton.jit
def init_barrier(barrier: tl.tensor, count: tl.tensor) -> None:
    """For the leader."""
    _emit("mbarrier.init.shared::cta.b64 [$1], $2; // $0", "=r,r,r", (barrier, count))


@triton.jit
def wait(barrier: tl.tensor, phase: tl.tensor) -> None:
    """For the leader: wait until a phase of this parity has ended."""
    text: tl.constexpr = (
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [$1], $2; "
        "@!done bra again; } // $0"
    )
    _emit(text, "=r,r,r", (barrier, phase))


@triton.jit
def expect(barrier: tl.tensor, size: tl.tensor) -> None:
    """For the leader: arrive, and await `size` bytes of copies too."""
    _emit("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; // $0", "=r,r,r", (barrier, size))


@triton.jit
def join_team() -> None:
    """Every warp of every block calls this once. After it, each may use the others' barriers."""
    text: tl.constexpr = (
        "fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed; barrier.cluster.wait; // $0"
    )
    _emit(text, "=r", ())


@triton.jit
def arrive_in_team(barrier: tl.tensor, first: tl.tensor, blocks: tl.tensor, count: tl.tensor) -> None:
    """A warpgroup meets, and arrives `count` times at this barrier in `blocks` blocks from rank `first`."""
    # Every thread forms an address. Set under the predicate, it would hold a register for the whole kernel.
    text: tl.constexpr = (
        "{ .reg .pred chosen; .reg .b32 peer, there; mov.u32 peer, %tid.x; and.b32 peer, peer, 127; "
        "setp.lt.u32 chosen, peer, $2; add.u32 peer, peer, $4; "
        "mapa.shared::cluster.u32 there, $1, peer; "
        "@chosen mbarrier.arrive.shared::cluster.b64 _, [there], $3; } // $0"
    )
    compat.barrier()
    _emit(text, "=r,r,r,r,r", (barrier, blocks, count, first))


@triton.constexpr_function
def _copy_box(symbol: int) -> str:
    copy = "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
    operands = "[$1], [map, {$7, $6, $5, $4}], [$2]"
    return _on_map(
        symbol,
        ".reg .b16 mask; cvt.u16.u32 mask, $3; setp.ne.u32 p, $3, 0; "
        f"@!p {copy} {operands}; @p {copy}.multicast::cluster {operands}, mask",
    )


@triton.jit
def prefetch_tile(tma: Tma, at: tl.tuple) -> None:
    """For the leader: pull the 4-d tile `at` into the L2."""
    block: tl.constexpr = tma.descriptor.block_type
    box_width: tl.constexpr = (
        tma.descriptor.layout.swizzle_byte_width * 8 // block.element_ty.primitive_bitwidth
    )
    text: tl.constexpr = _on_map(
        tma.symbol, "cp.async.bulk.prefetch.tensor.4d.L2.global [map, {$4, $3, $2, $1}]"
    )
    for box in tl.static_range(block.shape[3] // box_width):
        _emit(text, "=r,r,r,r,r", (at[0], at[1], at[2], at[3] + box * box_width))


@triton.jit
def load_for_team(
    tma: Tma, at: tl.tuple, barrier: tl.tensor, buffer: tl.tensor, line: tl.tensor, receivers: tl.tensor
) -> None:
    """For the leader: fetch one part of the 4-d tile `at`, from its `line` on.

    It goes to each block in the mask `receivers`, or just to this one if the mask is zero.
    """
    block: tl.constexpr = tma.descriptor.block_type
    line_bytes: tl.constexpr = tma.descriptor.layout.swizzle_byte_width or block.nbytes // block.shape[2]
    box_width: tl.constexpr = line_bytes * 8 // block.element_ty.primitive_bitwidth
    for box in tl.static_range(block.shape[3] // box_width):
        corner = (at[0], at[1], at[2] + line, at[3] + box * box_width)
        start = buffer + (box * block.shape[2] + line) * line_bytes
        _emit(_copy_box(tma.symbol), "=r,r,r,r,r,r,r,r", (start, barrier, receivers) + corner)
