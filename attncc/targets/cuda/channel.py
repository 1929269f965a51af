"""The channel between two warpgroups that share rows: each thread's registers go to the same thread of the other.

Both have one register layout, so P arrives as wgmma's register operand (RS), with no swizzle and no proxy fence.
The buffer holds one message. Two named barriers say that it is empty and that it is full.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, constant
from attncc.passes.gpu.codegen.fragments import in_groups, zero_extend
from attncc.passes.gpu.codegen.memory import RawMemory
from attncc.passes.gpu.codegen.thread import Thread
from attncc.passes.target import Tiling

from . import ptx

EMPTY, FULL = 12, 13  # named barriers; ping-pong and the dQ MMA use lower ones
ROW_LANES = 4  # lanes that hold the same rows
WORDS = 4  # in one access


def size_of(tiling: Tiling) -> int:
    """Room for P in 16 bits, and for one access of each row's lanes."""
    if not tiling.share_scores or tiling.column_parts == 1:
        return 0
    return tiling.block_m * tiling.block_n * 2 + 32 * tiling.row_warps // ROW_LANES * 4 * WORDS


class Channel:
    """A message is two lists of words: each thread's own, and those that are the same in all lanes of a row."""

    def __init__(self, thread: Thread, buffer: Val) -> None:
        self.thread, self.memory, self.threads = thread, RawMemory(buffer), 32 * thread.tiling.row_warps
        self.number = thread.row_warp * 32 + thread.lane

    def _barrier(self, verb: str, barrier: int) -> None:
        ptx.asm(f"bar.{verb} {barrier}, {2 * self.threads};")

    def _places(self, own: int, by_row: int) -> Iterator[Val]:
        """The offset of each access, for that many words of each kind."""
        start = 0
        for words, lanes in ((own, 1), (by_row, ROW_LANES)):
            for _ in range(0, words, WORDS):
                yield self.number // lanes * (4 * WORDS) + start
                start += self.threads // lanes * 4 * WORDS
        assert start <= size_of(self.thread.tiling), "the message is larger than a tile of P and its row statistics"

    def send(self, own: Sequence[Val], by_row: Sequence[Val]) -> None:
        places = iter(list(self._places(len(own), len(by_row))))

        def store(values: Sequence[Val]) -> None:
            words = [zero_extend(x) if x.element == "i1" else x.bitcast("i32") for x in values]
            for group in in_groups(words + [constant(0)] * (-len(words) % WORDS), WORDS):
                self.memory.store(next(places), group)

        self._barrier("sync", EMPTY)
        store(own)
        with when((self.thread.lane % ROW_LANES).eq(0)):
            store(by_row)
        self._barrier("arrive", FULL)

    def receive(self, own: Sequence[str], by_row: Sequence[str]) -> tuple[list[Val], list[Val]]:
        """Takes the type of each word. The previous message is in registers by now, so the buffer is empty."""
        places = iter(list(self._places(len(own), len(by_row))))

        def load(types: Sequence[str]) -> list[Val]:
            words = [x for _ in types[::WORDS] for x in self.memory.load(next(places), "i32", WORDS)]
            return [x.ne(0) if type == "i1" else x.bitcast(type) for x, type in zip(words, types, strict=False)]

        self._barrier("arrive", EMPTY)
        self._barrier("sync", FULL)
        return load(own), load(by_row)
