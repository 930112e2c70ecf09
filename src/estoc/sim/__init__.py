"""A strict CPU simulator that runs the real kernel source, tile by tile. See docs/simulator.md."""

from estoc.sim.report import SimulationError
from estoc.sim.simulator import Simulator, simulate

__all__ = ["SimulationError", "Simulator", "simulate"]
