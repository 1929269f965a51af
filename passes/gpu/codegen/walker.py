"""Lowers a scheduled kernel's control flow for one thread, carrying fragments and pipeline cursors through it."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Branch, Loop, branch, loop, results, yielded
from attncc.dialects.core.op import Op, ops_of, walk
from attncc.dialects.core.values import Val
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import MatrixLayout
from attncc.passes.support.rewriting import Copier

from .affine_indices import AffineIndex, BitMask
from .fragments import Fragment, in_groups, per_entry
from .spread import Spread
from .thread import Thread

Cursor = tuple[Val, bool]  # a pipeline or the dQ accumulator, and whether the consumers count (true) or the producer


class Walker:
    def __init__(self, thread: Thread) -> None:
        self.thread, self.layout = thread, thread.layout
        self.lowered: dict[Val, Any] = {}  # a Fragment or a compact form of one, a GlobalTensor, Pipeline or SharedTile
        self.diagonal: set[Val] = set()  # the kernel's Toeplitz tiles
        self.multiplies = False  # the kernel has matmuls
        self.cursors: dict[Cursor, Val] = {}

    def run(self, operations: Sequence[ir.Operation]) -> None:
        for operation in operations:
            with operation.location:
                self.lowered.update(zip(results(operation), self.lower(operation), strict=True))

    def lower(self, operation: ir.Operation) -> Sequence[object]:
        """Emits an op, and returns the lowerings of its results."""
        if operation.name == "scf.for":
            return self._loop(operation)
        if operation.name == "scf.if":
            return self._branch(operation)
        return [Fragment.of(x) for x in Copier().rewrite(operation)]

    # Values

    def fragment(self, x: Val) -> Fragment:
        found = self.lowered[x]
        if isinstance(found, Spread):
            return found.materialise(self.thread)
        if isinstance(found, BitMask):
            return found.materialise(self.thread.test_bit)
        return found.materialise() if isinstance(found, AffineIndex) else found

    def scalar(self, x: Val) -> Val:
        return self.fragment(x).scalar

    def scalars(self, values: Sequence[Val]) -> list[Val]:
        return [self.scalar(x) for x in values]

    def extent(self, x: Val) -> tuple[int, int]:
        """The number of rows, and of entries per row, in a thread's fully expanded fragment of `x`."""
        if x.info.layout == MatrixLayout.SPACE:
            assert self.thread.matrices is not None
            return self.thread.matrices.extent(x.shape, x.element)
        rows, columns = (len(self.layout.offsets(axis, size)) for axis, size in enumerate(x.shape or (1, 1)))
        return rows, -(-columns // per_entry(x.element))

    def whole(self, x: Val) -> Fragment:
        return self.fragment(x).expanded(*self.extent(x))

    # Control flow

    def cursors_in(self, operation: ir.Operation) -> list[list[Cursor]]:
        """The cursors that the op advances. Pipelines that are released together share one register, as a group."""
        kinds = (scheduled.FillOp, scheduled.FinishFillOp, scheduled.ReleaseOp)
        moves: dict[Cursor, list[ir.Block]] = {}
        for inner in walk(operation):
            if isinstance(user := Op.match(inner), kinds):
                moves.setdefault((user.pipeline, isinstance(user, scheduled.ReleaseOp)), []).append(inner.block)
            elif isinstance(user, tile.AtomicAddOp | scheduled.WriteDqOp):
                moves.setdefault((user.tensor, isinstance(user, tile.AtomicAddOp)), []).append(inner.block)
        groups: dict[Hashable, list[Cursor]] = {}
        for cursor, blocks in moves.items():
            start = self.cursors[cursor]
            key = (start if start.constant is None else start.constant, *blocks) if cursor[1] else cursor
            groups.setdefault(key, []).append(cursor)
        return list(groups.values())

    def flatten(self, values: Sequence[Val], cursors: Sequence[list[Cursor]]) -> list[Val]:
        return [entry for x in values for entry in self.whole(x).flat()] + [self.cursors[c[0]] for c in cursors]

    def unflatten(
        self, values: Sequence[Val], cursors: Sequence[list[Cursor]], entries: Sequence[Val]
    ) -> list[Fragment]:
        fragments = []
        for rows, columns in map(self.extent, values):
            fragments.append(Fragment(in_groups(entries[: rows * columns], columns)))
            entries = entries[rows * columns :]
        self.cursors.update((c, entry) for group, entry in zip(cursors, entries, strict=True) for c in group)
        return fragments

    def _loop(self, operation: ir.Operation) -> list[Fragment]:
        source, cursors = Loop.of(operation), self.cursors_in(operation)

        def step(index: Val, state: list[Val]) -> list[Val]:
            self.lowered[source.index] = Fragment.of(index)
            self.lowered.update(zip(source.carried, self.unflatten(source.carried, cursors, state), strict=True))
            self.run(ops_of(source.body)[:-1])
            return self.flatten(yielded(source.body), cursors)

        start, stop, stride = self.scalars([source.start, source.stop, source.step])
        final = loop(start, stop, stride, self.flatten(source.initial, cursors), step, unroll=False)
        return self.unflatten(source.carried, cursors, final)

    def _branch(self, operation: ir.Operation) -> list[Fragment]:
        source, cursors, before = Branch.of(operation), self.cursors_in(operation), dict(self.cursors)

        def side(block: ir.Block | None) -> list[Val]:
            self.cursors = dict(before)
            if block is not None:
                self.run(ops_of(block)[:-1])
            return self.flatten([] if block is None else yielded(block), cursors)

        merged = branch(self.scalar(source.condition), lambda: side(source.then), lambda: side(source.otherwise))
        return self.unflatten(results(operation), cursors, merged)
