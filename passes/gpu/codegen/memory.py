"""Global and shared memory as one thread addresses them."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Protocol

from attncc.dialects.core.types import itemsize, parse_type, vector_type
from attncc.dialects.core.values import Val, constant, emit, maximum, pack, unpack
from attncc.dialects.gpu.layouts import SharedLayout
from attncc.dialects.launch import join_atomically
from attncc.dialects.tile import NO_AXIS


class Memory(Protocol):
    """Byte-addressed memory. Each offset is a multiple of the size of the whole access."""

    def load(self, at: Val, element: str, count: int = 1) -> list[Val]: ...

    def store(self, at: Val, values: Sequence[Val]) -> None: ...


class GlobalMemory(Memory, Protocol):
    def atomic(self, kind: str, at: Val, term: Val) -> None:
        """The atomic "sum" or "max" of `tile.scatter`, on an integer."""


@dataclass(frozen=True)
class RawMemory:
    """Memory reached by pointers: 64-bit in LLVM's global address space, and 32-bit in its shared one."""

    base: Val

    @staticmethod
    def of(memref: Val, width: str) -> RawMemory:
        (address,) = emit("memref.extract_aligned_pointer_as_index", [memref], [parse_type("index")])
        return RawMemory(emit("arith.index_castui", [address], [parse_type(width)])[0])

    def pointer(self, at: Val) -> Val:
        space = 1 if self.base.element == "i64" else 3
        return emit("llvm.inttoptr", [self.base + at], [parse_type(f"!llvm.ptr<{space}>")])[0]

    def load(self, at: Val, element: str, count: int = 1) -> list[Val]:
        type = parse_type(element) if count == 1 else vector_type(count, element)
        (loaded,) = emit("llvm.load", [self.pointer(at)], [type], alignment=count * itemsize(element))
        return [loaded] if count == 1 else unpack(loaded)

    def store(self, at: Val, values: Sequence[Val]) -> None:
        whole = values[0] if len(values) == 1 else pack(values)
        emit("llvm.store", [whole, self.pointer(at)], alignment=len(values) * itemsize(values[0].element))

    def atomic(self, kind: str, at: Val, term: Val) -> None:
        join_atomically(kind, self.pointer(at), term)


@dataclass(frozen=True)
class GlobalTensor:
    """A `tile.tensor`. Offsets and strides are i64 bytes."""

    memory: GlobalMemory
    element: str
    offset: Val
    sizes: Sequence[Val]
    strides: Sequence[Val]
    aligned: bool
    fragment_order: bool = False

    def at(self, indices: Sequence[Val]) -> Val:
        offset = self.offset
        for index, stride in zip(indices, self.strides, strict=True):
            offset += index.to("i64") * stride
        return offset


@dataclass(frozen=True)
class GlobalView:
    """A `tile.view`. `locate` emits the rows that are left and the indices in the tensor."""

    tensor: GlobalTensor
    axes: tuple[int, ...]
    contig_rows: int | None
    locate: Callable[[Sequence[Val]], Sequence[Val]]
    first: int | None = None
    row_range: Sequence[Val] = ()


class Boxes:
    """Address arithmetic for boxes of `rows` rows along `axes` of a tensor or view. `self.axes` are the tensor's."""

    def __init__(self, source: GlobalTensor | GlobalView, axes: Sequence[int], rows: int) -> None:
        self.view, self.row_axis = source if isinstance(source, GlobalView) else None, axes[0]
        self.tensor = source.tensor if isinstance(source, GlobalView) else source
        self.axes = self.view.axes if self.view else tuple(axes)
        self.contig_rows = (
            math.gcd(rows, self.view.contig_rows or rows) if self.view else rows
        )  # rows at a constant stride
        self.evenly_strided = self.contig_rows == rows
        self.strides = [constant(0, "i64") if axis == NO_AXIS else self.tensor.strides[axis] for axis in self.axes]
        self.dense = self.tensor.aligned and self.axes[1] == len(self.tensor.sizes) - 1

    def locate(self, origin: Sequence[Val], row: Val | int = 0) -> tuple[list[Val], Sequence[Val]]:
        """The rows and columns left in the tensor from `row` of the box on, and that row's indices in it.

        A view may have no row left. The indices are in range even so.
        """
        indices = [x + row if axis == self.row_axis else x for axis, x in enumerate(origin)]
        if self.view:
            rows_left, *indices = self.view.locate(indices)
        left = [constant(1) if axis == NO_AXIS else self.tensor.sizes[axis] - indices[axis] for axis in self.axes]
        return [rows_left if self.view else left[0], left[1]], indices

    @property
    def skips(self) -> bool:
        return self.view is not None and self.view.first is not None

    def skipped(self, origin: Sequence[Val]) -> Val | None:
        """For a view with `first`: how many leading rows of the box read as zero. It may be negative."""
        if self.view is None or self.view.first is None:
            return None
        return origin[self.view.first] - origin[self.row_axis]

    def rows_at(self, origin: Sequence[Val]) -> Callable[[Val], Val]:
        """Maps a row of the box to its first element's offset. The row must exist, or be at most 0."""
        if not self.evenly_strided:
            return lambda row: self.tensor.at(self.locate(origin, maximum(row, 0))[1])
        first = self.tensor.at(self.locate(origin)[1])
        return lambda row: first + (maximum(row, 0) if self.view else row).to("i64") * self.strides[0]


@dataclass(frozen=True, eq=False)
class Pipeline:
    """A `sched.pipeline`. Its memory starts at its first stage."""

    number: int
    memory: Memory
    boxes: Boxes
    element: str
    shape: tuple[int, ...]
    layout: SharedLayout
    stages: int
    stage_bytes: int

    @property
    def copies_whole_chunks(self) -> bool:
        """Whether a fill copies aligned bytes without conversion, as TMA and cp.async require."""
        return self.boxes.dense and self.element == self.boxes.tensor.element

    def tile(self, count: Val) -> SharedTile:
        """The stage that holds the pipeline's `count`-th tile."""
        return SharedTile(self, count % self.stages * self.stage_bytes)


@dataclass(frozen=True)
class SharedTile:
    pipeline: Pipeline
    stage: Val  # its offset in the pipeline's memory

    def columns(self, first: Val, count: int) -> SharedTile:
        """A view of `count` columns, from the start of one of the layout's boxes."""
        pipeline, rows = self.pipeline, self.pipeline.shape[0]
        skipped = first * (itemsize(pipeline.element) * rows * pipeline.layout.pitch // pipeline.layout.row_bytes)
        return SharedTile(replace(pipeline, shape=(rows, count)), self.stage + skipped)

    def indexer(self, row: Val, column: Val) -> Callable[[int, int], Val]:
        """Maps constant (rows, columns) steps from (row, column) to offsets in the pipeline's memory.

        See `SharedLayout.step` for the steps that a swizzle allows.
        """
        pipeline, size = self.pipeline, itemsize(self.pipeline.element)
        start = self.stage + pipeline.layout.offset(pipeline.shape[0], row, column * size)
        return lambda rows, columns: pipeline.layout.step(pipeline.shape[0], start, rows, columns * size)
