"""Loads and stores of tiles directly between global memory and registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from contextlib import nullcontext

from attncc.dialects.core.control import branch, when
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, minimum, where
from attncc.dialects.gpu.layouts import RegisterLayout

from .fragments import Fragment, access_of, in_groups, into_entries, into_words, out_of_entries
from .memory import Boxes
from .thread import Thread


class ThreadBox:
    """One thread's elements of a box of a tensor."""

    def __init__(
        self, thread: Thread, layout: RegisterLayout, boxes: Boxes, origin: Sequence[Val], shape: Sequence[int]
    ) -> None:
        self.layout = layout
        self.thread, self.tensor, self.shape, self.row_at = thread, boxes.tensor, shape, boxes.rows_at(origin)
        self.starts = [
            layout.start(n, thread.lane, thread.row_warp) if size > 1 else constant(0) for n, size in enumerate(shape)
        ]
        self.offsets = [layout.offsets(side, size) for side, size in enumerate(shape)]
        self.limits, self.stride = boxes.locate(origin)[0], boxes.strides[1]
        self.skipped = boxes.skipped(origin)
        # The vector width, in elements: a lane's contiguous columns, if they cannot straddle the tensor's end.
        self.columns = int(self.tensor.sizes[-1].constant or 1) if boxes.dense and shape[1] > 1 else 1
        self.vec = math.gcd(self.columns, layout.vec, 16 // itemsize(self.tensor.element))

    def _inside(self, side: int, offset: int) -> Val:
        """Whether this thread's row or column at `offset` lies within the tensor."""
        period = self.layout.columns if side else self.shape[0]
        if not side and self.skipped is not None:
            return (self.limits[0] - self.starts[0] > offset) & (self.skipped - self.starts[0] <= offset)
        if (self.limits[side].constant or 0) >= min((offset // period + 1) * period, self.shape[side]):
            return constant(True, "i1")
        return self.limits[side] - self.starts[side] > offset

    def load(self) -> Fragment:
        """A row vector needs an address per element, so it gets a fast path for when it is whole and contiguous."""
        if self.shape[0] > 1 or self.shape[1] == 1 or self.limits[1].constant is not None:
            return self._load(fast=False)
        fast = (self.limits[1] >= self.shape[1]) & self.stride.eq(itemsize(self.tensor.element))
        return Fragment([branch(~fast, lambda: self._load(fast=False).flat(), lambda: self._load(fast=True).flat())])

    def _load(self, fast: bool) -> Fragment:
        """Out-of-range elements are loaded from a clamped index, and then zeroed."""
        element, vec = self.tensor.element, self.vec

        def side(n: int, width: int) -> list[tuple[Val, Val]]:
            offsets = self.offsets[n][::width]
            if n and fast:
                size, always = itemsize(element), constant(True, "i1")
                return [(self.starts[1].to("i64") * size + offset * size, always) for offset in offsets]
            places = [(self.starts[n] + offset, self._inside(n, offset)) for offset in offsets]
            places = [(x if inside.constant else minimum(x, self.limits[n] - width), inside) for x, inside in places]
            return [(x.to("i64") * self.stride if n else self.row_at(x), inside) for x, inside in places]

        def access(at: Val) -> list[Val]:
            return self.tensor.memory.load(at, *access_of(element, vec))

        columns = side(1, vec)
        rows = [
            [where(within & inside, x, 0) for step, inside in columns for x in access(down + step)]
            for down, within in side(0, 1)
        ]
        return Fragment([into_entries(row, element) for row in rows])

    def store(self, tile: Fragment) -> None:
        self.starts = [x if x.constant is not None else self.thread.opaque(x) for x in self.starts]
        part, count = access_of(self.tensor.element, self.vec)
        columns = self.offsets[1][:: self.vec]
        runs = [in_groups(out_of_entries(row, part), count)[: len(columns)] for row in tile.rows]
        if part == "i8" and count >= 4:  # bytes are stored by words
            runs = [[into_words(run) for run in row] for row in runs]
        if self._can_swap_runs():
            runs, columns = self._swap_runs(runs, columns)
        # A [rows, 1] tile is replicated over the lanes of a row; the first of them writes it.
        writes = self.thread.start(1).eq(0) if self.shape[1] == 1 else constant(True, "i1")
        for offset, row in zip(self.offsets[0], runs, strict=True):
            with when(writes & self._inside(0, offset)):
                at = self.row_at(self.starts[0] + offset) + self.starts[1].to("i64") * self.stride
                for column, values in zip(columns, row, strict=True):
                    inside = self._inside(1, column)
                    with nullcontext() if inside.constant else when(inside):
                        self.tensor.memory.store(at + self.stride * column, values)

    def _can_swap_runs(self) -> bool:
        layout = self.layout
        short = self.vec == layout.vec < layout.columns and self.vec * itemsize(self.tensor.element) == 4
        return short and self.columns % (2 * layout.columns) == 0 and self.shape[1] % (2 * layout.columns) == 0

    def _swap_runs(
        self, runs: list[list[Sequence[Val]]], columns: list[int]
    ) -> tuple[list[list[Sequence[Val]]], list[int]]:
        """Neighbouring lanes swap a word, so that each stores 8 bytes and a row's lanes fill 32-byte sectors."""
        bit = next(bit for bit, step in self.layout.lane_bits(1).items() if step == self.vec)
        odd = (self.thread.lane & bit).ne(0)
        self.starts[1] += where(odd, columns[1] - self.vec, 0)

        def swap(left: Val, right: Val) -> Sequence[Val]:
            got = self.thread.shuffle_xor(where(odd, left, right), bit)
            return [where(odd, got, left), where(odd, right, got)]

        return [[swap(row[n][0], row[n + 1][0]) for n in range(0, len(row), 2)] for row in runs], columns[::2]
