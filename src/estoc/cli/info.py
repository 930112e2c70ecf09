"""`estoc info`: versions, GPUs and the cache."""

import os
from importlib.metadata import version


def info() -> None:
    """Show versions, the GPUs in this machine, the targets and the cache."""
    import rich
    import torch
    import triton
    from rich.table import Table

    import estoc
    from estoc import arch
    from estoc.runtime import cache, executor

    print(f"estoc {estoc.__version__}, torch {torch.__version__}, Triton {triton.__version__}", end="")
    print(f", cuda-bindings {version('cuda-bindings')}")
    for index in range(torch.cuda.device_count()):
        runner = executor.for_device(torch.device("cuda", index))
        served = (
            f"{runner.machine.sms} SMs, {runner.machine.target} kernels" if runner else "served by PyTorch"
        )
        print(f"GPU {index}: {torch.cuda.get_device_name(index)}, {served}")
    if not torch.cuda.device_count():
        print("No GPU: PyTorch computes CPU tensors, and `estoc gemm` uses the simulator.")
    entries = list(cache.folder().glob("*.zip"))
    size = sum(map(os.path.getsize, entries)) / 2**20
    print(f"Cache: {cache.folder()} ({len(entries)} kernels, {size:.1f} MiB)")

    table = Table("Target", "Products", "Shared memory", "Features", box=None)
    for chip in arch.CHIPS.values():
        target = arch.resolve(arch.Target(chip.sm))
        table.add_row(
            str(target), chip.products, f"{chip.shared_bytes // 1024} KiB", " ".join(sorted(chip.features))
        )
    rich.print(table)
