"""Cuts the queries (in a dKdV kernel, the keys) into blocks of rows, and addresses tensors by those blocks.

With pack GQA, the `group` query heads of one KV head are interleaved down the rows: row r is query r // group of
head r % group. With packed (varlen) sequences, the lengths are not known at launch, so sequence b is given the blocks
from start(b) // rows + b on. That leaves at most one idle block after each sequence. The tokens after the last
sequence, which must be zeroed, count as one more sequence.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from attncc.core.variant import MAX_DIM
from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Tiling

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

    def __init__(self, flash: FlashOp, kernel: KernelBuilder, tiling: Tiling) -> None:
        self.kernel, self.tiling, self.rows, self.pack_gqa = kernel, tiling, tiling.block_m, tiling.pack_gqa
        self.flash, self.seqlen = flash, SeqlenInfo(flash, "kv" if tiling.dkdv else "q", kernel)
        self.sequences, heads = map(kernel.size, flash.score_shape[:2])
        self.group = self._gqa_group() if tiling.pack_gqa else constant(1)
        self.head_groups = heads // self.group
        if self.seqlen.packed:
            blocks = self.seqlen.storage * self.group // self.rows + self.sequences + 1
            self.batches, self.per_head = constant(1), where(self.seqlen.storage > 0, blocks, 0)
        else:
            self.batches, self.per_head = self.sequences, ceil_div(self.seqlen.storage * self.group, self.rows)

    @property
    def count(self) -> Val:
        return self.batches * self.head_groups * self.per_head

    def _gqa_group(self) -> Val:
        """How many query heads share both a head of k and one of v."""
        by_k, by_v = map(SideTensors(self.flash, self.kernel).group_size, "kv")
        fewer = maximum(minimum(by_k, by_v), 1)
        return where((maximum(by_k, by_v) % fewer).eq(0), fewer, 1)

    def takes(self, span: Span) -> Val:
        """Whether a sequence is this tiling's, where two share a batch."""
        least, most = self.tiling.least_rows, self.tiling.most_rows
        if (least, most) == (0, MAX_DIM):
            return constant(True, "i1")
        limit = least - 1 if least else most
        few = minimum(span.length, limit + 1) * self.kernel.once("GQA group", self._gqa_group) <= limit
        return ~few if least else few

    def sequence(self, number: Val) -> tuple[Val, Span, Val]:
        """Its `b`, its rows, and how many it stores. If packed, the number after the last is the trailing padding."""
        seqlen = self.seqlen
        if not seqlen.packed:
            return number, seqlen.span(number), seqlen.storage
        b, start = maximum(minimum(number, self.sequences - 1), 0), seqlen.start_of(number)
        stop = maximum(seqlen.start_of(minimum(number + 1, self.sequences)), start)
        stored = where(number < self.sequences, stop, seqlen.storage) - start
        return b, seqlen.used(b, Span(start, stop - start)), stored

    def block(self, batch: Val, heads: Val, number: Val) -> Block:
        """By its place in the grid."""
        if not self.seqlen.packed:
            return self.block_of(batch, heads, number)
        sequence = self._sequence_of(number)
        block = self.block_of(sequence, heads, maximum(number - self.first_block(sequence), 0))
        return replace(block, place=(batch, number))

    def block_of(self, sequence: Val, heads: Val, number: Val) -> Block:
        """By its place in its sequence."""
        seqlen, group, first_row = self.seqlen, self.group, number * self.rows
        b, span, stored = self.sequence(sequence)
        first = first_row // group
        last = minimum((first_row + (self.rows - 1)) // group, span.length - 1)
        in_bounds = (first < span.length) & self.takes(span) if seqlen.variable else constant(True, "i1")
        last = maximum(last, first) if seqlen.variable else last
        place = (constant(0), self.first_block(sequence) + number) if seqlen.packed else (sequence, number)
        return Block(place, b, heads, span, stored, first_row, heads * group, first, last, in_bounds)

    def first_block(self, sequence: Val) -> Val:
        return self.seqlen.start_of(sequence) * self.group // self.rows + sequence

    def _sequence_of(self, number: Val) -> Val:
        """The last sequence that starts at or before a block."""
        return last_that_holds(lambda b: self.first_block(b) <= number, self.sequences)

    def positions(self, block: Block) -> tuple[Val, Val]:
        """Each row's head, which is a scalar without pack GQA, and its position."""
        rows = block.first_row + tile.IotaOp.build(0, self.rows)
        return (block.first_head + rows % self.group, rows // self.group) if self.pack_gqa else (block.heads, rows)

    def box(self, tensor: Val, block: Block, column: Val | None = None) -> tuple[Val, list[Val], tuple[int, int]]:
        """Memory, origin and axes of a block's rows: in a tensor shaped like o from `column` on, or else like lse."""
        after = [] if column is None else [column]
        if not (self.seqlen.packed or self.pack_gqa):
            origin, row_axis = [block.b, block.heads, block.first_row, *after], 2
        else:
            tensor = self.kernel.once(("view", tensor), lambda: self._view(tensor, len(after)))
            place = block.span.start if self.seqlen.packed else block.b
            origin, row_axis = [place, block.stored, block.heads, block.first_row, *after], 3
        return tensor, origin, (row_axis, row_axis + 1 if after else tile.NO_AXIS)

    def _view(self, tensor: Val, columns: int) -> Val:
        seqlen, group = self.seqlen, self.group

        def locate(place: Val, stored: Val, heads: Val, row: Val, *column: Val) -> list[Val]:
            head, query = heads * group + row % group, seqlen.row(place if seqlen.packed else constant(0), row // group)
            where = [place, head, query] if not seqlen.packed else [query, head] if columns else [head, query]
            return [stored * group - row, *where, *column]

        row_axis = 2 if not seqlen.packed else 0 if columns else 1
        axes = (row_axis, len(tensor.shape) - 1 if columns else tile.NO_AXIS)
        return tile.ViewOp.build(tensor, 4 + columns, locate, axes=axes, contig_rows=1 if self.pack_gqa else None)

    def shape(self, columns: int | None = None) -> list[Val]:
        """The sizes of a tensor shaped like o with that many columns, or else like lse."""
        heads, rows = self.head_groups * self.group, self.seqlen.storage
        sizes = [self.sequences, heads, rows] if not self.seqlen.packed else [rows, heads] if columns else [heads, rows]
        return sizes + ([constant(columns)] if columns else [])


def bit_length(x: Val) -> Val:
    """`int.bit_length` of an i32, taken as unsigned."""
    length = constant(0)
    for width in (16, 8, 4, 2, 1):
        shift = where((x >> width).ne(0), width, 0)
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
