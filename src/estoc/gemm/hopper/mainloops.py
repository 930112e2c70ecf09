"""Hopper's mainloops for dense and quantised operands."""

from estoc.gemm.hopper.backend import Hopper

MAINLOOPS = (Hopper(),)
