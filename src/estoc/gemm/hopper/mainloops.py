"""Hopper's mainloops for dense and quantised operands."""

from estoc.gemm.hopper.backend import Hopper
from estoc.gemm.hopper.narrow import Narrow, Tf32
from estoc.gemm.hopper.weight_only import WeightOnly

MAINLOOPS = (Hopper(), Narrow(), Tf32(), WeightOnly())
