"""How the tuned kernels get their work, and their tiles by TMA."""
