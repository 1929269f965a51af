"""Evaluates tile expressions a vector at a time: a column of a panel or, in a row-major program, part of one row.

A panel is as many rows as fill a few vector registers. A column of it is one long vector, which LLVM splits into
registers; that interleaves their instructions and so hides latency. What does not depend on the row stays a scalar.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from attncc.dialects.core.control import operands, repeat
from attncc.dialects.core.op import error_at
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.dialects.cpu.scratch import ScratchReadOp
from attncc.dialects.tile import NO_AXIS, BoxOp, BroadcastOp, GatherOp, IotaOp, LoadOp, SwapPairsOp
from attncc.passes.support.rewriting import is_elementwise, reapply

from .memory import COLUMNS, ROWS, CpuBox, CpuTensor, CpuView, CpuViewBox, Scratch, from_stored, iota_from, shuffle


@dataclass
class LoweredProgram:
    """Maps the values of a scheduled program to their lowered scalars, tensors and buffers."""

    scalars: dict[Val, Val]
    lanes: int  # of one register
    panel_vectors: int
    tensors: dict[Val, CpuTensor] = field(default_factory=dict)
    views: dict[Val, CpuView] = field(default_factory=dict)
    buffers: dict[Val, Scratch] = field(default_factory=dict)
    # Only in a row-major program:
    live_rows: Val | None = None  # how many rows are ever stored, if that is known
    row_table: Scratch | None = None  # for the addresses of the rows of a matmul's rhs

    def live_rows_of(self, rows: int, at_least: int = 0) -> Val:
        """How many of a tile's rows to compute. A one-row tile is always live, since it may be broadcast."""
        if self.live_rows is None or rows == 1:
            return constant(rows, "index")
        return maximum(minimum(self.live_rows, rows), at_least)

    def copy_lanes(self, scratch: Scratch) -> int:
        if not scratch.row_major:
            return min(self.lanes, scratch.panel)
        fills_registers = scratch.element == "bf16" and scratch.shape[COLUMNS] % (2 * self.lanes) == 0
        return 2 * self.lanes if fills_registers and not self.row_table else self.lanes

    def panel_height(self, rows: int) -> int:
        """The largest power of two that divides `rows` and fits the registers."""
        return min(rows & -rows, self.lanes * self.panel_vectors)

    def box(self, op: BoxOp, tensor: Val, origin: Sequence[Val], tile: Val) -> CpuBox:
        moving = [axis for axis, index in enumerate(origin) if _is_in_loop(index)]
        indices = [self.scalars[x] for x in origin]
        if tensor in self.views:
            return CpuViewBox(self.views[tensor], indices, op.axes[ROWS], tile.shape, op.axes[ROWS] in moving)
        return CpuBox(self.tensors[tensor], indices, op.axes, tile.shape, moving)

    def scratch_of(self, tile: Val) -> Scratch:
        return self.buffers[ScratchReadOp.defining(tile).buffer]


def _is_in_loop(index: Val) -> bool:
    """Whether a loop changes `index`. Loop-invariant ops have been hoisted by now."""
    return index.owner is not None and index.owner.parent.name == "scf.for"


class Strip:
    """A panel of `height` rows from `row` on, with vectors down its columns. If `height` is 0, one row-major row.

    Construct it outside the loop over columns: it hoists the parts of `tiles` that do not depend on the column.
    """

    def __init__(self, program: LoweredProgram, row: Val, height: int, tiles: Iterable[Val]) -> None:
        self.program, self.row, self.height = program, row, height
        self.hoisted: dict[Val, Val] = {}
        first = constant(0, "index")
        for tile in _topological_order(tiles):
            if tile.shape[COLUMNS] == 1:
                self.hoisted[tile] = self._compute_op(tile, first, None, self.hoisted)

    def compute(self, tiles: Sequence[Val], column: Val, width: int | None = None) -> list[Val]:
        """One column of a panel, or `width` columns of a row. A value that is uniform along it stays a scalar."""
        known = dict(self.hoisted)
        for tile in _topological_order(tiles):
            if tile not in known:
                known[tile] = self._compute_op(tile, column, width, known)
        return [known[tile] for tile in tiles]

    def _positions(self, side: int, column: Val, width: int | None) -> Val:
        first, length = (self.row, self.height) if side == ROWS else (column, width)
        return iota_from(first.to("i32"), length) if length else first.to("i32")

    def _compute_op(self, tile: Val, column: Val, width: int | None, known: dict[Val, Val]) -> Val:
        program, operation = self.program, tile.owner
        assert operation is not None, "vectorize refuses loops that carry tiles"
        if ScratchReadOp.match(operation):
            row, length = (0, width) if tile.shape[ROWS] == 1 else (self.row, self.height or width)
            return program.scratch_of(tile).load(row, column, length)
        if iota := IotaOp.match(operation):
            return self._positions(iota.axis, column, width)
        if load := LoadOp.match(operation):
            return self._load(load, column, width)
        inputs = [known[x] if x.is_tile else program.scalars.get(x, x) for x in operands(operation)]
        if gather := GatherOp.match(operation):
            return from_stored(program.tensors[gather.tensor].gather(inputs[1:]), tile.element)
        if BroadcastOp.match(operation):
            return inputs[0]
        if swap := SwapPairsOp.match(operation):
            swap.require(not self.height, "needs columns along the lanes; the tiling must be row_major")
            (x,) = inputs
            return shuffle(x, x, [lane ^ 1 for lane in range(x.shape[0])]) if x.shape else x
        if not is_elementwise(operation):
            raise error_at(operation, "cannot be part of an expression; assign-scratch writes its result to a buffer")
        with operation.location:
            return reapply(operation, inputs)

    def _load(self, load: LoadOp, column: Val, width: int | None) -> Val:
        """A box as a gather, clamped to the tensor."""
        tensor, indices = self.program.tensors[load.tensor], [self.program.scalars[x] for x in load.origin]
        inside = constant(True, "i1")
        for side, (axis, size) in enumerate(zip(load.axes, load.result.shape, strict=True)):
            if axis != NO_AXIS and size > 1:
                index = indices[axis] + self._positions(side, column, width)
                inside &= index < tensor.sizes[axis]
                indices[axis] = minimum(index, tensor.sizes[axis] - 1)
        return from_stored(where(inside, tensor.gather(indices), 0), tensor.element)


def vector_loops(columns: int, widest: int) -> list[tuple[int, int, int]]:
    """The start, stop and step of loops that cover a row exactly, by `widest` and then by smaller powers of two."""
    widths = [widest >> n for n in range(widest.bit_length())]
    stops = [columns - columns % width for width in widths]
    return [piece for piece in zip([0, *stops], stops, widths, strict=False) if piece[0] < piece[1]]


def each_panel(program: LoweredProgram, rows: int, tiles: Sequence[Val], body: Callable[[Strip], None]) -> None:
    height = program.panel_height(rows)
    repeat(0, constant(rows, "index"), height, lambda row: body(Strip(program, row, height, tiles)), unroll=False)


def _topological_order(tiles: Iterable[Val]) -> list[Val]:
    """The tiles and their transitive operands, operands first. It is iterative: a mod may be too deep to recurse."""
    done: dict[Val, None] = {}
    pending = list(tiles)
    while pending:
        owner = pending[-1].owner
        missing = [x for x in (operands(owner) if owner else []) if x.is_tile and x not in done]
        if missing:
            pending += missing
        else:
            done[pending.pop()] = None
    return list(done)
