"""The register-blocked matmul (an outer-product GEMM microkernel).

Each step loads one column of a panel of lhs and multiplies it by a few scalars of rhs, so rhs needs no packing and may
have any strides. With 4 registers to a column and 6 scalars, 10 loads feed 24 multiply-adds.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from itertools import product

from attncc.dialects.core.control import loop, operands, repeat
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, fma, maximum, minimum
from attncc.dialects.tile import LoadOp, MatmulOp

from .isa import CACHE_LINE
from .memory import COLUMNS, ROWS, CpuBox, Scratch, splat
from .strips import LoweredProgram, Strip, each_panel

MIN_ACCUMULATORS = 8  # to keep two FMA units busy, with a latency of four cycles each
UNROLL = 2  # steps that share their address arithmetic; 4 is slower
PREFETCH_STEPS = 8  # steps between prefetches; with 2 they cost a fourth more, and longer bursts stall on memory
CHUNK_BYTES, MAX_CHUNK = 16 << 10, 128  # a panel of lhs is cut along its depth: at most half of L1, and 128 steps


def multiply(program: LoweredProgram, matmul: MatmulOp, result: Scratch | CpuBox, block_columns: int) -> None:
    """A `result` that is a box already holds the accumulator."""
    work = _PanelMatmul(program, matmul, result)
    each_panel(program, result.shape[ROWS], work.addends, partial(work.panel, block_columns))


def addends_of(matmul: MatmulOp) -> list[Val]:
    """The accumulator, or its two factors if it is a product (the rescaled O), so that one FMA adds it."""
    scaling = matmul.accumulator.owner if matmul.accumulator is not None else None
    return operands(scaling) if scaling and scaling.name == "arith.mulf" else matmul.addends


def add_to(addends: list[Val], total: Val) -> Val:
    """Adds the accumulator last, to a sum that began at zero, so a long chain of matmuls rounds it once a tile."""
    match addends:
        case [factor, other]:
            return fma(factor, other, total)
        case [addend]:
            return total + addend
    return total


class _PanelMatmul:
    """The loops cover only the in-bounds rows of rhs, so it needs no zero padding."""

    def __init__(self, program: LoweredProgram, matmul: MatmulOp, result: Scratch | CpuBox) -> None:
        self.result, self.transposed, self.lanes = result, matmul.transposed, program.lanes
        self.lhs, load = program.scratch_of(matmul.lhs), LoadOp.match(matmul.rhs.owner)
        self.rhs = program.box(load, load.tensor, load.origin, load.result) if load else program.scratch_of(matmul.rhs)
        self.depth, self.live_columns = reversed(self.rhs.extents) if self.transposed else self.rhs.extents
        zero = constant(0, "index")
        skipped = self.rhs.skipped if isinstance(self.rhs, CpuBox) else zero
        self.first_step, self.first_column = (zero, skipped) if self.transposed else (skipped, zero)
        fitting = CHUNK_BYTES // (program.lanes * program.panel_vectors * itemsize(matmul.result.element))
        # A tile of few rows is memory-bound, so shorter and more accurate chunks cost it nothing.
        self.chunk_depth = 32 if result.shape[ROWS] <= 16 else min(fitting, MAX_CHUNK)
        self.element, self.addends = matmul.result.element, [] if isinstance(result, CpuBox) else addends_of(matmul)
        self.panels = result.shape[ROWS] // program.panel_height(result.shape[ROWS])
        if isinstance(result, CpuBox):
            self.live_columns = minimum(self.live_columns, result.extents[COLUMNS])

    def panel(self, block_columns: int, panel: Strip) -> None:
        """Cuts a deep matmul into chunks of its depth, so that a chunk of lhs stays in L1 while all columns use it.

        That also bounds the rounding error, which grows with the length of one chain.
        """
        zero, columns = splat(constant(0, self.element), panel.height), self.result.shape[COLUMNS]

        def store_with_addends(total: Val, column: Val) -> None:
            self.result.store(add_to(panel.compute(self.addends, column), total), panel.row, column)

        def add_to_result(total: Val, column: Val) -> None:
            self.result.store(self.result.load(panel.row, column, panel.height) + total, panel.row, column)

        def add_chunk(start: Val) -> None:
            length = minimum(self.depth - start, self.chunk_depth)
            if self.first_step.constant != 0:  # chunk bounds stay fixed, so sums round as they would over zeros
                absent = minimum(maximum(self.first_step - start, 0), length)
                start, length = start + absent, length - absent
            self._blocks(panel, block_columns, start, length, add_to_result)

        def fill(first: Val, stop: Val) -> None:
            if (stop - first).constant != 0 and isinstance(self.result, Scratch):
                repeat(first, stop, 1, partial(store_with_addends, zero), unroll=False)

        top, end = constant(0, "index"), constant(columns, "index")
        if self.lhs.shape[COLUMNS] > self.chunk_depth:
            fill(top, end)
            repeat(0, self.depth, self.chunk_depth, add_chunk, unroll=False)
        else:
            finish = store_with_addends if isinstance(self.result, Scratch) else add_to_result
            self._blocks(panel, block_columns, self.first_step, self.depth - self.first_step, finish)
            fill(top, self.first_column)
            fill(self.live_columns, end)

    def _blocks(self, panel: Strip, most: int, start: Val, length: Val, finish: Callable[[Val, Val], None]) -> None:
        """Blocks of full width, then one for the rest of a full tile, then single columns for a partial tile."""
        columns, registers = self.result.shape[COLUMNS], max(panel.height // self.lanes, 1)
        widest = min(columns, max(most, MIN_ACCUMULATORS // registers))
        zero, done = splat(constant(0, self.element), panel.height), self.first_column

        def block(width: int, first: Val) -> None:
            if isinstance(box := self.result, CpuBox):  # prefetch the accumulator, which is needed after the loop
                for row, n in product(range(0, panel.height, CACHE_LINE // itemsize(self.element)), range(width)):
                    box.shifted(panel.row, first).prefetch(row, n)
            for n, total in enumerate(self._accumulate(panel, first, start, length, [zero] * width)):
                finish(total, first + n)

        for width in dict.fromkeys((widest, columns % widest or 1, 1)):
            first, done = done, self.live_columns - (self.live_columns - done) % width
            if (done - first).constant != 0:
                repeat(first, done, width, partial(block, width), unroll=False)

    def _accumulate(self, panel: Strip, first: Val, start: Val, length: Val, sums: list[Val]) -> list[Val]:
        """The inner loop of one block. It also prefetches the block's share of the next tile of rhs.

        The blocks of all panels split that tile in memory order. Prefetching as rhs is read would fetch each line once
        a panel, and evict live lines of the same cache sets.
        """
        unrolled, single = (partial(self._steps, panel, first, count) for count in (UNROLL, 1))
        rhs, width, depth, columns = self.rhs, len(sums), self.lhs.shape[COLUMNS], self.result.shape[COLUMNS]
        # Counts the elements of rhs that earlier panels, chunks and blocks have read.
        before = (panel.row // panel.height * depth + start) * columns + first * min(depth, self.chunk_depth)

        def prefetching(box: CpuBox, step: Val, sums: list[Val]) -> list[Val]:
            share = (before + (step - start) * width) // self.panels
            line = CACHE_LINE // itemsize(box.tensor.element)
            for offset in range(0, -(-width * PREFETCH_STEPS // self.panels), line):
                box.prefetch_next((share + offset) // box.shape[COLUMNS], (share + offset) % box.shape[COLUMNS])
            return loop(step, step + PREFETCH_STEPS, UNROLL, sums, unrolled, unroll=False)

        stride, body = (PREFETCH_STEPS, partial(prefetching, rhs)) if isinstance(rhs, CpuBox) else (UNROLL, unrolled)
        stop = start + length
        done = stop - length % stride
        sums = loop(start, done, stride, sums, body, unroll=False)
        whole = (self.depth % stride).constant == self.first_step.constant == 0
        return sums if whole else loop(done, stop, 1, sums, single, unroll=False)

    def _steps(self, panel: Strip, first: Val, count: int, start: Val, sums: list[Val]) -> list[Val]:
        element, lhs = self.element, self.lhs.shifted(panel.row, start)
        rhs = self.rhs.shifted(first, start) if self.transposed else self.rhs.shifted(start, first)
        for step in range(count):
            vector = lhs.load(0, step, panel.height).to(element)
            places = [(n, step) if self.transposed else (step, n) for n in range(len(sums))]
            sums = [fma(vector, rhs.load(*at).to(element), total) for at, total in zip(places, sums, strict=True)]
        return sums
