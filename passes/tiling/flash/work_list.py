"""Schedules a batch by its true lengths, on the device. The host reads nothing, so one CUDA graph serves any batch.

A small kernel, `plan`, prices each sequence by the key tiles that its queries see. It splits the long ones, so that no
unit of work is a large share of the whole, and lists the units with the largest first. Programs take them in that
order as they become free. Only the sequences that were split reach the combine kernel.

    key tiles   splits   entries
    4           1        7               An entry stands for a unit in each head group and each part of v's columns.
    235         6        0 to 5          It names only its sequence, whose record has the rest.
    30          1        6

The order and the splits depend on the lengths alone, so the results do not depend on which program takes which unit.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from enum import IntEnum

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop, repeat, when
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on
from attncc.passes.target import Tiling

from .inlining import Hooks
from .node import Program, TiledNode, filled
from .sequence_checks import SequenceFaults, is_disordered
from .split_kv import MAX_SPLITS, MAX_TILES, MAX_WAVES, OVERHEAD, Splits, splits_for
from .static_schedule import Run, Unit
from .tensors import Buffer, KernelBuilder, Kernels, split_number

# Splits are rounded to the nearest, so split sequences have at most 4/3 of MAX_WAVES waves of units.
SPLIT_WAVES = math.ceil(MAX_WAVES * 4 / 3)
ROWS_PER_TILE = 32  # storing and merging that many rows of partial results takes about as long as a key tile
WAVES_OF_SMALL_PROGRAMS = 8  # the most that the plan and the combine kernel launch; each then loops


class Field(IntEnum):
    """Of a sequence's record. The first three are sums over the sequences before it, for one head group."""

    FIRST_ENTRY, FIRST_STRIP, FIRST_ROW, SPLITS = range(4)


class Total(IntEnum):
    """The first two are the queue of `tile.grid`."""

    UNITS, TAKEN, STRIPS = range(3)


@dataclass(frozen=True)
class _Work:
    """A sequence's work for one head group. All are 0 if another kernel takes it."""

    rows: Val  # in its real blocks
    real: Val  # blocks with a query
    padding: Val  # blocks that are only set to zero
    tiles: Val  # of keys, in its last real block


@dataclass(frozen=True)
class _Granularity:
    """A block of `longest` tiles has `splits` splits, and any other in proportion."""

    longest: Val
    splits: Val

    def of(self, work: _Work) -> Val:
        return maximum((work.tiles * self.splits + self.longest // 2) // self.longest, 1)


class WorkList:
    """The constructor adds the plan kernel. The combine kernel takes strips of `strip` rows."""

    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling, parts: int, strip: int) -> None:
        self.flash, self.tiling, self.parts, self.strip = flash, tiling, parts, strip
        self.wave = kernels.target.parallel_programs
        self.totals = kernels.allocate("i32", lambda kernel: [constant(len(Total))])
        self.records = kernels.allocate("i32", lambda kernel: [self._sequences(kernel), constant(len(Field))])
        self.entries = kernels.allocate("i32", lambda kernel: [self._most_entries(kernel)])
        self.strips = kernels.allocate("i32", lambda kernel: [self._most_strips(kernel)])
        self.faults = SequenceFaults.of(kernels, flash)
        with kernels.kernel("plan", Tiling(2 * kernels.target.plain_tiling.block_m, 1)) as kernel:  # a sequence a row
            self._plan(kernel)

    # What the host can bound from the sizes

    def _node(self, kernel: KernelBuilder) -> TiledNode:
        return TiledNode(self.flash, kernel, self.tiling)

    def _sequences(self, kernel: KernelBuilder) -> Val:
        blocks = self._node(kernel).blocks
        return where(blocks.count > 0, blocks.sequences + int(blocks.seqlen.packed), 0)

    def _most_split_units(self, kernel: KernelBuilder) -> Val:
        """For one head group and one part of the columns."""
        node = self._node(kernel)
        tiles = ceil_div(node.columns.seqlen.storage, self.tiling.block_n)
        most = SPLIT_WAVES * self.wave // maximum(node.blocks.head_groups * self.parts, 1)
        blocks = minimum(node.blocks.batches * node.blocks.per_head, most)
        return minimum(blocks * minimum(tiles, MAX_SPLITS), most) if self.tiling.split_kv else constant(0)

    def _most_entries(self, kernel: KernelBuilder) -> Val:
        blocks = self._node(kernel).blocks
        return blocks.batches * blocks.per_head + self._most_split_units(kernel)

    def _most_rows(self, kernel: KernelBuilder) -> Val:
        blocks = self._node(kernel).blocks
        return minimum(blocks.seqlen.storage * blocks.group, self.tiling.block_m)

    def _most_strips(self, kernel: KernelBuilder) -> Val:
        return self._most_split_units(kernel) // 2 * ceil_div(self._most_rows(kernel), self.strip)

    def partial_rows(self, kernel: KernelBuilder) -> Val:
        return self._most_split_units(kernel) * self._node(kernel).blocks.head_groups * self._most_rows(kernel)

    # The plan kernel

    def _work(self, node: TiledNode, sequence: Val) -> _Work:
        """Of one sequence, or of a tile of them. One past the last has none."""
        blocks, flash, count = node.blocks, self.flash, self._sequences(node.kernel)
        b, span, stored = blocks.sequence(minimum(sequence, count - 1))
        stored = where((sequence < count) & blocks.takes(span), stored * blocks.group, 0)
        real = ceil_div(minimum(span.length * blocks.group, stored), blocks.rows)
        start, stop = constant(0), node.columns.seqlen.span(b).length
        if flash.key_range is not None and not depends_on(flash, "key_range", "h"):
            first, last = maximum(real - 1, 0) * blocks.rows // blocks.group, maximum(span.length - 1, 0)
            hooks = Hooks(flash, node.kernel, b, constant(0), (span.length, stop))
            start, last_key = hooks.of_head(flash.key_range, first, last)
            stop = minimum(stop, last_key)
        tiles = ceil_div(stop, self.tiling.block_n) - start // self.tiling.block_n
        tiles = where((real > 0) & (start < stop), minimum(tiles, MAX_TILES), 0)
        return _Work(minimum(real * blocks.rows, stored), real, ceil_div(stored, blocks.rows) - real, tiles)

    def _sizes(self, work: _Work, splits: Val) -> list[Val]:
        """What a sequence adds to each of the sums in `Field`."""
        rows = where(splits > 1, work.rows, 0)
        return [work.real * splits + work.padding, ceil_div(rows, self.strip), rows * splits]

    def _survey(self, node: TiledNode) -> tuple[_Granularity, Val]:
        """One pass over the batch. It also tells whether packed offsets are out of order."""
        kernel, rows = node.kernel, node.kernel.tiling.block_m

        def add(first: Val, sums: list[Val]) -> list[Val]:
            sequences = first + tile.IotaOp.build(0, rows)
            work = self._work(node, sequences)
            real, tiles = work.real.to("f32"), work.tiles.to("f32")
            disordered = is_disordered(node.blocks.seqlen, sequences) if self.faults else constant(False, "i1")
            terms = [real, real * tiles, work.rows.to("f32") * tiles, where(disordered, constant(1.0, "f32"), 0.0)]
            return [maximum(sums[0], tiles), *map(Val.__add__, sums[1:], terms)]

        sums = loop(0, self._sequences(kernel), rows, [filled(0.0, "f32", rows, 1)] * 5, add, unroll=False)
        longest = maximum(tile.ReduceAllOp.build("max", sums[0]), 1.0)
        blocks, tiles, row_tiles, disordered = (tile.ReduceAllOp.build("sum", x) for x in sums[1:])
        if not self.tiling.split_kv:
            return _Granularity(longest.to("i32"), constant(1)), disordered > 0.0
        # The batch is priced as equal blocks of the greatest length, as many as its tiles would make.
        copies = (node.blocks.head_groups * self.parts).to("f32")
        equal = maximum(minimum(tiles / longest * copies + 0.99, 2.0**20).to("i32"), 1)
        overhead, most = (row_tiles / maximum(tiles, 1.0)).to("i32") // ROWS_PER_TILE + OVERHEAD, longest.to("i32")
        splits = splits_for(equal, most, self.wave, overhead)
        # Uneven blocks fill no whole waves. Smaller units even out the end, while they are worth their overhead.
        finer = minimum(minimum(MAX_WAVES * self.wave // equal, most // (4 * overhead)), MAX_SPLITS)
        splits = where(blocks * longest > tiles * 1.25, maximum(splits, finer), splits)
        return _Granularity(most, splits), disordered > 0.0

    def _sums_before(self, node: TiledNode, granularity: _Granularity, own: Val, sorts: Val) -> list[Val]:
        """Over the sequences that come before `own`: those with larger units if it `sorts`, and then by number."""
        rows = node.kernel.tiling.block_m

        def priority(work: _Work, splits: Val) -> Val:
            return where(sorts, work.tiles // splits, 0)

        own_priority = priority(work := self._work(node, own), granularity.of(work))

        def add(first: Val, sums: list[Val]) -> list[Val]:
            others = first + tile.IotaOp.build(0, rows)
            splits = granularity.of(work := self._work(node, others))
            before = priority(work, splits) + (others < own).to("i32") > own_priority
            return [x + where(before, size, 0) for x, size in zip(sums, self._sizes(work, splits), strict=True)]

        sums = loop(0, self._sequences(node.kernel), rows, [filled(0, "i32", rows, 1)] * 3, add, unroll=False)
        return [tile.ReduceAllOp.build("sum", x) for x in sums]

    def _plan(self, kernel: KernelBuilder) -> None:
        """A planner for each sequence finds its place by a pass over all, so none waits for another.

        That is quadratic, so in a very large batch a planner takes a run of sequences, and they keep their order.
        One more planner comes after them all, and writes the totals. Any further programs check the pages.
        """
        node, sequences = self._node(kernel), self._sequences(kernel)
        run = maximum(ceil_div(sequences, WAVES_OF_SMALL_PROGRAMS * self.wave), 1)
        planners = where(sequences > 0, ceil_div(sequences, run) + 1, 0)
        checkers = where(sequences > 0, self.faults.programs(kernel), 0) if self.faults else 0
        records, totals = (kernel.buffer(x, written=True) for x in (self.records, self.totals))

        def plan(number: Val) -> list[Val]:
            granularity, disordered = self._survey(node)
            own = minimum(number * run, sequences)
            sums = self._sums_before(node, granularity, own, run.eq(1))

            def enter(sequence: Val, sums: list[Val]) -> list[Val]:
                splits = granularity.of(work := self._work(node, sequence))
                for field, x in zip(Field, [*sums, splits], strict=True):
                    tile.StoreScalarOp.create([x, records, sequence, constant(field)])
                stops = list(map(Val.__add__, sums, self._sizes(work, splits)))
                for buffer, field in ((self.entries, Field.FIRST_ENTRY), (self.strips, Field.FIRST_STRIP)):
                    _fill(kernel, buffer, sums[field], stops[field], sequence)
                return stops

            loop(own, where(disordered, own, minimum(own + run, sequences)), 1, sums, enter, unroll=False)
            with when(own.eq(sequences)):
                units = sums[Field.FIRST_ENTRY] * node.blocks.head_groups * self.parts
                for total, x in zip(Total, (units, constant(0), sums[Field.FIRST_STRIP]), strict=True):
                    tile.StoreScalarOp.create([where(disordered, 0, x), totals, constant(total)])
            if self.faults and node.blocks.seqlen.packed:
                with when(disordered):
                    self.faults.overwrite_all(kernel, number, planners)
            return []

        def check(number: Val) -> list[Val]:
            if self.faults:
                self.faults.check(kernel, number)
            return []

        with kernel.grid(planners + checkers) as number:
            branch(number < planners, lambda: plan(number), lambda: check(number - planners))

    # The forward and the combine kernel

    def _record(self, kernel: KernelBuilder, listing: Buffer, entry: Val) -> tuple[Val, list[Val]]:
        sequence, records = tile.GatherOp.build(kernel.buffer(listing), [entry]), kernel.buffer(self.records)
        return sequence, [tile.GatherOp.build(records, [sequence, constant(field)]) for field in Field]

    def _splits(self, program: Program, record: list[Val], rows: Val) -> Splits:
        heads, count = program.node.blocks.head_groups, record[Field.SPLITS]
        first = record[Field.FIRST_ROW] * heads + program.block.heads * rows
        return Splits(count, first, heads * rows, rows, count > 1)

    def initial_row_sum(self, unit: Unit) -> Val:
        program = unit.program
        zero = constant(0.0, self.flash.accumulator)
        return where(self.faults.has_any(program.node.kernel, program.block.b), math.nan, zero) if self.faults else zero

    def forward(self, kernel: KernelBuilder, run: Run) -> None:
        """A sequence's units go by sections of about two waves: a few heads, from their last blocks to their first.

        So a section's programs share k and v in L2, and under a causal mask its short blocks fill the end.
        """
        node = self._node(kernel)
        heads, queue = node.blocks.head_groups, kernel.buffer(self.totals, written=True)
        with kernel.grid(self._most_entries(kernel) * heads * self.parts, queue=queue) as number:
            part, place = split_number(number, self.parts)
            sequence, record = self._record(kernel, self.entries, place // heads)
            work, count = self._work(node, sequence), record[Field.SPLITS] if self.tiling.split_kv else constant(1)
            entries = work.real * count + work.padding
            section = minimum(2 * self.wave // entries + 1, heads)
            place, sections = split_number(place - record[Field.FIRST_ENTRY] * heads, section * entries)
            head, entry = split_number(place, minimum(section, heads - sections * section))
            is_real = entry < work.real * count
            back, split = split_number(entry, maximum(work.real, 1))
            block = where(is_real, work.real - 1 - back, entry - work.real * (count - 1))
            program = Program(node, node.blocks.block_of(sequence, sections * section + head, block))
            if not self.tiling.split_kv:
                run(Unit(number, program, part, None, split))
                return
            splits = self._splits(program, record, work.rows)
            splits = replace(splits, combined=splits.combined & is_real)
            run(Unit(number, program, part, splits, where(is_real, split, 0)))

    def combine(self, node: TiledNode, parts: int, run: Run) -> None:
        kernel, heads = node.kernel, node.blocks.head_groups
        programs = minimum(self._most_strips(kernel) * heads * parts, 2 * WAVES_OF_SMALL_PROGRAMS * self.wave)

        def merge(number: Val) -> None:
            part, head, entry = split_number(number, parts, heads)
            sequence, record = self._record(kernel, self.strips, entry)
            program = Program(node, node.blocks.block_of(sequence, head, entry - record[Field.FIRST_STRIP]))
            splits = self._splits(program, record, self._work(self._node(kernel), sequence).rows)
            run(Unit(number, program, part, splits, constant(0)))

        with kernel.grid(programs) as number:
            strips = tile.GatherOp.build(kernel.buffer(self.totals), [constant(Total.STRIPS)])
            repeat(number, strips * heads * parts, programs, merge, unroll=False)


def _fill(kernel: KernelBuilder, buffer: Buffer, start: Val, stop: Val, value: Val) -> None:
    memory, rows = kernel.buffer(buffer, written=True), kernel.tiling.block_m

    def locate(stop: Val, row: Val) -> list[Val]:
        return [stop - row, minimum(row, tile.TensorOp.defining(memory).sizes[0] - 1)]

    view = kernel.once(("view", memory), lambda: tile.ViewOp.build(memory, 2, locate, axes=(0, tile.NO_AXIS)))
    values = broadcast(value, TypeInfo("tensor", "i32", (rows, 1)))
    repeat(
        start,
        stop,
        rows,
        lambda row: tile.StoreOp.create([values, view, stop, row], axes=(1, tile.NO_AXIS)),
        unroll=False,
    )
