"""With few queries, each block's keys are split over several programs. They leave their sums in the workspace, and a
second kernel merges those in a fixed order. The count of splits follows from the sizes, and may be 1."""

from __future__ import annotations

import math

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, ceil_div, constant, fma, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Tiling

from .epilogue import Sums, in_first_columns, store
from .node import Node, Program, filled
from .softmax import exp, finite_or_zero
from .tensors import Buffer, Kernel, Kernels

MAX_SPLITS = 32
OVERHEAD = 2  # what starting and ending a program costs, in key tiles
UNROLL = 4  # splits whose loads the merge has in flight at once


class KeySplits:
    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling, columns: int | None) -> None:
        """`columns` is the width of the output, if one is computed."""
        self.flash, self.tiling = flash, tiling

        def allocate(width: int | None) -> Buffer:
            def shape(kernel: Kernel) -> list[Val]:
                return [self.count(kernel), *Node(flash, kernel, tiling).blocks.shape(width)]

            return kernels.allocate(flash.accumulator, shape)

        self.maxima, self.totals = allocate(None), allocate(None)
        self.outputs = allocate(columns) if columns else None

    def count(self, kernel: Kernel) -> Val:
        """Of the counts that just fill one, two or four waves of programs, the one that ends soonest."""

        def choose() -> Val:
            node, wave = Node(self.flash, kernel, self.tiling), kernel.target.parallel_programs
            blocks = maximum(minimum(node.blocks.count, 8 * wave), 1)
            tiles = minimum(ceil_div(node.columns.side.storage, self.tiling.block_n), 2**20)
            best, least = constant(1), ceil_div(blocks, wave) * (tiles + OVERHEAD)
            for waves in (1, 2, 4):
                splits = maximum(minimum(waves * wave // blocks, MAX_SPLITS), 1)
                cost = ceil_div(blocks * splits, wave) * (ceil_div(tiles, splits) + OVERHEAD)
                best, least = where(cost < least, splits, best), minimum(cost, least)
            return best

        return kernel.once("splits", choose)

    def share(self, kernel: Kernel, split: Val, start: Val, stop: Val) -> tuple[Val, Val]:
        """One split's part of a range of steps."""
        steps = ceil_div(stop - start, self.count(kernel))
        first = minimum(start + split * steps, stop)
        return first, minimum(first + steps, stop)

    def leave(self, program: Program, split: Val, sums: Sums) -> None:
        kernel = program.node.kernel
        if self.outputs is not None and sums.o is not None:
            store(program, kernel.buffer(self.outputs, written=True), sums.o / sums.excess, sums.column, split)
        with in_first_columns(sums):
            store(program, kernel.buffer(self.maxima, written=True), sums.m, layer=split)
            store(program, kernel.buffer(self.totals, written=True), sums.total / sums.excess, layer=split)

    def merge(self, program: Program, column: Val) -> Sums:
        """For the rows of a program of the merging kernel, and one tile of columns."""
        kernel, real = program.node.kernel, self.flash.accumulator
        rows, columns, count = kernel.tiling.block_m, kernel.tiling.block_n, self.count(kernel)

        def load(buffer: Buffer, split: Val, column: Val | None = None) -> Val:
            box = program.node.blocks.box(kernel.buffer(buffer), program.block, column, minimum(split, count - 1))
            return tile.LoadOp.build(*box, (rows, 1 if column is None else columns))

        def step(first: Val, state: list[Val]) -> list[Val]:
            splits = [first + n for n in range(UNROLL)]
            parts = [
                [load(self.maxima, split), load(self.totals, split)]
                + ([load(self.outputs, split, column)] if self.outputs else [])
                for split in splits
            ]
            m = state[0]
            for part in parts:
                m = maximum(m, part[0])
            shift = finite_or_zero(m)
            sums = [x * exp(state[0] - shift) for x in state[1:]]
            for split, part in zip(splits, parts, strict=True):
                weight = where(split < count, exp(part[0] - shift), 0.0)
                sums = [fma(more, weight, x) for more, x in zip(part[1:], sums, strict=True)]
            return [m, *sums]

        state = [filled(-math.inf, real, rows, 1), filled(0.0, real, rows, 1)]
        m, total, *o = loop(0, count, UNROLL, state + [filled(0.0, real, rows, columns)] * bool(self.outputs), step)
        return Sums(m, total, o[0] if o else None, column)
