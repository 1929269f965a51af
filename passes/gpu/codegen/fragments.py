"""Fragments: the elements of a tile that one thread holds in its registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, reduce

from attncc.dialects.core.control import operands
from attncc.dialects.core.types import BITS, FLOAT_BITS
from attncc.dialects.core.values import Val, apply, fma


def per_entry(element: str) -> int:
    """How many elements one entry of a fragment holds."""
    return max(32 // FLOAT_BITS.get(element, 32), 1)


def is_sub_word(element: str) -> bool:
    return per_entry(element) > 1


def is_fp8(element: str) -> bool:
    return FLOAT_BITS.get(element) == 8


def access_of(element: str, vec: int) -> tuple[str, int]:
    """The type and the count with which one access moves `vec` neighbouring elements."""
    if not is_sub_word(element):
        return element, vec
    bits = vec * BITS[element]
    return f"i{min(bits, 32)}", max(bits // 32, 1)


@dataclass(frozen=True)
class Fragment:
    """`rows[r][c]` is the thread's r-th row and c-th column. A dimension with one entry is broadcast.

    Narrow floats are packed: an entry is an i32 that holds two or four of the thread's columns, the first lowest.
    A scalar is a fragment of one entry.
    """

    rows: Sequence[Sequence[Val]]

    @staticmethod
    def of(value: Val) -> Fragment:
        return Fragment([[value]])

    @property
    def scalar(self) -> Val:
        ((value,),) = self.rows
        return value

    def at(self, row: int, column: int) -> Val:
        entries = self.rows[row % len(self.rows)]
        return entries[column % len(entries)]

    def expanded(self, rows: int, columns: int) -> Fragment:
        return Fragment([[self.at(r, c) for c in range(columns)] for r in range(rows)])

    def flat(self) -> list[Val]:
        return [x for row in self.rows for x in row]


def each(function: Callable[..., Val], *inputs: Fragment) -> Fragment:
    rows, columns = max(len(x.rows) for x in inputs), max(len(x.rows[0]) for x in inputs)
    once = cache(function)  # entries that are the same values give the same result
    return Fragment([[once(*(x.at(r, c) for x in inputs)) for c in range(columns)] for r in range(rows)])


def _factors(x: Val) -> list[Val]:
    """The factors of `x` if it is a product (for a rescaled accumulator: the old value and its row's scale)."""
    return operands(x.owner) if x.owner is not None and x.owner.name == "arith.mulf" else []


def plus(addend: Fragment, sums: Fragment) -> Fragment:
    """`addend + sums`, as an FMA where the addend is a product."""
    return each(lambda x, total: fma(xs[0], xs[1], total) if (xs := _factors(x)) else x + total, addend, sums)


def times(addend: Fragment, power_of_two: float) -> Fragment:
    """Scales `addend`. A product is scaled through its second factor, which a whole row shares."""
    return each(lambda x: xs[0] * (xs[1] * power_of_two) if (xs := _factors(x)) else x * power_of_two, addend)


def in_groups(items: Sequence[Val], size: int) -> list[Sequence[Val]]:
    return [items[n : n + size] for n in range(0, len(items), size)]


def zero_extend(x: Val) -> Val:
    return apply("arith.extui", x, element="i32")


def into_entries(parts: Sequence[Val], element: str) -> list[Val]:
    """Packs loaded values into a row of a fragment. An incomplete last word repeats the last value."""
    return list(parts) if not is_sub_word(element) or BITS[parts[0].element] == 32 else into_words(parts)


def into_words(parts: Sequence[Val]) -> list[Val]:
    """Packs narrow integers into i32, the first lowest."""
    words, bits = [], BITS[parts[0].element]
    for group in in_groups([zero_extend(part) for part in parts], 32 // bits):
        words.append(reduce(Val.__or__, (group[min(n, len(group) - 1)] << n * bits for n in range(32 // bits))))
    return words


def out_of_entries(entries: Sequence[Val], part: str) -> list[Val]:
    """The inverse of `into_entries`."""
    if entries[0].element == part:
        return list(entries)
    return [(word >> shift).to(part) for word in entries for shift in range(0, 32, BITS[part])]
