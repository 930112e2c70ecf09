"""Operand formats: quantised tensors, their scale layouts, and the files that hold them."""
