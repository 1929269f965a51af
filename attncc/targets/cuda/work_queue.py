"""The dynamic tile scheduler of a persistent kernel: a block takes the next program when it is ready for one.

The producer's first thread claims a number by an atomic add, once it has started the last copy of its present program.
It passes the number to every warp of the block through a ring in shared memory.
"""

from __future__ import annotations

from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, constant
from attncc.dialects.launch import join_atomically
from attncc.passes.gpu.codegen.memory import RawMemory
from attncc.passes.gpu.codegen.thread import Thread

from . import ptx
from .producer import BarrierKind, Mbarriers

SLOTS, BYTES = 2, 56  # of shared memory: their mbarriers and their numbers


class WorkQueue:
    def __init__(self, thread: Thread, address: Val) -> None:
        self.thread, self.barriers = thread, Mbarriers(address, SLOTS)
        self.numbers = RawMemory(self.barriers.end)

    def initialise(self) -> None:
        self.barriers.initialise({BarrierKind.FULL: 1, BarrierKind.EMPTY: self.thread.threads // 32})

    def claim(self, counter: RawMemory, first: Val, count: Val) -> None:
        """The counter hands out the programs from `first` on."""
        with when(self.thread.id.eq(0)):
            number = (
                join_atomically("sum", counter.pointer(constant(0, "i64")), constant(1), syncscope="device") + first
            )
            self.barriers.wait(BarrierKind.EMPTY, count, earlier=True)
            self.numbers.store(count % SLOTS * 4, [number])
            self.barriers.arrive(BarrierKind.FULL, count)

    def take(self, count: Val) -> Val:
        self.barriers.wait(BarrierKind.FULL, count)
        number = ptx.shuffle(self.numbers.load(count % SLOTS * 4, "i32")[0], 0)  # so ptxas knows that it is uniform
        self.barriers.arrive(BarrierKind.EMPTY, count, self.thread.lane.eq(0))
        return number
