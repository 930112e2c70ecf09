"""The tuned mainloop for sm_100, sm_103 and sm_110: TMA, tcgen05 and tensor memory."""
