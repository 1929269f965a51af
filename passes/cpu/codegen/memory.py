"""Loads and stores of scalars and vectors, in the caller's tensors and in scratch. Positions have type `index`.

A box is the rectangle of a tensor that a tile covers. `CpuBox` and `Scratch` have the same `load` and `store`: a vector
runs along `vector_side`, a load without `length` gives a scalar, and `extents` counts the rows and columns that exist.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Self

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.types import BITS, FLOAT_BITS, itemsize, parse_type, vector_type
from attncc.dialects.core.values import Like, Val, as_val, broadcast, constant, emit, maximum, minimum, pack, unpack
from attncc.dialects.launch import join_atomically
from attncc.dialects.tile import NO_AXIS

from .isa import CACHE_LINE

ROWS, COLUMNS = 0, 1


def stored_as(element: str) -> str:
    """Narrow floats are moved as integers: LLVM would otherwise convert them, by library calls, on each load."""
    return f"i{8 * itemsize(element)}" if BITS[element] < 32 else element


def to_stored(x: Val) -> Val:
    return x.bitcast(stored_as(x.element)) if x.is_float else x.to(stored_as(x.element))


def from_stored(x: Val, element: str) -> Val:
    return x.bitcast(element) if element in FLOAT_BITS else x.to(element)


def splat(x: Val, length: int) -> Val:
    """Broadcasts a scalar to a vector. A vector is returned unchanged."""
    return broadcast(x, x.info._replace(kind="vector", shape=(length,)))


def shuffle(first: Val, second: Val, lanes: Sequence[int]) -> Val:
    """Lanes are numbered through both vectors."""
    type = vector_type(len(lanes), first.element)
    return emit("vector.shuffle", [first, second], [type], mask=ir.DenseI64ArrayAttr.get(list(lanes)))[0]


def iota_from(first: Val, length: int) -> Val:
    """The vector of `first`, `first` + 1, and so on."""
    type = vector_type(length, first.element)
    steps = ir.DenseElementsAttr.get(np.arange(length, dtype=f"int{BITS[first.element]}"), type=type)
    return emit("arith.constant", [], [type], value=steps)[0] + first


def fold_lanes(vectors: Sequence[Val], group: int, combine: Callable[[Val, Val], Val]) -> Val:
    """Combines the two halves of each `group` of lanes, in one vector or in two concatenated."""
    low = [lane for lane in range(len(vectors) * vectors[0].shape[0]) if lane % group < group // 2]
    high = [lane + group // 2 for lane in low]
    return combine(shuffle(vectors[0], vectors[-1], low), shuffle(vectors[0], vectors[-1], high))


def extract_lane(vector: Val, lane: Val) -> Val:
    position = ir.DenseI64ArrayAttr.get([ir.ShapedType.get_dynamic_size()])
    return emit("vector.extract", [vector, lane], [parse_type(vector.element)], static_position=position)[0]


def _reinterpret(x: Val, type: ir.Type) -> Val:
    """Not `vector.bitcast`: IREE rewrites one that meets an integer conversion into shuffles, and gets them wrong."""
    return emit("llvm.bitcast", [x], [type])[0]


def _address_of(memory: Val) -> Val:
    return emit("memref.extract_aligned_pointer_as_index", [memory], [parse_type("index")])[0]


def _pointer(address: Val) -> Val:
    return emit("llvm.inttoptr", [address.to("i64")], [parse_type("!llvm.ptr")])[0]


@dataclass(frozen=True)
class CpuTensor:
    """A caller's tensor. It is addressed by bytes, so that no stride or address need be a multiple of anything."""

    bytes: Val
    element: str
    offset: Val
    sizes: Sequence[Val]  # i32
    strides: Sequence[Val]  # i64

    def address(self, indices: Sequence[Val]) -> Val:
        """The byte offset of an element: an i64, or a vector of them."""
        steps = [index.to("i64") * stride for index, stride in zip(indices, self.strides, strict=True)]
        return sum(sorted(steps, key=lambda step: step.shape), self.offset)

    def load(self, address: Val, length: int | None = None) -> Val:
        """Returns elements of the type that `stored_as` gives."""
        raw_type = vector_type((length or 1) * itemsize(self.element), "i8")
        (raw,) = emit("vector.load", [self.bytes, address.to("index")], [raw_type])
        stored = stored_as(self.element)
        return _reinterpret(raw, vector_type(length, stored) if length else parse_type(stored))

    def gather(self, indices: Sequence[Val]) -> Val:
        address = self.address(indices)
        return pack([self.load(lane) for lane in unpack(address)]) if address.shape else self.load(address)

    def store(self, value: Val, address: Val) -> None:
        raw = _reinterpret(to_stored(value), vector_type(math.prod(value.shape) * itemsize(self.element), "i8"))
        emit("vector.store", [raw, self.bytes, address.to("index")])

    def prefetch(self, address: Val) -> None:
        """Prefetches into L2. Any address is safe, since a prefetch cannot fault."""
        level = ir.IntegerAttr.get(parse_type("i32"), 2)
        emit("memref.prefetch", [self.bytes, address], isWrite=False, isDataCache=True, localityHint=level)

    def update_atomically(self, kind: str, term: Val, address: Val) -> None:
        """The atomic add or max of `tile.scatter`. The element must be aligned."""
        join_atomically(kind, _pointer(_address_of(self.bytes).to("i64") + address), term)


@dataclass(frozen=True)
class CpuView:
    """A `tile.view`. `locate` maps a view's indices to the number of remaining rows and the tensor's indices."""

    tensor: CpuTensor
    axes: Sequence[int]
    contig_rows: int | None
    locate: Callable[[Sequence[Val]], Sequence[Val]]
    first: int | None = None


def is_scattered(contig_rows: int | None, rows: int) -> bool:
    """Whether a box of a view can span pages of `contig_rows` rows, so that its rows have no single stride."""
    return contig_rows is not None and contig_rows % rows != 0


class CpuBox:
    """The part of a tile's box that lies inside its tensor. A loop may move the box along the axes in `moving`."""

    contig_rows: int | None = None  # if set, the row stride holds only within pages of this many rows

    def __init__(
        self, tensor: CpuTensor, origin: Sequence[Val], axes: Sequence[int], shape: Sequence[int], moving: Sequence[int]
    ) -> None:
        self.next_box = [size * (axis in moving) for axis, size in zip(axes, shape, strict=True)]
        self.tensor, self.shape, self.start = tensor, shape, tensor.address(origin).to("index")
        self.strides = [constant(0, "index") if axis == NO_AXIS else tensor.strides[axis].to("index") for axis in axes]
        rows, columns = (
            constant(1) if size == 1 else minimum(tensor.sizes[axis] - origin[axis], size)
            for axis, size in zip(axes, shape, strict=True)
        )
        self.extents = rows.to("index"), columns.to("index")
        self.skipped = constant(0, "index")  # leading rows that read as zeros
        self.vector_side = ROWS if axes[ROWS] > axes[COLUMNS] else COLUMNS
        self.is_dense = self.strides[self.vector_side].eq(itemsize(tensor.element))  # vectors need this

    def row_start(self, row: Like) -> Val:
        """The address of a row, which may lie past the box."""
        return self.start + self.strides[ROWS] * row

    def _address(self, row: Like, column: Like) -> Val:
        return self.start + self.strides[ROWS] * row + self.strides[COLUMNS] * column

    def load(self, row: Like, column: Like, length: int | None = None) -> Val:
        return from_stored(self.tensor.load(self._address(row, column), length), self.tensor.element)

    def store(self, value: Val, row: Like, column: Like) -> None:
        self.tensor.store(value, self._address(row, column))

    def shifted(self, row: Like, column: Like) -> Self:
        """The box with its origin at that element, so that nearby addresses share their multiplications."""
        moved = copy(self)
        moved.start = self._address(row, column)
        return moved

    def prefetch(self, row: Like, column: Like) -> None:
        self.tensor.prefetch(self._address(row, column))

    def prefetch_next(self, row: Like, column: Like) -> None:
        """Prefetches this element of the next loop iteration's box."""
        if any(self.next_box):
            self.prefetch(row + self.next_box[ROWS], column + self.next_box[COLUMNS])


class CpuViewBox(CpuBox):
    """A box of a view, whose rows run along the view's axis `row_axis`. It starts at a multiple of its height."""

    def __init__(self, view: CpuView, origin: Sequence[Val], row_axis: int, shape: Sequence[int], moves: bool) -> None:
        self.view, self.origin, self.row_axis, self.contig_rows = view, origin, row_axis, view.contig_rows
        rows_left, *indices = view.locate(origin)
        super().__init__(view.tensor, indices, view.axes, shape, view.axes[:1] if moves else ())
        self.extents = maximum(minimum(rows_left, shape[ROWS]), 0).to("index"), self.extents[COLUMNS]
        if view.first is not None:
            self.skipped = minimum(maximum(origin[view.first] - origin[row_axis], 0).to("index"), self.extents[ROWS])
        self.scattered = is_scattered(view.contig_rows, shape[ROWS])
        if self.scattered and self.vector_side == ROWS:
            self.is_dense = constant(False, "i1")
        # The bytes from an element to the same one of the next box, if all elements agree.
        self.to_next = self.row_start(shape[ROWS]) - self.start if moves and not self.scattered else None

    def row_start(self, row: Like) -> Val:
        if self.contig_rows is None:
            return super().row_start(row)
        step = as_val(row, "index").to("i32")
        _, *indices = self.view.locate([x + step if axis == self.row_axis else x for axis, x in enumerate(self.origin)])
        return self.tensor.address(indices).to("index")

    def _address(self, row: Like, column: Like) -> Val:
        return self.row_start(row) + self.strides[COLUMNS] * column if self.scattered else super()._address(row, column)

    def prefetch_next(self, row: Like, column: Like) -> None:
        if self.to_next is None:
            super().prefetch_next(row, column)
        else:
            self.tensor.prefetch(self._address(row, column) + self.to_next)


def alignment_padding(size: int) -> int:
    """Extra bytes for aligning a buffer to a cache line. Tiny buffers get none: a long mod has thousands."""
    return CACHE_LINE if size > CACHE_LINE else 0


class Scratch:
    """A tile as [panel][column][row in the panel], so that a matmul reads a panel of its lhs sequentially.

    A row-major buffer has panels of one row.
    """

    def __init__(self, shape: Sequence[int], element: str, panel: int, *, row_major: bool) -> None:
        self.shape, self.element, self.panel = shape, element, 1 if row_major else panel
        self.row_major, self.vector_side = row_major, COLUMNS if row_major else ROWS
        self.extents = constant(shape[ROWS], "index"), constant(shape[COLUMNS], "index")
        size = itemsize(element)
        slack = alignment_padding(math.prod(shape) * size)
        length = math.prod(shape) + slack // size
        type = parse_type(f"memref<{length}x{stored_as(element)}, #iree_codegen.workgroup_local>")
        no_operands = ir.DenseI32ArrayAttr.get([0, 0])
        (self.memory,) = emit("memref.alloc", [], [type], alignment=CACHE_LINE, operandSegmentSizes=no_operands)
        # Align by hand: IREE's local-sync driver aligns to less, and vectors across cache lines cost a fifth more.
        self.start = (-_address_of(self.memory) & CACHE_LINE - 1) // size if slack else constant(0, "index")

    def _position(self, row: Like, column: Like) -> Val:
        row = as_val(row, "index")
        within = row % self.panel
        return self.start + (row - within) * self.shape[COLUMNS] + within + as_val(column, "index") * self.panel

    def pointer(self, row: Like, column: Like) -> Val:
        return _pointer(_address_of(self.memory) + self._position(row, column) * itemsize(self.element))

    def shifted(self, row: Like, column: Like) -> Self:
        """The buffer with its origin at that element, which must be in a panel's first row."""
        moved = copy(self)
        moved.start = self._position(row, column)
        return moved

    def load(self, row: Like, column: Like, length: int | None = None) -> Val:
        stored = stored_as(self.element)
        name, type = ("vector.load", vector_type(length, stored)) if length else ("memref.load", parse_type(stored))
        return from_stored(emit(name, [self.memory, self._position(row, column)], [type])[0], self.element)

    def store(self, value: Val, row: Like, column: Like) -> None:
        name = "vector.store" if value.shape else "memref.store"
        emit(name, [to_stored(value), self.memory, self._position(row, column)])
