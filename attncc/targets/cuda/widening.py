"""Widens a tile of an fp8 or int8 KV cache in shared memory, so that TMA can fetch its bytes well ahead."""

from __future__ import annotations

import math

from attncc.dialects.core.control import repeat
from attncc.dialects.core.values import Val
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.conversions import convert
from attncc.passes.gpu.codegen.memory import SharedTile
from attncc.passes.gpu.codegen.thread import Thread

WARPS = 6  # that share a tile. With one to a scheduler, every stall would show, so it takes a second producer warpgroup
_IN_FLIGHT = 2  # loads; the producer has few registers


def widen(thread: Thread, source: SharedTile, stage: SharedTile, warp: Val) -> None:
    """One warp's part. Eight neighbouring lanes take one chunk of eight rows, so neither side has bank conflicts."""
    (height, width), narrow, wide = stage.pipeline.shape, source.pipeline, stage.pipeline
    chunks, lane = math.gcd(width // CHUNK, 4), thread.opaque(thread.lane)  # or every address is hoisted, and spilled
    rows, columns = 32 // chunks, range(0, width, chunks * CHUNK)
    read, write = (tile.indexer(lane % rows, lane // rows * CHUNK) for tile in (source, stage))

    def widen_rows(first: Val) -> None:
        into = first * wide.layout.pitch
        for start in range(0, len(columns), _IN_FLIGHT):
            batch = columns[start : start + _IN_FLIGHT]
            loaded = [narrow.memory.load(read(0, column) + first * narrow.layout.pitch, "i32", 4) for column in batch]
            for column, words in zip(batch, loaded, strict=True):
                pairs = convert(thread, words, narrow.element, wide.element, CHUNK)
                wide.memory.store(write(0, column) + into, pairs[:4])
                wide.memory.store(write(0, column + CHUNK // 2) + into, pairs[4:])

    repeat(warp * rows, height, WARPS * rows, widen_rows, unroll=False)
