"""Products in which one operand is 2:4 sparse."""
