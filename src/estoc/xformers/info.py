"""`python -m xformers.info`: xFormers' report, in its format, of what stands behind its names."""

import torch

import estoc
from estoc.runtime import executor
from estoc.xformers import __version__
from estoc.xformers.ops import fmha


def get_features_status() -> dict[str, str]:
    operators = (*fmha.ALL_FW_OPS, *fmha.ALL_BW_OPS)
    return {f"{op.OPERATOR_CATEGORY}.{op.NAME}": "available" for op in operators}


def print_info() -> None:
    gpu = torch.cuda.is_available()
    runner = executor.for_device(torch.device("cuda")) if gpu else None
    rows = get_features_status() | {
        "is_triton_available": str(runner is not None),
        "pytorch.version": torch.__version__,
        "pytorch.cuda": "available" if gpu else "not available",
    }
    if gpu:
        rows["gpu.compute_capability"] = "{}.{}".format(*torch.cuda.get_device_capability())
        rows["gpu.name"] = torch.cuda.get_device_name()
    rows |= {
        "dcgm_profiler": "unavailable",
        "build.info": "none",
        "source.privacy": "open source",
        "estoc.version": estoc.__version__,
        "estoc.kernels": str(runner.machine.target) if runner else "none: PyTorch computes",
    }
    print(f"xFormers {__version__} (provided by estoc)")
    for name, value in rows.items():
        print(f"{name + ':':<50} {value}")


if __name__ == "__main__":
    print_info()
