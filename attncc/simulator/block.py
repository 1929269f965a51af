"""The state of one launch, and of one thread block."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from attncc.testing.scalar_ops import Array

from . import banks
from .global_memory import DeviceBuffer, GlobalMemoryModel
from .ordering import Barriers, Clocks, Mbarrier, Via
from .shared_memory import SharedMemoryModel, check_aligned

WIDEST_ACCESS = 16  # bytes


@dataclass
class Statistics:
    """Counts are of instructions that a warp executes."""

    shared_accesses: int = 0
    bank_conflicts: int = 0  # passes beyond the least that the accesses need
    conflicts_by_op: Counter[str] = field(default_factory=Counter)
    matrix_instructions: int = 0


@dataclass
class LaunchState:
    chip: str
    subgroup: int
    allocations: Sequence[tuple[int, int]]  # of shared memory: start and end
    blocks_per_sm: int
    threads: int
    grid: tuple[int, int, int]
    constants: Sequence[int]
    buffers: Sequence[DeviceBuffer]
    memory: GlobalMemoryModel
    statistics: Statistics
    conflicts: Counter[int] = field(default_factory=Counter)  # by step


class ThreadBlock:
    def __init__(self, launch: LaunchState, number: int) -> None:
        self.launch, self.number = launch, number
        self.id = np.unravel_index(number, launch.grid, order="F")
        self.warps = -(-launch.threads // launch.subgroup)
        self.clocks = Clocks(self.warps)
        self.barriers = Barriers(self.clocks)
        lockstep = launch.chip.startswith("gfx")
        self.shared = SharedMemoryModel(launch.allocations, self.clocks, launch.subgroup, lockstep)
        # The rest is Hopper's.
        self.mbarriers: dict[int, Mbarrier] = {}
        self.maps_written: dict[int, tuple[int, int]] = {}  # by a tensor map's address: the warp and its time
        self.maps_acquired: dict[int, list[tuple[int, int]]] = {}
        self.wgmma_fenced = np.zeros(self.warps, np.bool_)
        self.wgmma_count = np.zeros(self.warps, np.int64)
        self.register_limits = np.full(self.warps, min(2**16 // (32 * self.warps * launch.blocks_per_sm), 255) // 8 * 8)
        self.register_pool = self.register_limits.sum()

    def count_conflicts(self, step: int, threads: Array, addresses: Array, size: int, write: bool) -> None:
        launch = self.launch
        launch.statistics.shared_accesses += len(set((threads // launch.subgroup).tolist()))
        if found := banks.conflicts(launch.chip, launch.subgroup, threads, addresses, size, write):
            launch.conflicts[step] += found

    def load(self, step: int, shared: bool, addresses: Array, size: int, alignment: int, threads: Array) -> Array:
        """`size` bytes for each thread. Like a code generator, this splits an access that is wide or less aligned."""
        check_aligned(addresses, alignment, threads, "shared address" if shared else "global address")
        if not shared:
            return self.launch.memory.read(addresses, size, threads, self.number)
        piece, pieces = int(np.gcd.reduce([size, alignment, WIDEST_ACCESS])), []
        for offset in range(0, size, piece):
            pieces.append(self.shared.read(addresses + offset, piece, threads))
            self.count_conflicts(step, threads, addresses + offset, piece, write=False)
        return np.concatenate(pieces, axis=1)

    def store(
        self, step: int, shared: bool, addresses: Array, data: Array, alignment: int, threads: Array,
        via: Via = Via.THREAD,
    ) -> None:  # fmt: skip
        check_aligned(addresses, alignment, threads, "shared address" if shared else "global address")
        if not shared:
            self.launch.memory.write(addresses, data, threads, self.number)
            return
        piece = int(np.gcd.reduce([data.shape[1], alignment, WIDEST_ACCESS]))
        for offset in range(0, data.shape[1], piece):
            self.shared.write(addresses + offset, data[:, offset : offset + piece], threads, via)
            self.count_conflicts(step, threads, addresses + offset, piece, write=True)
