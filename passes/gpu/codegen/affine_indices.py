"""Affine indices and bit masks: a row's key positions, and comparisons of them, in a few registers."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, partial, reduce

from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Number, Val, binary, compare, constant, maximum, minimum, where

from .fragments import Fragment, each

WORD = 32  # bits


def _as_sum(x: Val, depth: int = 6) -> tuple[Hashable, int]:
    """Splits an integer into a tree of non-constant sums and differences, and a constant."""
    if x.constant is not None:
        return (), int(x.constant)
    if not depth or x.owner is None or x.owner.name not in ("arith.addi", "arith.subi"):
        return x, 0
    (left, a), (right, b) = (_as_sum(operand, depth - 1) for operand in operands(x.owner))
    terms = left if right == () else (x.owner.name, left, right)
    return terms, a + b if x.owner.name == "arith.addi" else a - b


@dataclass(frozen=True)
class AffineIndex:
    """An i32 fragment that equals `start`, which has one column, plus a constant for each of the thread's columns.

    Key positions stay in this form through additions. If materialised, they would be hoisted from the main loop and
    take a register each; in this form a mask compares one limit per row with immediates.
    """

    start: Fragment
    steps: Sequence[int]

    def materialise(self) -> Fragment:
        return self.along_diagonals(lambda base: base, int)

    def to_float(self, element: str) -> Fragment:
        """Converts once per row, since conversions share the special function unit with the exponentials."""
        return self.along_diagonals(lambda base: base.to(element), float)

    def along_diagonals(self, convert: Callable[[Val], Val], number: Callable[[int], Number]) -> Fragment:
        """Rows whose starts differ by a constant, as those of i - j do, share their equal entries.

        Values computed or loaded from only those are then shared too, which nearly halves the work of a relative bias.
        """
        bases: dict[Hashable, tuple[Val, int]] = {}
        entry, rows = cache(lambda base, step: base + number(step) if step else base), []
        for (start,) in self.start.rows:
            terms, offset = _as_sum(start)
            if terms not in bases:
                bases[terms] = convert(start), offset
            base, first = bases[terms]
            rows.append([entry(base, offset - first + step) for step in self.steps])
        return Fragment(rows)

    def _limits(self, other: Fragment) -> Fragment:
        """Per-row limits, such that comparing the steps with them equals comparing `self` with `other`."""
        low, high = min(self.steps) - 1, max(self.steps) + 1

        def limit(x: Val, start: Val) -> Val:
            # A difference that wraps has the wrong sign. Clamped in i64, LLVM would make every comparison 64 bits wide.
            gap = x - start
            return where(x > start, where(gap < 0, high, gap), where(gap > 0, low, gap))

        return each(limit, other, self.start)

    def compare(self, predicate: str, other: Fragment) -> Fragment:
        """`self PREDICATE other`, for a signed predicate and an `other` of one column."""
        steps = Fragment([[constant(step) for step in self.steps]])
        return each(lambda step, x: compare(predicate, step, x), steps, self._limits(other))

    def compare_in_bits(self, predicate: str, other: Fragment, vec: int, period: int) -> BitMask:
        """`compare` as a bit mask, for <, <=, > and >=. The steps, 32 at most, come `vec` in each `period`."""
        falls, count = self.steps[-1] < 0, len(self.steps)
        below, strict = predicate.startswith("sl") != falls, predicate.endswith("t")

        def word(limit: Val) -> Val:
            limit = maximum(minimum(limit, period * WORD), -period * WORD)
            stop = maximum((-limit if falls else limit) + int(below != strict), 0)
            first = stop // period * vec + minimum(stop % period, vec)  # how many |steps| are below `stop`
            rest = where(first < WORD, constant(-1) << (first & WORD - 1), 0)
            return ~rest if below else rest

        return BitMask(each(word, self._limits(other)), count)


@dataclass(frozen=True)
class BitMask:
    """An i1 fragment of `count` columns: one word of bits per row, ANDed with each of `others`.

    Masks are combined a word at a time.
    """

    words: Fragment
    count: int
    others: tuple[Fragment, ...] = ()

    @staticmethod
    def of(flags: Fragment, count: int) -> BitMask:
        if len(flags.rows[0]) > 1:
            return BitMask(Fragment.of(constant(-1)), count, (flags,))
        return BitMask(each(lambda flag: where(flag, -1, 0), flags), count)

    def combined(self, name: str, other: BitMask) -> BitMask | None:
        """Combines two masks by "andi", "ori" or "xori". None if that cannot be done on the words."""
        if name != "andi" and (self.others or other.others):
            return None
        return BitMask(each(partial(binary, name), self.words, other.words), self.count, self.others + other.others)

    def materialise(
        self, test: Callable[[Val, int], Val], use: Callable[..., Val] = lambda flag: flag, *arguments: Fragment
    ) -> Fragment:
        """Calls `use` on each flag, and its entries of `arguments`, before testing the next bit."""
        numbers, others = Fragment([[constant(n) for n in range(self.count)]]), len(self.others)

        def entry(word: Val, number: Val, *rest: Val) -> Val:
            return use(reduce(Val.__and__, rest[:others], test(word, int(number.constant or 0))), *rest[others:])

        return each(entry, self.words, numbers, *self.others, *arguments)
