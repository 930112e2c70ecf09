"""What `estoc check` found. A family that its authors have not run on a GPU is a default there only by this.

A verdict is a small file in the cache. It holds for one GPU model, one Triton and one version of the kernels.
"""

import functools
import hashlib
from pathlib import Path

import triton

from estoc.arch import Machine
from estoc.runtime import cache

# The folders of the package whose kernels have never run on their hardware. A family's name begins with its
# folder, and each has a verdict of its own.
UNTRIED = ("gemm/blackwell", "fmha/blackwell")


def untried(family: str) -> bool:
    return family.startswith(UNTRIED)


def hold(family: str, machine: Machine) -> str | None:
    """Why `family` must be asked for by name on `machine`, or None if it may be chosen."""
    if not untried(family) or not machine.real or _path(family, machine).exists():
        return None
    found = f"found it right, and faster than the portable kernel, on {machine.name}"
    return f"`estoc check {family}` has not yet {found}"


def record(family: str, machine: Machine, approved: bool) -> None:
    path = _path(family, machine)
    if approved:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{family} on {machine.name} ({machine.target}), Triton {triton.__version__}\n")
    else:
        path.unlink(missing_ok=True)


def _path(family: str, machine: Machine) -> Path:
    facts = (family, machine.name, machine.target, triton.__version__, _sources(family.partition("/")[0]))
    return cache.folder() / "checked" / hashlib.sha256(repr(facts).encode()).hexdigest()[:32]


@functools.cache
def _sources(operation: str) -> str:
    """A hash of all that decides what an operation's kernels do, the host's side included."""
    package = Path(__file__).parents[1]
    files = sorted(
        file for part in (operation, "device", "runtime") for file in (package / part).rglob("*.py")
    )
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
