"""Turn a `Launch` into machine code. Needs no GPU, no driver and no C compiler."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from triton._C.libtriton import ir
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import get_ptxas, ptx_get_version
from triton.compiler.compiler import ASTSource, make_backend
from triton.experimental.gluon._runtime import GluonASTSource
from triton.experimental.gluon.language import NVMMASharedLayout

from estoc.arch import triton_version
from estoc.runtime.launch import Float, Int, Launch, Pointer, TensorMap, Tma, leaves, map_leaves

TYPE_NAMES = {
    torch.float16: "fp16",
    torch.bfloat16: "bf16",
    torch.float32: "fp32",
    torch.float8_e4m3fn: "fp8e4nv",
    torch.float8_e5m2: "fp8e5",
    torch.bool: "i1",
    torch.int8: "i8",
    torch.uint8: "u8",
    torch.int16: "i16",
    torch.int32: "i32",
    torch.int64: "i64",
}


@dataclass(frozen=True)
class Resources:
    threads: int
    registers: int  # per thread at entry; warp roles then trade them
    spill_bytes: int
    shared_bytes: int
    tensor_memory_columns: int


@dataclass(frozen=True)
class Binary:
    name: str
    ptx: str
    cubin: bytes
    resources: Resources
    log: str  # what the assembler said


@dataclass(frozen=True)
class _Parameter:
    """What the compiler knows of a run-time argument."""

    type: str
    multiple: int = 1


def shared_layout(tensor: TensorMap) -> NVMMASharedLayout:
    bits, spread = 8 * tensor.dtype.itemsize, [list(bit) for bit in tensor.spread]
    rank, padded = len(tensor.block), tensor.form == "padded_fp4"
    return NVMMASharedLayout(tensor.swizzle_bytes, bits, rank, fp4_padded=padded, cga_layout=spread)


def signature(launch: Launch) -> tuple[Any, ...]:
    """The arguments with their run-time values taken out. Launches that agree on it share a binary."""
    position = 0

    def describe(leaf: Any) -> Any:
        nonlocal position
        first = position
        position += 1
        match leaf:
            case Pointer():
                return _Parameter("*" + TYPE_NAMES[leaf.dtype], 16 if leaf.aligned else 1)
            case Int():
                return _Parameter(f"i{leaf.bits}", leaf.multiple)
            case Float():
                return _Parameter("fp32")
            case TensorMap():
                position += 2 * len(leaf.block)  # its shape and strides follow it
                block = f"{TYPE_NAMES[leaf.dtype]}{list(leaf.cluster_block)}"
                return Tma(_Parameter(f"tensordesc<{block},{shared_layout(leaf)!r}>"), first)
        position = first
        return leaf

    return map_leaves(describe, launch.args)


def compile_launch(launch: Launch) -> Binary:
    launch.target.check_buildable()
    ptx, metadata = _emit_ptx(launch)
    if metadata["global_scratch_size"]:
        raise RuntimeError(f"{metadata['name']} wants Triton's global scratch, which estoc does not provide")
    cubin, log = _assemble(ptx, launch)
    resources = Resources(
        threads=32 * metadata["num_warps"],
        registers=int(re.findall(r"Used (\d+) registers", log)[0]),
        spill_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]),
        shared_bytes=metadata["shared"],
        tensor_memory_columns=metadata["tmem_size"] or 0,
    )
    return Binary(metadata["name"], ptx, cubin, resources, log)


def _emit_ptx(launch: Launch) -> tuple[str, dict[str, Any]]:
    """Run Triton's stages directly: `triton.compile` needs a writable cache, and is slow to start."""
    described = signature(launch)
    types = map_leaves(lambda leaf: leaf.type if isinstance(leaf, _Parameter) else "constexpr", described)
    constants, promises = {}, {}
    for path, leaf in leaves(described):
        if not isinstance(leaf, _Parameter):
            constants[path] = leaf
        elif leaf.multiple > 1:
            promises[path] = [["tt.divisibility", leaf.multiple]]
    _check_nesting([path for path, _ in leaves(described)], list(constants))
    kernel = launch.kernel
    source_type = GluonASTSource if kernel.is_gluon() else ASTSource
    source = source_type(kernel, dict(zip(kernel.arg_names, types, strict=True)), constants, promises)

    target = GPUTarget("cuda", launch.target.sm, 32)
    backend = make_backend(target)
    options = backend.parse_options(
        {
            "arch": f"sm{launch.target.sm}",
            "ptx_version": ptx_get_version(_assembler(launch).version),
            "num_warps": launch.warps,
            "num_ctas": launch.cluster,
            "num_stages": launch.stages,
            "maxnreg": launch.registers,
            # Kernels ask for each fused multiply-add, so that rounding does not depend on the tile.
            "enable_fp_fusion": False,
            "sanitize_overflow": False,
        }
    )
    context = ir.context()
    ir.load_dialects(context)
    backend.load_dialects(context)
    hooks = backend.get_codegen_implementation(options)
    module = source.make_ir(target, options, hooks, backend.get_module_map(), context)

    stages: dict[str, Any] = {}
    backend.add_stages(stages, options, source.language)
    del stages["cubin"]
    metadata = {"target": target, **options.__dict__}
    for stage in stages.values():
        module = stage(module, metadata)
    return _link(module, metadata["name"]), metadata


def _link(ptx: str, name: str) -> str:
    """Fill in what inline PTX cannot know: the kernel's name and, before Triton 3.9, buffers' addresses."""
    if ", invalidated;" in ptx:  # see `compat.shared_address`
        ptx = re.sub(r"@%p\d+ mbarrier\.inval\S* \[(%r\d+)\];", r"mov.u32 invalidated, \1;", ptx)
        ptx = ptx.replace("\n{\n", "\n{\n\t.reg .b32 invalidated;\n", 1)
    if types := re.search(r"// wgmma takes (\w+\.\w+)", ptx):  # Triton takes every integer for signed
        ptx = ptx.replace(".s32.s8.s8", f".s32.{types[1]}")
    return ptx.replace("this_kernel_param_", f"{name}_param_")


def _check_nesting(paths: list[tuple[int, ...]], constants: list[tuple[int, ...]]) -> None:
    """Triton 3.6 types a tuple as it sets each direct member, and later constants silently become None."""
    for parent in {path[:-1] for path in paths} - {()}:
        inside = [path for path in constants if path[: len(parent)] == parent]
        if inside and inside[-1][:-1] != parent:
            raise TypeError(
                f"argument {parent} nests constants, so it must hold only tuples or end in a constant"
            )


def _assembler(launch: Launch) -> Any:
    return get_ptxas(80 if launch.older_assembler else launch.target.sm)


def _assemble(ptx: str, launch: Launch) -> tuple[bytes, str]:
    """Run ptxas ourselves, because Triton discards its report of registers, spills and serialised MMAs."""
    target = launch.target
    command = [_assembler(launch).path, "-v", "--fmad=false", f"--gpu-name=sm_{target.sm}{target.suffix}"]
    if triton_version() > (3, 6):
        command.append("--regAllocOptLevel=2")  # as Triton does, for a fault in ptxas 13
    with tempfile.TemporaryDirectory(prefix="estoc-") as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        done = subprocess.run([*command, source, "-o", cubin], capture_output=True, text=True, check=False)
        if done.returncode:
            raise RuntimeError(f"ptxas refused {launch.kernel.__name__} for {target}:\n{done.stderr}")
        return cubin.read_bytes(), done.stderr
