"""Matmuls by cooperative matrices (VK_KHR_cooperative_matrix): f16 operands and f32 accumulators.

Their distribution over lanes is opaque, so tiles are converted to and from registers through a scratch buffer in shared
memory. Each subgroup has its own, one matrix high, and so never waits for another subgroup.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import itemsize, parse_type
from attncc.dialects.core.values import Val, constant, emit
from attncc.dialects.gpu.layouts import CHUNK, MatrixLayout
from attncc.passes.gpu.codegen.fragments import Fragment, in_groups
from attncc.passes.gpu.codegen.memory import Memory, SharedTile
from attncc.passes.gpu.codegen.target import GpuTarget

from .memory import CHUNK_TYPE, WorkgroupMemory, allocate_shared
from .shader import ShaderThread

RUN = 8  # a lane's neighbouring columns: one chunk of f16


def min_scratch_width(unit: MatrixLayout, subgroup: int) -> int:
    """The fewest columns that hold whole matrices and give each lane `RUN` of them."""
    return max(unit.columns, unit.depth, RUN * subgroup // unit.rows)


def scratch_size(unit: MatrixLayout, columns: int) -> int:
    """Bytes for the whole block. Each row has `columns` f32, 16 bytes of padding, and one scale factor."""
    return unit.warps * unit.rows * (4 * columns + CHUNK + 4)


def _load(place: Sequence[Val], leading: int, type: ir.Type, transposed: bool = False) -> Val:
    """`leading` counts the memref's elements."""
    attributes = {"leadDimension": ir.IntegerAttr.get(parse_type("index"), leading)}
    if transposed:
        attributes["transpose"] = ir.UnitAttr.get()
    return emit("gpu.subgroup_mma_load_matrix", place, [type], **attributes)[0]


def _subgroup_barrier() -> None:
    """Not `gpu.barrier`: MLIR merges neighbouring ones whatever their scopes, which can drop the block's."""
    scope = ir.Attribute.parse("#spirv.scope<Subgroup>")
    semantics = ir.Attribute.parse("#spirv.memory_semantics<AcquireRelease|WorkgroupMemory>")
    emit("spirv.ControlBarrier", execution_scope=scope, memory_scope=scope, memory_semantics=semantics)


def _place(memory: Memory, at: Val) -> list[Val]:
    assert isinstance(memory, WorkgroupMemory)
    return memory.place(at)


class CooperativeThread(ShaderThread):
    def __init__(self, target: GpuTarget, kernel: tile.KernelOp, keeps_subnormals: bool) -> None:
        super().__init__(target, kernel, keeps_subnormals)
        assert self.matrices is not None
        unit = self.unit = self.matrices
        self.left_type = parse_type(f'!gpu.mma_matrix<{unit.rows}x{unit.depth}xf16, "AOp">')
        self.right_type = parse_type(f'!gpu.mma_matrix<{unit.depth}x{unit.columns}xf16, "BOp">')
        self.sum_type = parse_type(f'!gpu.mma_matrix<{unit.rows}x{unit.columns}xf32, "COp">')
        # A wider scratch means fewer waits, so it takes what the pipelines have left.
        self.scratch_width, free = min_scratch_width(unit, target.subgroup), target.shared_bytes - self.shared_bytes
        while self.scratch_width < self.tiling.block_n and scratch_size(unit, 2 * self.scratch_width) <= free:
            self.scratch_width *= 2
        self.pitch, rows = 4 * self.scratch_width + CHUNK, unit.warps * unit.rows
        self.scratch = WorkgroupMemory(allocate_shared(rows * self.pitch // CHUNK, CHUNK_TYPE), 0)
        self.factors = allocate_shared(rows, "f32")
        self.first_row = self.warp * unit.rows

    def elementwise(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        if inputs[0].type != self.sum_type:
            return super().elementwise(operation, inputs)
        kind = ir.Attribute.parse(f"#gpu.mma_element_wise<{operation.name.removeprefix('arith.')}>")
        return emit("gpu.subgroup_mma_elementwise", inputs, [self.sum_type], opType=kind)[0]

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        """Each matrix of the right operand is loaded once, and serves all of this subgroup's rows."""
        unit, depth = self.unit, op.lhs.shape[1]
        down, across = unit.extent(op.result.shape, "f32")

        def add(lefts: Sequence[Val], first: Val, sums: list[Val]) -> list[Val]:
            sums = list(sums)
            for n in range(across):
                column = constant(n * unit.columns)
                start = (column, first) if op.transposed else (first, column)
                right = self._from_shared(rhs, *start, self.right_type, op.transposed)
                for at, left in zip(range(n, len(sums), across), lefts, strict=True):
                    (sums[at],) = emit("gpu.subgroup_mma_compute", [left, right, sums[at]], [self.sum_type])
            return sums

        sums = (addend or self._filled(constant(0.0, "f32"))).expanded(down, across).flat()
        if isinstance(lhs, SharedTile):
            rows = [self.first_row + n * unit.rows * unit.warps for n in range(down)]

            def step(first: Val, sums: list[Val]) -> list[Val]:
                return add([self._from_shared(lhs, row, first, self.left_type) for row in rows], first, sums)

            sums = loop(0, depth, unit.depth, sums, step)
        else:
            for n, lefts in enumerate(zip(*lhs.rows, strict=True)):
                sums = add(lefts, constant(n * unit.depth), sums)
        return Fragment(in_groups(sums, across))

    def _from_shared(self, source: SharedTile, row: Val, column: Val, type: ir.Type, transposed: bool = False) -> Val:
        pitch = source.pipeline.layout.pitch
        at = source.stage + (row * pitch + column * itemsize(source.pipeline.element))
        return _load(_place(source.pipeline.memory, at), pitch // CHUNK, type, transposed)

    def _filled(self, number: Val) -> Fragment:
        return Fragment.of(emit("gpu.subgroup_mma_constant_matrix", [number], [self.sum_type])[0])

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """Writes to the scratch come after the subgroup's earlier reads, and before its later ones."""
        _subgroup_barrier()
        yield
        _subgroup_barrier()

    def _matrix_at(self, byte: int) -> list[Val]:
        return self.scratch.place(self.first_row * self.pitch + byte)

    def _own_run(self, size: int) -> Val:
        """Where this lane's first run lies in the scratch, for elements of `size` bytes."""
        return self.start(0) * self.pitch + self.start(1) * size

    def into_matrices(self, entries: Fragment, like: Val) -> Fragment:
        down, across = self.unit.extent(like.shape, like.element)
        if like.element == "f16":
            words = len(self.layout.offsets(1, like.shape[1])) // 2
            return Fragment([self._left_operands(row) for row in entries.expanded(down, words).rows])
        assert len(entries.rows[0]) == 1, "a tile of f32 enters only as one number for each row"
        return Fragment([[self._repeated(x)] * across for (x,) in entries.rows])

    def _repeated(self, x: Val) -> Val:
        """Broadcasts each lane's value along its row of a matrix, by a transposed load with stride 0."""
        if x.constant is not None:
            return self._filled(x).scalar
        with self._writing(), when(self.start(1).eq(0)):
            emit("memref.store", [x, self.factors, self.start(0).to("index")])
        return _load([self.factors, self.first_row.to("index")], 0, self.sum_type, transposed=True)

    def _left_operands(self, words: Sequence[Val]) -> list[Val]:
        atom, own, matrices = self.layout.columns, self._own_run(2), []
        for piece in in_groups(words, 2 * self.scratch_width // atom * RUN // 2):
            runs = in_groups(piece, RUN // 2)
            with self._writing():
                for n, run in enumerate(runs):
                    self.scratch.store(own + 2 * n * atom, run)
            for column in range(0, len(runs) * atom, self.unit.depth):
                matrices.append(_load(self._matrix_at(2 * column), self.pitch // CHUNK, self.left_type))
        return matrices

    def out_of_matrices(self, matrices: Fragment) -> Fragment:
        return Fragment([self._elements(row) for row in matrices.rows])

    def _elements(self, matrices: Sequence[Val]) -> list[Val]:
        width, own, elements = self.unit.columns, self._own_run(4), []
        leading = ir.IntegerAttr.get(parse_type("index"), self.pitch // CHUNK)
        for piece in in_groups(matrices, self.scratch_width // width):
            with self._writing():
                for n, matrix in enumerate(piece):
                    place = self._matrix_at(4 * n * width)
                    emit("gpu.subgroup_mma_store_matrix", [matrix, *place], leadDimension=leading)
            for column in self.layout.offsets(1, len(piece) * width)[::4]:
                elements += self.scratch.load(own + 4 * column, "f32", 4)
        return elements
