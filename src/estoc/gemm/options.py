"""What a caller may ask of a product. Anything left as None is the builder's to choose."""

import difflib
from dataclasses import dataclass, fields
from typing import Any, get_args

from estoc.errors import ArgumentError
from estoc.gemm.config import KernelSchedule
from estoc.gemm.problem import Decomposition, Precision

BACKENDS = ("hopper", "blackwell", "portable")  # in order of preference


@dataclass(frozen=True)
class Options:
    decomposition: Decomposition = "heuristic"
    splits: int | None = None
    deterministic: bool = True
    batch_invariant: bool = False
    precision: Precision | None = None
    fast_accum: bool = False
    backend: str | None = None
    tile: tuple[int, int, int] | None = None
    cluster: tuple[int, int] | None = None
    preferred_cluster: tuple[int, int] | None = None  # where it fits; `cluster` is then the fallback
    stages: int | None = None
    schedule: KernelSchedule | None = None
    swap: bool | None = None

    @staticmethod
    def read(given: dict[str, Any]) -> "Options":
        known = [field.name for field in fields(Options)]
        for name in given.keys() - known:
            hint = "".join(f" Did you mean {near!r}?" for near in difflib.get_close_matches(name, known, 1))
            raise TypeError(f"unknown option {name!r}.{hint} The options are {', '.join(known)}")
        frozen: dict[str, Any] = {name: tuple(v) if isinstance(v, list) else v for name, v in given.items()}
        return Options(**frozen)

    def __post_init__(self) -> None:
        self._one_of("decomposition", *get_args(Decomposition))
        self._one_of("deterministic", True, False)
        self._one_of("batch_invariant", True, False)
        self._one_of("precision", None, *get_args(Precision))
        self._one_of("fast_accum", True, False)
        self._one_of("backend", None, *BACKENDS)
        self._one_of("schedule", None, *get_args(KernelSchedule))
        self._one_of("swap", None, True, False)
        for name in ("splits", "stages"):
            if (value := getattr(self, name)) is not None and not _positive(value):
                raise ArgumentError(f"{name} must be a positive integer, not {value!r}")
        for name, length in (("tile", 3), ("cluster", 2), ("preferred_cluster", 2)):
            value = getattr(self, name)
            if value is not None and not (
                isinstance(value, tuple) and len(value) == length and _positive(*value)
            ):
                raise ArgumentError(f"{name} must be {length} positive integers, not {value!r}")
        splitting = (self.splits or 1) > 1
        if splitting and self.decomposition not in ("heuristic", "split_k"):
            raise ArgumentError(
                f"splits={self.splits} goes with split_k, not decomposition={self.decomposition!r}"
            )
        if self.batch_invariant and (splitting or self.decomposition in ("split_k", "stream_k")):
            raise ArgumentError("batch_invariant=True never splits K, so leave out decomposition and splits")

    def _one_of(self, name: str, *allowed: Any) -> None:
        if getattr(self, name) not in allowed:
            raise ArgumentError(
                f"{name} must be one of {', '.join(map(repr, allowed))}, not {getattr(self, name)!r}"
            )


def _positive(*values: Any) -> bool:
    return all(type(value) is int and value > 0 for value in values)
