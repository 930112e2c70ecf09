"""The tuned mainloop for sm_90a: TMA and wgmma."""
