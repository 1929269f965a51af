"""The lane simulator: it runs kernel-level IR on the CPU, one value a lane, and reports what a GPU would get wrong."""

from .block import Statistics
from .faults import Kind, SimulationError
from .graph import Simulation, simulate

__all__ = ["Kind", "Simulation", "SimulationError", "Statistics", "simulate"]
