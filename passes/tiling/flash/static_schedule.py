"""The forward's programs when the sizes say what each block costs. `work_list.py` schedules by the true lengths."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from attncc.dialects.core.values import Val, ceil_div, constant, where
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices
from .node import Program, TiledNode
from .sequence_checks import initial_row_sum
from .split_kv import Splits, splits_for
from .tensors import KernelBuilder, split_number
from .tile_scheduler import grid_of_blocks


@dataclass(frozen=True)
class Unit:
    """The work of one program: a block of queries, a part of v's columns, and with `splits` a part of the keys."""

    number: Val
    program: Program
    part: Val
    splits: Splits | None
    split: Val  # which of them; the combine kernel takes all, from 0


Run = Callable[[Unit], None]


class StaticSchedule:
    """Every block has the same number of splits. `parts` programs share the columns of v."""

    def __init__(self, flash: FlashOp, tiling: Tiling, parts: int, sparse: BlockSparseIndices | None) -> None:
        self.flash, self.tiling, self.parts = flash, tiling, parts
        self.scheduler = sparse.scheduler if sparse else None

    def _count(self, kernel: KernelBuilder) -> Val:
        def choose() -> Val:
            node = TiledNode(self.flash, kernel, self.tiling)
            tiles = ceil_div(node.columns.seqlen.storage, self.tiling.block_n)
            return splits_for(node.blocks.count * self.parts, tiles, kernel.target.parallel_programs)

        return kernel.once("splits", choose) if self.tiling.split_kv else constant(1)

    def _combines(self, kernel: KernelBuilder) -> Val:
        """A single split writes the outputs itself, unless fp8's amax is wanted: only the combine records that."""
        return (self._count(kernel) > 1) | any(output.startswith("amax") for output in self.flash.outputs)

    def _rows(self, kernel: KernelBuilder) -> Val:
        blocks = TiledNode(self.flash, kernel, self.tiling).blocks
        return blocks.batches * blocks.head_groups * blocks.seqlen.storage * blocks.group

    def partial_rows(self, kernel: KernelBuilder) -> Val:
        return where(self._combines(kernel), self._count(kernel) * self._rows(kernel), 0)

    def _splits(self, program: Program) -> Splits | None:
        if not self.tiling.split_kv:
            return None
        kernel, blocks, block = program.node.kernel, program.node.blocks, program.block
        first = (block.place[0] * blocks.head_groups + block.heads) * blocks.seqlen.storage + block.span.start
        count, rows = self._count(kernel), block.stored * blocks.group
        return Splits(count, first * blocks.group, self._rows(kernel), rows, self._combines(kernel))

    def initial_row_sum(self, unit: Unit) -> Val:
        tiles = unit.program.column_tiles()
        return initial_row_sum(unit.program, *(unit.splits.share(unit.split, *tiles) if unit.splits else tiles))

    def forward(self, kernel: KernelBuilder, run: Run) -> None:
        """Neighbouring programs take the query blocks of one head, and then the next head: they share k and v."""
        node, count = TiledNode(self.flash, kernel, self.tiling), self._count(kernel)
        queries = node.blocks
        if not self.tiling.split_kv:
            with grid_of_blocks(node, queries.head_groups, self.parts, self.scheduler) as at:
                run(Unit(at.number, node.program(at.batch, at.head, at.block), at.part, None, constant(0)))
            return
        with kernel.grid(queries.count * self.parts * count) as number:
            block, part, split, heads, b = split_number(
                number, queries.per_head, self.parts, count, queries.head_groups
            )
            program = node.program(b, heads, block)
            run(Unit(number, program, part, self._splits(program), split))

    def combine(self, node: TiledNode, parts: int, run: Run) -> None:
        with node.kernel.grid(where(self._combines(node.kernel), node.blocks.count * parts, 0)) as number:
            part, block, heads, batch = split_number(number, parts, node.blocks.per_head, node.blocks.head_groups)
            program = node.program(batch, heads, block)
            run(Unit(number, program, part, self._splits(program), constant(0)))
