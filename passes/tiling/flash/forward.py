"""Flash attention's forward, written once for every option and target."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.types import TypeInfo, itemsize
from attncc.dialects.core.values import Val, broadcast, constant, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import Tiling

from .block_sparse import TileLists, Walk, walk_range
from .epilogue import Sums, write_outputs
from .inlining import Positions
from .node import Node, Program, filled, paired, round_up
from .policy import needs_true_maximum
from .reductions import Reduction
from .scores import Scores, matmul
from .sequence_checks import first_total
from .softmax import OnlineSoftmax
from .speculative_softmax import HopefulSoftmax
from .split_kv import KeySplits
from .tensors import Kernel, Kernels, split_number
from .tile_scheduler import order_of

# Powers of two that take a weight of 1 to just under the largest e4m3 and the largest f16.
FP8_LIFT, F16_LIFT = 8, 15


class Forward:
    """One program takes a block of queries, and some or all columns of v, through some or all of the keys they see."""

    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.kernels, self.flash, self.tiling = kernels, flash, tiling
        self.d_v = flash.v.shape[-1] if {"o", "amax_o"} & set(flash.outputs) else None
        parts = -(-(self.d_v or 1) // tiling.block_dv)
        self.columns = round_up(-(-(self.d_v or 1) // parts), kernels.target.head_multiple)
        self.lists = TileLists(kernels, flash, tiling) if tiling.block_sparse else None
        self.splits = KeySplits(kernels, flash, tiling, self.d_v) if tiling.split_kv else None
        self.order = order_of(kernels, self.lists)
        # The programs that write the outputs are those of the merge, if there is one.
        self.merging = kernels.target.combine_tiling or kernels.target.plain_tiling
        self.ending = replace(tiling, block_m=self.merging.block_m) if self.splits else tiling
        self.ending_columns = self.merging.block_n if self.splits else self.columns
        self.maxima = {
            output: Reduction(kernels, "max", flash.accumulator, self._endings, self.ending.block_m)
            for output in flash.outputs
            if output.startswith("amax")
        }

    def build(self) -> None:
        with self.kernels.kernel("forward", self.tiling) as kernel:
            self._attend(kernel)
        if self.splits:
            with self.kernels.kernel("combine", self.merging) as kernel:
                self._merge(kernel, self.splits)
        for output, maximum in self.maxima.items():
            maximum.finish(partial(Kernel.output, result=self.flash.results[self.flash.outputs.index(output)]))

    def _parts(self, columns: int) -> int:
        return -(-(self.d_v or 1) // columns)

    def _endings(self, kernel: Kernel) -> Val:
        return Node(self.flash, kernel, self.ending).blocks.count * self._parts(self.ending_columns)

    def _attend(self, kernel: Kernel) -> None:
        """Neighbouring programs take the query blocks of one head, and then the next head: they share k and v."""
        node, parts = Node(self.flash, kernel, self.tiling), self._parts(self.columns)
        queries, splits = node.blocks, self.splits.count(kernel) if self.splits else 1
        uneven = self.flash.mask is not None and not queries.side.packed and not self.splits
        with kernel.grid(queries.count * parts * splits, run=2 if uneven else None) as number:
            block, part, split, heads, batch = split_number(
                number, queries.per_head, parts, splits, queries.head_groups
            )
            block = paired(number, queries.per_head) if uneven else block
            block = self.order.block_at(kernel, number, batch, heads, block) if self.order else block
            program = node.program(batch, heads, block)
            walk = self.lists.walk(program, batch, block) if self.lists else walk_range(program)
            tiles = program.column_tiles()
            if self.splits:
                tiles = self.splits.share(kernel, split, *tiles)
                walk = Walk(*self.splits.share(kernel, split, walk.start, walk.stop), walk.tile_at)
            elif self.tiling.speculative_softmax and depends_on(self.flash, "score", "j"):
                # A bias by position mostly peaks on the diagonal, so no maximum need move after that.
                walk = walk.outwards_from(walk.stop - 1 if self.lists else program.diagonal_tile())
            sums = self._flash(program, walk, part * self.columns, first_total(program, *tiles))
            if self.splits:
                self._leave(self.splits, program, split, sums, number)
            else:
                write_outputs(program, sums, self.maxima, number)

    def _flash(self, program: Program, walk: Walk, column: Val, total: Val) -> Sums:
        flash, rows, real, scores = self.flash, self.tiling.block_m, self.flash.accumulator, Scores(program)
        softmax = OnlineSoftmax(
            scores.unit,
            itemsize(scores.operand) <= 2,  # the rounding of the weights hides the error of folding
            self._lift(scores.operand),
            bound=scores.bound,
            exact=needs_true_maximum(flash),
            lazy=self.tiling.conditional_rescale,
        )
        total = broadcast(total, TypeInfo("tensor", real, (rows, self.tiling.partial_sums)))
        statistics = [filled(-math.inf, real, rows, 1), total]
        advance: Callable[..., tuple[Val, Callable[[Val], Val], *tuple[Val, ...]]] = softmax.step
        if self.tiling.speculative_softmax:
            advance = HopefulSoftmax(softmax, scores.operand).step
            statistics.append(constant(True, "i1"))

        def step(number: Val, state: list[Val]) -> list[Val]:
            key_tile, covered = walk.tile_at(number)
            keys = Positions.starting_at(key_tile * self.tiling.block_n, 1, self.tiling.block_n)
            p, rescale, *updated = advance(scores.at(keys, covered), *state[: len(statistics)])
            if not self.d_v:
                return updated
            if flash.dropout_keep is not None:
                p = where(scores.hooks.on_tile(flash.dropout_keep, scores.queries, keys), p, 0.0)
            rescaled, v = rescale(state[-1]), scores.load("v", keys, column, self.columns)
            return [*updated, matmul(flash, p.to(scores.operand), v, rescaled)]

        o = [filled(0.0, real, rows, self.columns)] if self.d_v else []
        m, total, *rest = loop(walk.start, walk.stop, 1, statistics + o, step)
        total = tile.ReduceOp.build("sum", total) if self.tiling.partial_sums > 1 else total
        return Sums(m * scores.unit, total, rest[-1] if o else None, column, 2.0**softmax.lift)

    def _lift(self, operand: str) -> int:
        if itemsize(operand) == 1:
            return FP8_LIFT
        return F16_LIFT if operand == "f16" and self.kernels.target.flushes_f16 else 0

    def _leave(self, splits: KeySplits, program: Program, split: Val, sums: Sums, number: Val) -> None:
        with when(merges := self._merges(splits, program.node.kernel)):
            splits.leave(program, split, sums)
        if not self.maxima:
            with when(~merges):
                write_outputs(program, sums, {}, number)

    def _merges(self, splits: KeySplits, kernel: Kernel) -> Val:
        """A lone split writes the outputs itself, unless there are maxima: only the merge has places in those."""
        return constant(True, "i1") if self.maxima else splits.count(kernel) > 1

    def _merge(self, kernel: Kernel, splits: KeySplits) -> None:
        node, parts = Node(self.flash, kernel, self.ending), self._parts(self.ending_columns)
        with kernel.grid(where(self._merges(splits, kernel), node.blocks.count * parts, 0)) as number:
            part, block, heads, batch = split_number(number, parts, node.blocks.per_head, node.blocks.head_groups)
            program = node.program(batch, heads, block)
            write_outputs(program, splits.merge(program, part * self.ending_columns), self.maxima, number)
