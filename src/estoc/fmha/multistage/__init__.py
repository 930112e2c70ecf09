"""The portable family's kernels for aligned 16-bit heads: `mma.sync` fed by `cp.async`, laid out by hand."""
