"""The matmuls of row-major tiles, for decoding. They load vectors from the rows of rhs, and convert them in registers.

lhs @ rhs.T takes dot products along the lanes, and one tree of shuffles adds up the lanes of a whole block of them.
lhs @ rhs multiplies rows of rhs by scalars of lhs. A row's bits do not depend on its block's height.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from attncc.dialects.core.control import loop, repeat
from attncc.dialects.core.values import Val, constant, fma, where
from attncc.dialects.tile import MatmulOp

from .matmul import MIN_ACCUMULATORS, add_to, addends_of
from .memory import COLUMNS, ROWS, Scratch, fold_lanes, iota_from, shuffle, splat
from .rhs_rows import RhsRows, rhs_rows
from .strips import LoweredProgram, Strip, vector_loops

HEIGHTS = (4, 2, 1)  # of blocks: the rows of lhs that share each load from rhs
DOT_UNROLL = 4  # vectors, which are a cache line of 8-bit floats on AVX-512


def multiply_rows(program: LoweredProgram, matmul: MatmulOp, result: Scratch) -> None:
    product, live = _RowMatmul(program, matmul, result), program.live_rows_of(result.shape[ROWS])
    done = constant(0, "index")
    for height in (height for height in HEIGHTS if height <= result.shape[ROWS]):
        start, done = done, live - live % height
        if (done - start).constant != 0:
            repeat(start, done, height, partial(product.block, height), unroll=False)


class _RowMatmul:
    def __init__(self, program: LoweredProgram, matmul: MatmulOp, result: Scratch) -> None:
        self.program, self.result, self.transposed = program, result, matmul.transposed
        self.lhs, self.addends = program.scratch_of(matmul.lhs), addends_of(matmul)
        self.count = matmul.rhs.shape[ROWS]
        self.dots = math.gcd(program.panel_vectors, program.lanes, self.count) if self.transposed else 1
        self.rhs: RhsRows = rhs_rows(program, matmul.rhs, self.dots)
        self.pace = (1 << 16) // program.live_rows_of(result.shape[ROWS], at_least=1)

    def block(self, height: int, first: Val) -> None:
        rows = [Strip(self.program, first + n, 0, self.addends) for n in range(height)]
        if self.transposed:
            self._dot_products(rows)
            return
        vectors = min(self.program.panel_vectors * HEIGHTS[0] // height, MIN_ACCUMULATORS)
        for start, stop, width in vector_loops(self.result.shape[COLUMNS], vectors * self.program.lanes):
            repeat(start, constant(stop, "index"), width, partial(self._weighted_rows, rows, width), unroll=False)

    def _prefetch_row(self, rows: Sequence[Strip], step: Val) -> Val:
        """The row of the next box to prefetch. All blocks take a share, so that memory stays busy."""
        return (rows[0].row * self.count + step * len(rows)) * self.pace >> 16

    def _zeros(self, length: int) -> Val:
        return splat(constant(0, self.result.element), length)

    def _finish(self, row: Strip, total: Val, column: Val) -> None:
        self.result.store(add_to(row.compute(self.addends, column, total.shape[0]), total), row.row, column)

    def _weighted_rows(self, rows: Sequence[Strip], width: int, column: Val) -> None:
        element, lhs = self.result.element, self.lhs.shifted(rows[0].row, 0)

        def step(n: Val, sums: list[Val]) -> list[Val]:
            self.rhs.prefetch(self._prefetch_row(rows, n), column, width)
            vector = self.rhs.load(n, column, width).to(element)
            return [fma(vector, lhs.load(row, n).to(element), total) for row, total in enumerate(sums)]

        totals = loop(self.rhs.first, self.rhs.count, 1, [self._zeros(width)] * len(rows), step, unroll=False)
        for row, total in zip(rows, totals, strict=True):
            self._finish(row, total, column)

    def _dot_products(self, rows: Sequence[Strip]) -> None:
        live, dots = self.rhs.count, self.dots

        def live_block(first: Val) -> None:
            for row, total in zip(rows, _sum_lanes(self._dots(rows, first), dots), strict=True):
                if (live % dots).constant != 0:
                    total = where(iota_from(first.to("i32"), dots) < live.to("i32"), total, 0.0)
                if self.rhs.first.constant != 0:
                    total = where(iota_from(first.to("i32"), dots) >= self.rhs.first.to("i32"), total, 0.0)
                self._finish(row, total, first)

        def zero_block(first: Val) -> None:
            for row in rows:
                self._finish(row, self._zeros(dots), first)

        repeat(0, live, dots, live_block, unroll=False)
        if live.constant != self.count:
            repeat((live + (dots - 1)) // dots * dots, self.count, dots, zero_block, unroll=False)

    def _dots(self, rows: Sequence[Strip], first: Val) -> list[Val]:
        """For each row and each of a few rows of rhs, a vector whose lanes add up to their dot product."""
        lanes, depth, lhs = self.program.lanes, self.lhs.shape[COLUMNS], self.lhs.shifted(rows[0].row, 0)
        ahead = self._prefetch_row(rows, first) // self.dots * self.dots

        def full_vector(x: Val) -> Val:
            x, length = x.to(self.result.element), x.shape[0]
            return x if length == lanes else shuffle(x, self._zeros(length), [min(n, length) for n in range(lanes)])

        def steps(length: int, start: Val, sums: list[Val]) -> list[Val]:
            for n in range(self.dots):
                self.rhs.prefetch(ahead + n, start, length)
            for offset in range(0, length, lanes):
                place = start + offset, min(lanes, length - offset)
                right = [full_vector(self.rhs.load(first + n, *place)) for n in range(self.dots)]
                left = [full_vector(lhs.load(n, *place)) for n in range(len(rows))]
                sums = [fma(left[n // self.dots], right[n % self.dots], total) for n, total in enumerate(sums)]
            return sums

        sums, stride = [self._zeros(lanes)] * (len(rows) * self.dots), DOT_UNROLL * lanes
        done = constant(depth - depth % stride, "index")
        if depth >= stride:
            sums = loop(0, done, stride, sums, partial(steps, stride), unroll=False)
        return steps(depth % stride, done, sums) if depth % stride else sums


def _sum_lanes(vectors: Sequence[Val], width: int) -> list[Val]:
    """The sum of each vector's lanes, `width` of them to a vector."""
    group = vectors[0].shape[0]
    while group > 1:
        pairs = [vectors[n : n + 2] for n in range(0, len(vectors), 2)]
        vectors, group = [fold_lanes(pair, group, Val.__add__) for pair in pairs], group // 2
    return [shuffle(x, x, range(start, start + width)) for x in vectors for start in range(0, x.shape[0], width)]
