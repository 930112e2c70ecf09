"""Fast NVIDIA GPU kernels for PyTorch."""
