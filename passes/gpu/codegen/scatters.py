"""Atomic scatters. A warp first sums its f32 terms along every direction in which their indices stay the same.

For a 16 x 64 part of a tile, that leaves one sum for t[h], 16 for t[row], 64 for t[column] and 79 for t[i - j], each
in one lane. The order of these additions is fixed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, constant, where
from attncc.passes.support import superaccumulator

from .fragments import Fragment
from .gathers import offsets_of, rematerialised
from .memory import GlobalTensor
from .spreading import on_diagonals
from .thread import Thread
from .walker import Walker

Addend = list[Val]  # a term, and then those of its indices that are tiles


def scatter(walker: Walker, op: tile.ScatterOp) -> None:
    thread, tensor, terms = walker.thread, walker.lowered[op.tensor], walker.whole(op.tile)
    if (addends := _reduced(walker, op, terms)) is not None:
        places = [_offset(walker, op, addend[1:]) for addend in addends]
        pairs = zip(places, (addend[0] for addend in addends), strict=True)
    else:
        offsets = offsets_of(tensor, [rematerialised(walker, x) for x in op.indices])
        pairs = zip(offsets.expanded(len(terms.rows), len(terms.rows[0])).flat(), terms.flat(), strict=True)
    adds = thread.start(1).eq(0) if op.tile.shape[1] == 1 else constant(True, "i1")  # one lane of a row's replicas
    for at, term in pairs:
        with when(adds & term.ne(0)):
            _add(thread, op.kind, tensor, at, term)


def _add(thread: Thread, kind: str, tensor: GlobalTensor, at: Val, term: Val) -> None:
    if kind != "exact_sum":
        thread.atomic(kind, tensor.memory, at, term)
        return
    word, *parts = superaccumulator.split(term)
    for n, part in enumerate(parts):
        thread.atomic("sum", tensor.memory, at + (word + n).to("i64") * tensor.strides[-1], part)


def _offset(walker: Walker, op: tile.ScatterOp, varying: Sequence[Val]) -> Val:
    remaining = iter(varying)
    indices = [Fragment.of(next(remaining)) if x.is_tile else walker.fragment(x) for x in op.indices]
    return offsets_of(walker.lowered[op.tensor], indices).scalar


def _reduced(walker: Walker, op: tile.ScatterOp, terms: Fragment) -> list[Addend] | None:
    """None for integers, and if every element may have indices of its own."""
    thread, varying = walker.thread, [x for x in op.indices if x.is_tile]
    if not op.tile.is_float or min(op.tile.shape) == 1:
        return None
    down, across = (list(walker.layout.lane_bits(axis)) for axis in (0, 1))
    by_row, by_column = (any(x.shape[axis] > 1 for x in varying) for axis in (0, 1))
    if by_row and by_column:
        if not walker.diagonal.issuperset(varying):
            return None
        rows, columns = (walker.layout.offsets(axis, size) for axis, size in enumerate(op.tile.shape))
        sums = dict[int, Val]()
        for number, term in zip((c - r for r in rows for c in columns), terms.flat(), strict=True):
            sums[number] = sums[number] + term if number in sums else term
        numbers, totals = zip(*thread.merge_diagonals(sums), strict=True)
        addends = [list(x) for x in zip(totals, *(on_diagonals(walker, x, numbers) for x in varying), strict=True)]
        return thread.merge_runs(addends)
    indices = [rematerialised(walker, x) for x in varying]
    if by_column:
        lines = enumerate(zip(*terms.rows, strict=True))
        addends = [[_sum(line), *(x.at(0, n) for x in indices)] for n, line in lines]
        return thread.merge_runs(_across_lanes(thread, addends, down[::-1]))
    if by_row:
        addends = [[_sum(line), *(x.at(n, 0) for x in indices)] for n, line in enumerate(terms.rows)]
        return thread.merge_runs(_across_lanes(thread, addends, across))
    return _across_lanes(thread, [[_sum(terms.flat()), *(x.scalar for x in indices)]], across + down)


def _sum(terms: Sequence[Val]) -> Val:
    """Two chains hide the latency of an addition."""
    return reduce(Val.__add__, [reduce(Val.__add__, chain) for chain in (terms[::2], terms[1::2]) if chain])


def _across_lanes(thread: Thread, addends: list[Addend], bits: Iterable[int]) -> list[Addend]:
    """Sums each addend over the lanes that differ in `bits`, which agree on its indices. One of them gets the sum.

    At each bit, a lane keeps half of its addends and sends the rest: 16 over 8 lanes take 14 shuffles, not 48.
    """
    spare = 0
    for bit in bits:
        half, is_upper = len(addends) // 2, (thread.lane & bit).ne(0)
        if len(addends) % 2:
            addends, spare = [[x + thread.shuffle_xor(x, bit), *indices] for x, *indices in addends], spare | bit
            continue
        pairs, addends = zip(addends[:half], addends[half:], strict=True), []
        for lower, upper in pairs:
            kept, *indices = (where(is_upper, y, x) for x, y in zip(lower, upper, strict=True))
            addends.append([kept + thread.shuffle_xor(where(is_upper, lower[0], upper[0]), bit), *indices])
    return [[where((thread.lane & spare).eq(0), x, 0.0), *indices] for x, *indices in addends]
