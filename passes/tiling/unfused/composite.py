"""Attention as three kernels that meet in the workspace: the scores, their softmax, and the product with v.

Every option enters where it does in the fused forward, and the last kernel is that forward with another main loop.
So here too P stays unnormalised, and the epilogue divides by the row sum.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat
from attncc.dialects.core.values import Val, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Tiling
from attncc.passes.tiling.flash.block_sparse import KvIterator
from attncc.passes.tiling.flash.epilogue import Accumulators, store
from attncc.passes.tiling.flash.forward import Forward
from attncc.passes.tiling.flash.inlining import Positions
from attncc.passes.tiling.flash.node import Program, TiledNode, filled
from attncc.passes.tiling.flash.scores import Scores, matmul, operand_of
from attncc.passes.tiling.flash.tensors import Buffer, KernelBuilder, Kernels, split_number

from .softmax import Rows


class Composite(Forward):
    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.scoring = replace(tiling, pack_gqa=False, split_kv=False, block_sparse=False)
        multiplies = bool({"o", "amax_o"} & set(flash.outputs))
        super().__init__(kernels, flash, self.scoring if multiplies else kernels.target.plain_tiling)
        real, self.operand = flash.accumulator, operand_of(flash, kernels.target)
        self.p_scale = 2.0 ** self._max_offset(self.operand)
        self.scores = kernels.allocate_like(real, flash.score_shape)
        # P that needs a scale is scaled and rounded as it is loaded: wgmma takes fp8 P only from registers.
        stored = self.operand if self.p_scale == 1 else real
        self.weights = kernels.allocate_like(stored, flash.score_shape) if multiplies else None
        self.row_maxima, self.row_sums = (kernels.allocate_like(real, flash.score_shape[:3]) for _ in range(2))

    def build(self) -> None:
        for name, tiling, body in (
            ("scores", self.scoring, self._write_scores),
            ("softmax", self.kernels.target.plain_tiling, self._write_weights),
        ):
            with self.kernels.kernel(name, tiling) as kernel:
                node = TiledNode(self.flash, kernel, tiling)
                with kernel.grid(node.blocks.count) as number:
                    block, head, batch = split_number(number, node.blocks.per_head, node.blocks.head_groups)
                    body(kernel, node.program(batch, head, block))
        super().build()

    def _write_scores(self, kernel: KernelBuilder, program: Program) -> None:
        scores, count = Scores(program), kernel.tiling.block_n

        def step(first: Val) -> None:
            is_full = program.test("is_full", first, first + (count - 1), self.flash.mask is None)
            s = scores.at(Positions.starting_at(first, 1, count), is_full) * scores.scale
            store(program, kernel.buffer(self.scores, written=True), s, first)

        repeat(0, program.columns.length, count, step)

    def _write_weights(self, kernel: KernelBuilder, program: Program) -> None:
        flash, count, weights = self.flash, kernel.tiling.block_n, self.weights
        rows = Rows(partial(_load, program, self.scores), program.columns.length, flash.accumulator, kernel.tiling)
        store(program, kernel.buffer(self.row_maxima, written=True), rows.m)
        store(program, kernel.buffer(self.row_sums, written=True), rows.row_sum)
        if weights is None:
            return
        hooks, queries = program.positions()

        def step(first: Val) -> None:
            p = rows.weights(first)
            if flash.dropout_keep is not None:
                sides = Positions(queries, program.block.first), Positions.starting_at(first, 1, count)
                p = where(hooks.on_tile(flash.dropout_keep, *sides), p, 0.0)
            store(program, kernel.buffer(weights, written=True), p, first)

        # Past the length too: the product's tiles may be wider than these, and must find zeros there.
        repeat(0, program.node.columns.seqlen.storage, count, step)

    def _main_loop(self, program: Program, iterator: KvIterator, column: Val, row_sum: Val) -> Accumulators:
        flash, count, weights = self.flash, self.tiling.block_n, self.weights

        def step(number: Val, state: list[Val]) -> list[Val]:
            assert weights is not None
            first = number * count
            p = (_load(program, weights, first) * self.p_scale).to(self.operand)
            return [matmul(flash, p, program.load("v", first, column, self.columns).to(self.operand), *state)]

        o = None
        if weights is not None:
            zeros = filled(0.0, flash.accumulator, self.tiling.block_m, self.columns)
            (o,) = loop(iterator.start, iterator.stop, 1, [zeros], step)
        row_sum = _load(program, self.row_sums) * self.p_scale + row_sum
        return Accumulators(_load(program, self.row_maxima), row_sum, o, column, self.p_scale)


def _load(program: Program, buffer: Buffer, first: Val | None = None) -> Val:
    """The program's rows: a tile of keys from `first` on, or without one, a statistic."""
    node = program.node
    box = node.blocks.box(node.kernel.buffer(buffer), program.block, first)
    return tile.LoadOp.build(*box, (node.tiling.block_m, 1 if first is None else node.tiling.block_n))
