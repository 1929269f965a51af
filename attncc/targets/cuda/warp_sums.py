"""Sums between the lanes of a warp, which leave fewer terms for atomics to add."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from attncc.dialects.core.control import branch
from attncc.dialects.core.values import Val, constant, where

from . import ptx


def merge_diagonals(lane: Val, sums: dict[int, Val]) -> list[tuple[Val, Val]]:
    """For an MMA accumulator: lane 4r + t starts at row r and column 2t, so its sum n is of the diagonal n + 2t - r.

    Gives diagonals and their whole sums. Each pair has 32 diagonals, in order from lane to lane.
    """
    r, t, zero = lane // 4, lane % 4, constant(0.0, "f32")
    own = {n: x for n, x in sums.items() if n % 8 == 0}
    # An odd sum goes to the lane a row up. From the top row that is the bottom one, 8 columns on.
    merged = {}
    for n in sorted({*own, *(n + 8 for n in own)}):
        x = ptx.shuffle(where(r.eq(0), sums.get(n - 7, zero), sums.get(n + 1, zero)), lane + 4)
        merged[n] = own[n] + x if n in own else x
    # Now a lane's diagonals are all `place` modulo 8, as are those of one lane for each other t.
    place, is_below = 2 * t - r & 7, 2 * t < r
    aligned = {
        n: where(is_below, merged.get(n + 8, zero), merged.get(n, zero)) for n in sorted({*own, *(n - 8 for n in own)})
    }
    found: list[tuple[int, Val]] = []
    for first in aligned:
        if not found or first >= found[-1][0] + 32:
            four = [aligned.get(first + 8 * n) for n in range(4)]
            low, high = (_exchange(t, place, 1, *four[n : n + 2]) for n in (0, 2))
            total = _exchange(t, place, 2, low, high)
            assert total is not None
            found.append((first, ptx.shuffle(total, _lane_of(lane // 8, lane % 8))))
    return [(lane + first, x) for first, x in found]


def _lane_of(t: Val, place: Val) -> Val:
    return (2 * t - place & 7) * 4 + t


def _exchange(t: Val, place: Val, bit: int, low: Val | None, high: Val | None) -> Val | None:
    """Of two lanes whose t differ in that bit, the first gets the sum of both `low`, and the second of both `high`."""
    if low is None and high is None:
        return None
    is_second, (low, high) = (t & bit).ne(0), (constant(0.0, "f32") if x is None else x for x in (low, high))
    return where(is_second, high, low) + ptx.shuffle(where(is_second, low, high), _lane_of(t ^ bit, place))


def merge_runs(lane: Val, addends: list[list[Val]]) -> list[list[Val]]:
    """A segmented sum. Atomics to one address are served one at a time, and a bucket takes many diagonals."""

    def ends_of(indices: Sequence[Val]) -> Val:
        """A bit for each lane that is the last of its run."""
        differs = reduce(Val.__or__, (x.ne(_down(x, 1)) for x in indices))
        return ptx.asm("vote.sync.ballot.b32 $0, $1, -1;", differs, gives=["i32"])[0] | 1 << 31

    terms, ends = [addend[0] for addend in addends], [ends_of(addend[1:]) for addend in addends]

    def merged() -> list[Val]:
        sums = terms
        for step in (1, 2, 4, 8, 16):
            reaches = ((word >> lane & (1 << step) - 1).eq(0) for word in ends)
            sums = [x + where(inside, _down(x, step), 0.0) for x, inside in zip(sums, reaches, strict=True)]
        return [where(((word << 1 | 1) >> lane & 1).ne(0), x, 0.0) for x, word in zip(sums, ends, strict=True)]

    sums = branch(reduce(Val.__and__, ends).ne(-1), merged, lambda: terms)
    return [[x, *addend[1:]] for x, addend in zip(sums, addends, strict=True)]


def _down(x: Val, lanes: int) -> Val:
    return ptx.asm(f"shfl.sync.down.b32 $0, $1, {lanes}, 31, -1;", x, gives=[x.element])[0]
