"""Block-sparse indices for a non-band mask: two small kernels list the non-empty key tiles of each block of queries.
For a dKdV kernel, queries and keys change places. Both run over batch and head only if the mask depends on them.

`classify` searches for the groups of tiles that the mask may keep (tile_search.py), and evaluates it on those tiles
that bounds leave in doubt (tile_classes.py). It records a group as two words, with a bit for each tile: which keep a
score, and which hide one. `list` turns the records into a list of tiles.

Memory stays linear in the lengths. A block that keeps more than MAX_ENTRIES tiles lists cells of 2, 4 or more
neighbours. One whose tiles lie in more than MAX_ENTRIES groups visits its whole range.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop, when
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on, greatest_sizes, reads_each_score, varies_by_batch
from attncc.passes.target import Tiling

from .blocks import bit_length
from .node import Program, TiledNode, filled
from .reach import Reach
from .tensors import KernelBuilder, Kernels, split_number
from .tile_classes import HIDES, KEEPS, class_of
from .tile_scheduler import TileScheduler, needs_scheduler
from .tile_search import BlockSearch, TileSearch, as_bits, each_bit

MAX_ENTRIES = 1024  # of a block's list, and of its records
STRIPS = 4  # the most programs that share a tile's rows
WHOLE_RANGE = 30  # the shift of a cell that holds any number of tiles
FULL_COST, PARTIAL_COST = 2, 3  # a mask adds about half to a tile's time


class Record(IntEnum):
    GROUP, KEEPS, HIDES = range(3)


class Header(IntEnum):
    """Of a list, whose cells have 2^SHIFT tiles. Each entry after it is twice a cell's first tile, plus 1 if full."""

    TILES, SHIFT = range(2)


@dataclass(frozen=True)
class KvIterator:
    """The steps of the main loop. `tile_at` gives a step's KV block, and whether the mask keeps all of it."""

    start: Val
    stop: Val
    tile_at: Callable[[Val], tuple[Val, Val]]

    def reversed(self) -> KvIterator:
        return replace(self, tile_at=lambda step: self.tile_at(self.stop - 1 - (step - self.start)))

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


class BlockSparseIndices:
    """The constructor adds the kernels."""

    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.flash, self.tiling, plain = flash, tiling, kernels.target.plain_tiling
        self.by_batch, self.by_head = varies_by_batch(flash, "mask"), depends_on(flash, "mask", "h")
        self.most_tiles = -(-greatest_sizes(flash)[2 if tiling.dkdv else 3] // tiling.block_n)
        self.lists = kernels.allocate("i32", lambda kernel: [*self.rows(kernel), self._room(kernel, 1) + len(Header)])
        self.counts = kernels.allocate("i32", self.rows)  # of a block's records
        self.costs = kernels.allocate("i32", self.rows)  # of its tiles, if all that are in doubt are partial
        self.scheduler = TileScheduler(kernels, tiling, self.costs) if needs_scheduler(kernels.target, tiling) else None
        self.reach = Reach(kernels, self.rows) if tiling.ordered_dq else None
        self.search = TileSearch(kernels, flash, tiling)
        self.records = kernels.allocate("i32", self._shape_of_records)
        with kernels.kernel("classify", plain) as kernel:
            self._classify(kernel)
        with kernels.kernel("list", plain) as kernel:
            self._list(kernel)

    def rows(self, kernel: KernelBuilder) -> list[Val]:
        """The batches, heads and blocks that have a list."""
        blocks = TiledNode(self.flash, kernel, self.tiling).blocks
        batches = blocks.batches if self.by_batch else minimum(blocks.batches, 1)
        return [batches, blocks.head_groups if self.by_head else minimum(blocks.head_groups, 1), blocks.per_head]

    def _room(self, kernel: KernelBuilder, tiles: int) -> Val:
        """The entries that a block needs, if each stands for that many tiles."""
        columns = TiledNode(self.flash, kernel, self.tiling).columns.seqlen.storage
        return minimum(ceil_div(columns, self.tiling.block_n * tiles), MAX_ENTRIES)

    def _sharing(self, kernel: KernelBuilder) -> tuple[Val, Val]:
        """If blocks are too few to fill the device: the programs that share a block's groups, and that share a group.

        Each repeats the search, so there are many only where bounds will leave most tiles in doubt.
        """
        doubts = self.flash.non_empty is None or reads_each_score(self.flash.mask)
        programs = kernel.target.parallel_programs * (32 if doubts else 8)
        spare = maximum(programs // maximum(reduce(Val.__mul__, self.rows(kernel)), 1), 1)
        ways = maximum(minimum(spare, self._room(kernel, self.search.fan_out)), 1)
        return ways, minimum(constant(1) << bit_length(spare // ways) - 1, self.search.fan_out * STRIPS)

    def _shape_of_records(self, kernel: KernelBuilder) -> list[Val]:
        groups, shares = self._room(kernel, self.search.fan_out), self._sharing(kernel)[1]
        return [*self.rows(kernel), groups, constant(len(Record)), shares]

    def _classify(self, kernel: KernelBuilder) -> None:
        node, (batches, heads, blocks) = TiledNode(self.flash, kernel, self.tiling), self.rows(kernel)
        records, (ways, shares) = kernel.buffer(self.records, written=True), self._sharing(kernel)
        with kernel.grid(batches * heads * blocks * ways * shares) as number:
            share, way, block, head, batch = split_number(number, shares, ways, blocks, heads)
            search = self.search.of(node.program(batch, head, block))

            def visit(group: Val, state: list[Val]) -> list[Val]:
                count, cost, stop = state
                non_empty = search.non_empty(0, group)
                is_full, visible = non_empty & search.is_full(group), as_bits(non_empty)
                with when(visible.ne(0) & (count % ways).eq(way) & (count < MAX_ENTRIES)):
                    words = self._resolve(search, group, non_empty & ~is_full, share, shares)
                    for field, x in zip(Record, (group, words[0] | as_bits(is_full), words[1] | ~visible), strict=True):
                        tile.StoreScalarOp.create([x, records, batch, head, block, count, constant(field), share])
                costs = where(non_empty, where(is_full, FULL_COST, PARTIAL_COST), 0)
                stop = (
                    where(visible.ne(0), group * self.search.fan_out + bit_length(visible), stop)
                    if self.reach
                    else stop
                )
                return [count + visible.ne(0).to("i32"), cost + tile.ReduceAllOp.build("sum", costs), stop]

            *totals, stop = search.each_group([constant(0)] * 3, visit)
            with when((share | way).eq(0)):
                for buffer, x in zip((self.counts, self.costs), totals, strict=True):
                    tile.StoreScalarOp.create([x, kernel.buffer(buffer, written=True), batch, head, block])
                if self.reach:  # larger cells may hold tiles past the last that was found
                    stop = where(totals[0] * self.search.fan_out > MAX_ENTRIES, search.stop, stop)
                    self.reach.record(kernel, [batch, head, block], stop)

    def _resolve(self, search: BlockSearch, group: Val, doubtful: Val, share: Val, shares: Val) -> list[Val]:
        """A share's bits of a record's two words. Shares take different tiles, and if there are enough, strips."""
        fan_out = self.search.fan_out
        strips, own = maximum(shares // fan_out, 1), (tile.IotaOp.build(0, fan_out) & shares - 1).eq(share % fan_out)

        def add(place: Val, words: list[Val]) -> list[Val]:
            found = class_of(search.program, group * fan_out + place, share // fan_out, strips)
            return [x | (found & bit).ne(0).to("i32") << place for x, bit in zip(words, (KEEPS, HIDES), strict=True)]

        return each_bit(as_bits(doubtful & own), [constant(0)] * 2, add)

    def _record(self, kernel: KernelBuilder, row: list[Val], number: Val) -> list[Val]:
        """The union of its shares."""
        records, rows = kernel.buffer(self.records), kernel.tiling.block_m
        shares = tile.TensorOp.defining(records).sizes[-1]

        def join(first: Val, words: list[Val]) -> list[Val]:
            share = minimum(first + tile.IotaOp.build(0, rows), shares - 1)
            return [words[n] | tile.GatherOp.build(records, [*row, number, constant(n), share]) for n in Record]

        words = loop(0, shares, rows, [filled(0, "i32", rows, 1)] * len(Record), join, unroll=False)
        return [tile.ReduceAllOp.build("or", x) for x in words]

    def _cells(self, keeps: Val, shift: Val) -> Val:
        """Flags the first tile of each cell that keeps a score."""
        places = tile.IotaOp.build(0, self.search.fan_out)
        return (places & (constant(1) << shift) - 1).eq(0) & _in_cell(keeps, places, shift).ne(0)

    def _shift(self, kernel: KernelBuilder, row: list[Val], count: Val) -> Val:
        """The least with which the list fits."""
        fan_out = self.search.fan_out
        if self.most_tiles <= MAX_ENTRIES:
            return constant(0)

        def add(number: Val, sums: list[Val]) -> list[Val]:
            keeps = self._record(kernel, row, number)[Record.KEEPS]
            return [x + self._cells(keeps, constant(shift)).to("i32") for shift, x in enumerate(sums)]

        zeros = [filled(0, "i32", fan_out, 1)] * (fan_out.bit_length() - 1)
        sums = loop(0, where(count * fan_out > MAX_ENTRIES, count, 0), 1, zeros, add, unroll=False)
        return reduce(Val.__add__, ((tile.ReduceAllOp.build("sum", x) > MAX_ENTRIES).to("i32") for x in sums))

    def _list(self, kernel: KernelBuilder) -> None:
        node, (batches, heads, blocks) = TiledNode(self.flash, kernel, self.tiling), self.rows(kernel)
        lists, fan_out = kernel.buffer(self.lists, written=True), self.search.fan_out
        with kernel.grid(batches * heads * blocks) as number:
            row = split_number(number, blocks, heads)[::-1]
            search, count = self.search.of(node.program(*row)), tile.GatherOp.build(kernel.buffer(self.counts), row)

            def put(place: Val, x: Val) -> None:
                tile.StoreScalarOp.create([x, lists, *row, place])

            def list_cells() -> list[Val]:
                shift = self._shift(kernel, row, count)

                def of_record(number: Val, state: list[Val]) -> list[Val]:
                    group, keeps, hides = self._record(kernel, row, number)

                    def append(place: Val, state: list[Val]) -> list[Val]:
                        first = group * fan_out + place
                        put(state[0], first * 2 + _in_cell(hides, place, shift).eq(0).to("i32"))
                        return [state[0] + 1, state[1] + minimum(constant(1) << shift, search.stop - first)]

                    return each_bit(keeps if shift.constant == 0 else as_bits(self._cells(keeps, shift)), state, append)

                return [loop(0, count, 1, [constant(len(Header)), constant(0)], of_record, unroll=False)[1], shift]

            def list_range() -> list[Val]:
                put(constant(len(Header)), search.start * 2)
                return [search.stop - search.start, constant(WHOLE_RANGE)]

            if self.reach:
                self.reach.scan(kernel, row, search.program.block.first_row // self.tiling.block_m)
            if self.scheduler:
                self.scheduler.sort(kernel, *row)
            fits = (count <= MAX_ENTRIES) | (self.most_tiles <= MAX_ENTRIES * fan_out)
            for field, x in zip(Header, branch(fits, list_cells, list_range), strict=True):
                put(constant(field), x)

    def _row_of(self, program: Program) -> list[Val]:
        batch, block = program.block.place
        return [batch if self.by_batch else constant(0), program.block.heads if self.by_head else constant(0), block]

    def reach_before(self, program: Program) -> Val:
        """The stop of the tiles that the earlier blocks of its sequence visit. It needs `ordered_dq`."""
        assert self.reach
        return tile.GatherOp.build(program.node.kernel.buffer(self.reach.before), self._row_of(program))

    def iterator(self, program: Program) -> KvIterator:
        """Only the last cell of a list can be short, so a step's cell and its place in that follow from a shift."""
        lists, row = program.node.kernel.buffer(self.lists), self._row_of(program)

        def read(place: Val) -> Val:
            return tile.GatherOp.build(lists, [*row, place])

        shift = read(constant(Header.SHIFT)) if self.most_tiles > MAX_ENTRIES else constant(0)

        def tile_at(step: Val) -> tuple[Val, Val]:
            entry = read((step >> shift) + len(Header))
            return (entry >> 1) + (step & (constant(1) << shift) - 1), (entry & 1).ne(0)

        return KvIterator(constant(0), read(constant(Header.TILES)), tile_at)


def _in_cell(bits: Val, place: Val, shift: Val) -> Val:
    """The 2^shift bits from `place` on."""
    return bits >> place & constant(-1) >> 32 - (constant(1) << shift)
