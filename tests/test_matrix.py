"""The compile matrix: every family of kernels on every target, to its instruction and within its limits.

Triton gives some chips the same PTX as a relative. Where their launches are the same too, they only assemble
that PTX. The dense products check the likeness, and with ESTOC_WHOLE_MATRIX set, every kernel does.
"""

import os
import re
from dataclasses import replace

import pytest
import torch
from support import Compiler

import estoc
from estoc import UnsupportedError, arch
from estoc.bench import cases, trial
from estoc.ops import ahead
from estoc.runtime import cache, compiler, executor

pytestmark = pytest.mark.compiles

RELATIVES = {103: 100, 110: 100, 121: 120}
PARTLY_ALIKE = (103, 110)  # only in the Blackwell product, since Triton picks their reductions differently
TUNED = {"hopper": "wgmma", "blackwell": "tcgen05"}
KNOWN_TO_SPILL = {"gemm/hopper/fp8": 16, "gemm/hopper/fp8_block": 32}  # bytes, outside the mainloop
ONLY_PORTABLE = [f"gemm/blackwell/{name}" for name in ("fp8_block", "weight_only", "sparse")]


def cells():
    for sm in sorted(arch.CHIPS, key=RELATIVES.__contains__):
        for family in trial.FAMILIES:
            feature = TUNED.get(family.split("/")[1], "mma")
            if feature in arch.CHIPS[sm].features and family not in ONLY_PORTABLE:
                yield pytest.param(sm, family, id=f"sm_{sm}-{family}")


def instruction(target, backend, operands):
    """A pattern for the tensor-core instruction. Where a chip lacks a type, a 16-bit one stands in."""
    if operands == "sparse":
        return r"wgmma\.mma_async\.sp" if backend == "hopper" else r"mma\.sp\S*m16n8k32"
    # On Thor, and before 3.9 on sm_100 too, Triton leaves its own INT8 products to the older instruction.
    recent = arch.triton_version() >= (3, 9)
    slow = (110,) if recent else (100, 110)
    older = (backend, operands) == ("portable", "int8") and target.sm in slow
    if target.has("tcgen05") and not older:
        kinds = {
            "tf32": "tf32",
            "fp8": "f8f6f4",
            "fp8_block": "f8f6f4",
            "int8": "i8" if target.has("tcgen05_int8") else "f16",
        }
        kinds |= {"mx": r"mxf8f6f4\.block_scale", "nvfp4": r"mxf4nvf4\.block_scale"}
        return rf"tcgen05\.mma\.cta_group::\d\.kind::{kinds.get(operands, 'f16')}"
    types = {"tf32": r"\.tf32", "int8": r"\.s8"}
    if target.has("fp8"):
        types |= {"fp8": r"\.e4m3", "fp8_block": r"\.e4m3"}
    if target.has("block_scale") and (recent or target.sm != 121):  # 3.6 cannot build them for sm_121
        types |= {"mx": r"mxf8f6f4\.block_scale", "nvfp4": r"mxf4nvf4\.block_scale"}
    name = r"wgmma\.mma_async" if target.has("wgmma") else r"mma\.sync"
    return name + r"\S*" + types.get(operands, r"\.b?f16")


def largest(job):
    """The configuration on the menu that has the most elements in its stages."""

    def size(variant):
        (m, n, k), stages = variant.options["tile"], variant.options["stages"]
        return stages * k * (m + n), m * n

    return max(job.variants(), key=size)


def job_for(target, family):
    operation, backend, *operands = family.split("/")
    if operation == "fmha":
        options = {"causal": True, "backend": backend}
        return ahead.Attention(target, torch.bfloat16, 128, trains=backend != "blackwell", options=options)
    first = cases.OPERANDS[operands[0]][0]
    return largest(
        ahead.Product(target, first.types, options={"precision": first.precision, "backend": backend})
    )


def relative_of(target):
    return arch.for_device(RELATIVES.get(target.sm, target.sm))


def retargeted(ptx, target):
    return re.sub(r"\.target sm_\w+", f".target sm_{target.sm}{target.suffix}", ptx)


def is_alike(launch, target):
    """Whether Triton gives `target` the PTX of its relative's launch."""
    if launch.kernel.__name__ != "blackwell_gemm":
        return target.sm not in PARTLY_ALIKE
    fp4 = all(feeds[0].matrix.tma.dtype == torch.uint8 for feeds in launch.args[0][:2])
    return not (fp4 and target.sm == 103)  # which takes fewer, deeper MMAs


def compiled(job, verifies=False):
    """Each kernel's PTX and resources, once they are known to fit."""
    target, found = job.target, []
    lent = {
        cache.key(replace(launch, target=target)): launch
        for launch in replace(job, target=relative_of(target)).launches()
        if is_alike(launch, target)
    }
    for launch in job.launches():
        binary = cache.binary_for(source := lent.get(cache.key(launch), launch))
        ptx, resources = binary.ptx, binary.resources
        if source.target != target:
            _, log = compiler._assemble(ptx := retargeted(ptx, target), launch)
            assert not verifies or cache.binary_for(launch).ptx == ptx
            resources = replace(resources, spill_bytes=int(re.findall(r"(\d+) bytes spill stores", log)[0]))
        assert re.search(rf"\.target sm_{target.sm}{target.suffix}\b", ptx)
        assert resources.shared_bytes <= target.chip.shared_bytes
        assert resources.tensor_memory_columns <= (512 if target.has("tcgen05") else 0)
        assert resources.threads * resources.registers <= 65536
        found.append((launch, ptx, resources))
    return found


def check_blackwell(launch, ptx, resources):
    mainloop, blocks = launch.args[0], launch.cluster
    assert f"tcgen05.mma.cta_group::{mainloop.sms}" in ptx and "clusterlaunchcontrol.try_cancel" in ptx
    assert not resources.spill_bytes
    # An SM that held more blocks than its tensor memory serves could deadlock two clusters.
    assert 65536 // (resources.threads * resources.registers) * resources.tensor_memory_columns <= 512
    shared = any(feed.multicast for feed in mainloop.a + mainloop.b)
    assert bool(re.search(r"cp\.async\.bulk\.tensor\S*multicast", ptx)) == shared
    assert (f"tcgen05.cp.cta_group::{mainloop.sms}.warpx4.32x128b" in ptx) == ("block_scale" in ptx)
    if blocks > 1:
        assert f".reqnctapercluster {blocks}" in ptx
        # The simulator takes these two for granted. A stage's commit goes to the whole cluster,
        assert re.search(rf"mov\.b16\s+(%rs\d+), {(1 << blocks) - 1};[\s\S]*tcgen05\.commit.*\1;", ptx)
        # and the blocks meet between storing their sums and releasing them.
        *before_each, _ = ptx.split("atom.global.gpu.acq_rel")
        assert before_each and all("acquire.cluster" in code.rpartition(".global")[2] for code in before_each)


def skip_unless_built(target, family):
    if "blackwell" in family and (arch.triton_version() < (3, 9) or not target.has("tcgen05")):
        pytest.skip("needs a later Triton")


@pytest.mark.parametrize(("sm", "family"), list(cells()))
def test_a_family_on_a_target(sm, family):
    target, (_, backend, *operands) = arch.for_device(sm), family.split("/")
    skip_unless_built(target, family)
    if (sm, family) == (103, "gemm/blackwell/int8"):
        with pytest.raises(UnsupportedError, match="no INT8"):
            job_for(target, family)
        return
    kernels = compiled(job_for(target, family), operands == ["dense"] or "ESTOC_WHOLE_MATRIX" in os.environ)
    multiplying = [each for each in kernels if re.search(r"\s(wgmma|tcgen05\.mma|mma)\.", each[1])]
    assert multiplying
    for launch, ptx, resources in multiplying:
        assert re.search(instruction(target, backend, *operands or ["dense"]), ptx)
        assert ("tf32" in ptx) == (operands == ["tf32"])  # float32 is never rounded unasked
        if family.startswith("gemm/blackwell"):
            check_blackwell(launch, ptx, resources)
    spilled = max(resources.spill_bytes for _, _, resources in multiplying)
    if backend != "portable" and 0 < spilled <= KNOWN_TO_SPILL.get(family, 0):
        pytest.xfail(f"{spilled} bytes spill")
    assert backend == "portable" or not spilled


@pytest.mark.parametrize(
    ("name", "types", "options", "kind"),
    [
        ("sm_100a", ("bf16", "bf16"), {"tile": (128, 16, 128), "swap": True}, "f16"),
        ("sm_100a", ("e5m2", "e4m3"), {"tile": (128, 64, 128), "swap": False}, "f8f6f4"),
        ("sm_103a", ("mxfp4", "mxfp4"), {"tile": (128, 128, 256)}, "mxf4.block_scale.block32"),
        ("sm_110a", ("mxfp6", "mxfp4"), {"tile": (256, 128, 128), "cluster": (2, 2)}, "mxf8f6f4.block_scale"),
    ],
)
def test_other_forms_of_the_blackwell_kernel(name, types, options, kind):
    skip_unless_built(arch.for_device(arch.resolve(name).sm), "blackwell")
    types = cases.Operands(*types).types
    layout = "NT" if isinstance(types[0], torch.dtype) and not options["swap"] else "TN"
    *_, product = compiled(ahead.Product(arch.resolve(name), types, layout, bias=True, options=options))
    assert f"kind::{kind}" in product[1]
    check_blackwell(*product)


def test_example_74():
    skip_unless_built(target := arch.resolve("sm_100a"), "blackwell")
    a, c = torch.empty(256, 16384, dtype=torch.float16, device="meta"), torch.empty(256, 256, device="meta").T
    with executor.using("meta", runner := Compiler(target)):
        estoc.addmm(c, a, a.T, out=c, tile=(256, 128, 64), cluster=(4, 1))
    (binary,) = runner.binaries
    check_blackwell(*runner.launches, binary.ptx, binary.resources)


@pytest.mark.parametrize("sm", [88, 107, 130])
def test_a_chip_that_is_not_in_the_table_gets_ptx(sm):
    """With float32 by FMA and an aligning copy, which no other test here compiles."""
    target = arch.for_device(sm)
    assert target.ptx and not target.suffix and target.sm in (86, 89)
    for dtype, shape in ((torch.bfloat16, (4096, 4096, 4097)), (torch.float32, (64, 64, 32))):
        for _, ptx, _ in compiled(ahead.Product(target, (dtype, dtype), shape=shape)):
            assert ("mma.sync" in ptx) <= (dtype == torch.bfloat16) and "tf32" not in ptx
