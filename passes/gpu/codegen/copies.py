"""Fills a pipeline stage without TMA: threads copy 16-byte chunks, by cp.async or through registers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

from attncc.dialects.core.control import repeat, when
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.dialects.gpu.layouts import CHUNK, StripLayout

from .conversions import convert
from .fragments import access_of, in_groups, into_entries, is_fp8
from .memory import SharedTile
from .thread import Thread


class _Chunk(NamedTuple):
    row: Val
    down: int  # the chunk lies this many rows below `row`
    column: Val
    to: Val  # its offset in the pipeline
    exists: Val | None  # in the last round, some threads may have no chunk

    def guard(self) -> AbstractContextManager[None]:
        return nullcontext() if self.exists is None else when(self.exists)


def start_copy(thread: Thread, stage: SharedTile, origin: Sequence[Val]) -> Callable[[], None]:
    layout = stage.pipeline.layout
    transposes = isinstance(layout, StripLayout) and layout.transposes
    return (TransposingCopy if transposes else BoxCopy)(thread, stage, origin).start()


class BoxCopy:
    """Thread t of n copies chunks t, t + n, ... of the box, in row-major order. Out-of-range elements are zero."""

    def __init__(self, thread: Thread, stage: SharedTile, origin: Sequence[Val]) -> None:
        self.thread, self.stage, self.pipeline, self.tensor = thread, stage, stage.pipeline, stage.pipeline.boxes.tensor
        self.boxes, self.strides = stage.pipeline.boxes, stage.pipeline.boxes.strides
        self.limits, self.row_at = self.boxes.locate(origin)[0], self.boxes.rows_at(origin)
        if self.boxes.view:  # a thread without a chunk loads from the last row, which must lie in this box's page
            self.limits[0] = minimum(self.limits[0], self.pipeline.shape[0])
        self.skipped = self.boxes.skipped(origin)
        self.width = CHUNK // itemsize(self.pipeline.element)  # elements in a chunk
        self.across = self.pipeline.shape[1] // self.width
        self.chunks = self.pipeline.shape[0] * self.across

    @property
    def is_async(self) -> bool:
        return self.pipeline.copies_whole_chunks and self.thread.copies_asynchronously

    @property
    def loads_chunks(self) -> bool:
        """Whether a chunk can be one vector load: none straddles the end of a row."""
        columns = self.tensor.sizes[self.boxes.axes[1]].constant
        return self.boxes.dense and columns is not None and columns % self.width == 0

    def start(self) -> Callable[[], None]:
        """Issues the loads, and returns a function that completes this thread's part of the copy."""
        if self.is_async:
            self._copy_async()
            return self.thread.wait_for_chunks
        if self.loads_chunks:
            return self._through_registers()
        repeat(self.thread.id, self.chunks, self.thread.copiers, self._copy_by_element, unroll=False)
        return lambda: None

    def run(self, registers: int, wait_for_stage: Callable[[], None]) -> None:
        """Does the whole copy, with at most `registers` registers of data in flight."""
        if self.is_async or not self.loads_chunks:
            wait_for_stage()
            self.start()()
            return
        chunks, batch = self._chunks(), registers * 4 // (self.width * itemsize(self.tensor.element))
        for first in range(0, len(chunks), batch):
            finish = self._fetch(chunks[first : first + batch])
            if not first:
                wait_for_stage()
            finish()

    def _chunks(self) -> list[_Chunk]:
        """This thread's chunks, as offsets from its first if possible: separate addresses would take registers."""
        threads, first = self.thread.copiers, self.thread.id
        regular = threads % (8 * self.across) == 0  # whole periods of the swizzle lie between a thread's chunks
        chunks = []
        for skipped in range(0, self.chunks, threads):
            number, down = (first, skipped // self.across) if regular else (first + skipped, 0)
            row, column = number // self.across, number % self.across * self.width
            exists = first < self.chunks - skipped if skipped + threads > self.chunks else None
            chunks.append(_Chunk(row, down, column, self.stage.indexer(row, column)(down, 0), exists))
        return chunks

    def _is_kept(self, row: Val, down: int = 0) -> Val:
        return constant(True, "i1") if self.skipped is None else self.skipped - row <= down

    def _source(self, row: Val, column: Val) -> Val:
        return self.row_at(row) + column.to("i64") * self.strides[1]

    def _copy_async(self) -> None:
        # All addresses are computed before any copy, so that the page-table loads are in flight together.
        chunks, even = self._chunks(), self.boxes.evenly_strided
        sources = [self._source(x.row if even else x.row + x.down, x.column) for x in chunks]
        for chunk, source in zip(chunks, sources, strict=True):
            inside = maximum(minimum(self.limits[1] - chunk.column, self.width), 0) * itemsize(self.pipeline.element)
            if (self.limits[1].constant or 0) >= self.pipeline.shape[1]:
                inside = constant(CHUNK)
            onward = self.strides[0] * (chunk.down if even else 0)
            with chunk.guard():
                valid = where(
                    (self.limits[0] - chunk.row > chunk.down) & self._is_kept(chunk.row, chunk.down), inside, 0
                )
                self.thread.copy_chunk(self.pipeline, chunk.to, source, onward, valid)

    def _load(self, at: Val) -> list[Val]:
        """The words of the tensor that make one chunk."""
        size = self.width * itemsize(self.tensor.element)
        return [x for n in range(0, size, CHUNK) for x in self.tensor.memory.load(at + n, "i32", min(size, CHUNK) // 4)]

    def _converted(self, words: Sequence[Val], inside: Val) -> list[Val]:
        """Converts words of the tensor to one chunk in the pipeline's element type."""
        source, result = self.tensor.element, self.pipeline.element
        words = [where(inside, word, 0) for word in words]
        if source != result:
            entries = words if itemsize(source) < 4 else [word.bitcast(source) for word in words]
            words = [x.bitcast("i32") for x in convert(self.thread, entries, source, result, self.width)]
        return self._as_stored(words)

    def _as_stored(self, entries: list[Val]) -> list[Val]:
        return [self.thread.as_operand(word) for word in entries] if is_fp8(self.pipeline.element) else entries

    def _through_registers(self) -> Callable[[], None]:
        return self._fetch(self._chunks())

    def _fetch(self, chunks: Sequence[_Chunk]) -> Callable[[], None]:
        """Loads now and stores later. A chunk outside the tensor is loaded from its edge, and then zeroed."""
        last_row, last_column = self.limits[0] - 1, self.limits[1] - self.width
        sources = [self._source(minimum(x.row + x.down, last_row), minimum(x.column, last_column)) for x in chunks]
        loaded = [self._load(source) for source in sources]

        def finish() -> None:
            for chunk, words in zip(chunks, loaded, strict=True):
                inside = (last_row - chunk.row >= chunk.down) & (chunk.column <= last_column)
                inside &= self._is_kept(chunk.row, chunk.down)
                with chunk.guard():
                    self.pipeline.memory.store(chunk.to, self._converted(words, inside))

        return finish

    def _elements_of(self, chunk: Val) -> list[tuple[Val, Val]]:
        """The row and column of each element of a chunk."""
        row, first = chunk // self.across, chunk % self.across * self.width
        return [(row, first + n) for n in range(self.width)]

    def _copy_by_element(self, chunk: Val) -> None:
        source, result = self.tensor.element, self.pipeline.element
        places, elements = self._elements_of(chunk), []
        for row, column in places:
            at = self._source(minimum(row, self.limits[0] - 1), minimum(column, self.limits[1] - 1))
            (element,) = self.tensor.memory.load(at, *access_of(source, 1))
            inside = (row < self.limits[0]) & self._is_kept(row) & (column < self.limits[1])
            elements.append(where(inside, element, 0))
        elements = convert(self.thread, into_entries(elements, source), source, result, self.width)
        self.pipeline.memory.store(self.stage.indexer(*places[0])(0, 0), self._as_stored(elements))


class TransposingCopy(BoxCopy):
    """Transposes while copying: a thread loads chunks from a few rows, and stores them as columns."""

    SIDE_BY_SIDE = 4  # neighbouring threads that load from one row: 64 bytes together

    def _elements_of(self, chunk: Val) -> list[tuple[Val, Val]]:
        first, column = chunk // self.pipeline.shape[1] * self.width, chunk % self.pipeline.shape[1]
        return [(first + n, column) for n in range(self.width)]

    def _corner(self, block: Val, height: int) -> tuple[Val, Val]:
        """Blocks go four across and then two chunks down, so that 128 bytes of stores can fill all the banks."""
        side, down = math.gcd(self.SIDE_BY_SIDE, self.across), 2 * self.width // height
        assert self.pipeline.shape[0] % (2 * self.width) == 0
        group, groups = block // (side * down), self.across // side
        row, chunk = group // groups * down + block // side % down, group % groups * side + block % side
        return row * height, chunk * self.width

    def _through_registers(self) -> Callable[[], None]:
        threads, first, per_word = self.thread.copiers, self.thread.id, self.width // 4
        height = next((n for n in (8, 4, 2) if per_word <= n <= self.width and n * threads <= self.chunks), per_word)
        blocks, last_row, last_column = self.chunks // height, self.limits[0] - 1, self.limits[1] - self.width
        rounds = []
        for skipped in range(0, blocks, threads):
            row, column = self._corner(first + skipped, height)
            sources = [self._source(minimum(row + n, last_row), minimum(column, last_column)) for n in range(height)]
            rounds.append((skipped, row, column, [self._load(at) for at in sources]))

        def finish() -> None:
            for skipped, row, column, loaded in rounds:
                inside = [
                    (last_row - row >= n) & self._is_kept(row, n) & (column <= last_column) for n in range(height)
                ]
                rows = [self._converted(words, keep) for keep, words in zip(inside, loaded, strict=True)]
                at = self.stage.indexer(row, column)
                with when(first < blocks - skipped) if skipped + threads > blocks else nullcontext():
                    for n, words in enumerate(zip(*rows, strict=True)):
                        for half, stored in enumerate(self._columns_in(words)):
                            self.pipeline.memory.store(at(0, n * per_word + half), stored)

        return finish

    def _columns_in(self, words: Sequence[Val]) -> list[Sequence[Val]]:
        """Transposes one word from each row into its one, two or four columns, each packed into words."""
        columns = [words]
        for bits, low in ((8, 0x00FF00FF), (16, 0xFFFF)):  # neighbours swap bytes, and then their pairs swap halves
            if bits >= 8 * itemsize(self.pipeline.element):
                pairs = [in_groups(column, 2) for column in columns]
                columns = [[a & low | (b & low) << bits for a, b in x] for x in pairs]
                columns += [[a >> bits & low | b & low << bits for a, b in x] for x in pairs]
        return columns
