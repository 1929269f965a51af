"""Widens a tile of an fp8 or int8 KV cache in shared memory, so that TMA can fetch its bytes well ahead."""

from __future__ import annotations

import math
from contextlib import nullcontext

from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.conversions import convert
from attncc.passes.gpu.codegen.memory import SharedTile
from attncc.passes.gpu.codegen.thread import Thread

WARPS = 3  # that share a tile; the producer's first warp only copies
_IN_FLIGHT = 4  # loads; the producer has few registers


def widen(thread: Thread, source: SharedTile, stage: SharedTile, warp: Val) -> None:
    """One warp's part. Eight neighbouring lanes take one chunk of eight rows, so neither side has bank conflicts."""
    (height, width), narrow, wide = stage.pipeline.shape, source.pipeline, stage.pipeline
    chunks, lane = math.gcd(width // CHUNK, 4), thread.opaque(thread.lane)  # or every address is hoisted, and spilled
    rows = 32 // chunks
    row, column = warp * rows + lane % rows, lane // rows * CHUNK
    read, write = source.indexer(row, column), stage.indexer(row, column)

    def widen_all(corners: list[tuple[int, int]]) -> None:
        for start in range(0, len(corners), _IN_FLIGHT):
            batch = corners[start : start + _IN_FLIGHT]
            for (down, across), words in [(corner, narrow.memory.load(read(*corner), "i32", 4)) for corner in batch]:
                pairs = convert(thread, words, narrow.element, wide.element, CHUNK)
                wide.memory.store(write(down, across), pairs[:4])
                wide.memory.store(write(down, across + CHUNK // 2), pairs[4:])

    whole = height // (WARPS * rows) * WARPS * rows
    for downs, guard in ((range(0, whole, WARPS * rows), nullcontext()), ([whole], when(warp * rows < height - whole))):
        with guard:
            widen_all([(down, across) for down in downs for across in range(0, width, chunks * CHUNK)])
