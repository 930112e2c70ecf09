"""Attention in plain Triton, for every target."""
