"""An exact sum of f32 terms in integer words (a superaccumulator). Atomics may add to it in any order.

A finite f32 is m * 2^(e - 150), for an integer m below 2^24. Word 1 + k counts units of 2^(24 k - 150), so a term falls
in two neighbouring words: 1.5, which is 0xC00000 * 2^-23, adds 0x60 to word 7 and nothing to word 6. Each word is an
i64, which leaves room for 2^39 terms. Word 0 counts the infinities of each sign, and a NaN as both.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from attncc.dialects.core.values import Val, constant, maximum, where

WORDS, WIDTH = 13, 24
RISES, FALLS = 1, 1 << 32  # what an infinity of each sign adds


def count_infinities(term: Val) -> Val:
    """0 for a finite term."""
    zero = constant(0, "i64")
    return where(term < math.inf, zero, RISES) | where(term > -math.inf, zero, FALLS)


def sum_of_infinities(counts: Val, real: str) -> Val:
    infinity = constant(math.inf, real)
    return where((counts & FALLS - 1).ne(0), infinity, 0.0) - where((counts >> 32).ne(0), infinity, 0.0)


def split(term: Val) -> tuple[Val, Val, Val]:
    """The number of a word, and what the term adds to that word and to the next."""
    bits = term.bitcast("i32")
    exponent = maximum(bits >> 23 & 255, 1)
    size, word = (bits & 0x7FFFFFFF) - (exponent - 1 << 23), exponent * 171 >> 12  # the exponent over 24
    shift, is_finite = exponent - word * WIDTH, exponent < 255
    low, high = (where(bits < 0, -x, x) for x in (size << shift & (1 << WIDTH) - 1, size >> WIDTH - shift))
    low = where(is_finite, low.to("i64"), count_infinities(term))
    return where(is_finite, word + 1, 0), low, where(is_finite, high, 0).to("i64")


def total(words: Sequence[Val]) -> Val:
    """The sum in f32. Each unit is applied in two steps, since the least is too small for an f32."""
    roots = (2.0 ** ((WIDTH * k - 150) // 2) for k in range(WORDS - 1))
    finite = reduce(Val.__add__, (word.to("f32") * root * root for word, root in zip(words[1:], roots, strict=True)))
    return where(words[0].eq(0), finite, sum_of_infinities(words[0], "f32"))
