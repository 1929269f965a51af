"""Split-KV (Flash-Decoding): a block's keys are split over several programs. They store partial results in the
workspace, and a combine kernel merges them in a fixed order. A schedule says which blocks are split."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Like, Val, ceil_div, constant, fma, maximum, minimum, where

from .epilogue import Accumulators, in_first_columns
from .node import Program, filled
from .softmax import exp, finite_or_zero
from .tensors import Buffer, KernelBuilder, Kernels

MAX_SPLITS, MAX_WAVES = 128, 4
MAX_TILES = 2**20  # a longer block is priced as this long, so that no cost overflows
OVERHEAD = 2  # what starting and ending a program costs, in key tiles
COMBINED = 16  # splits that the combine kernel merges in the time of one key tile
UNROLL = 4  # splits whose loads it has in flight at once; of small tiles, it takes more while they last
IN_FLIGHT = 2048  # elements


def splits_for(blocks: Val, tiles: Val, wave: int, overhead: Like = OVERHEAD) -> Val:
    """For equal blocks: 1, or whichever number of splits that fills one, two or four waves ends soonest."""
    blocks, tiles = maximum(minimum(blocks, 2 * MAX_WAVES * wave), 1), minimum(tiles, MAX_TILES)
    best, least = constant(1), ceil_div(blocks, wave) * (tiles + OVERHEAD)
    for waves in (1, 2, MAX_WAVES):
        splits = maximum(minimum(minimum(waves * wave // blocks, tiles), MAX_SPLITS), 1)
        cost = ceil_div(blocks * splits, wave) * (ceil_div(tiles, splits) + overhead) + splits // COMBINED
        best, least = where(cost < least, splits, best), minimum(cost, least)
    return best


def _pairwise(join: Callable[[Val, Val], Val], terms: Sequence[Val]) -> Val:
    """A tree, since reroll-loops would turn a long chain into a loop, whose loads wait for one another."""
    half = len(terms) // 2
    return join(_pairwise(join, terms[:half]), _pairwise(join, terms[half:])) if half else terms[0]


@dataclass(frozen=True)
class Splits:
    """Those of one sequence and head group. Row r of split s is row `first + s * stride + r` of the partial results."""

    count: Val
    first: Val
    stride: Val
    rows: Val
    combined: Val  # whether the combine kernel writes the outputs; if not, the one split does

    def share(self, split: Val, start: Val, stop: Val) -> tuple[Val, Val]:
        """One split's part of a range of steps. The parts differ by one step at most."""
        steps, extra = (stop - start) // self.count, (stop - start) % self.count
        first = start + split * steps + minimum(split, extra)
        return first, first + steps + (split < extra).to("i32")

    def origin(self, program: Program, split: Val) -> list[Val]:
        return [self.first + split * self.stride, self.rows, program.block.first_row]


class PartialResults:
    """`rows` gives their number, and `columns` is the width of the output, if one is computed."""

    def __init__(self, kernels: Kernels, real: str, rows: Callable[[KernelBuilder], Val], columns: int | None) -> None:
        self.real = real
        self.row_maxima, self.row_sums = (kernels.allocate(real, lambda kernel: [rows(kernel)]) for _ in range(2))
        self.outputs = kernels.allocate(real, lambda kernel: [rows(kernel), constant(columns)]) if columns else None

    def _view(self, kernel: KernelBuilder, buffer: Buffer, *, written: bool) -> Val:
        """It takes what `Splits.origin` gives, and then a column of the outputs."""
        memory = kernel.buffer(buffer, written=written)
        size, wide = tile.TensorOp.defining(memory).sizes[0], buffer is self.outputs

        def locate(first: Val, rows: Val, row: Val, *column: Val) -> list[Val]:
            return [rows - row, minimum(first + row, size - 1), *column]

        axes = (0, 1 if wide else tile.NO_AXIS)
        return kernel.once(("view", memory), lambda: tile.ViewOp.build(memory, 3 + wide, locate, axes=axes))

    def store(self, kernel: KernelBuilder, origin: list[Val], acc: Accumulators) -> None:
        def store(buffer: Buffer, values: Val, *column: Val) -> None:
            view = self._view(kernel, buffer, written=True)
            tile.StoreOp.create([values, view, *origin, *column], axes=(2, 3 if column else tile.NO_AXIS))

        if self.outputs is not None and acc.o is not None:
            store(self.outputs, acc.o / acc.p_scale, acc.column)
        with in_first_columns(acc):
            store(self.row_maxima, acc.m)
            store(self.row_sums, acc.row_sum / acc.p_scale)

    def combine(self, program: Program, splits: Splits, column: Val) -> Accumulators:
        """For the rows of a program of the combine kernel, and one tile of columns."""
        kernel, real, count = program.node.kernel, self.real, splits.count
        rows, columns = kernel.tiling.block_m, kernel.tiling.block_n

        def load(buffer: Buffer, split: Val, *column: Val) -> Val:
            origin = [*splits.origin(program, minimum(split, count - 1)), *column]
            axes, shape = ((2, 3), (rows, columns)) if column else ((2, tile.NO_AXIS), (rows, 1))
            return tile.LoadOp.build(self._view(kernel, buffer, written=False), origin, axes, shape)

        def step(unroll: int, first: Val, state: list[Val]) -> list[Val]:
            numbers = [first + n for n in range(unroll)]
            parts = [
                [load(self.row_maxima, split), load(self.row_sums, split)]
                + ([load(self.outputs, split, column)] if self.outputs else [])
                for split in numbers
            ]
            m = maximum(state[0], _pairwise(maximum, [part[0] for part in parts]))
            shift = finite_or_zero(m)
            weights = [where(n < count, exp(part[0] - shift), 0.0) for n, part in zip(numbers, parts, strict=True)]
            terms = [[x * weight for x in part[1:]] for part, weight in zip(parts, weights, strict=True)]
            alpha, sums = exp(state[0] - shift), (_pairwise(Val.__add__, xs) for xs in zip(*terms, strict=True))
            return [m, *(fma(x, alpha, more) for x, more in zip(state[1:], sums, strict=True))]

        state = [filled(-math.inf, real, rows, 1), filled(0.0, real, rows, 1)]
        state, done = state + [filled(0.0, real, rows, columns)] * bool(self.outputs), constant(0)
        if (wide := IN_FLIGHT // (rows * columns)) >= 4 * UNROLL:
            done = (count + (wide - UNROLL - 1)) // wide * wide
            state = loop(0, done, wide, state, partial(step, wide), unroll=False)
        m, row_sum, *o = loop(done, count, UNROLL, state, partial(step, UNROLL), unroll=False)
        return Accumulators(m, row_sum, o[0] if o else None, column)
