"""The tuned attention kernels for sm_90a: TMA and wgmma."""
