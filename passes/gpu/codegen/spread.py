"""A tile that is constant along its diagonals or its columns, held with one of them to a lane."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import Val, constant, where

from .fragments import Fragment, into_entries, is_sub_word
from .thread import Thread


@dataclass(frozen=True)
class Windows:
    """Lane n of a register holds the line `start + n`: a column minus a row, counted from the warp's first row.

    They overlap, so that all lanes find their element [r, c] in the same register. A tile of one row has no diagonals.
    """

    rows: Sequence[int]
    columns: Sequence[int]
    starts: Sequence[int]
    down: int  # the last row on which a lane starts

    @staticmethod
    def of(thread: Thread, shape: Sequence[int]) -> Windows:
        rows, columns = (thread.layout.offsets(axis, size) for axis, size in enumerate(shape))
        down, across = (sum(thread.layout.lane_bits(axis).values()) * (shape[axis] > 1) for axis in (0, 1))
        starts: list[int] = []
        for n in sorted({c - r for r in rows for c in columns}):
            if not starts or n + across >= starts[-1] + thread.target.subgroup:
                starts.append(n - down)
        return Windows(rows, columns, starts, down)


@dataclass(frozen=True)
class Spread:
    windows: Windows
    element: str
    values: Sequence[Val]  # one for each window

    def materialise(self, thread: Thread) -> Fragment:
        windows = self.windows
        own = thread.start(1) - (thread.layout.start(0, thread.lane, constant(0)) if windows.down else 0)
        own = thread.opaque(own)  # or each lane number that it leads to would hold a register throughout the loop

        @cache
        def entry(n: int) -> Val:
            window = bisect_right(windows.starts, n - windows.down) - 1
            found = from_lane(thread, self.values[window], own + (n - windows.starts[window]))
            return found.to(f"i{BITS[self.element]}") if is_sub_word(self.element) else found

        return Fragment([into_entries([entry(c - r) for c in windows.columns], self.element) for r in windows.rows])

    def at(self, thread: Thread, line: Val) -> Val:
        """Its value on any one line. Outside the warp's part of the tile, it is that of some line inside."""
        found = [from_lane(thread, x, line - start) for x, start in zip(self.values, self.windows.starts, strict=True)]
        value = found[0]
        for x, start in zip(found[1:], self.windows.starts[1:], strict=True):
            value = where(line >= start, x, value)
        return value


def from_lane(thread: Thread, x: Val, lane: Val) -> Val:
    """A shuffle moves 32 bits."""
    if BITS[x.element] < 64:
        return thread.shuffle(x if x.is_float else x.to("i32"), lane).to(x.element)
    bits = x.bitcast("i64")
    low, high = (thread.shuffle(half.to("i32"), lane).to("i64") for half in (bits, bits >> 32))
    return (high << 32 | low & 0xFFFFFFFF).bitcast(x.element)
