"""Widens a tile of an fp8 or int8 KV cache in shared memory, so that TMA can fetch its bytes well ahead."""

from __future__ import annotations

import math

from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.values import Val, constant, minimum
from attncc.dialects.gpu.layouts import CHUNK
from attncc.passes.gpu.codegen.conversions import convert
from attncc.passes.gpu.codegen.memory import SharedTile
from attncc.passes.gpu.codegen.thread import Thread

WARPS = 6  # that share a tile. With one to a scheduler, every stall would show, so it takes a second producer warpgroup
_IN_FLIGHT = 2  # loads, where the producer has few registers


def widen(thread: Thread, source: SharedTile, stage: SharedTile, warp: Val, registers: int) -> None:
    """One warp's part. Eight neighbouring lanes take one chunk of eight rows, so neither side has bank conflicts."""
    (height, width), narrow, wide = stage.pipeline.shape, source.pipeline, stage.pipeline
    chunks, lane = math.gcd(width // CHUNK, 4), thread.opaque(thread.lane)  # or every address is hoisted, and spilled
    rows, columns = 32 // chunks, range(0, width, chunks * CHUNK)
    read, write = (tile.indexer(lane % rows, lane // rows * CHUNK) for tile in (source, stage))

    def load(first: Val, column: int) -> list[Val]:
        return narrow.memory.load(read(0, column) + first * narrow.layout.pitch, "i32", 4)

    def store(first: Val, column: int, words: list[Val]) -> None:
        pairs, into = convert(thread, words, narrow.element, wide.element, CHUNK), first * wide.layout.pitch
        wide.memory.store(write(0, column) + into, pairs[:4])
        wide.memory.store(write(0, column + CHUNK // 2) + into, pairs[4:])

    def widen_rows(first: Val) -> None:
        for start in range(0, len(columns), _IN_FLIGHT):
            batch = columns[start : start + _IN_FLIGHT]
            for column, words in [(column, load(first, column)) for column in batch]:
                store(first, column, words)

    steps = range(0, height, WARPS * rows)
    if 4 * len(steps) * len(columns) > registers // 2:
        repeat(warp * rows, height, steps.step, widen_rows, unroll=False)
        return
    # All the loads come first, so that their latency is paid once.
    loaded = {step: [load(minimum(warp * rows + step, height - rows), x) for x in columns] for step in steps}
    for step, of_step in loaded.items():
        with when(constant(True, "i1") if step + steps.step <= height else warp * rows < height - step):
            for column, words in zip(columns, of_step, strict=True):
                store(warp * rows + step, column, words)
