"""The lane simulator: it runs kernel-level IR on the CPU, one value a lane, and reports what a GPU would get wrong."""

from .block import Statistics
from .faults import Kind, SimulationError
from .global_memory import DeviceBuffer
from .graph import Simulation, simulate
from .kernel import SimulatedKernel, kernel_functions

__all__ = [
    "DeviceBuffer",
    "Kind",
    "SimulatedKernel",
    "Simulation",
    "SimulationError",
    "Statistics",
    "kernel_functions",
    "simulate",
]
