"""The models of the operations that kernels call. Importing a module registers its models."""

from estoc.sim.ops import clc, control, mbarrier, memory, mma, ptx, tcgen05, team, tiles, tma

__all__ = ["clc", "control", "mbarrier", "memory", "mma", "ptx", "tcgen05", "team", "tiles", "tma"]
