"""Adds the dQ MMA's results to the dQ accumulator, by bulk reductions from shared memory.

Each consumer warpgroup stages its part in its epilogue buffer, and a thread of the producer, its writer, does the rest.
So only the writers wait when the additions must take turns (`tile.await_turn`).

A writer's word of progress is twice the number of positions that it has passed, plus 1 once its program has ended. A
position is passed only after the earlier programs have passed it or ended. So a writer watches one word, that of the
nearest earlier program, and looks further back only if that one ends short of its position.
"""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop_while, when
from attncc.dialects.core.values import Val, constant, where
from attncc.passes.gpu.codegen.fragment_order import FragmentBox
from attncc.passes.gpu.codegen.fragments import Fragment
from attncc.passes.gpu.codegen.memory import GlobalTensor, RawMemory
from attncc.passes.gpu.codegen.thread import Thread

from . import dq_mma, ptx
from .ampere import base_of
from .producer import COPYING_WARPS, BarrierKind, Mbarriers

GROUP_WARPS = 4
BYTES = 64  # of shared memory, for each writer's mbarriers and state
_STATE = 32  # where that starts
_STORE = "cp.async.bulk.global.shared::cta.bulk_group"
_ADD = "cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32"


class State(IntEnum):
    """What a writer knows of the earlier programs. It is in shared memory, since the producer has few registers."""

    ENDED, SEEN, OWN = 0, 4, 8  # how many of the nearest have ended; the next one's last word; its own word


class DqWriter:
    """`address` has `BYTES` for each consumer warpgroup, and `buffers` is the first consumer warp's epilogue buffer."""

    def __init__(self, thread: Thread, address: Val, buffers: Val) -> None:
        self.thread, self.address, self.buffers, self.groups = thread, address, buffers, thread.tiling.warps // 4

    def _barriers(self, group: Val) -> Mbarriers:
        return Mbarriers(self.address + group * BYTES, 1)

    def _state(self, group: Val) -> RawMemory:
        return RawMemory(self.address + group * BYTES + _STATE)

    def initialise(self) -> None:
        for group in map(constant, range(self.groups)):
            self._barriers(group).initialise({BarrierKind.FULL: GROUP_WARPS, BarrierKind.EMPTY: 1})
            self._forget(group)

    def _forget(self, group: Val) -> None:
        for field in State:
            self._state(group).store(constant(field), [constant(0)])

    # The consumers

    def stage(self, part: Fragment, count: Val) -> None:
        """In fragment order, so that each warp's 16 rows are one run of the accumulator."""
        thread, (upper, lower) = self.thread, part.rows
        buffer = RawMemory(self.buffers + thread.warp * thread.tiling.epilogue_bytes)
        self._barriers(thread.warp // 4).wait(BarrierKind.EMPTY, count, earlier=True)
        for n in range(0, len(upper), 2):
            buffer.store(thread.lane * 16 + n * 256, [*upper[n : n + 2], *lower[n : n + 2]])
        ptx.asm("fence.proxy.async.shared::cta; bar.warp.sync -1;")
        self._barriers(thread.warp // 4).arrive(BarrierKind.FULL, count, thread.lane.eq(0))

    # The writers

    @property
    def _group(self) -> Val:
        return self.thread.id // 32 - COPYING_WARPS

    @property
    def is_writer(self) -> Val:
        return self.thread.lane.eq(0) & (self._group >= 0) & (self._group < self.groups)

    def write(
        self, tensor: GlobalTensor, origin: Sequence[Val], shape: Sequence[int], is_first: Val, count: Val
    ) -> None:
        group, size = self._group, self.thread.tiling.epilogue_bytes
        row, column, columns = dq_mma.part_of(self.thread.tiling, group, shape)
        with when(self.is_writer):
            self._barriers(group).wait(BarrierKind.FULL, count)
            first = base_of(tensor.memory) + FragmentBox.at(tensor, origin, row, column, (), ()).start

            def send(instruction: str) -> list[Val]:
                for warp in range(GROUP_WARPS):
                    places = first + warp * 16 * shape[1] * 4, self.buffers + (group * GROUP_WARPS + warp) * size
                    ptx.asm(f"{instruction} [$0], [$1], {16 * columns * 4};", *places)
                return []

            branch(is_first, lambda: send(_STORE), lambda: send(_ADD))
            ptx.asm("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;")
            self._barriers(group).arrive(BarrierKind.EMPTY, count)

    def finish(self) -> None:
        with when(self.is_writer):
            ptx.asm("cp.async.bulk.wait_group 0;")

    def _word(self, progress: GlobalTensor, program: Val) -> Val:
        return base_of(progress.memory) + progress.at([program * tile.AwaitTurnOp.WORDS + self._group])

    def await_turn(self, progress: GlobalTensor, program: Val, earlier: Val, position: Val) -> None:
        def waits(state: list[Val]) -> Val:
            return (state[0] < earlier) & (state[1] >> 1 <= position)

        def look(state: list[Val]) -> list[Val]:
            word = self._word(progress, program - 1 - state[0])
            (seen,) = ptx.asm("ld.acquire.gpu.global.b32 $0, [$1];", word, gives=["i32"])
            return [state[0] + where(seen >> 1 <= position, seen & 1, 0), seen]

        with when(self.is_writer):
            state = self._state(self._group)
            state.store(constant(State.ENDED), loop_while(state.load(constant(State.ENDED), "i32", 2), waits, look))

    def _publish(self, progress: GlobalTensor, program: Val, word: Val) -> None:
        ptx.asm("st.release.gpu.global.b32 [$0], $1;", self._word(progress, program), word)

    def pass_turn(self, progress: GlobalTensor, program: Val, position: Val) -> None:
        with when(self.is_writer):
            ptx.asm("cp.async.bulk.wait_group 0;")  # a bulk copy's completion includes a proxy fence
            self._publish(progress, program, word := position * 2 + 2)
            self._state(self._group).store(constant(State.OWN), [word])

    def end_turns(self, progress: GlobalTensor, program: Val) -> None:
        with when(self.is_writer):
            self._publish(progress, program, self._state(self._group).load(constant(State.OWN), "i32")[0] + 1)
            self._forget(self._group)
