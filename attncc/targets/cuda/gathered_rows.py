"""Copies a tile whose rows TMA cannot follow (small pages, or packed GQA heads) by `cp.async`.

Finding a row may take a page-table load and divisions. So each lane finds one row, and shuffles pass its address to
the lanes that copy its chunks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, maximum, minimum, where
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.memory import SharedTile

from . import ptx
from .ampere import base_of


def copy(
    to: SharedTile, origin: Sequence[Val], warp: Val, warps: int, lane: Val, wait_for_stage: Callable[[], None]
) -> None:
    """One warp's share of the rows. Those that do not exist are filled with zeros."""
    pipeline, boxes, skipped = to.pipeline, to.pipeline.boxes, to.pipeline.boxes.skipped(origin)
    (height, width), size = pipeline.shape, itemsize(pipeline.element)
    share, across = height // warps, pipeline.layout.row_bytes // CHUNK  # one instruction takes `across` lanes a row
    rows, down = math.gcd(share, 32), 32 // across
    assert share * warps == height and rows % down == 0
    own_row, own_column = lane // across, lane % across * (CHUNK // size)
    place = to.indexer(warp * share + own_row, own_column)

    def locate(first: int) -> tuple[Val, Val, Val]:
        """The halves of a row's address, and how many columns it has. Its alignment leaves a bit for its absence."""
        row = warp * share + first + lane % rows
        (rows_left, columns), indices = boxes.locate(origin, row)
        exists = rows_left > 0 if skipped is None else (rows_left > 0) & (row >= skipped)
        address = base_of(boxes.tensor.memory) + boxes.tensor.at(indices)
        return address.to("i32") | (~exists).to("i32"), (address >> 32).to("i32"), columns

    located = {first: locate(first) for first in range(0, share, rows)}
    wait_for_stage()
    for first, (*halves, columns) in located.items():
        for row in range(0, rows, down):
            low, high = (ptx.shuffle(half, own_row + row) for half in halves)
            (start,) = ptx.asm("mov.b64 $0, {$1, $2};", low & -2, high, gives=["i64"], pure=True)
            source = start + (own_column * size).to("i64")
            for column in range(0, width, across * CHUNK // size):
                left = maximum(minimum((columns - own_column - column) * size, CHUNK), 0)
                valid = where((low & 1).eq(0), CHUNK if (columns.constant or 0) >= width else left, 0)
                target = base_of(pipeline.memory) + place(first + row, column)
                ptx.asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", target, source + column * size, valid)
