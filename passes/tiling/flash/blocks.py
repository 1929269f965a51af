"""Cuts the queries (in a dKdV kernel, the keys) into blocks of rows, and addresses tensors by those blocks.

With pack GQA, the `group` query heads of one KV head are interleaved down the rows: row r is query r // group of
head r % group. With packed (varlen) sequences, the lengths are not known at launch, so sequence b is given the blocks
from start(b) // rows + b on. That leaves at most one idle block after each sequence. The tokens after the last
sequence, which must be zeroed, count as one more sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp

from .sequences import SeqlenInfo, SideTensors, Span
from .tensors import KernelBuilder


@dataclass(frozen=True)
class Block:
    """One program's rows."""

    place: tuple[Val, Val]  # its batch and number in the grid
    b: Val
    heads: Val  # the head, or with pack GQA the group of heads
    span: Span
    stored: Val  # the sequence's padded length: how many output rows it owns
    first_row: Val
    first_head: Val
    first: Val  # position in the sequence
    last: Val  # never less than the first
    in_bounds: Val  # whether any row is within the sequence's length

    def real_rows(self, count: int) -> Val:
        return self.first_row + tile.IotaOp.build(0, count) < self.span.length


class Blocks:
    """Blocks are numbered within each of `batches` (1 when sequences are packed) and `head_groups`."""

    def __init__(self, flash: FlashOp, kernel: KernelBuilder, rows: int, pack_gqa: bool, seqlen: str = "q") -> None:
        self.kernel, self.rows, self.pack_gqa, self.seqlen = kernel, rows, pack_gqa, SeqlenInfo(flash, seqlen, kernel)
        self.sequences, heads = map(kernel.size, flash.score_shape[:2])
        self.group = constant(1)
        if pack_gqa:
            by_k, by_v = map(SideTensors(flash, kernel).group_size, "kv")
            fewer = maximum(minimum(by_k, by_v), 1)
            self.group = where((maximum(by_k, by_v) % fewer).eq(0), fewer, 1)
        self.head_groups = heads // self.group
        if self.seqlen.packed:
            blocks = self.seqlen.storage * self.group // rows + self.sequences + 1
            self.batches, self.per_head = constant(1), where(self.seqlen.storage > 0, blocks, 0)
        else:
            self.batches, self.per_head = self.sequences, ceil_div(self.seqlen.storage * self.group, rows)

    @property
    def count(self) -> Val:
        return self.batches * self.head_groups * self.per_head

    def block(self, batch: Val, heads: Val, number: Val) -> Block:
        seqlen, group = self.seqlen, self.group
        if seqlen.packed:
            found = self._sequence_of(number)
            b, start = maximum(minimum(found, self.sequences - 1), 0), seqlen.start_of(found)
            stop = maximum(seqlen.start_of(minimum(found + 1, self.sequences)), start)
            span = seqlen.used(b, Span(start, stop - start))
            stored = where(found < self.sequences, stop, seqlen.storage) - start
            first_row = maximum(number - self.first_block(found), 0) * self.rows
        else:
            b, span, stored, first_row = batch, seqlen.span(batch), seqlen.storage, number * self.rows
        first = first_row // group
        last = minimum((first_row + (self.rows - 1)) // group, span.length - 1)
        in_bounds = first < span.length if seqlen.variable else constant(True, "i1")
        last = maximum(last, first) if seqlen.variable else last
        return Block((batch, number), b, heads, span, stored, first_row, heads * group, first, last, in_bounds)

    def first_block(self, sequence: Val) -> Val:
        return self.seqlen.start_of(sequence) * self.group // self.rows + sequence

    def _sequence_of(self, number: Val) -> Val:
        """The last sequence that starts at or before a block."""
        return last_that_holds(lambda b: self.first_block(b) <= number, self.sequences)

    def positions(self, block: Block) -> tuple[Val, Val]:
        """Each row's head, which is a scalar without pack GQA, and its position."""
        rows = block.first_row + tile.IotaOp.build(0, self.rows)
        return (block.first_head + rows % self.group, rows // self.group) if self.pack_gqa else (block.heads, rows)

    def box(
        self, tensor: Val, block: Block, column: Val | None = None, layer: Val | None = None
    ) -> tuple[Val, list[Val], tuple[int, int]]:
        """Memory, origin and axes of a block's rows: in a tensor shaped like o from `column` on, or else like lse.

        `layer` indexes an extra leading axis, such as the KV split.
        """
        before, after = ([] if x is None else [x] for x in (layer, column))
        if not (self.seqlen.packed or self.pack_gqa):
            origin, row_axis = [*before, block.b, block.heads, block.first_row, *after], len(before) + 2
        else:
            tensor = self.kernel.once(("view", tensor), lambda: self._view(tensor, len(before), len(after)))
            place = block.span.start if self.seqlen.packed else block.b
            origin, row_axis = [*before, place, block.stored, block.heads, block.first_row, *after], len(before) + 3
        return tensor, origin, (row_axis, row_axis + 1 if after else tile.NO_AXIS)

    def _view(self, tensor: Val, layers: int, columns: int) -> Val:
        seqlen, group = self.seqlen, self.group

        def locate(*indices: Val) -> list[Val]:
            place, stored, heads, row = indices[layers : layers + 4]
            head, query = heads * group + row % group, seqlen.row(place if seqlen.packed else constant(0), row // group)
            where = [place, head, query] if not seqlen.packed else [query, head] if columns else [head, query]
            return [stored * group - row, *indices[:layers], *where, *indices[layers + 4 :]]

        row_axis = layers + (2 if not seqlen.packed else 0 if columns else 1)
        axes = (row_axis, len(tensor.shape) - 1 if columns else tile.NO_AXIS)
        return tile.ViewOp.build(
            tensor, layers + 4 + columns, locate, axes=axes, contig_rows=1 if self.pack_gqa else None
        )

    def shape(self, columns: int | None = None) -> list[Val]:
        """The sizes of a tensor shaped like o with that many columns, or else like lse."""
        heads, rows = self.head_groups * self.group, self.seqlen.storage
        sizes = [self.sequences, heads, rows] if not self.seqlen.packed else [rows, heads] if columns else [heads, rows]
        return sizes + ([constant(columns)] if columns else [])


def bit_length(x: Val) -> Val:
    """`int.bit_length` of an i32 that is not negative."""
    length = constant(0)
    for width in (16, 8, 4, 2, 1):
        shift = where(x >= 1 << width, width, 0)
        x, length = x >> shift, length + shift
    return length + x


def last_that_holds(holds: Callable[[Val], Val], greatest: Val) -> Val:
    """The last n in [0, greatest] for which `holds`, by bisection. It counts as true at 0, and must be monotonic."""

    def narrow(_: Val, bounds: list[Val]) -> list[Val]:
        low, high = bounds
        middle = (low + high + 1) >> 1
        held = holds(middle)
        return [where(held, middle, low), where(held, high, maximum(middle - 1, low))]

    return loop(0, bit_length(greatest), 1, [constant(0), greatest], narrow)[0]
