"""A matmul by f32 FMAs, for any register layout, for targets or types without an MMA instruction.

The loops over k are not unrolled, so the code grows only with the size of a thread's fragment of the result.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.types import itemsize, parse_type
from attncc.dialects.core.values import Val, constant, emit, fma
from attncc.dialects.gpu.layouts import CHUNK

from .conversions import convert
from .fragments import Fragment, access_of, in_groups, into_entries
from .memory import SharedTile
from .thread import Thread

Rows = Sequence[Sequence[Val]]


def fma_matmul(
    thread: Thread, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
) -> Fragment:
    """Has the meaning of `Thread.matmul`. The operands are f32, f16 or bf16."""
    product = _FmaMatmul(thread, op, rhs)
    sums = (addend or Fragment.of(constant(0.0, "f32"))).expanded(len(product.rows), len(product.columns)).flat()
    sums = product.from_shared(lhs, sums) if isinstance(lhs, SharedTile) else product.from_registers(lhs, sums)
    return Fragment(in_groups(sums, len(product.columns)))


class _FmaMatmul:
    def __init__(self, thread: Thread, op: tile.MatmulBase, rhs: SharedTile) -> None:
        self.thread, self.layout, self.op, self.rhs = thread, thread.layout, op, rhs
        self.rows, self.columns = (self.layout.offsets(axis, size) for axis, size in enumerate(op.result.shape))
        self.depth = op.lhs.shape[1]

    def from_shared(self, lhs: SharedTile, sums: list[Val]) -> list[Val]:
        width = CHUNK // itemsize(self.rhs.pipeline.element)

        def step(first: Val, sums: list[Val]) -> list[Val]:
            left = self._read(lhs, (self.thread.start(0), first), self.rows, range(width), width)
            return self._add(sums, left, first, range(width), width)

        return loop(0, self.depth, width, sums, step, unroll=False)

    def from_registers(self, lhs: Fragment, sums: list[Val]) -> list[Val]:
        """Takes one atom's columns of `lhs` at a time, by shuffles from each of the lanes that share a row.

        All lanes use the same order, so that a sum's bits do not depend on its column.
        """
        thread, layout, count = self.thread, self.layout, len(sums)
        depths, bits = layout.offsets(1, layout.columns), list(layout.lane_bits(1))
        per_lane = len(layout.offsets(1, self.depth))
        rows = [convert(thread, row, self.op.lhs.element, "f32", per_lane) for row in lhs.rows]

        def atom(first: Val, state: list[Val]) -> list[Val]:
            rows = in_groups(state[count:], per_lane)

            def partner(index: Val, sums: list[Val]) -> list[Val]:
                source = sum(((index & 1 << n) * (bit >> n) for n, bit in enumerate(bits)), constant(0))
                flipped = source ^ thread.lane & sum(bits)
                left = [[self._exchange(x, flipped) for x in row[: len(depths)]] for row in rows]
                start = first + layout.start(1, thread.lane ^ flipped, thread.warp)
                return self._add(sums, left, start, depths, layout.vec)

            sums = loop(0, 1 << len(bits), 1, state[:count], partner, unroll=False)
            # Registers cannot be indexed dynamically, so the next atom's are shifted to the front.
            return sums + [x for row in rows for x in (*row[len(depths) :], *row[-len(depths) :])]

        return loop(0, self.depth, layout.columns, sums + Fragment(rows).flat(), atom, unroll=False)[:count]

    def _exchange(self, x: Val, flipped: Val) -> Val:
        if flipped.constant == 0:
            return x
        operands, mode = [x, flipped, constant(self.thread.target.subgroup)], "#gpu.shuffle_mode<xor>"
        return emit("gpu.shuffle", operands, [x.type, parse_type("i1")], mode=ir.Attribute.parse(mode))[0]

    def _add(self, sums: list[Val], left: Rows, first: Val, depths: Sequence[int], vec: int) -> list[Val]:
        """Adds the terms at k = `first` + `depths`, which are contiguous in groups of `vec`."""
        start = self.thread.start(1)
        if self.op.transposed:
            right = self._read(self.rhs, (start, first), self.columns, depths, vec)
        else:
            right = list(zip(*self._read(self.rhs, (first, start), depths, self.columns, self.layout.vec), strict=True))
        pairs = [(row, column) for row in left for column in right]
        for n in range(len(depths)):
            sums = [fma(row[n], column[n], total) for (row, column), total in zip(pairs, sums, strict=True)]
        return sums

    def _read(
        self, source: SharedTile, start: tuple[Val, Val], rows: Sequence[int], columns: Sequence[int], vec: int
    ) -> Rows:
        """Loads `rows` x `columns`, relative to `start`, as f32. Columns are contiguous in groups of `vec`."""
        memory, element, at = source.pipeline.memory, source.pipeline.element, source.indexer(*start)
        vec = min(vec, CHUNK // itemsize(element))

        def load(offset: Val) -> list[Val]:
            entries = into_entries(memory.load(offset, *access_of(element, vec)), element)
            return convert(self.thread, entries, element, "f32", vec)

        return [[x for column in columns[::vec] for x in load(at(row, column))] for row in rows]
