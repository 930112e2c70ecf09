"""The choices that make one kernel out of many."""

from dataclasses import dataclass
from typing import Literal

KernelSchedule = Literal["cooperative", "pingpong", "multistage"]


@dataclass(frozen=True)
class Config:
    backend: str
    tile: tuple[int, int, int]  # in the kernel's own frame: along N first if swapped
    stages: int
    schedule: KernelSchedule
    swap: bool = False  # compute the transpose, which puts a small M on the tensor core's narrow side
    cluster: tuple[int, int] = (1, 1)
    tma_store: bool = True
    prefetch: int = 1

    def __str__(self) -> str:
        tile = "x".join(map(str, self.tile))
        return f"{self.backend} {tile} {self.schedule}, {self.stages} stages{', swapped' if self.swap else ''}"
