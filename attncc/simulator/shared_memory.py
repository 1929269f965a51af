"""A block's shared memory, and for each byte its last write and each agent's last read.

An asynchronous copy moves its data at once. That is safe, because any access that could observe it is a fault.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NoReturn

import numpy as np

from attncc.testing.scalar_ops import Array

from .faults import Fault, Kind
from .ordering import ASYNC, GENERIC, Clocks, Via

_RESERVED = np.iinfo(np.int32).max  # as the time of a write: the byte belongs to an mbarrier
_SEVERAL = -1  # as the thread that read a byte


def first(wrong: Array, *arrays: Array) -> list[int]:
    """What each array holds at the first place where `wrong` is true."""
    return [int(np.broadcast_to(array, wrong.shape).flat[wrong.argmax()]) for array in arrays]


def check_aligned(addresses: Array, alignment: int, threads: Array, what: str) -> None:
    if (wrong := addresses % alignment != 0).any():
        address, thread = first(wrong, addresses, threads)
        raise Fault(Kind.MISALIGNED, f"{what} {address:#x} is not a multiple of {alignment}", thread)


class SharedMemoryModel:
    """Each access is `size` bytes at `addresses`, which are multiples of it, by the matching one of `threads`.

    Unless a warp runs in `lockstep`, its lanes too must synchronise between conflicting accesses.
    """

    def __init__(self, allocations: Sequence[tuple[int, int]], clocks: Clocks, subgroup: int, lockstep: bool) -> None:
        self.allocations, self.clocks, self.subgroup, self.lockstep = allocations, clocks, subgroup, lockstep
        size = (max((end for _, end in allocations), default=0) // 128 + 1) * 128
        self.data = np.zeros(size, np.uint8)
        self.allocated = np.zeros(size, np.bool_)
        for start, end in allocations:
            self.allocated[start:end] = True
        self.writer, self.written = np.zeros(size, np.int16), np.zeros(size, np.int32)  # the agent and its time
        self.reads = np.zeros((Via.TMA * clocks.warps, size), np.int32)
        self.readers: set[int] = set()
        self.writing_thread, self.reading_thread = np.zeros(size, np.int16), np.zeros((clocks.warps, size), np.int16)

    def _rows(self, addresses: Array, size: int, threads: Array) -> Array:
        check_aligned(addresses, size, threads, "shared address")
        inside = self.allocated.take(addresses, mode="clip") & self.allocated.take(addresses + size - 1, mode="clip")
        if not inside.all():
            address, thread = first(~inside, addresses, threads)
            spans = ", ".join(f"[{start:#x}, {end:#x})" for start, end in self.allocations) or "empty"
            raise Fault(Kind.OUT_OF_BOUNDS, f"{size} bytes at {address:#x}; shared memory is {spans}", thread)
        return addresses // size

    def _unordered(self, verb: str, earlier: str, agent: int, time: int, address: int, thread: int) -> NoReturn:
        known, clocks = self.clocks.known[:, GENERIC, agent], self.clocks
        message = f"{verb} shared address {address:#x}, {earlier} by {clocks.describe(agent)},"
        if time == _RESERVED:
            raise Fault(Kind.ILLEGAL, f"{verb} shared address {address:#x}, which holds an mbarrier", thread)
        if known[thread // self.subgroup] >= time:
            raise Fault(Kind.MISSING_FENCE, f"{message} with no fence.proxy.async between", thread)
        if known.max() < time:
            raise Fault(Kind.MISSING_WAIT, f"{message} which no wait has seen finish", thread)
        raise Fault(Kind.RACE, f"{message} with no barrier between", thread)

    def _after_writes(self, verb: str, rows: Array, size: int, threads: Array, via: Via) -> Array:
        agents, times = (shadow.reshape(-1, size).take(rows, 0) for shadow in (self.writer, self.written))
        known = self.clocks.known[:, ASYNC if via >= Via.WGMMA else GENERIC]
        if (wrong := known[threads[..., None] // self.subgroup, agents] < times).any():
            self._unordered(verb, "written", *first(wrong, agents, times, rows[..., None] * size, threads[..., None]))
        if self._tracks_lanes(via):
            others = self.writing_thread.reshape(-1, size).take(rows, 0)
            self._after_lanes(f"{verb} what another lane wrote", agents, times, others, rows * size, threads)
        return times

    def _tracks_lanes(self, via: Via) -> bool:
        return via < Via.WGMMA and not self.lockstep

    def _after_lanes(
        self, what: str, agents: Array, times: Array, others: Array, addresses: Array, threads: Array
    ) -> None:
        """The earlier accesses, by `others`, are known to be ordered before the warp as a whole."""
        threads = threads[:, None]
        unseen = self.clocks.between_lanes[threads // self.subgroup, agents] < times
        if (wrong := unseen & (others != threads)).any():
            address, thread = first(wrong, addresses[:, None], threads)
            raise Fault(
                Kind.RACE, f"{what} at shared address {address:#x}, and its warp has not synchronised since", thread
            )

    def _note_reading_threads(self, rows: Array, size: int, threads: Array) -> None:
        warps, reading = threads // self.subgroup, self.reading_thread.reshape(self.clocks.warps, -1, size)
        times = self.reads.reshape(len(self.reads), -1, size)[warps, rows]
        recent = times > self.clocks.between_lanes[warps, warps][:, None]
        mine = np.where(recent & (reading[warps, rows] != threads[:, None]), _SEVERAL, threads[:, None])
        reading[warps, rows] = mine
        broadcast = (reading[warps, rows] != mine).any(1)
        reading[warps[broadcast], rows[broadcast]] = _SEVERAL

    def read(self, addresses: Array, size: int, threads: Array, via: Via = Via.THREAD) -> Array:
        """`threads` may be a column: then each of them reads all the addresses."""
        rows = self._rows(addresses, size, threads.flat[0] if threads.ndim > addresses.ndim else threads)
        times = self._after_writes("reads", rows, size, threads, via)
        if not times.all():
            wrong, _ = np.broadcast_arrays((times == 0).any(-1), threads)
            address, thread = first(wrong, addresses, threads)
            raise Fault(Kind.UNWRITTEN, f"reads {size} bytes at shared address {address:#x} before any write", thread)
        if self._tracks_lanes(via):
            self._note_reading_threads(rows, size, threads)
        agents = self.clocks.agent(via, threads // self.subgroup)
        self.reads.reshape(len(self.reads), -1, size)[agents, rows] = self.clocks.now[agents][..., None]
        self.readers.update(agents.ravel().tolist())
        return self.data.reshape(-1, size).take(rows, 0)

    def write(self, addresses: Array, data: Array, threads: Array, via: Via = Via.THREAD, mbarrier: int = 0) -> None:
        """`data` has a row of bytes for each address."""
        size, warps = data.shape[1], threads // self.subgroup
        rows = self._rows(addresses, size, threads)
        self._after_writes("writes", rows, size, threads, via)
        readers = np.fromiter(self.readers, np.intp)[:, None]
        times = self.reads.reshape(len(self.reads), -1, size)[readers, rows]
        known = self.clocks.known[warps, ASYNC if via >= Via.WGMMA else GENERIC, readers]
        if (wrong := known[..., None] < times).any():
            places = readers[..., None], times, addresses[:, None], threads[:, None]
            self._unordered("overwrites", "read", *first(wrong, *places))
        if self._tracks_lanes(via):
            times = self.reads.reshape(len(self.reads), -1, size)[warps, rows]
            others = self.reading_thread.reshape(self.clocks.warps, -1, size)[warps, rows]
            self._after_lanes("overwrites what another lane read", warps[:, None], times, others, addresses, threads)
            self.writing_thread.reshape(-1, size)[rows] = threads[:, None]
        self.data.reshape(-1, size)[rows] = data
        if (wrong := (self.data.reshape(-1, size)[rows] != data).any(1)).any():
            address, thread = first(wrong, addresses, threads)
            raise Fault(Kind.RACE, f"another thread writes another value to shared address {address:#x}", thread)
        agents = np.reshape(self.clocks.agent(via, mbarrier if via == Via.TMA else warps), (-1, 1))
        self.writer.reshape(-1, size)[rows], self.written.reshape(-1, size)[rows] = agents, self.clocks.now[agents]

    def reserve(self, address: int, thread: int) -> None:
        """Takes 8 bytes for an mbarrier."""
        self.write(np.array([address]), np.zeros((1, 8), np.uint8), np.array([thread]))
        self.written[address : address + 8] = _RESERVED
