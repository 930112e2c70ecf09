"""The forward pass on tcgen05."""
