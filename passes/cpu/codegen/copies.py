"""Copies between a tensor's box and scratch."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from iree.compiler import ir

from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.values import Like, Val, constant, emit, where

from .lifetimes import convert
from .memory import COLUMNS, ROWS, CpuBox, Plane, Scratch, from_stored, shuffle, spread, stored_as, to_stored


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
    is_cut = (box.extents[ROWS] < scratch.extents[ROWS]) | (box.extents[COLUMNS] < scratch.extents[COLUMNS])
    if is_cut.constant != 0:
        with when(is_cut):
            count = math.prod(scratch.shape)
            length = min(lanes, count & -count)
            zeros = spread(constant(0, stored_as(scratch.element)), length)
            stop = constant(count, "index")
            memory, start = scratch.memory, scratch.start
            repeat(0, stop, length, lambda n: emit("vector.store", [zeros, memory, start + n]), unroll=False)
    _copy(box, scratch, box, scratch, conversions, lanes)
    if box.skipped.constant != 0:
        width = math.gcd(lanes, scratch.shape[COLUMNS]) if scratch.vector_side == COLUMNS else 1
        zero = constant(0, stored_as(scratch.element))
        zero = from_stored(spread(zero, width) if width > 1 else zero, scratch.element)

        def clear(row: Val) -> None:
            repeat(0, scratch.extents[COLUMNS], width, lambda column: scratch.store(zero, row, column), unroll=False)

        repeat(0, box.skipped, 1, clear, unroll=False)


def store_box(scratch: Scratch, box: CpuBox, conversions: Sequence[ir.Operation], lanes: int) -> None:
    _copy(scratch, box, box, scratch, conversions, lanes)


def _copy(
    source: Plane, destination: Plane, box: CpuBox, scratch: Scratch, conversions: Sequence[ir.Operation], lanes: int
) -> None:
    """Whole blocks go by vectors if the box is dense, and the rest by scalars."""

    def move_scalar(row: Val, column: Val) -> None:
        destination.store(convert(source.load(row, column), conversions), row, column)

    def move_block(row: Val, column: Val) -> None:
        def starts(plane: Plane) -> list[tuple[Val, Val]]:
            if plane.vector_side == ROWS:
                return [(row, column + n) for n in range(block[COLUMNS])]
            return [(row + n, column) for n in range(block[ROWS])]

        vectors = [source.load(*start, lanes) for start in starts(source)]
        for start in starts(box) if source is box else ():
            box.prefetch_next(*start)
        # Shuffles are cheapest on scratch's side of the conversion, where elements fill their lanes.
        vectors = [convert(x, conversions) for x in vectors] if source is box else vectors
        vectors = transpose(vectors) if len(vectors) > 1 else vectors
        for vector, start in zip(vectors, starts(destination), strict=True):
            destination.store(vector if source is box else convert(vector, conversions), *start)

    def each(rows: tuple[Like, Val, int], columns: tuple[Like, Val, int], move: Callable[[Val, Val], None]) -> None:
        """Goes through the box in the order of its memory."""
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
