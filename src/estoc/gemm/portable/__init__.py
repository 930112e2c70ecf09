"""The mainloop in plain Triton, for every target."""
