"""What kernels share. Everything here runs on the GPU, or in the simulator."""
