"""Attention kernels. The package is not called `attention`, since `estoc.attention` is the function."""
