"""The simulator's error, and the kernel source lines that it quotes."""

import linecache
import sys
from collections.abc import Iterable
from types import FrameType
from typing import Any, Literal

Kind = Literal[
    "deadlock",
    "in flight",
    "overwritten",
    "race",
    "out of bounds",
    "missing fence",
    "barrier",
    "broken promise",
    "early access",
    "counters",
    "unsupported",
    "invalid",
]

# Translated kernels are defined inside a function of this name, which is how their frames are told apart.
KERNEL_SCOPE = "_simulated"

Site = tuple[str, int]


class SimulationError(RuntimeError):
    """A kernel broke a rule of the hardware, or used something that the simulator lacks."""

    def __init__(self, kind: Kind, message: str) -> None:
        super().__init__(kind, message)
        self.kind = kind
        self.message = message

    def __str__(self) -> str:
        return f"{self.kind}: {self.message}"


def _in_kernel(frame: FrameType) -> bool:
    return frame.f_code.co_qualname.startswith(KERNEL_SCOPE)


def current_site() -> Site:
    """The innermost kernel line that is running now."""
    frame = sys._getframe(1)
    while frame.f_back and not _in_kernel(frame):
        frame = frame.f_back
    return frame.f_code.co_filename, frame.f_lineno


def quote(site: Site) -> str:
    return f"\n    {site[0]}:{site[1]}: {linecache.getline(*site).strip()}"


def quote_stack(frames: Iterable[tuple[FrameType, int]]) -> str:
    return "".join(quote((frame.f_code.co_filename, line)) for frame, line in frames if _in_kernel(frame))


def quote_suspended(steps: Any) -> str:
    """The kernel lines at which a chain of generators stands, outermost first."""
    frames = []
    while frame := getattr(steps, "gi_frame", None):
        frames.append((frame, frame.f_lineno))
        steps = steps.gi_yieldfrom
    return quote_stack(frames)
