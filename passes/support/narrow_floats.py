"""Conversions to and from floats of 16 and 8 bits, in integer arithmetic, for scalars and vectors.

Without an instruction for one, LLVM calls a helper for each element, or one that IREE's binaries do not have.
None of this needs the processor to honour subnormal numbers.
"""

from __future__ import annotations

import math

from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import Val, apply, minimum, where

FRACTION_BITS = {"bf16": 7, "f16": 10, "f8E4M3FN": 3, "f8E5M2": 2}
F32_INFINITY = 0x7F800000


def _limits(element: str) -> tuple[int, int]:
    """The mask of all bits below the sign, which is also a NaN, and the exponent's bias."""
    return (1 << BITS[element] - 1) - 1, (1 << BITS[element] - FRACTION_BITS[element] - 2) - 1


def widen(x: Val) -> Val:
    """The same number as an f32."""
    return widen_bits(apply("arith.extui", x.bitcast(f"i{BITS[x.element]}"), element="i32"), x.element)


def widen_bits(bits: Val, element: str) -> Val:
    """`widen`, from the low bits of an i32."""
    width, fraction = BITS[element], FRACTION_BITS[element]
    if element == "bf16":
        return (bits << 16).bitcast("f32")
    all_ones, bias = _limits(element)
    size = bits & all_ones
    moved = size << 23 - fraction
    wide = (moved + (127 - bias << 23)).bitcast("f32")
    wide = where(size < 1 << fraction, size.to("f32") * 2.0 ** (1 - bias - fraction), wide)
    if element == "f8E4M3FN":  # it has one NaN and no infinity
        wide = where(size.eq(all_ones), math.nan, wide)
    else:
        wide = where(size >= all_ones >> fraction << fraction, (moved | F32_INFINITY).bitcast("f32"), wide)
    return (wide.bitcast("i32") | bits >> width - 1 << 31).bitcast("f32")


def round_to_odd(x: Val) -> Val:
    """An f64 as an f32 whose last bit records any loss, so that rounding it again is as good as rounding once."""
    nearest = x.to("f32")
    back = nearest.to("f64")
    toward_zero = nearest.bitcast("i32") - (apply("math.absf", back) > apply("math.absf", x)).to("i32")
    return (toward_zero | back.ne(x).to("i32")).bitcast("f32")


def _drop_bits(bits: Val, count: int) -> Val:
    """Rounds to nearest even."""
    return bits + ((1 << count - 1) - 1) + (bits >> count & 1) >> count


def narrow(x: Val, element: str) -> Val:
    """The nearest number of type `element` to an f32. Overflow gives an infinity, or NaN if the type has none."""
    return narrow_bits(x, element).to(f"i{BITS[element]}").bitcast(element)


def narrow_bits(x: Val, element: str) -> Val:
    """`narrow`, into the low bits of an i32."""
    width, fraction = BITS[element], FRACTION_BITS[element]
    all_ones, bias = _limits(element)
    if element == "bf16":
        bits = _drop_bits(x.bitcast("i32"), 16)
    else:
        size = apply("math.absf", x)
        overflow = all_ones if element == "f8E4M3FN" else all_ones >> fraction << fraction
        normal = minimum(_drop_bits(size.bitcast("i32") - (127 - bias << 23), 23 - fraction), overflow)
        # One ulp of this sum is the narrow type's smallest subnormal.
        subnormal = (size + 2.0 ** (24 - bias - fraction)).bitcast("i32") & all_ones
        bits = where(size < 2.0 ** (1 - bias), subnormal, normal) | x.bitcast("i32") >> 31 << width - 1
    return where(x.ne(x), all_ones, bits)
