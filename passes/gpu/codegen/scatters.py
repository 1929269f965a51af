"""Atomic scatters. A warp first sums its f32 terms along every direction in which their indices stay the same.

For a 16 x 64 part of a tile, that leaves one sum for t[h], 16 for t[row], 64 for t[column] and 79 for t[i - j], each
in one lane. The order of these additions is fixed.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import branch, when
from attncc.dialects.core.values import Val, constant, maximum, where
from attncc.passes.support import superaccumulator

from .affine_indices import AffineIndex
from .fragments import Fragment, plus
from .gathers import offsets_of, rematerialised, unclamped
from .memory import GlobalTensor
from .spread import from_lane
from .spreading import on_diagonals
from .thread import Thread
from .walker import Walker

Addend = list[Val]  # a term, and then those of its indices that are tiles


def scatter(walker: Walker, op: tile.ScatterOp) -> None:
    thread, tensor, terms = walker.thread, walker.lowered[op.tensor], walker.whole(op.tile)

    def add_all(pairs: Iterable[tuple[Val, Val]], adds: Val) -> list[Val]:
        for at, term in pairs:
            with when(adds & term.ne(0)):
                _add(thread, op.kind, tensor, at, term)
        return []

    if (addends := _reduced(walker, op, terms)) is not None:
        add_all([(_offset(walker, op, indices), x) for x, *indices in addends], constant(True, "i1"))
        return
    indices = [rematerialised(walker, x) for x in op.indices]

    def one_by_one() -> list[Val]:
        offsets = offsets_of(tensor, indices).expanded(len(terms.rows), len(terms.rows[0]))
        adds = thread.start(1).eq(0) if op.tile.shape[1] == 1 else constant(True, "i1")  # one of a row's replicas
        return add_all(zip(offsets.flat(), terms.flat(), strict=True), adds)

    def all_at_once() -> list[Val]:
        combine = maximum if op.kind == "max" else Val.__add__
        total = reduce(combine, terms.flat())
        for bit in (*walker.layout.lane_bits(0), *walker.layout.lane_bits(1)):
            total = combine(total, from_lane(thread, total, thread.lane ^ bit))
        return add_all([(tensor.at([x.at(0, 0) for x in indices]), total)], thread.lane.eq(0))

    branch(_indices_differ(walker, op, indices), one_by_one, all_at_once)


def _indices_differ(walker: Walker, op: tile.ScatterOp, indices: Sequence[Fragment]) -> Val:
    """False if a whole warp adds to one element, as it mostly does for t[segment[i], segment[j]] or a far bucket."""
    thread, varying = walker.thread, [y for x, y in zip(op.indices, indices, strict=True) if x.is_tile]
    follows_columns = any(isinstance(walker.lowered[unclamped(x)[0]], AffineIndex) for x in op.indices)
    if not thread.shuffles_by_lane or op.tile.shape[1] == 1 or op.kind == "exact_sum" or follows_columns:
        return constant(True, "i1")
    firsts = [thread.shuffle(index.at(0, 0), constant(0)) for index in varying]
    gaps = (x ^ first for index, first in zip(varying, firsts, strict=True) for x in index.flat())
    return thread.any_lane(reduce(Val.__or__, gaps, constant(0)).ne(0))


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
        # In this order, the lanes end with neighbouring columns in the same addend, and its atomics coalesce.
        lines = sorted(enumerate(zip(*terms.rows, strict=True)), key=lambda line: line[0] % 2 ** len(down))
        addends = [[_sum(line), *(x.at(0, n) for x in indices)] for n, line in lines]
        return thread.merge_runs(_across_lanes(thread, addends, down[::-1]))
    if by_row:
        addends = [[_sum(line), *(x.at(n, 0) for x in indices)] for n, line in enumerate(terms.rows)]
        return thread.merge_runs(_across_lanes(thread, addends, across))
    return _across_lanes(thread, [[_sum(terms.flat()), *(x.scalar for x in indices)]], across + down)


def _sum(terms: Sequence[Val]) -> Val:
    """Two chains hide the latency of an addition. A product is added by an FMA."""

    def add(total: Val, term: Val) -> Val:
        return plus(Fragment.of(term), Fragment.of(total)).scalar

    return reduce(Val.__add__, [reduce(add, chain) for chain in (terms[::2], terms[1::2]) if chain])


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
