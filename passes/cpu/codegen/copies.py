"""Copies a tile between its box in a tensor and a scratch buffer, transposing and converting on the way."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir

from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.values import Like, Val, constant, emit, where

from .lifetimes import convert
from .memory import COLUMNS, ROWS, CpuBox, Scratch, from_stored, shuffle, splat, stored_as, to_stored


def transpose(vectors: Sequence[Val]) -> list[Val]:
    """Transposes a square by swapping its off-diagonal halves, then those of its quarters, and so on."""
    square, size = [to_stored(x) for x in vectors], len(vectors)
    for level in range(1, size.bit_length()):
        half = size >> level
        low = [size + lane - half if lane & half else lane for lane in range(size)]
        high = [size + lane if lane & half else lane + half for lane in range(size)]
        for first in (n for n in range(size) if not n & half):
            pair = square[first], square[first + half]
            square[first], square[first + half] = shuffle(*pair, low), shuffle(*pair, high)
    return [from_stored(x, vectors[0].element) for x in square]


def load_box(box: CpuBox, scratch: Scratch, conversions: Sequence[ir.Operation], lanes: int) -> None:
    """Fills `scratch`, with zeros past the tensor's end and in the rows that are skipped."""
    is_partial = (box.extents[ROWS] < scratch.extents[ROWS]) | (box.extents[COLUMNS] < scratch.extents[COLUMNS])
    if is_partial.constant != 0:
        with when(is_partial):
            count = math.prod(scratch.shape)
            length = min(lanes, count & -count)
            zeros = splat(constant(0, stored_as(scratch.element)), length)
            stop = constant(count, "index")
            memory, start = scratch.memory, scratch.start
            repeat(0, stop, length, lambda n: emit("vector.store", [zeros, memory, start + n]), unroll=False)
    copy_box(box, scratch, conversions, lanes, to_scratch=True)
    if box.skipped.constant != 0:
        width = math.gcd(lanes, scratch.shape[COLUMNS]) if scratch.vector_side == COLUMNS else 1
        zero = constant(0, stored_as(scratch.element))
        zero = from_stored(splat(zero, width) if width > 1 else zero, scratch.element)

        def clear(row: Val) -> None:
            repeat(0, scratch.extents[COLUMNS], width, lambda column: scratch.store(zero, row, column), unroll=False)

        repeat(0, box.skipped, 1, clear, unroll=False)


def copy_box(box: CpuBox, scratch: Scratch, conversions: Sequence[ir.Operation], lanes: int, to_scratch: bool) -> None:
    """Copies full blocks as vectors if the box is dense, and the remainder as scalars."""
    source, destination = (box, scratch) if to_scratch else (scratch, box)

    def move_scalar(row: Val, column: Val) -> None:
        destination.store(convert(source.load(row, column), conversions), row, column)

    def move_block(row: Val, column: Val) -> None:
        def starts(memory: CpuBox | Scratch) -> list[tuple[Val, Val]]:
            if memory.vector_side == ROWS:
                return [(row, column + n) for n in range(block[COLUMNS])]
            return [(row + n, column) for n in range(block[ROWS])]

        vectors = [source.load(*start, lanes) for start in starts(source)]
        for start in starts(box) if to_scratch else ():
            box.prefetch_next(*start)
        # Shuffles are cheapest on scratch's side of the conversion, where elements fill their lanes.
        vectors = [convert(x, conversions) for x in vectors] if to_scratch else vectors
        vectors = transpose(vectors) if len(vectors) > 1 else vectors
        for vector, start in zip(vectors, starts(destination), strict=True):
            destination.store(vector if to_scratch else convert(vector, conversions), *start)

    def each(rows: tuple[Like, Val, int], columns: tuple[Like, Val, int], move: Callable[[Val, Val], None]) -> None:
        """Loops over the box in memory order."""
        if box.vector_side == COLUMNS:
            repeat(*rows, lambda r: repeat(*columns, lambda c: move(r, c), unroll=False), unroll=False)
        else:
            repeat(*columns, lambda c: repeat(*rows, lambda r: move(r, c), unroll=False), unroll=False)

    block = [lanes if side in (box.vector_side, scratch.vector_side) else 1 for side in (ROWS, COLUMNS)]
    rows, columns = box.extents
    done_rows = done_columns = constant(0, "index")
    if box.is_dense.constant != 0 and all(step <= size for step, size in zip(block, scratch.shape, strict=True)):
        done_rows = where(box.is_dense, rows - rows % block[ROWS], 0)
        done_columns = columns - columns % block[COLUMNS]
        each((0, done_rows, block[ROWS]), (0, done_columns, block[COLUMNS]), move_block)
        each((0, done_rows, 1), (done_columns, columns, 1), move_scalar)
    each((done_rows, rows, 1), (0, columns, 1), move_scalar)
