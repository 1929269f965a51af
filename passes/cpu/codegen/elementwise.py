"""The fused loops that compute elementwise tiles with their reductions, and that scatter a tile."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.values import Val, constant, unpack, where
from attncc.dialects.cpu.scratch import ScratchWriteOp
from attncc.dialects.tile import ReduceOp, ScatterOp

from .memory import extract_lane, fold_lanes, splat
from .strips import LoweredProgram, Strip, each_panel, vector_loops

# For each kind of reduction, its identity and its combiner. This form of max is one instruction, and ignores NaN.
REDUCTIONS: dict[str, tuple[float, Callable[[Val, Val], Val]]] = {
    "max": (-math.inf, lambda most, x: where(x > most, x, most)),
    "sum": (0.0, lambda total, x: total + x),
}


def write_elementwise(program: LoweredProgram, write: ScratchWriteOp) -> None:
    tiles = write.loop_tiles
    rows, columns = tiles[0].shape
    buffers = [program.buffers[buffer] for buffer in write.buffers]
    kinds = {n: op.kind for n, tile in enumerate(write.tiles) if (op := ReduceOp.match(tile.owner))}
    starts = [constant(REDUCTIONS[kind][0], tiles[n].element) for n, kind in kinds.items()]
    steps = [REDUCTIONS[kind][1] for kind in kinds.values()]

    def accumulate(totals: list[Val], values: list[Val]) -> list[Val]:
        return [step(total, value) for step, total, value in zip(steps, totals, values, strict=True)]

    def store_or_accumulate(values: list[Val], row: Val, column: Val, totals: list[Val]) -> list[Val]:
        for n, (buffer, value) in enumerate(zip(buffers, values, strict=True)):
            if n not in kinds:
                buffer.store(value, row, column)
        return accumulate(totals, [values[n] for n in kinds])

    def each_column(panel: Strip) -> None:
        def step(column: Val, totals: list[Val]) -> list[Val]:
            return store_or_accumulate(
                [splat(x, panel.height) for x in panel.compute(tiles, column)], panel.row, column, totals
            )

        sums = [splat(x, panel.height) for x in starts]
        for n, total in zip(kinds, loop(0, constant(columns, "index"), 1, sums, step, unroll=False), strict=True):
            buffers[n].store(total, panel.row, 0)

    def write_row(number: Val) -> None:
        row = Strip(program, number, 0, tiles)

        def step(width: int, column: Val, totals: list[Val]) -> list[Val]:
            return store_or_accumulate(
                [splat(x, width) for x in row.compute(tiles, column, width)], number, column, totals
            )

        totals = starts
        for start, stop, width in vector_loops(columns, program.lanes * program.panel_vectors):
            sums = [splat(x, width) for x in starts]
            sums = loop(start, constant(stop, "index"), width, sums, partial(step, width), unroll=False)
            parts = [_reduce_lanes(x, combine) for x, combine in zip(sums, steps, strict=True)]
            totals = accumulate(totals, parts) if start else parts
        for n, total in zip(kinds, totals, strict=True):
            buffers[n].store(total, number, 0)

    if buffers[0].row_major:
        repeat(0, program.live_rows_of(rows), 1, write_row, unroll=False)
    else:
        each_panel(program, rows, tiles, each_column)


def _reduce_lanes(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    while vector.shape[0] > 1:
        vector = fold_lanes([vector], vector.shape[0], combine)
    return unpack(vector)[0]


def scatter(program: LoweredProgram, op: ScatterOp) -> None:
    """Updates one lane at a time, since two lanes may index the same element."""
    tiles, (rows, columns) = [x for x in (op.tile, *op.indices) if x.is_tile], op.tile.shape
    tensor = program.tensors[op.tensor]

    def each_column(panel: Strip) -> None:
        def step(column: Val) -> None:
            known = program.scalars | dict(zip(tiles, panel.compute(tiles, column), strict=True))
            terms = splat(known[op.tile], panel.height)
            addresses = splat(tensor.address([known[index] for index in op.indices]), panel.height)

            def update(lane: Val) -> None:
                term, address = extract_lane(terms, lane), extract_lane(addresses, lane)
                # A maximum only rises, so a stale load at worst costs a needless atomic.
                with when(term.ne(0) if op.kind == "sum" else term > tensor.load(address)):
                    tensor.update_atomically(op.kind, term, address)

            repeat(0, constant(panel.height, "index"), 1, update, unroll=False)

        repeat(0, constant(columns, "index"), 1, step, unroll=False)

    each_panel(program, rows, tiles, each_column)
