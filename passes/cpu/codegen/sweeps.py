"""The loop that computes elementwise tiles and their reductions."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.values import Val, constant, unpack, where
from attncc.dialects.cpu.scratch import ScratchWriteOp
from attncc.dialects.tile import ReduceOp, ScatterOp

from .memory import fold_lanes, lane_of, spread
from .panels import CpuLauncher, Panel, RowStrip, each_panel, pieces

# For each kind of reduction, its start and its step. This maximum is one instruction, and passes over NaN.
REDUCTIONS: dict[str, tuple[float, Callable[[Val, Val], Val]]] = {
    "max": (-math.inf, lambda most, x: where(x > most, x, most)),
    "sum": (0.0, lambda total, x: total + x),
}


def sweep(program: CpuLauncher, write: ScratchWriteOp) -> None:
    tiles = write.swept
    rows, columns = tiles[0].shape
    buffers = [program.buffers[buffer] for buffer in write.buffers]
    kinds = {n: op.kind for n, tile in enumerate(write.tiles) if (op := ReduceOp.match(tile.owner))}
    starts = [constant(REDUCTIONS[kind][0], tiles[n].element) for n, kind in kinds.items()]
    steps = [REDUCTIONS[kind][1] for kind in kinds.values()]

    def accumulate(totals: list[Val], values: list[Val]) -> list[Val]:
        return [step(total, value) for step, total, value in zip(steps, totals, values, strict=True)]

    def keep(values: list[Val], row: Val, column: Val, totals: list[Val]) -> list[Val]:
        for n, (buffer, value) in enumerate(zip(buffers, values, strict=True)):
            if n not in kinds:
                buffer.store(value, row, column)
        return accumulate(totals, [values[n] for n in kinds])

    def sweep_panel(panel: Panel) -> None:
        def step(column: Val, totals: list[Val]) -> list[Val]:
            return keep([spread(x, panel.height) for x in panel.column(tiles, column)], panel.row, column, totals)

        sums = [spread(x, panel.height) for x in starts]
        for n, total in zip(kinds, loop(0, constant(columns, "index"), 1, sums, step, unroll=False), strict=True):
            buffers[n].store(total, panel.row, 0)

    def sweep_row(number: Val) -> None:
        row = RowStrip(program, number, tiles)

        def step(width: int, column: Val, totals: list[Val]) -> list[Val]:
            return keep([spread(x, width) for x in row.columns(tiles, column, width)], number, column, totals)

        totals = starts
        for start, stop, width in pieces(columns, program.lanes * program.panel_vectors):
            sums = [spread(x, width) for x in starts]
            sums = loop(start, constant(stop, "index"), width, sums, partial(step, width), unroll=False)
            parts = [_reduce_lanes(x, combine) for x, combine in zip(sums, steps, strict=True)]
            totals = accumulate(totals, parts) if start else parts
        for n, total in zip(kinds, totals, strict=True):
            buffers[n].store(total, number, 0)

    if buffers[0].row_major:
        repeat(0, program.live_rows_of(rows), 1, sweep_row, unroll=False)
    else:
        each_panel(program, rows, tiles, sweep_panel)


def _reduce_lanes(vector: Val, combine: Callable[[Val, Val], Val]) -> Val:
    while vector.shape[0] > 1:
        vector = fold_lanes([vector], vector.shape[0], combine)
    return unpack(vector)[0]


def scatter(program: CpuLauncher, op: ScatterOp) -> None:
    """Lane by lane: two lanes may name one element."""
    tiles, (rows, columns) = [x for x in (op.tile, *op.indices) if x.is_tile], op.tile.shape
    tensor = program.tensors[op.tensor]

    def sweep_panel(panel: Panel) -> None:
        def step(column: Val) -> None:
            known = program.scalars | dict(zip(tiles, panel.column(tiles, column), strict=True))
            terms = spread(known[op.tile], panel.height)
            addresses = spread(tensor.address([known[index] for index in op.indices]), panel.height)

            def join(lane: Val) -> None:
                term, address = lane_of(terms, lane), lane_of(addresses, lane)
                # A maximum only rises, so a stale one can only cost an atomic that was not needed.
                with when(term.ne(0) if op.kind == "sum" else term > tensor.load(address)):
                    tensor.join(op.kind, term, address)

            repeat(0, constant(panel.height, "index"), 1, join, unroll=False)

        repeat(0, constant(columns, "index"), 1, step, unroll=False)

    each_panel(program, rows, tiles, sweep_panel)
