"""Copies a tile whose rows TMA cannot follow (small pages, or packed GQA heads) by `cp.async`.

Finding a row may take a page-table load and divisions. So each lane finds one row, and shuffles pass its address to
the lanes that copy its chunks.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from attncc.dialects.core.control import repeat
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, maximum, minimum, where
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.memory import SharedTile

from . import ptx
from .ampere import base_of

UNROLL = 4  # chunks, so that their shuffles overlap; more would take too many of the producer's registers


def copy(
    to: SharedTile, origin: Sequence[Val], warp: Val, warps: int, lane: Val, wait_for_stage: Callable[[], None]
) -> None:
    """One warp's share of the rows. Those that do not exist are filled with zeros."""
    pipeline, boxes = to.pipeline, to.pipeline.boxes
    (height, width), size = pipeline.shape, itemsize(pipeline.element)
    share, across = height // warps, width * size // CHUNK
    rows, skipped = math.gcd(share, 32), boxes.skipped(origin)
    count = rows * across // 32
    assert share * warps == height and count * 32 == rows * across

    def locate(first: int) -> tuple[Val, Val, Val]:
        """The halves of a row's address, and how many of its bytes exist. Its alignment leaves a bit for absence."""
        row = warp * share + first + lane % rows
        (rows_left, columns), indices = boxes.locate(origin, row)
        exists = rows_left > 0 if skipped is None else (rows_left > 0) & (row >= skipped)
        address = base_of(boxes.tensor.memory) + boxes.tensor.at(indices)
        return address.to("i32") | (~exists).to("i32"), (address >> 32).to("i32"), columns * size

    located = {first: locate(first) for first in range(0, share, rows)}
    wait_for_stage()
    for first, (low, high, row_bytes) in located.items():

        def copy_chunks(
            start: Val, first: int = first, halves: Sequence[Val] = (low, high), end: Val = row_bytes
        ) -> None:
            for n in range(math.gcd(count, UNROLL)):
                chunk = (start + n) * 32 + lane
                row, byte = chunk // across, chunk % across * CHUNK
                low, high = (ptx.asm("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", x, row, gives=["i32"])[0] for x in halves)
                whole = (end.constant or 0) >= width * size
                valid = where((low & 1).eq(0), CHUNK if whole else maximum(minimum(end - byte, CHUNK), 0), 0)
                (source,) = ptx.asm("mov.b64 $0, {$1, $2};", low & -2, high, gives=["i64"], pure=True)
                place = to.stage + pipeline.layout.offset(height, warp * share + first + row, byte)
                text = "cp.async.cg.shared.global [$0], [$1], 16, $2;"
                ptx.asm(text, base_of(pipeline.memory) + place, source + byte.to("i64"), valid)

        repeat(0, count, math.gcd(count, UNROLL), copy_chunks, unroll=False)
