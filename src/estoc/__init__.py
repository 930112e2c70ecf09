"""Fast NVIDIA GPU kernels for PyTorch."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from estoc.errors import UnsupportedError as UnsupportedError
    from estoc.ops.explain import explain as explain
    from estoc.ops.products import addmm as addmm
    from estoc.ops.products import linear as linear
    from estoc.ops.products import matmul as matmul
    from estoc.sim import simulate as simulate

__version__ = "0.1.0"

# Names load on first use, so that the command line can answer --help without importing PyTorch.
_HOMES = {
    "UnsupportedError": "errors",
    "addmm": "ops.products",
    "explain": "ops.explain",
    "linear": "ops.products",
    "matmul": "ops.products",
    "simulate": "sim",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'estoc' has no attribute {name!r}")
    globals()[name] = value = getattr(importlib.import_module(f"estoc.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
