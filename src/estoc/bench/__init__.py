"""Benchmarks: one harness, and a suite for each kind of kernel."""
