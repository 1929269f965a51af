"""The register-blocked matmul.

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
from .memory import COLUMNS, ROWS, CpuBox, Scratch, spread
from .panels import CpuLauncher, Panel, each_panel

SUMS_IN_FLIGHT = 8  # two FMA units, four cycles each
UNROLL = 2  # steps that share their address arithmetic; 4 is slower
RUN_BYTES, LONGEST_RUN = 16 << 10, 128  # of a panel of lhs: half of L1, and in steps


def multiply(program: CpuLauncher, matmul: MatmulOp, result: Scratch | CpuBox, block_columns: int) -> None:
    """A box already holds the accumulator."""
    work = _PanelMatmul(program, matmul, result)
    each_panel(program, result.shape[ROWS], work.addends, partial(work.panel, block_columns))


def addends_of(matmul: MatmulOp) -> list[Val]:
    """An accumulator that is a product, as when it is being rescaled, gives its factors: it joins by one FMA."""
    scaling = matmul.accumulator.owner if matmul.accumulator is not None else None
    return operands(scaling) if scaling and scaling.name == "arith.mulf" else matmul.addends


def add_to(addends: list[Val], total: Val) -> Val:
    """Sums start from zero and meet the accumulator last, so a long chain of matmuls rounds once for each tile."""
    match addends:
        case [factor, other]:
            return fma(factor, other, total)
        case [addend]:
            return total + addend
    return total


class _PanelMatmul:
    """The loops run over the rows of rhs that exist, in place of reading zeros for the others."""

    def __init__(self, program: CpuLauncher, matmul: MatmulOp, result: Scratch | CpuBox) -> None:
        self.result, self.transposed, self.lanes = result, matmul.transposed, program.lanes
        self.lhs, load = program.scratch_of(matmul.lhs), LoadOp.match(matmul.rhs.owner)
        self.rhs = program.box(load, load.tensor, load.origin, load.result) if load else program.scratch_of(matmul.rhs)
        self.depth, self.live_columns = reversed(self.rhs.extents) if self.transposed else self.rhs.extents
        zero = constant(0, "index")
        skipped = self.rhs.skipped if isinstance(self.rhs, CpuBox) else zero
        self.first_step, self.first_column = (zero, skipped) if self.transposed else (skipped, zero)
        fitting = RUN_BYTES // (program.lanes * program.panel_vectors * itemsize(matmul.result.element))
        # A short tile waits for memory, so it has time to spare for more additions.
        self.run_length = 32 if result.shape[ROWS] <= 16 else min(fitting, LONGEST_RUN)
        self.element, self.addends = matmul.result.element, [] if isinstance(result, CpuBox) else addends_of(matmul)
        self.panels = result.shape[ROWS] // program.panel_height(result.shape[ROWS])
        if isinstance(result, CpuBox):
            self.live_columns = minimum(self.live_columns, result.extents[COLUMNS])

    def panel(self, block_columns: int, panel: Panel) -> None:
        """A deep product goes by runs of its depth, so that a run of lhs stays in L1 while all columns use it.

        That also bounds the rounding error, which grows with the length of one chain.
        """
        zero, columns = spread(constant(0, self.element), panel.height), self.result.shape[COLUMNS]

        def join_addends(total: Val, column: Val) -> None:
            self.result.store(add_to(panel.column(self.addends, column), total), panel.row, column)

        def join_result(total: Val, column: Val) -> None:
            self.result.store(self.result.load(panel.row, column, panel.height) + total, panel.row, column)

        def add_run(start: Val) -> None:
            length = minimum(self.depth - start, self.run_length)
            if self.first_step.constant != 0:  # runs keep their places, so that sums round as they would over zeros
                absent = minimum(maximum(self.first_step - start, 0), length)
                start, length = start + absent, length - absent
            self._blocks(panel, block_columns, start, length, join_result)

        def fill(first: Val, stop: Val) -> None:
            if (stop - first).constant != 0 and isinstance(self.result, Scratch):
                repeat(first, stop, 1, partial(join_addends, zero), unroll=False)

        top, end = constant(0, "index"), constant(columns, "index")
        if self.lhs.shape[COLUMNS] > self.run_length:
            fill(top, end)
            repeat(0, self.depth, self.run_length, add_run, unroll=False)
        else:
            finish = join_addends if isinstance(self.result, Scratch) else join_result
            self._blocks(panel, block_columns, self.first_step, self.depth - self.first_step, finish)
            fill(top, self.first_column)
            fill(self.live_columns, end)

    def _blocks(self, panel: Panel, most: int, start: Val, length: Val, finish: Callable[[Val, Val], None]) -> None:
        """Blocks of full width, then one for the rest of a whole tile, then single columns for a tile that is cut."""
        columns, registers = self.result.shape[COLUMNS], max(panel.height // self.lanes, 1)
        widest = min(columns, max(most, SUMS_IN_FLIGHT // registers))
        zero, done = spread(constant(0, self.element), panel.height), self.first_column

        def block(width: int, first: Val) -> None:
            if isinstance(box := self.result, CpuBox):  # it arrives while the block is summed
                for row, n in product(range(0, panel.height, CACHE_LINE // itemsize(self.element)), range(width)):
                    box.shifted(panel.row, first).prefetch(row, n)
            if isinstance(self.rhs, CpuBox) and self.panels > 1:
                self._prefetch_share(self.rhs, panel, start, first, width)
            for n, total in enumerate(self._run(panel, first, start, length, [zero] * width)):
                finish(total, first + n)

        for width in dict.fromkeys((widest, columns % widest or 1, 1)):
            first, done = done, self.live_columns - (self.live_columns - done) % width
            if (done - first).constant != 0:
                repeat(first, done, width, partial(block, width), unroll=False)

    def _prefetch_share(self, rhs: CpuBox, panel: Panel, start: Val, first: Val, width: int) -> None:
        """The blocks of all panels divide the next box among them, in the order of its memory.

        Prefetching as rhs is read would ask for each line once a panel, and evict the lines in use, whose sets it has.
        """
        depth, columns, row_length = self.lhs.shape[COLUMNS], self.result.shape[COLUMNS], rhs.shape[COLUMNS]
        run, line = min(depth, self.run_length), CACHE_LINE // itemsize(rhs.tensor.element)
        done = ((panel.row // panel.height * depth + start) * columns + first * run) // self.panels
        for offset in range(0, width * run // self.panels, line):
            element = minimum(done + offset, depth * columns - 1)
            rhs.prefetch_next(element // row_length, element % row_length)

    def _run(self, panel: Panel, first: Val, start: Val, length: Val, sums: list[Val]) -> list[Val]:
        unrolled, single = (partial(self._steps, panel, first, count) for count in (UNROLL, 1))
        body: Callable[[Val, list[Val]], list[Val]] = unrolled
        stride = UNROLL
        if isinstance(box := self.rhs, CpuBox) and self.transposed and self.panels == 1:
            stride = CACHE_LINE // itemsize(box.tensor.element)

            def line(position: Val, sums: list[Val]) -> list[Val]:
                """The steps that read one cache line from each of a few rows."""
                for n in range(len(sums)):
                    box.shifted(first, position).prefetch_next(n, 0)
                return loop(position, position + stride, UNROLL, sums, unrolled, unroll=False)

            body = line
        stop = start + length
        done = stop - length % stride
        sums = loop(start, done, stride, sums, body, unroll=False)
        whole = (self.depth % stride).constant == self.first_step.constant == 0
        return sums if whole else loop(done, stop, 1, sums, single, unroll=False)

    def _steps(self, panel: Panel, first: Val, count: int, start: Val, sums: list[Val]) -> list[Val]:
        element, lhs = self.element, self.lhs.shifted(panel.row, start)
        rhs = self.rhs.shifted(first, start) if self.transposed else self.rhs.shifted(start, first)
        for step in range(count):
            if isinstance(rhs, CpuBox) and not self.transposed and self.panels == 1:
                rhs.prefetch_next(step, 0)
            vector = lhs.load(0, step, panel.height).to(element)
            places = [(n, step) if self.transposed else (step, n) for n in range(len(sums))]
            sums = [fma(vector, rhs.load(*at).to(element), total) for at, total in zip(places, sums, strict=True)]
        return sums
