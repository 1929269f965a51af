"""On a GPU: NaN for the sequences whose lengths, offsets or page numbers are out of range.

A decoding step has no time for another launch. So the kernel that makes a work list checks them on the side, and any
other forward over padded queries checks its own, while its first tiles are on their way. The remaining nodes are
followed by a small kernel.
"""

from __future__ import annotations

import math
from functools import reduce
from itertools import product

from attncc.core.options import PAGE_TABLES
from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import ADDRESSING, FlashBackwardOp, FlashOp
from attncc.passes.target import Target

from .faults import NanFill
from .node import Program, filled
from .sequences import PageTable, SeqlenInfo, seen_keys
from .tensors import KernelBuilder, Kernels, split_number

KEYS_PER_PROGRAM, MAX_WAYS = 512, 32  # how the checking kernel splits one sequence's pages over programs
FLAGS, PAGES_PER_FLAG = 8, 256  # and how the plan kernel does
IN_FLIGHT = 4  # tiles of page numbers, in the plan kernel


def _is_unchecked(flash: FlashOp, target: Target) -> bool:
    return not target.host_memory and not set(flash.inputs).isdisjoint(ADDRESSING)


def _checks_itself(flash: FlashOp) -> bool:
    """Not with packed queries: if their offsets decrease, some rows belong to no program."""
    return not isinstance(flash, FlashBackwardOp) and len(flash.q.shape) == 4


def _tables(flash: FlashOp, kernel: KernelBuilder) -> list[PageTable]:
    pools = zip(PAGE_TABLES, (flash.k, flash.v), strict=True)
    return [PageTable(kernel, pool, flash.tensors[name]) for name, pool in pools if name in flash.inputs]


def _count_faults(flash: FlashOp, kernel: KernelBuilder, b: Val, first: Val, stop: Val) -> Val:
    """Checks a sequence's lengths, and its pages from key `first` to `stop`.

    Every row gets the same count, unless the kernel's tiles are one column wide: then the rows share the pages.
    """
    rows, columns, one = kernel.tiling.block_m, kernel.tiling.block_n, constant(1.0, flash.accumulator)
    valid = SeqlenInfo(flash, "q", kernel).is_valid(b) & SeqlenInfo(flash, "kv", kernel).is_valid(b)
    count = where(valid, filled(0.0, one.element, rows, 1), one)
    tables = _tables(flash, kernel)
    axis, step, offsets = (
        (1, columns, range(1)) if columns > 1 else (0, rows * IN_FLIGHT, range(0, rows * IN_FLIGHT, rows))
    )
    spans = [(first // table.page_size, ceil_div(stop, table.page_size)) for table in tables]

    def add(entry: Val, state: list[Val]) -> list[Val]:
        wrong, entries = constant(False, "i1"), entry + tile.IotaOp.build(axis, step // len(offsets))
        for (table, (start, end)), offset in product(zip(tables, spans, strict=True), offsets):
            pages = table.read(b, minimum(entries + (start + offset), end - 1))
            wrong |= (pages < 0) | (pages >= table.pool_size.to(pages.element))
        found = broadcast(where(wrong, one, 0.0), TypeInfo("tensor", one.element, (rows, columns)))
        return [state[0] + (tile.ReduceOp.build("sum", found) if columns > 1 else found)]

    if tables:
        most = where(first < stop, reduce(maximum, [end - start for start, end in spans]), 0)
        (count,) = loop(0, most, step, [count], add, unroll=False)
    return count


def _has_fault(flash: FlashOp, kernel: KernelBuilder, b: Val, way: Val, ways: Val) -> Val:
    """In a sequence's lengths, or in one of `ways` parts of its pages."""
    first, stop = seen_keys(flash, kernel, b, SeqlenInfo(flash, "kv", kernel).span(b).length)
    stop = where(SeqlenInfo(flash, "q", kernel).span(b).length > 0, stop, first)
    share = ceil_div(stop - first, ways)
    faults = _count_faults(flash, kernel, b, first + way * share, minimum(first + (way + 1) * share, stop))
    return tile.ReduceAllOp.build("max", faults) > 0.0


def is_disordered(seqlen: SeqlenInfo, b: Val) -> Val:
    """Whether packed offsets fall after sequence `b`, or do not start at 0. No row is then known to be any one's."""
    if not seqlen.packed:
        return constant(False, "i1")
    start, stop = (seqlen.stated_start(minimum(x, seqlen.sequences)) for x in (b, b + 1))
    return (stop < start) | (b.eq(0) & start.ne(0))


class SequenceFaults:
    """A few flags for each sequence. The plan kernel sets them, and the forward starts from NaN if any is set."""

    def __init__(self, kernels: Kernels, flash: FlashOp) -> None:
        self.flash = flash
        self.flags = kernels.allocate("i32", lambda kernel: [maximum(self.programs(kernel), FLAGS)])

    @staticmethod
    def of(kernels: Kernels, flash: FlashOp) -> SequenceFaults | None:
        return SequenceFaults(kernels, flash) if _is_unchecked(flash, kernels.target) else None

    def _ways(self, kernel: KernelBuilder) -> Val:
        entries = [table.entries for table in _tables(self.flash, kernel)]
        return minimum(ceil_div(reduce(maximum, entries, constant(1)), PAGES_PER_FLAG), FLAGS)

    def programs(self, kernel: KernelBuilder) -> Val:
        return kernel.size(self.flash.score_shape[0]) * self._ways(kernel)

    def check(self, kernel: KernelBuilder, number: Val) -> None:
        ways = self._ways(kernel)
        found = _has_fault(self.flash, kernel, number // ways, number % ways, ways)
        tile.StoreScalarOp.create([found.to("i32"), kernel.buffer(self.flags, written=True), number])

    def has_any(self, kernel: KernelBuilder, b: Val) -> Val:
        ways, flags = self._ways(kernel), kernel.buffer(self.flags)
        places = [b * ways + minimum(ways - 1, n) for n in range(int(ways.constant or FLAGS))]
        return reduce(Val.__or__, [tile.GatherOp.build(flags, [place]) for place in places]).ne(0)

    def overwrite_all(self, kernel: KernelBuilder, number: Val, programs: Val) -> None:
        """One program's share of the heads, in results that are packed."""
        fill, zero = (
            NanFill(self.flash, kernel, dict(zip(self.flash.outputs, self.flash.results, strict=True))),
            constant(0),
        )
        repeat(
            number, fill.heads, programs, lambda h: fill.query_rows(zero, h, zero, fill.queries.storage), unroll=False
        )


def initial_row_sum(program: Program, start: Val, stop: Val) -> Val:
    """0, or NaN if the sequence has a bad length, or a bad page number in that range of key tiles."""
    flash, kernel, count = program.flash, program.node.kernel, program.node.tiling.block_n
    zero = constant(0.0, flash.accumulator)
    if not (_is_unchecked(flash, kernel.target) and _checks_itself(flash)):
        return zero
    first, last = seen_keys(flash, kernel, program.block.b, program.columns.length)
    faults = _count_faults(flash, kernel, program.block.b, maximum(start * count, first), minimum(stop * count, last))
    return where(faults > 0.0, math.nan, zero)


def check_sequences(kernels: Kernels, flash: FlashOp) -> None:
    if not _is_unchecked(flash, kernels.target) or _checks_itself(flash):
        return
    with kernels.kernel("check_sequences", kernels.target.plain_tiling) as kernel:
        fill = NanFill(flash, kernel, dict(zip(flash.outputs, flash.results, strict=True)))
        sequences, ways = kernel.size(flash.score_shape[0]), constant(1)
        if _tables(flash, kernel):
            ways = maximum(minimum(fill.keys.storage // KEYS_PER_PROGRAM, MAX_WAYS), 1)
        with kernel.grid(sequences * ways) as number:
            way, b = split_number(number, ways)
            with when(_has_fault(flash, kernel, b, way, ways)):
                _overwrite(fill, b, sequences)


def _overwrite(fill: NanFill, b: Val, sequences: Val) -> None:
    mixed = is_disordered(fill.queries, b)
    if isinstance(fill.flash, FlashBackwardOp):
        mixed |= is_disordered(fill.keys, b)

    def of_sequence(n: Val) -> None:
        def rows(seqlen: SeqlenInfo) -> tuple[Val, Val]:
            span = seqlen.span(n)
            whole = where(n.eq(0), seqlen.storage, 0) if seqlen.packed else seqlen.storage
            return where(mixed, 0, span.start), where(mixed, whole, span.start + span.length)

        def of_head(h: Val) -> None:
            fill.query_rows(n, h, *rows(fill.queries))
            fill.key_rows(n, h, *rows(fill.keys))

        repeat(0, fill.heads, 1, of_head, unroll=False)

    repeat(where(mixed, 0, b), where(mixed, sequences, b + 1), 1, of_sequence, unroll=False)
    fill.totals()
