"""Reads the rows of a matmul's rhs (K or V) as vectors, for a row-major program.

A reader's rows from `first` up to `count` exist, and the others stand for zeros.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from iree.compiler import ir

from attncc.dialects.core.control import arguments, repeat, yielded
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant
from attncc.dialects.cpu.scratch import ScratchReadOp
from attncc.dialects.tile import LoadOp, ViewOp, storage_behind

from .isa import CACHE_LINE
from .lifetimes import before_conversions, convert
from .memory import COLUMNS, ROWS, CpuBox, Scratch, from_stored, iota_from
from .strips import LoweredProgram

STREAMS = 8  # the next box is prefetched as interleaved streams, which gives a core more bandwidth than one
MAX_ROWS_IN_PLACE = 128
TABLE_SHAPE = (1, 2 * MAX_ROWS_IN_PLACE)  # of i64: the addresses of a box's rows, and of the next box's
TABLE_BYTES = 8 * math.prod(TABLE_SHAPE)

RhsRows: TypeAlias = "_ScratchRows | _TensorRows"


def has_dense_rows(load: LoadOp) -> bool:
    """Whether each row of the box is provably contiguous and, if it exists, ends inside the tensor."""
    storage, (rows, columns) = storage_behind(load.tensor), load.result.shape
    axis, first = load.axes[COLUMNS], load.origin[load.axes[COLUMNS]].constant
    assert storage is not None
    if view := ViewOp.match(load.tensor.owner):
        if yielded(view.locate)[1 + view.axes[COLUMNS]] != arguments(view.locate)[axis]:
            return False
        axis = view.axes[COLUMNS]
    size, is_dense = storage.sizes[axis].constant, bool(storage.alignment) and axis == len(storage.sizes) - 1
    return is_dense and rows <= MAX_ROWS_IN_PLACE and first is not None and size is not None and first + columns <= size


def rhs_rows(program: LoweredProgram, tile: Val, multiple: int) -> RhsRows:
    """Rows past `count` may be loaded, up to the next multiple of `multiple`. Their values are arbitrary."""
    if ScratchReadOp.match(tile.owner):
        return _ScratchRows(program.scratch_of(tile))
    source, conversions = before_conversions(tile)
    load = LoadOp.defining(source)
    assert program.row_table is not None
    return _TensorRows(program.box(load, load.tensor, load.origin, source), conversions, program.row_table, multiple)


class _ScratchRows:
    def __init__(self, scratch: Scratch) -> None:
        self.scratch, self.first, self.count = scratch, constant(0, "index"), scratch.extents[ROWS]

    def load(self, row: Val, column: Val, length: int) -> Val:
        return self.scratch.load(row, column, length)

    def prefetch(self, row: Val, column: Val, length: int) -> None:
        """Does nothing: the copy into scratch prefetches."""


class _TensorRows:
    """Reads rows in place through a table of their addresses, so paged and contiguous tensors share one loop."""

    def __init__(self, box: CpuBox, conversions: Sequence[ir.Operation], table: Scratch, multiple: int) -> None:
        self.box, self.conversions, self.table, self.count = box, conversions, table, box.extents[ROWS]
        self.first, self.itemsize, rows = box.skipped, itemsize(box.tensor.element), box.shape[ROWS]
        run = math.gcd(box.contig_rows or rows, rows, 16)
        steps = iota_from(constant(0, "i64"), run) * box.strides[ROWS].to("i64")

        def locate(row: Val) -> None:
            table.store(steps + box.row_start(row).to("i64"), 0, row)

        repeat(0, constant(2 * rows if box.next_box[ROWS] else rows, "index"), run, locate, unroll=False)
        if (self.count % multiple).constant != 0:
            stop = (self.count + (multiple - 1)) // multiple * multiple
            repeat(self.count, stop, 1, lambda row: table.store(table.load(0, 0), 0, row), unroll=False)

    def _address(self, row: Val, column: Val) -> Val:
        return self.table.load(0, row).to("index") + column * self.itemsize

    def load(self, row: Val, column: Val, length: int) -> Val:
        tensor = self.box.tensor
        return convert(from_stored(tensor.load(self._address(row, column), length), tensor.element), self.conversions)

    def prefetch(self, row: Val, column: Val, length: int) -> None:
        """Prefetches these columns of the next iteration's box. `row` counts its rows in stream order."""
        if self.box.next_box[ROWS]:
            rows = self.box.shape[ROWS]
            streams = math.gcd(STREAMS, rows)
            address = self._address(row % streams * (rows // streams) + row // streams + rows, column)
            for offset in range(0, length * self.itemsize, CACHE_LINE):
                self.box.tensor.prefetch(address + offset)
