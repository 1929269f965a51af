"""Block-sparse indices for a non-band mask: two small kernels list the non-empty key tiles of each block of queries.
For a dKdV kernel, queries and keys change places.

The first classifies each tile as empty, partial or full, by interval arithmetic where it can, and otherwise by
evaluating the mask. The second drops the empty ones. Both run over batch and head only if the mask depends on them.

A block's list has at most MAX_CELLS entries, which keeps memory linear in the lengths: past that, neighbouring tiles
are classified together as one cell.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop, repeat, when
from attncc.dialects.core.values import Val, ceil_div, constant, fma, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on, greatest_sizes
from attncc.passes.target import Tiling

from .blocks import bit_length
from .inlining import Hooks, Positions
from .node import Program, TiledNode, filled
from .tensors import KernelBuilder, Kernels, split_number

MAX_CELLS = 1024
KEEPS, HIDES = 1, 2  # the bits of a class: a partial cell has both
WAYS = 64  # the most programs that share one block's cells
STRIPS = 4  # programs that share a cell's rows, where the cells are too few to fill the device


@dataclass(frozen=True)
class KvIterator:
    """The steps of the main loop. `tile_at` gives a step's KV block, and whether the mask keeps all of it."""

    start: Val
    stop: Val
    tile_at: Callable[[Val], tuple[Val, Val]]

    def outwards_from(self, first: Val) -> KvIterator:
        """The same tiles: from the step `first`, or the nearest, down to the start, and then up to the stop."""
        top = minimum(first, self.stop - 1)
        return replace(self, tile_at=lambda step: self.tile_at(where(step <= top, top - (step - self.start), step)))


def kv_iterator(program: Program, sparse: BlockSparseIndices | None = None) -> KvIterator:
    """Over the block's non-empty tiles, or without `sparse`, over the whole range that it can see."""
    if sparse:
        return sparse.iterator(program)
    count = program.node.tiling.block_n

    def tile_at(step: Val) -> tuple[Val, Val]:
        return step, program.test("is_full", step * count, step * count + (count - 1), program.flash.mask is None)

    return KvIterator(*program.column_tiles(), tile_at)


@dataclass(frozen=True)
class _Cells:
    """The key tiles from `start` to `stop`, in cells of 2^shift."""

    start: Val
    stop: Val
    shift: Val

    @property
    def count(self) -> Val:
        return (self.stop - self.start + (constant(1) << self.shift) - 1) >> self.shift

    def tiles(self, cell: Val) -> tuple[Val, Val]:
        return self.start + (cell << self.shift), minimum(self.start + (cell + 1 << self.shift), self.stop)


class BlockSparseIndices:
    """The constructor adds the two kernels. A list's entry is twice a cell's first tile, plus 1 if the cell is full."""

    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.flash, self.tiling = flash, tiling
        self.by_batch = depends_on(flash, "mask", "b") or any("seq_len" in name for name in flash.inputs)
        self.by_head = depends_on(flash, "mask", "h")
        self.classes = kernels.allocate("i32", lambda kernel: [*self._shape(kernel), self._strips(kernel)])
        self.lists = kernels.allocate("i32", self._shape)  # each starts with its number of tiles
        self.costs = kernels.allocate("i32", lambda kernel: self._shape(kernel)[:3])  # of each block's whole list
        with kernels.kernel("classify", kernels.target.plain_tiling) as kernel:
            self._classify(kernel)
        with kernels.kernel("list", kernels.target.plain_tiling) as kernel:
            self._list(kernel)

    def _shape(self, kernel: KernelBuilder) -> list[Val]:
        node = TiledNode(self.flash, kernel, self.tiling)
        blocks, cells = node.blocks, minimum(ceil_div(node.columns.seqlen.storage, self.tiling.block_n), MAX_CELLS)
        batches = blocks.batches if self.by_batch else minimum(blocks.batches, 1)
        heads = blocks.head_groups if self.by_head else minimum(blocks.head_groups, 1)
        return [batches, heads, blocks.per_head, cells + 1]

    def _cells(self, program: Program) -> _Cells:
        start, stop = program.column_tiles()
        fits = greatest_sizes(self.flash)[2 if self.tiling.dkdv else 3] <= MAX_CELLS * self.tiling.block_n
        return _Cells(start, stop, constant(0) if fits else bit_length(maximum(stop - start - 1, 0) // MAX_CELLS))

    def _strips(self, kernel: KernelBuilder) -> Val:
        batches, heads, blocks, cells = self._shape(kernel)
        few = batches * heads * blocks <= 16 * kernel.target.parallel_programs // cells
        return where(few, STRIPS, 1)

    def _classify(self, kernel: KernelBuilder) -> None:
        node, (batches, heads, blocks, entries) = TiledNode(self.flash, kernel, self.tiling), self._shape(kernel)
        classes, ways, strips = kernel.buffer(self.classes, written=True), minimum(entries, WAYS), self._strips(kernel)
        with kernel.grid(batches * heads * blocks * ways * strips) as number:
            strip, way, block, head, batch = split_number(number, strips, ways, blocks, heads)
            program = node.program(batch, head, block)
            cells = self._cells(program)

            def classify(cell: Val) -> None:
                first, stop = (x * self.tiling.block_n for x in cells.tiles(cell))
                last = minimum(stop, program.columns.length) - 1
                non_empty = program.test("non_empty", first, last, True)
                is_full = program.test("is_full", first, last, False)
                (found,) = branch(
                    non_empty & ~is_full,
                    lambda: program.over_heads(
                        "mask", lambda hooks: [self._evaluate(program, hooks, strip, strips, first, last)], Val.__or__
                    ),
                    lambda: [where(is_full, KEEPS, HIDES)],
                )
                tile.StoreScalarOp.create([found, classes, batch, head, block, cell, strip])

            repeat(way, cells.count, ways, classify)

    def _evaluate(
        self, program: Program, hooks: Hooks, strip: Val, strips: Val, first_column: Val, last_column: Val
    ) -> Val:
        """The class of a strip's share, from every element of the mask. Counts are f32, and exact within a row."""
        sizes = program.node.kernel.tiling
        block, mask, zeros = program.block, self.flash.mask, filled(0.0, "f32", sizes.block_m, 1)
        one = constant(1.0, "f32")
        assert mask is not None

        def down(first_row: Val, counts: list[Val]) -> list[Val]:
            rows = Positions.starting_at(first_row, 0, sizes.block_m)
            wanted = (rows.all >= block.first) & (rows.all <= block.last)

            def across(first: Val, sums: list[Val]) -> list[Val]:
                columns = Positions.starting_at(first, 1, sizes.block_n)
                inside = where((columns.all >= first_column) & (columns.all <= last_column), one, 0.0)
                keep = hooks.on_tile(mask, *program.queries_first(rows, columns))
                return [fma(where(keep, one, 0.0), inside, sums[0])]

            start = first_column // sizes.block_n * sizes.block_n
            nothing = filled(0.0, "f32", sizes.block_m, sizes.block_n)
            kept = tile.ReduceOp.build("sum", loop(start, last_column + 1, sizes.block_n, [nothing], across)[0])
            hidden = (last_column + 1 - first_column).to("f32") - kept
            return [x + where(wanted, more, 0.0) for x, more in zip(counts, (kept, hidden), strict=True)]

        start = (block.first // sizes.block_m + strip) * sizes.block_m
        counts = loop(start, block.last + 1, strips * sizes.block_m, [zeros, zeros], down)
        kept, hidden = (tile.ReduceAllOp.build("sum", count) > 0.0 for count in counts)
        return where(kept, KEEPS, 0) | where(hidden, HIDES, 0)

    def _list(self, kernel: KernelBuilder) -> None:
        node, (batches, heads, blocks, _) = TiledNode(self.flash, kernel, self.tiling), self._shape(kernel)
        classes, lists = kernel.buffer(self.classes), kernel.buffer(self.lists, written=True)
        strips = [minimum(self._strips(kernel) - 1, n) for n in range(STRIPS)]
        with kernel.grid(batches * heads * blocks) as number:
            block, head, batch = split_number(number, blocks, heads)
            cells = self._cells(node.program(batch, head, block))

            def append(cell: Val, state: list[Val]) -> list[Val]:
                entries, tiles, cost = state
                by_strip = (tile.GatherOp.build(classes, [batch, head, block, cell, n]) for n in strips)
                found = reduce(Val.__or__, by_strip)
                first, stop = cells.tiles(cell)
                with when(visible := (found & KEEPS).ne(0)):
                    tile.StoreScalarOp.create(
                        [first * 2 + found.eq(KEEPS).to("i32"), lists, batch, head, block, entries + 1]
                    )
                cost += where(visible, where(found.eq(KEEPS), 2, 3), 0)  # a mask adds about half to a tile's time
                return [entries + visible.to("i32"), tiles + where(visible, stop - first, 0), cost]

            _, tiles, cost = loop(0, cells.count, 1, [constant(0)] * 3, append)
            tile.StoreScalarOp.create(
                [cost << cells.shift, kernel.buffer(self.costs, written=True), batch, head, block]
            )
            tile.StoreScalarOp.create([tiles, lists, batch, head, block, constant(0)])

    def iterator(self, program: Program) -> KvIterator:
        """Only the last cell of a list can be short, so a step's cell and its place in that follow from a shift."""
        lists, shift = program.node.kernel.buffer(self.lists), self._cells(program).shift
        batch, block = program.block.place
        row = [batch if self.by_batch else constant(0), program.block.heads if self.by_head else constant(0), block]

        def tile_at(step: Val) -> tuple[Val, Val]:
            entry = tile.GatherOp.build(lists, [*row, (step >> shift) + 1])
            return (entry >> 1) + (step & (constant(1) << shift) - 1), (entry & 1).ne(0)

        return KvIterator(constant(0), tile.GatherOp.build(lists, [*row, constant(0)]), tile_at)
