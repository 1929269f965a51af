"""Simulates a whole graph. The runtime validates the call, picks the variant and sizes the launch as for a device."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any

import numpy as np
from iree.compiler import ir

from attncc.compiler import pipeline
from attncc.compiler.backend import plan_of
from attncc.compiler.builder import Builder, target_info
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.variant import Variant
from attncc.dialects.core.types import ir_context
from attncc.frontend.graph import Graph
from attncc.passes.target import Target
from attncc.runtime.arrays import BASE_ALIGNMENT, HOST, Array
from attncc.runtime.binary import CPU_DRIVER
from attncc.runtime.plan import Plan, SizedPlan
from attncc.runtime.process import process_lock
from attncc.runtime.runner import Runner
from attncc.targets import find_target

from .block import Statistics
from .faults import Kind, SimulationError
from .global_memory import DeviceBuffer, fresh_address
from .kernel import SimulatedKernel, kernel_functions

POISON = 0xFF  # in every byte, it is a NaN of every float type


@dataclass
class Simulation:
    """A launch plan and its decoded kernels, which the runtime runs on host arrays."""

    module: ir.Module  # reports quote its ops
    plan: Plan
    kernels: Mapping[str, SimulatedKernel]
    processors: int = 1
    statistics: Statistics = field(default_factory=Statistics)

    @staticmethod
    def of(module: ir.Module, chip: str) -> Simulation:
        """`module` has been through `build-launch`. Call it inside `ir_context()`."""
        plan, functions = plan_of(module), kernel_functions(module)
        launches = {x.symbol: x for x in plan.launches}.values()  # one of each kernel
        kernels = {x.symbol: SimulatedKernel(functions[x.symbol], x.threads, x.subgroup or 1, chip) for x in launches}
        return Simulation(module, plan, kernels)

    def prepare(self, sized: SizedPlan, layouts: Sequence[Array]) -> Callable[[Sequence[Array]], None]:
        """Returns a function of one array per buffer of the plan. It fills written buffers with NaN, then launches."""

        def start(arrays: Sequence[Array]) -> None:
            named = dict(zip(self.plan.buffers, arrays, strict=True))
            buffers = {x.name: _buffer(x.name or "the workspace", array) for x, array in named.items()}
            written = {x.name: array for x, array in named.items() if x.written}
            for x, array in named.items():
                if array.shape[:1] == (0,) and not x.written:  # see `tile.gather`
                    buffers[x.name] = replace(buffers[x.name], data=np.full(BASE_ALIGNMENT, POISON, np.uint8))
            for name in written:
                buffers[name].data[:] = POISON
            with process_lock(ir_context), ir_context():
                for each in sized.launches:
                    bound = [buffers[binding.name] for binding in each.launch.bindings]
                    unbound = {buffers[binding.name]: binding.written for binding in each.launch.unbound}
                    kernel = self.kernels[each.launch.symbol]
                    kernel.launch(each.blocks, each.constants, bound, self.statistics, unbound)
            for name, array in written.items():
                _check_gaps(buffers[name], array)

        return start


def _buffer(name: str, array: Array) -> DeviceBuffer:
    """The bytes from the array's lowest element to its highest, at an address with the same misalignment."""
    low, high = array.span
    data = replace(array, address=array.address + low, shape=(high - low,), strides=(1,), dtype="u8").view()
    return DeviceBuffer(data, name, array.offset + low, fresh_address() + (array.address - array.offset) % 256)


def _check_gaps(buffer: DeviceBuffer, array: Array) -> None:
    """Checks that the padding between an output's elements was not written."""
    bits = array.view().view(f"u{array.itemsize}")
    written, bits[...] = bits.copy(), np.iinfo(bits.dtype).max
    if (stray := buffer.data != POISON).any():
        message = f"byte {stray.argmax()} of {buffer.name}, which lies between its elements, was written"
        raise SimulationError(Kind.OUT_OF_BOUNDS, message)
    bits[...] = written


@lru_cache(maxsize=8)
def _decoded(graph_text: str, target: Target, variant: Variant) -> Simulation:
    with process_lock(ir_context), ir_context():
        return Simulation.of(pipeline.lower(graph_text, target, variant, "kernel"), target.name.rpartition(":")[2])


def simulate(
    graph: Graph,
    target: Target | str,
    inputs: Mapping[str, Any],
    processors: int = 2,
    statistics: Statistics | None = None,
) -> dict[str, Any]:
    """The graph's outputs, on a device with that many multiprocessors. An element that is never written is NaN."""
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(f"graph was of type {type(graph).__name__}; it must be an attncc.Graph")
    found = target if isinstance(target, Target) else find_target(target)
    if found.driver == CPU_DRIVER:
        raise ArgumentError(f"target was {found.name}; the simulator takes a GPU target, such as cuda:sm_90a")
    if not isinstance(processors, int) or processors < 1:
        raise ArgumentError(f"processors was {processors!r}; it must be a positive integer")
    builder = Builder(graph.to_mlir(), found)

    def load(variant: Variant, device: str) -> Simulation:
        if device != HOST:
            raise ArgumentError(f"the inputs are on {device}; the simulator takes arrays on the CPU")
        decoded = _decoded(builder.graph_text, found, variant)
        return replace(decoded, processors=processors, statistics=statistics or Statistics())

    return Runner(builder.signature, target_info(found), builder.variants, load, graph.captured).call(inputs)
