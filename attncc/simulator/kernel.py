"""Runs a kernel's function: block after block, and within a block each `WarpState` until it must wait."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.op import ops_of

from . import instructions  # noqa: F401 (importing a model registers it)
from .block import LaunchState, Statistics, ThreadBlock
from .faults import Fault, Kind, SimulationError
from .global_memory import DeviceBuffer, GlobalMemoryModel
from .ordering import GENERIC
from .program import DecodedProgram
from .warp import Blocked, Lanes, WarpState

WARPGROUP = 128


def kernel_functions(module: ir.Module) -> dict[str, ir.Operation]:
    """The functions inside the module's `hal.executable.source` ops, by name."""

    def inside(parents: list[ir.Operation], name: str) -> list[ir.Operation]:
        return [child for parent in parents for child in ops_of(parent.regions[0].blocks[0]) if child.name == name]

    functions = inside(inside(inside([module.operation], "hal.executable.source"), "builtin.module"), "func.func")
    return {function.attributes["sym_name"].value: function for function in functions}


class SimulatedKernel:
    """A decoded function. Use it inside `ir_context()`, and keep its module alive."""

    def __init__(self, function: ir.Operation, threads: int, subgroup: int = 32, chip: str = "sm_90a") -> None:
        self.name, self.threads = function.attributes["sym_name"].value, threads
        # Hopper's warpgroups diverge; elsewhere it is fastest to run the whole block as one array.
        width = min(-(-threads // subgroup) * subgroup, WARPGROUP if chip == "sm_90a" else 1024)
        with np.errstate(all="ignore"):
            self.program = DecodedProgram(function, width, subgroup, chip)

    def launch(
        self,
        blocks: int | tuple[int, int, int],
        constants: Sequence[int],
        buffers: Sequence[DeviceBuffer],
        statistics: Statistics | None = None,
        unbound: Mapping[DeviceBuffer, bool] | None = None,
    ) -> Statistics:
        """`blocks` is a count, or the grid's sizes in x, y and z. Adds to `statistics` if it is given.

        `unbound` holds the buffers that the kernel reaches by address alone, each with whether it may be written.
        """
        x, y, z = (blocks, 1, 1) if isinstance(blocks, int) else blocks
        bound = {buffer: binding not in self.program.read_only for binding, buffer in enumerate(buffers)}
        memory, statistics = GlobalMemoryModel({**bound, **(unbound or {})}), statistics or Statistics()
        device = self.program.chip, self.program.subgroup, self.program.allocations, self.program.blocks_per_sm
        launch = LaunchState(*device, self.threads, (x, y, z), constants, buffers, memory, statistics)
        with np.errstate(all="ignore"):
            for number in range(math.prod(launch.grid)):
                self._run_block(ThreadBlock(launch, number))
        for step, count in launch.conflicts.items():
            statistics.bank_conflicts += count
            statistics.conflicts_by_op[str(self.program.origins[step])] += count
        return statistics

    def _run_block(self, block: ThreadBlock) -> None:
        program, states = self.program, []
        for first in range(0, self.threads, program.width):
            lanes = Lanes(np.arange(first, first + program.width) < self.threads, first, program.subgroup)
            states.append(WarpState(block, list(program.registers), lanes))
        while states:
            outcomes = [self._run_warps(state) for state in states]
            waiting = [(state, wait) for state, (_, wait) in zip(states, outcomes, strict=True) if wait]
            moved = any(moved for moved, _ in outcomes)
            states = [state for state, _ in waiting] if moved else self._split(waiting)
        self._check_exit(block)

    def _run_warps(self, state: WarpState) -> tuple[bool, Blocked | None]:
        """Returns whether the warps made progress, and what they now wait for, unless they have finished."""
        steps, moved = self.program.steps, False
        end = len(steps)
        try:
            while (at := state.step) < end:
                outcome = steps[at](state)
                if outcome is None:
                    state.step = at + 1
                elif isinstance(outcome, Blocked):
                    return moved, outcome
                else:
                    state.step = outcome
                moved = True
        except Fault as fault:
            raise SimulationError(fault.kind, self._report(state, fault.thread, fault.message)) from None
        return True, None

    def _report(self, state: WarpState, thread: int | None, message: str) -> str:
        thread = state.lanes.threads[0] if thread is None else thread
        origin = self.program.origins[state.step]
        return f"kernel {self.name}, block {state.block.number}, thread {thread}: {message}\n  in {origin}"

    def _split(self, waiting: list[tuple[WarpState, Blocked]]) -> list[WarpState]:
        """When all are blocked, splits off the warps that wait only because they share a program counter."""
        states = []
        for state, wait in waiting:
            stuck = state.lanes.of_warps(wait.warps)
            mixed = state.members.where(~stuck).count
            states += [state.restricted(stuck), state.restricted(~stuck)] if mixed else [state]
        if len(states) == len(waiting):
            reports = [self._report(state, None, wait.reason) for state, wait in waiting]
            raise SimulationError(Kind.DEADLOCK, "\n".join(reports))
        return states

    def _check_exit(self, block: ThreadBlock) -> None:
        place = f"kernel {self.name}, block {block.number}"
        for address, mbarrier in block.mbarriers.items():
            if block.clocks.known[:, GENERIC, mbarrier.agent].max() < mbarrier.last_copy:
                message = f"{place} ends while a TMA copy, signalling mbarrier {address:#x}, may still be writing"
                raise SimulationError(Kind.MISSING_WAIT, message)
        for first in range(0, block.warps, 4):
            counts = block.wgmma_count[first : first + 4].tolist()
            if any(counts) and counts != [counts[0]] * 4:
                message = f"{place}: the warps from {first} on ran {counts} wgmma; four warps must run each together"
                raise SimulationError(Kind.ILLEGAL, message)
