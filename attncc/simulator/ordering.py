"""Happens-before within a block, by vector clocks.

An agent is a warp, one of a warp's three queues of asynchronous work, or the TMA copies that signal one mbarrier.
Each access is stamped with its agent and that agent's time, and each warp holds the latest time of every agent that it
is ordered after. A queue's time moves on at each commit; an mbarrier's is its phase, counted from 1.
Only a wait hands those times to a warp, so a missing wait and a missing barrier are the same fault.

A warp holds a second clock for the async proxy (TMA and wgmma), which lags until `fence.proxy.async`, and a third
for what its lanes know of one another's accesses, which lags until a `bar.warp.sync` or a barrier.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np

from attncc.testing.scalar_ops import Array

from .faults import Fault, Kind, require

MAX_MBARRIERS = 128
GENERIC, ASYNC = 0, 1  # the proxies


class Via(IntEnum):
    """How memory is reached. Those from WGMMA on use the async proxy."""

    THREAD = 0
    CP_ASYNC = 1
    WGMMA = 2
    BULK_STORE = 3
    TMA = 4


class Clocks:
    def __init__(self, warps: int) -> None:
        self.warps = warps
        self.now = np.ones(Via.TMA * warps + MAX_MBARRIERS, np.int32)  # each agent's time
        self.known = np.zeros((warps, 2, len(self.now)), np.int32)  # [warp, proxy, agent]
        self.known[range(warps), GENERIC, range(warps)] = 1
        self.between_lanes = np.zeros((warps, len(self.now)), np.int32)
        self.commits: dict[int, list[int]] = defaultdict(list)  # by queue: the time at which each group closed

    def agent(self, via: Via, index: Array) -> Array:
        """`index` is the warp, or for TMA the number of the mbarrier."""
        return via * self.warps + index

    def via(self, agent: int) -> Via:
        return Via(min(agent // self.warps, Via.TMA))

    def describe(self, agent: int) -> str:
        kinds = "warp", "a cp.async of warp", "a wgmma of warp", "a bulk store of warp"
        return "a TMA copy" if self.via(agent) == Via.TMA else f"{kinds[self.via(agent)]} {agent % self.warps}"

    def nothing(self) -> Array:
        return np.zeros_like(self.known[0])

    def _tick(self, warps: Array) -> None:
        self.now[warps] += 1
        self.known[warps, GENERIC, warps] = self.now[warps]

    def release(self, warp: int, into: Array) -> None:
        np.maximum(into, self.known[warp], out=into)
        self._tick(warp)

    def acquire(self, warps: Array, released: Array) -> None:
        self.known[warps] = np.maximum(self.known[warps], released)
        self.between_lanes[warps] = np.maximum(self.between_lanes[warps], released[GENERIC])

    def sync_lanes(self, warps: Array) -> None:
        self.between_lanes[warps] = self.known[warps, GENERIC]
        self._tick(warps)

    def fence_proxy(self, warps: Array) -> None:
        self.known[warps, ASYNC] = self.known[warps, GENERIC]
        self._tick(warps)

    def advance(self, via: Via, warps: Array) -> None:
        self.now[self.agent(via, warps)] += 1

    def commit(self, via: Via, warps: Array) -> None:
        for agent in self.agent(via, warps).tolist():
            self.commits[agent].append(self.now[agent])
        self.advance(via, warps)

    def wait(self, via: Via, warps: Array, pending: int) -> None:
        """Until at most `pending` of the latest committed groups are unfinished."""
        for warp in warps.tolist():
            if len(commits := self.commits[agent := self.agent(via, warp)]) > pending:
                known = self.known[warp, : 2 if via >= Via.WGMMA else 1, agent]
                np.maximum(known, commits[-1 - pending], out=known)

    def stamp(self, warp: int) -> tuple[int, int]:
        return warp, int(self.now[warp])

    def follows(self, warp: int, stamp: tuple[int, int]) -> bool:
        return bool(self.known[warp, GENERIC, stamp[0]] >= stamp[1])


@dataclass
class BarrierPhase:
    """One use of a barrier."""

    expected: int  # warps
    clock: Array
    arrived: set[int] = field(default_factory=set)


class Barriers:
    """A block's numbered barriers. They count whole warps."""

    def __init__(self, clocks: Clocks) -> None:
        self.clocks = clocks
        self.open: dict[int, BarrierPhase] = {}
        self.latest: dict[int, tuple[int, BarrierPhase]] = {}  # by warp: the barrier where it last arrived

    def arrive(self, warp: int, number: int, expected: int) -> None:
        if number not in self.open:
            self.open[number] = BarrierPhase(expected, self.clocks.nothing())
        phase = self.open[number]
        require(phase.expected == expected, f"barrier {number} is open for {phase.expected} warps, not {expected}")
        require(warp not in phase.arrived, f"warp {warp} arrives twice at barrier {number} before it completes")
        phase.arrived.add(warp)
        self.clocks.release(warp, phase.clock)
        self.latest[warp] = number, phase
        if len(phase.arrived) == expected:
            del self.open[number]

    def delay(self, warp: int) -> str | None:
        """Why the warp cannot leave its barrier yet."""
        number, phase = self.latest[warp]
        if len(phase.arrived) == phase.expected:
            return None
        return f"barrier {number} expects {phase.expected} warps, and has only {sorted(phase.arrived)}"

    def leave(self, warp: int) -> None:
        self.clocks.acquire(warp, self.latest[warp][1].clock)


class Mbarrier:
    """A phase completes when no arrival and no byte is outstanding (PTX ISA, "mbarrier")."""

    LIMIT = 2**20  # of both counts

    def __init__(self, clocks: Clocks, number: int, count: int, warp: int) -> None:
        require(0 < count < self.LIMIT, f"an mbarrier's count is {count}; it must be from 1 to 2**20 - 1")
        require(number < MAX_MBARRIERS, f"more than {MAX_MBARRIERS} mbarriers", Kind.UNMODELLED)
        self.clocks, self.number, self.count = clocks, number, count
        self.agent, self.initialised = clocks.agent(Via.TMA, number), clocks.stamp(warp)
        self.phase, self.arrivals, self.bytes = 0, count, 0
        self.gathered, self.completed = clocks.nothing(), clocks.nothing()
        self.last_copy = 0  # the time of the latest copy that signals it
        self.fenced = False  # whether the async proxy sees that it was initialised

    def check_visible(self, thread: int, warp: int) -> None:
        if not self.clocks.follows(warp, self.initialised):
            raise Fault(Kind.RACE, f"no barrier follows this mbarrier's init by warp {self.initialised[0]}", thread)

    def arrive(self, warp: int, count: int = 1) -> None:
        require(0 < count <= self.arrivals, f"{count} more arrivals at an mbarrier whose phase needs {self.arrivals}")
        self.arrivals -= count
        self.clocks.release(warp, self.gathered)
        self.expect(0)

    def arrive_for(self, queue: int) -> None:
        """One arrival, when a queue's work so far is done."""
        require(self.arrivals > 0, "one more arrival at an mbarrier whose phase needs none")
        self.arrivals -= 1
        self.gathered[GENERIC, queue] = self.clocks.now[queue]
        self.expect(0)

    def expect(self, change: int) -> None:
        """Bytes that are awaited or, if negative, have come."""
        self.bytes += change
        require(abs(self.bytes) < self.LIMIT, f"an mbarrier awaits {self.bytes} bytes; the limit is 2**20 - 1")
        if self.arrivals == self.bytes == 0:
            self.phase, self.arrivals = self.phase + 1, self.count
            self.gathered[:, self.agent] = self.phase
            self.clocks.now[self.agent] = self.phase + 1
            self.completed = self.gathered.copy()

    def __str__(self) -> str:
        return f"in phase {self.phase}, which lacks {self.arrivals} of {self.count} arrivals and {self.bytes} bytes"
