"""On a GPU: NaN for the sequences whose lengths, offsets or page numbers are out of range.

A decoding step has no time for another launch, so a forward over padded queries checks its own, while its first tiles
are on their way. Any other node is followed by a small kernel.
"""

from __future__ import annotations

import math

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.values import Val, broadcast, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import ADDRESSING, FlashBackwardOp, FlashOp
from attncc.passes.target import Target

from .faults import NanFill
from .node import Program, filled
from .sequences import PageTable, SeqlenInfo, seen_keys
from .tensors import KernelBuilder, Kernels, split_number

KEYS_PER_PROGRAM, MAX_WAYS = 512, 32  # how the checking kernel splits one sequence's pages over programs


def _is_unchecked(flash: FlashOp, target: Target) -> bool:
    return not target.host_memory and not set(flash.inputs).isdisjoint(ADDRESSING)


def _checks_itself(flash: FlashOp) -> bool:
    """Not with packed queries: if their offsets decrease, some rows belong to no program."""
    return not isinstance(flash, FlashBackwardOp) and len(flash.q.shape) == 4


def _count_faults(flash: FlashOp, kernel: KernelBuilder, b: Val, first: Val, stop: Val) -> Val:
    """Checks a sequence's lengths, and its pages from key `first` to `stop`. Every row gets the same count."""
    rows, columns, one = kernel.tiling.block_m, kernel.tiling.block_n, constant(1.0, flash.accumulator)
    valid = SeqlenInfo(flash, "q", kernel).is_valid(b) & SeqlenInfo(flash, "kv", kernel).is_valid(b)
    count = where(valid, filled(0.0, one.element, rows, 1), one)
    for name, pool in (("page_table_k", flash.k), ("page_table_v", flash.v)):
        if name in flash.inputs:
            table = PageTable(kernel, pool, flash.tensors[name])
            end = where(first < stop, ceil_div(stop, table.page_size), 0)

            def add(entry: Val, state: list[Val], table: PageTable = table, end: Val = end) -> list[Val]:
                pages = table.read(b, minimum(entry + tile.IotaOp.build(1, columns), end - 1))
                wrong = where((pages < 0) | (pages >= table.pool_size.to(pages.element)), one, 0.0)
                wrong = broadcast(wrong, wrong.info._replace(shape=(rows, columns)))
                return [state[0] + tile.ReduceOp.build("sum", wrong)]

            (count,) = loop(first // table.page_size, end, columns, [count], add, unroll=False)
    return count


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
        if any(name.startswith("page_table") for name in flash.inputs):
            ways = maximum(minimum(fill.keys.storage // KEYS_PER_PROGRAM, MAX_WAYS), 1)
        with kernel.grid(sequences * ways) as number:
            way, b = split_number(number, ways)
            first, stop = seen_keys(flash, kernel, b, fill.keys.span(b).length)
            stop = where(fill.queries.span(b).length > 0, stop, first)
            share = ceil_div(stop - first, ways)
            faults = _count_faults(flash, kernel, b, first + way * share, minimum(first + (way + 1) * share, stop))
            with when(tile.ReduceAllOp.build("max", faults) > 0.0):
                _overwrite(fill, b, sequences)


def _overwrite(fill: NanFill, b: Val, sequences: Val) -> None:
    """Where the offsets of packed results are out of order, no row is known to be any one sequence's."""
    mixed = constant(False, "i1")
    for seqlen in (fill.queries, fill.keys)[: 1 + isinstance(fill.flash, FlashBackwardOp)]:
        if seqlen.packed:
            mixed |= (seqlen.start_of(b + 1) < seqlen.start_of(b)) | (b.eq(0) & (seqlen.start_of(b) > 0))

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
