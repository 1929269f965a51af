"""Where a sequence's queries or keys lie: padded, packed (varlen, `cu_seq_len`) or in a paged KV cache.

Packed sequences may have lengths as well as offsets. The gap after such a sequence is padding.

Lengths, offsets and page numbers are data. Each is clamped as it is read, so that no value leads outside a tensor.
The host refuses a bad one, and on a GPU `sequence_checks.py` looks for those that the host could not see.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from attncc.dialects import graph, tile
from attncc.dialects.core.values import Like, Val, binary, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp

from .tensors import KernelBuilder, as_floats


def clamp(x: Val, low: Like, high: Like) -> Val:
    """Clamps an i32 or an i64 that was read from memory, and gives an i32."""
    low, high = (bound.to(x.element) if isinstance(bound, Val) else bound for bound in (low, high))
    return maximum(minimum(x, high), low).to("i32")


@dataclass(frozen=True)
class Span:
    """One sequence's queries or keys. `start` is its first row in packed storage, and 0 in any other."""

    start: Val
    length: Val


class SeqlenInfo:
    """The queries ("q") or the keys ("kv") of a node."""

    def __init__(self, flash: FlashOp, name: str, kernel: KernelBuilder) -> None:
        self.kernel, self.sequences = kernel, kernel.size(flash.score_shape[0])
        self.size = flash.score_shape[2 if name == "q" else 3]
        self.storage = kernel.size(self.size)  # rows for each sequence, or for all of them when packed
        self.packed = len((flash.q if name == "q" else flash.k).shape) == 3
        self.lengths, self.offsets = (flash.tensors.get(f"{form}seq_len_{name}") for form in ("", "cu_"))
        self.variable = self.lengths is not None or self.offsets is not None

    def _read(self, vector: Val, index: Val) -> Val:
        return tile.GatherOp.build(self.kernel.input(vector), [index] + [constant(0)] * (len(vector.shape) - 1))

    def stated_start(self, b: Val) -> Val:
        assert self.offsets is not None
        return self._read(self.offsets, b)

    def start_of(self, b: Val) -> Val:
        return clamp(self.stated_start(b), 0, self.storage)

    def _stated_room(self, b: Val) -> Val:
        return self.stated_start(self._after(b)) - self.stated_start(b)

    def _after(self, b: Val) -> Val:
        """b + 1. A batch of no sequences still has programs, which zero its tokens, and it has just one offset."""
        assert self.offsets is not None
        return minimum(b + 1, self.kernel.size(graph.shape_of(self.offsets)[0]) - 1)

    def room(self, b: Val) -> Span:
        """The rows of storage that a sequence owns: its own, and the padding or the gap after them."""
        if not self.packed:
            return Span(constant(0), self.storage)
        start = self.start_of(b)
        return Span(start, maximum(self.start_of(self._after(b)), start) - start)

    def used(self, b: Val, room: Span) -> Span:
        """The part of its `room` that a sequence fills. A bad length fills it all, so that each row can get NaN."""
        if self.lengths is None and (self.packed or self.offsets is None):
            return room
        length = self._stated_room(b) if self.lengths is None else self._read(self.lengths, b)
        return Span(room.start, binary("minui", length, room.length.to(length.element)).to("i32"))

    def span(self, b: Val) -> Span:
        return self.used(b, self.room(b))

    def is_valid(self, b: Val) -> Val:
        """Whether `span` is what the lengths or offsets say."""

        def agrees(stated: Val, clamped: Val) -> Val:
            return stated.eq(clamped.to(stated.element))

        span, valid = self.used(b, room := self.room(b)), constant(True, "i1")
        if self.lengths is not None:
            valid &= agrees(self._read(self.lengths, b), span.length)
        if self.offsets is not None:
            start = self.stated_start(b)
            valid &= agrees(self._stated_room(b), (room if self.packed else span).length)
            valid &= (start.eq(0) | b.ne(0)) & (agrees(start, room.start) if self.packed else start >= 0)
        return valid

    def row(self, start: Val, index: Val) -> Val:
        """The row of storage that holds a position, or the last one if it lies beyond."""
        return maximum(minimum(start + minimum(index, self.storage - start), self.storage - 1), 0)


def _is_in_memory(tensor: Val) -> bool:
    return not ((source := graph.TensorOp.match(tensor.owner)) and source.by_value)


def seen_keys(flash: FlashOp, kernel: KernelBuilder, b: Val, length: Val) -> tuple[Val, Val]:
    """Start and stop of those among a sequence's `length` keys that are in the window of some query.

    The start is 0 or less than the stop. The first query of a window aligned to the top left sees the first key, and
    the last query of one aligned to the bottom right sees the last key.
    """
    if not flash.window:
        return constant(0), length

    def value(option: int | str) -> Val:
        if isinstance(option, int):
            return constant(option, "i64")
        tensor = flash.tensors[option]
        if not _is_in_memory(tensor):
            return kernel.by_value(graph.TensorOp.defining(tensor))
        return tile.GatherOp.build(kernel.input(tensor), [constant(0)] * len(tensor.shape))

    queries, (left, right, align) = SeqlenInfo(flash, "q", kernel).span(b).length, map(value, flash.window)
    spare = maximum(length - queries, 0)

    def beyond(bound: Val, applies: Val) -> Val:
        return where(applies & (bound >= 0), spare - clamp(bound, 0, spare), 0)

    return beyond(left, align.ne(0) & (queries > 0)), length - beyond(right, align.eq(0))


class PageTable:
    def __init__(self, kernel: KernelBuilder, pool: Val, table: Val) -> None:
        self.table = kernel.input(table)
        self.pool_size, _, self.page_size, _ = tile.TensorOp.defining(kernel.input(pool)).sizes
        self.axis = len(table.shape) // 2  # [B, pages], or cuDNN's [B, 1, pages, 1]
        self.entries = tile.TensorOp.defining(self.table).sizes[self.axis]

    def read(self, b: Val, entry: Val) -> Val:
        place = [b] + [constant(0)] * (len(self.table.shape) - 1)
        place[self.axis] = entry
        return tile.GatherOp.build(self.table, place)


class SideTensors:
    """Loads tiles of q and d_o, or of k and v.

    Rows past a sequence's length may hold NaN, and so may keys that no query's window has. Both are loaded as zeros.
    """

    def __init__(self, flash: FlashOp, kernel: KernelBuilder, seqlen: str = "kv") -> None:
        self.flash, self.kernel, self.seqlen = flash, kernel, SeqlenInfo(flash, seqlen, kernel)
        self.window = flash.window if seqlen == "kv" else ()
        self.cuts_start = bool(self.window) and self.window[0] != -1 and self.window[2] != 0
        self.tensors = {"q": flash.q, "k": flash.k, "v": flash.v} | flash.tensors
        self.query_heads = kernel.size(flash.score_shape[1])

    def group_size(self, name: str) -> Val:
        """The GQA group size: how many query heads each head of k or v serves."""
        heads = graph.shape_of(self.tensors[name])[1]
        return constant(1) if heads == self.flash.score_shape[1] else self.query_heads // self.kernel.size(heads)

    def load(self, name: str, b: Val, h: Val, span: Span, row: Val, column: Val, shape: tuple[int, int]) -> Val:
        """`h` is a query head. The caller converts the tile to its operand type, which a target does as it copies."""
        return as_floats(self._load(name, b, h, span, row, column, shape), self.tensors[name])

    def _load(self, name: str, b: Val, h: Val, span: Span, row: Val, column: Val, shape: tuple[int, int]) -> Val:
        memory, head = self.kernel.input(self.tensors[name]), h // self.group_size(name)
        table = self.flash.tensors.get(f"page_table_{name}")
        if table is None and not (self.seqlen.variable or self.window):
            return tile.LoadOp.build(memory, [b, head, row, column], (2, 3), shape)
        view = self.kernel.once(("view", name), lambda: self._view(memory) if table is None else self._pages(name))
        first, stop = seen_keys(self.flash, self.kernel, b, span.length) if self.window else (constant(0), span.length)
        origin = [span.start if self.seqlen.packed else b, stop, head, row, column, *[first] * self.cuts_start]
        return tile.LoadOp.build(view, origin, (3, 4), shape)

    def _build_view(self, memory: Val, locate: Callable[..., list[Val]], **attributes: Any) -> Val:
        first = 5 if self.cuts_start else None
        return tile.ViewOp.build(memory, 5 + self.cuts_start, lambda *at: locate(*at[:5]), first=first, **attributes)

    def _view(self, memory: Val) -> Val:
        seqlen = self.seqlen

        def locate(place: Val, stop: Val, head: Val, row: Val, column: Val) -> list[Val]:
            where = [seqlen.row(place, row), head] if seqlen.packed else [place, head, seqlen.row(constant(0), row)]
            return [stop - row, *where, column]

        flash, row_range = self.flash, tuple[Val, ...]()
        if not flash.has_lengths and not any(
            _is_in_memory(flash.tensors[x]) for x in self.window if isinstance(x, str)
        ):
            row_range = seen_keys(flash, self.kernel, constant(0), seqlen.storage)
        return self._build_view(memory, locate, row_range=row_range, axes=(0, 2) if seqlen.packed else (2, 3))

    def _pages(self, name: str) -> Val:
        table = PageTable(self.kernel, self.tensors[name], self.tensors[f"page_table_{name}"])

        def locate(b: Val, stop: Val, head: Val, row: Val, column: Val) -> list[Val]:
            page = table.read(b, minimum(row // table.page_size, table.entries - 1))
            return [stop - row, clamp(page, 0, table.pool_size - 1), head, row % table.page_size, column]

        size = int(table.page_size.constant or 1)
        return self._build_view(self.kernel.input(self.tensors[name]), locate, axes=(2, 3), contig_rows=size & -size)
