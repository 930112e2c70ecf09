"""Instructions that Triton and Gluon lack, each wrapped once."""

import triton
import triton.language as tl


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
def cluster_rank() -> tl.tensor:
    """This block's place in its cluster. Never branch on it: Gluon expects a cluster to move as one."""
    return tl.inline_asm_elementwise("mov.u32 $0, %cluster_ctarank;", "=r", (), tl.int32, True, 1)


@triton.constexpr_function
def _on_map(symbol: int, instruction: str) -> str:
    return (
        f"{{ .reg .pred one; .reg .b64 map; mov.b64 map, this_kernel_param_{symbol}; "
        f"cvta.param.u64 map, map; elect.sync _|one, 0xffffffff; @one {instruction}; }} // $0"
    )


@triton.jit
def prefetch_map(symbol: tl.constexpr) -> None:
    """Fetch a tensor map ahead of its first use."""
    _emit(_on_map(symbol, "prefetch.tensormap [map]"), "=r", ())


@triton.jit
def prefetch_box(symbol: tl.constexpr, at: tl.tuple) -> None:
    """Pull one box of a 4-d tensor map into the L2. The L2 is coherent, so this is safe at any time."""
    text: tl.constexpr = _on_map(symbol, "cp.async.bulk.prefetch.tensor.4d.L2.global [map, {$4, $3, $2, $1}]")
    _emit(text, "=r,r,r,r,r", at)
