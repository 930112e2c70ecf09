"""The models of the operations that kernels call. Importing a module registers its models."""

from estoc.sim.ops import control, mbarrier, memory, mma, ptx, tiles, tma

__all__ = ["control", "mbarrier", "memory", "mma", "ptx", "tiles", "tma"]
