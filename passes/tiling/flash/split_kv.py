"""Split-KV (Flash-Decoding): with few queries, each block's keys are split over several programs. They store partial
results in the workspace, and a combine kernel merges them in a fixed order. The sizes decide the number of splits."""

from __future__ import annotations

import math

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, ceil_div, constant, fma, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Tiling

from .epilogue import Accumulators, in_first_columns, store
from .node import Program, TiledNode, filled
from .softmax import exp, finite_or_zero
from .tensors import Buffer, KernelBuilder, Kernels

MAX_SPLITS = 32
OVERHEAD = 2  # what starting and ending a program costs, in key tiles
UNROLL = 4  # splits whose loads the combine has in flight at once


class SplitKv:
    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling, columns: int | None) -> None:
        """`columns` is the width of the output, if one is computed."""
        self.flash, self.tiling = flash, tiling

        def allocate(width: int | None) -> Buffer:
            def shape(kernel: KernelBuilder) -> list[Val]:
                return [self.count(kernel), *TiledNode(flash, kernel, tiling).blocks.shape(width)]

            return kernels.allocate(flash.accumulator, shape)

        self.row_maxima, self.row_sums = allocate(None), allocate(None)
        self.outputs = allocate(columns) if columns else None

    def count(self, kernel: KernelBuilder) -> Val:
        """The number of splits: 1, or whichever of those that fill one, two or four waves ends soonest."""

        def choose() -> Val:
            node, wave = TiledNode(self.flash, kernel, self.tiling), kernel.target.parallel_programs
            blocks = maximum(minimum(node.blocks.count, 8 * wave), 1)
            tiles = minimum(ceil_div(node.columns.seqlen.storage, self.tiling.block_n), 2**20)
            best, least = constant(1), ceil_div(blocks, wave) * (tiles + OVERHEAD)
            for waves in (1, 2, 4):
                splits = maximum(minimum(waves * wave // blocks, MAX_SPLITS), 1)
                cost = ceil_div(blocks * splits, wave) * (ceil_div(tiles, splits) + OVERHEAD)
                best, least = where(cost < least, splits, best), minimum(cost, least)
            return best

        return kernel.once("splits", choose)

    def share(self, kernel: KernelBuilder, split: Val, start: Val, stop: Val) -> tuple[Val, Val]:
        """One split's part of a range of steps."""
        steps = ceil_div(stop - start, self.count(kernel))
        first = minimum(start + split * steps, stop)
        return first, minimum(first + steps, stop)

    def store_partial(self, program: Program, split: Val, acc: Accumulators) -> None:
        kernel = program.node.kernel
        if self.outputs is not None and acc.o is not None:
            store(program, kernel.buffer(self.outputs, written=True), acc.o / acc.p_scale, acc.column, split)
        with in_first_columns(acc):
            store(program, kernel.buffer(self.row_maxima, written=True), acc.m, layer=split)
            store(program, kernel.buffer(self.row_sums, written=True), acc.row_sum / acc.p_scale, layer=split)

    def combine(self, program: Program, column: Val) -> Accumulators:
        """For the rows of a program of the combine kernel, and one tile of columns."""
        kernel, real = program.node.kernel, self.flash.accumulator
        rows, columns, count = kernel.tiling.block_m, kernel.tiling.block_n, self.count(kernel)

        def load(buffer: Buffer, split: Val, column: Val | None = None) -> Val:
            box = program.node.blocks.box(kernel.buffer(buffer), program.block, column, minimum(split, count - 1))
            return tile.LoadOp.build(*box, (rows, 1 if column is None else columns))

        def step(first: Val, state: list[Val]) -> list[Val]:
            splits = [first + n for n in range(UNROLL)]
            parts = [
                [load(self.row_maxima, split), load(self.row_sums, split)]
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
        m, row_sum, *o = loop(0, count, UNROLL, state + [filled(0.0, real, rows, columns)] * bool(self.outputs), step)
        return Accumulators(m, row_sum, o[0] if o else None, column)
