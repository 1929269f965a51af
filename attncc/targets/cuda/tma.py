"""TMA, Hopper's copy engine, and the tensor maps (descriptors) that describe a pipeline's tensor to it.

IREE cannot pass a map by value, and a call may not upload anything, so each block builds its own maps.

A `tile.view` (a varlen sequence, or paged KV) can end at any row, but TMA zero-fills only past the end of an axis. So a
view's map has a row axis just one box long, and a box with n valid rows starts n before its end. Two more axes add an
arbitrary byte offset, modulo 2^64, to address the box. Moving the map's base to before the tensor faults on an H100.

A box whose first n rows must not be read starts at row -n. If the view also ends within that box, the row axis must be
as short as the view, so the producer resizes the map for such a short sequence. A view that is only a row range of its
tensor needs none of this: its map has just those rows.
"""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects.core.control import when
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.dialects.tile import NO_AXIS
from attncc.passes.gpu.codegen.memory import Pipeline, RawMemory, SharedTile

from . import ptx
from .ampere import address_of, base_of

MAP_BYTES = 128  # the size of a map, and its alignment
MAX_RANK = 5
_UNSIGNED_TYPES = {1: 0, 2: 1, 4: 2}  # by element size: TMA only moves bits
_EVICT_FIRST = 0x12F0 << 48  # the cache policy that CUTLASS passes for data that is read once
_SWIZZLES = {32: 1, 64: 2, 128: 3}
_OFFSET_SHIFTS, _OFFSET_SIZE = (4, 34), 1 << 30  # of the two offset axes: log2 of their strides, and their size


def _is_offset(pipeline: Pipeline) -> bool:
    """Whether boxes are addressed through the two offset axes."""
    return pipeline.boxes.view is not None and not pipeline.boxes.view.row_range


def is_resized(pipeline: Pipeline) -> bool:
    return _is_offset(pipeline) and pipeline.boxes.skips


def _axes(pipeline: Pipeline) -> list[int]:
    """The tensor's axes in the map's order: the box's columns, its rows, then the others."""
    boxes = pipeline.boxes
    others = [axis for axis, size in enumerate(boxes.tensor.sizes) if axis not in boxes.axes and size.constant != 1]
    return [*(axis for axis in boxes.axes[::-1] if axis != NO_AXIS), *([] if _is_offset(pipeline) else others[::-1])]


def can_fill(pipeline: Pipeline) -> bool:
    """Whether TMA can do the copy. Each page is a separate box, which must start at a multiple of 8 rows (swizzle)."""
    aligned = pipeline.boxes.contig_rows % 8 == 0 or pipeline.shape[0] == 1
    return pipeline.copies_whole_chunks and len(_axes(pipeline)) <= MAX_RANK and aligned


def build_map(pipeline: Pipeline, scratch: Val, lane: Val) -> None:
    """One whole warp builds the tensor map at `scratch`, in shared memory."""
    boxes, tensor, axes, size = pipeline.boxes, pipeline.boxes.tensor, _axes(pipeline), itemsize(pipeline.element)
    sizes, strides = [maximum(tensor.sizes[axis], 1) for axis in axes], [tensor.strides[axis] for axis in axes]
    address = base_of(tensor.memory) + tensor.offset
    if boxes.view and boxes.view.row_range:
        first, stop = boxes.view.row_range
        sizes[1], address = maximum(stop - first, 1), address + first.to("i64") * strides[1]
    elif boxes.view:
        sizes[1:] = map(constant, (boxes.contig_rows, _OFFSET_SIZE, _OFFSET_SIZE))
        strides += [constant(1 << shift, "i64") for shift in _OFFSET_SHIFTS]

    def replace(field: str, value: Val | int, ordinal: int | None = None) -> None:
        bits = 64 if isinstance(value, Val) and value.element == "i64" else 32
        operands = (
            "[$0], " + ("" if ordinal is None else f"{ordinal}, ") + ("$1" if isinstance(value, Val) else str(value))
        )
        inputs = [scratch, value] if isinstance(value, Val) else [scratch]
        ptx.asm(f"tensormap.replace.tile.{field}.shared::cta.b1024.b{bits} {operands};", *inputs)

    RawMemory(scratch).store(lane * 4, [constant(0)])
    ptx.asm("bar.warp.sync -1;")
    with when(lane.eq(0)):
        replace("global_address", address)
        replace("rank", len(sizes) - 1)
        replace("elemtype", _UNSIGNED_TYPES[size])
        replace("swizzle_mode", _SWIZZLES[pipeline.layout.row_bytes] if pipeline.layout.swizzled else 0)
        box = [pipeline.layout.row_bytes // size, boxes.contig_rows] + [1] * (len(sizes) - 2)
        for ordinal, stride in enumerate(strides):
            replace("global_dim", sizes[ordinal], ordinal)
            replace("box_dim", box[ordinal], ordinal)
            replace("element_stride", 1, ordinal)
            if ordinal:
                replace("global_stride", stride, ordinal - 1)
    ptx.asm("bar.warp.sync -1;")


def publish_map(scratch: Val, address: Val) -> None:
    """The warp that built the map copies it to global memory."""
    publish = "tensormap.cp_fenceproxy.global.shared::cta.tensormap::generic.release.gpu.sync.aligned"
    ptx.asm(f"{publish} [$0], [$1], {MAP_BYTES};", address, scratch)


def acquire_map(address: Val) -> None:
    ptx.asm(f"fence.proxy.tensormap::generic.acquire.gpu [$0], {MAP_BYTES};", address)


def rows_of_map(pipeline: Pipeline, origin: Sequence[Val]) -> Val:
    """The size that the map's row axis must have for this tile. It is the same for all tiles of a sequence."""
    boxes = pipeline.boxes
    if not is_resized(pipeline) or (skipped := boxes.skipped(origin)) is None:
        return constant(boxes.contig_rows)
    rows = boxes.locate(origin)[0][0] - skipped
    return where(skipped + origin[boxes.row_axis] > 0, minimum(rows, boxes.contig_rows), boxes.contig_rows)


def resize_map(address: Val, rows: Val) -> None:
    """With no copy in flight. Its users must then acquire the map again (PTX ISA, example of fence.proxy.tensormap)."""
    ptx.asm("tensormap.replace.tile.global_dim.global.b1024.b32 [$0], 1, $1;", address, rows)
    ptx.asm("fence.proxy.tensormap::generic.release.gpu;")


def coordinates_of(pipeline: Pipeline, origin: Sequence[Val], first: Val, map_rows: Val) -> list[Val]:
    """The TMA coordinates of the tile's box that starts at its row `first`: a page, or else the whole tile."""
    boxes, skipped = pipeline.boxes, pipeline.boxes.skipped(origin)
    (rows_left, _), indices = boxes.locate(origin, first)
    found = [indices[axis] for axis in _axes(pipeline)]
    if boxes.view and boxes.view.row_range:
        found[1] = origin[boxes.row_axis] + first - boxes.view.row_range[0]
    elif boxes.view:
        start_row = map_rows - maximum(minimum(rows_left, boxes.contig_rows), 0)
        start_row = start_row if skipped is None else where(skipped > first, first - skipped, start_row)
        start = {boxes.axes[0]: indices[boxes.axes[0]] - start_row, boxes.axes[1]: constant(0)}
        offset = boxes.tensor.at([start.get(axis, x) for axis, x in enumerate(indices)]) - boxes.tensor.offset
        found[1:] = start_row, *((offset >> shift).to("i32") & _OFFSET_SIZE - 1 for shift in _OFFSET_SHIFTS)
    return found


def expect_tile(pipeline: Pipeline, barrier: Val, elected: Val) -> None:
    """The mbarrier's phase then completes when all of a tile's bytes have arrived."""
    size = pipeline.shape[0] * pipeline.shape[1] * itemsize(pipeline.element)
    with when(elected):
        ptx.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", barrier)


def columns_of(pipeline: Pipeline) -> range:
    """Where a box's pieces start. The swizzle limits their width."""
    return range(0, pipeline.shape[1], pipeline.layout.row_bytes // itemsize(pipeline.element))


def start_copy(
    to: SharedTile, corner: tuple[Val, Val], tensor_map: Val, box: Sequence[Val], barrier: Val, read_once: bool
) -> None:
    """One thread copies a piece of the box with those coordinates, to that row and column of the tile."""
    (row, column), pipeline = corner, to.pipeline
    place = (column // columns_of(pipeline).step * pipeline.shape[0] + row) * pipeline.layout.pitch
    copy = f"cp.async.bulk.tensor.{len(box)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    hint, policy = (".L2::cache_hint", f", {_EVICT_FIRST:#x}") if read_once else ("", "")
    operands = address_of(to) + place, tensor_map, barrier, box[0] + column, *box[1:]
    ptx.asm(f"{copy}{hint} [$0], [$1, {ptx.vector(3, len(box))}], [$2]{policy};", *operands)
