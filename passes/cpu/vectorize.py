"""vectorize: turns a CPU kernel's scheduled tiles into loops over vectors, with one workgroup for each program.

Before:  write(exp2(read(S)), S)        After:  for each panel of rows, for each column:
                                                    store(exp2(load(S, panel, column)), S, panel, column)

Rows lie along the lanes, so reducing a row takes no shuffle, and a matmul reads its rhs by scalars, with any strides.
If the tiling is `row_major`, columns lie along the lanes instead, and rows that no store writes are not computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial, reduce

from iree.compiler import ir

from attncc.dialects.core.control import branch, operands, results, when
from attncc.dialects.core.op import blocks_of, error_at, ops_of, walk
from attncc.dialects.core.types import itemsize, parse_type
from attncc.dialects.core.values import Val, constant, emit, maximum
from attncc.dialects.cpu.scratch import ScratchOp, ScratchReadOp, ScratchWriteOp
from attncc.dialects.launch import BufferOp, ShapeOp
from attncc.dialects.tile import (
    GatherOp,
    GridOp,
    KernelOp,
    LoadOp,
    MatmulOp,
    ReduceAllOp,
    ScatterOp,
    StoreOp,
    StoreScalarOp,
    TensorOp,
    ViewOp,
    WorkspaceOp,
)
from attncc.passes.support.rewriting import Copier, backward_slice, is_pure, uses_of
from attncc.passes.target import Target

from .codegen import amx
from .codegen.copies import copy_box, load_box
from .codegen.elementwise import scatter, write_elementwise
from .codegen.interrupts import not_interrupted, poll_in_nested_loops
from .codegen.isa import CpuTarget, Isa
from .codegen.lifetimes import adds_in_place, before_conversions
from .codegen.matmul import multiply
from .codegen.memory import ROWS, CpuBox, CpuTensor, CpuView, Scratch, from_stored
from .codegen.rhs_rows import TABLE_SHAPE, has_dense_rows
from .codegen.row_major_matmul import multiply_rows
from .codegen.strips import LoweredProgram
from .codegen.subnormals import Subnormals

UNSCHEDULED = "needs its tiles in scratch; run assign-scratch first"


def vectorize(module: ir.Module, target: Target) -> None:
    if not isinstance(target, CpuTarget):
        return
    isa = target.isa
    for kernel in KernelOp.all_in(module.operation):
        sizes = [itemsize(matmul.result.element) for matmul in MatmulOp.all_in(kernel.body)]
        poll_in_nested_loops(kernel)
        scheduled = ops_of(kernel.body)
        with ir.InsertionPoint(kernel.body):
            lanes = isa.vector_bytes // max(sizes, default=4)
            _Vectorizer(isa, lanes, kernel.tiling.get("row_major", False)).copy(scheduled)
        for operation in reversed(scheduled):
            operation.erase()


def _consumes_tiles(operation: ir.Operation) -> bool:
    """Whether the op reads tiles and gives none, as a store does."""
    gives_tiles = ScratchWriteOp.match(operation) or any(x.is_tile for x in results(operation))
    return not gives_tiles and any(x.is_tile for x in operands(operation))


class _Vectorizer(Copier):
    """Copies scalar code. Tile expressions are emitted only by the writes and stores that use them."""

    def __init__(self, isa: Isa, lanes: int, row_major: bool) -> None:
        super().__init__()
        self.row_major = row_major
        self.isa, self.program = isa, LoweredProgram(self.copies, lanes, isa.panel_vectors)
        self.workspace_bytes = constant(0, "i64")
        self.amx_unit: amx.AmxUnit | None = None
        self.subnormals: Subnormals  # once the grid is reached

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        program = self.program
        if any(x.is_tile for x in results(operation)):
            if blocks_of(operation):
                raise error_at(operation, UNSCHEDULED)
            if self.amx_unit and (read := ScratchReadOp.match(operation)):
                self.amx_unit.prepare(read)
        elif tensor := TensorOp.match(operation):
            program.tensors[tensor.result] = self._tensor(tensor)
        elif view := ViewOp.match(operation):
            program.views[view.result] = CpuView(
                program.tensors[view.tensor], view.axes, view.contig_rows, partial(self.inline, view.locate), view.first
            )
        elif workspace := WorkspaceOp.match(operation):
            self.workspace_bytes = self[workspace.size]
        elif buffer := ScratchOp.match(operation):
            _, element, shape, _ = buffer.result.info
            panel = program.panel_height(shape[ROWS])
            program.buffers[buffer.result] = Scratch(shape, element, panel, row_major=buffer.row_major)
        elif grid := GridOp.match(operation):
            ShapeOp.create([self[grid.count], self.workspace_bytes])
            dimension = ir.IntegerAttr.get(parse_type("index"), 0)
            (workgroup,) = emit("hal.interface.workgroup.id", [], [parse_type("index")], dimension=dimension)
            self.bind([grid.program], [workgroup.to("i32")])
            runs = not_interrupted()
            if grid.queue is not None:
                runs &= self[grid.program] < program.tensors[grid.queue].gather([constant(0)])
            if self.row_major:
                program.row_table = Scratch(TABLE_SHAPE, "i64", 1, row_major=True)
            with when(runs):
                program.live_rows = self._live_rows(grid) if self.row_major else None
                self.subnormals = Subnormals(grid, self.isa)
                if amx.is_used(grid, self.isa, self.row_major):
                    self.amx_unit = amx.AmxUnit(program, self.subnormals)
                self.subnormals.run(lambda: self.copy(ops_of(grid.body)))
                if self.amx_unit:
                    self.amx_unit.release()
        elif write := ScratchWriteOp.match(operation):
            self._write(write)
        elif store := StoreOp.match(operation):
            self._store(store)
        elif put := StoreScalarOp.match(operation):
            memory = program.tensors[put.tensor]
            memory.store(self[put.value], memory.address(self.each(put.indices)))
        elif scattered := ScatterOp.match(operation):
            scattered.require(not self.row_major, "needs rows along the lanes; the tiling is row_major")
            scatter(program, scattered)
        elif total := ReduceAllOp.match(operation):
            total.require(ScratchReadOp.match(total.source.owner) is not None, UNSCHEDULED)
            rows = [program.scratch_of(total.source).load(row, 0) for row in range(total.source.shape[ROWS])]
            return [reduce(total.JOINS[total.kind], rows)]
        elif gather := GatherOp.match(operation):
            stored = program.tensors[gather.tensor].gather(self.each(gather.indices))
            return [from_stored(stored, gather.result.element)]
        else:
            return super().rewrite(operation)
        return results(operation)

    def _live_rows(self, grid: GridOp) -> Val | None:
        """The most rows that any store writes. None unless only stores consume tiles, at origins known up front."""
        exits = [op for op in walk(grid.body) if _consumes_tiles(op)]
        stores = list(filter(None, map(StoreOp.match, exits)))
        origins = {x for store in stores for x in store.origin}
        needed = backward_slice(grid.body, origins)
        known = {*self.copies, *(x for operation in needed for x in results(operation))}
        if len(stores) < len(exits) or not origins <= known:
            return None
        if not all(is_pure(op) and not any(x.is_tile for x in [*results(op), *uses_of(op)]) for op in needed):
            return None
        self.copy(needed)
        boxes = [self.program.box(store, store.tensor, store.origin, store.tile) for store in stores]
        return reduce(maximum, [box.extents[ROWS] for box in boxes], constant(0, "index"))

    def _tensor(self, op: TensorOp) -> CpuTensor:
        element, strides = op.result.element, self.each(op.strides)
        if op.alignment and strides:
            strides[-1] = constant(itemsize(element), "i64")
        return CpuTensor(BufferOp.build(op.name, op.written), element, self[op.offset], self.each(op.sizes), strides)

    def _multiply(self, matmul: MatmulOp, result: Scratch | CpuBox) -> None:
        def on_vectors() -> list[Val]:
            multiply(self.program, matmul, result, self.isa.block_columns)
            return []

        def on_amx() -> list[Val]:
            return [] if self.amx_unit and self.amx_unit.multiply(matmul, result) else on_vectors()

        if self.amx_unit and amx.fits(matmul):  # AMX always flushes subnormals
            branch(self.subnormals.flushes, on_amx, on_vectors)
        else:
            on_vectors()

    def _store(self, store: StoreOp) -> None:
        program, (source, conversions) = self.program, before_conversions(store.tile)
        box = program.box(store, store.tensor, store.origin, store.tile)
        if not self.row_major and adds_in_place(store) and ScratchReadOp.match(MatmulOp.defining(source).lhs.owner):
            self._multiply(MatmulOp.defining(source), box)
        else:
            store.require(ScratchReadOp.match(source.owner) is not None, UNSCHEDULED)
            scratch = program.scratch_of(source)
            self.subnormals.check(store, scratch, box.extents[ROWS], unflagged=self.amx_unit is not None)
            copy_box(box, scratch, conversions, program.copy_lanes(scratch), to_scratch=False)

    def _write(self, write: ScratchWriteOp) -> None:
        program, tile = self.program, write.tiles[0]
        scratch = program.buffers[write.buffers[0]]
        source, conversions = before_conversions(tile)
        if matmul := MatmulOp.match(tile.owner):
            load = LoadOp.match((before_conversions(matmul.rhs)[0] if self.row_major else matmul.rhs).owner)
            in_memory = ScratchReadOp.match(matmul.rhs.owner) or (load and (not self.row_major or has_dense_rows(load)))
            matmul.require(bool(ScratchReadOp.match(matmul.lhs.owner) and in_memory), UNSCHEDULED)
            if self.row_major:
                multiply_rows(program, matmul, scratch)
            else:
                self._multiply(matmul, scratch)
        elif len(write.tiles) == 1 and (load := LoadOp.match(source.owner)):
            box = program.box(load, load.tensor, load.origin, source)
            load_box(box, scratch, conversions, program.copy_lanes(scratch))
        else:
            write_elementwise(program, write)
