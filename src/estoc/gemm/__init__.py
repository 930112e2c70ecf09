"""Matrix products. A kernel is a scheduler, a mainloop and an epilogue; the builder picks and joins them."""
