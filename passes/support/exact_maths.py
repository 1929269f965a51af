"""Nearly correctly rounded functions, for f32 and f64 results that feed a comparison, a rounding or an integer.

A result is within 0.6 units in the last place, so one that the type can hold comes out exactly: log10(1000) is 3.
Intermediates are double-word numbers, with a high and a low part (Dekker, 1971). Factors are split into halves whose
products are exact, so nothing here needs an FMA, or changes if a compiler contracts to one.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from decimal import Decimal

import numpy as np

from attncc.dialects.core.control import loop
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, apply, binary, broadcast, constant, emit, maximum, minimum, where

from . import maths
from .maths import FORMATS, LN2, horner, magnitude, roundeven

Pair = tuple[Val, Val]
_LN2, _LN10 = Decimal(2).ln(), Decimal(10).ln()


def _split_halves(x: Val) -> Pair:
    format = FORMATS[x.element]
    dropped = format.fraction_bits // 2 + 1
    high = (x.bitcast(format.integer) & -1 << dropped).bitcast(x.element)
    return high, x - high


def _pair_of(number: Decimal, like: Val) -> Pair:
    high = float(np.float32(number)) if like.element == "f32" else float(number)
    return constant(high, like.element), constant(float(number - Decimal(high)), like.element)


def _two_sum(a: Val, b: Val) -> Pair:
    total = a + b
    b_rounded = total - a
    return total, (a - (total - b_rounded)) + (b - b_rounded)


def _two_product(a: Val, b: Val) -> Pair:
    (a_high, a_low), (b_high, b_low) = _split_halves(a), _split_halves(b)
    return _two_sum(a_high * b_high, a_high * b_low + a_low * b)


def _multiply_pairs(a: Pair, b: Pair) -> Pair:
    high, low = _two_product(a[0], b[0])
    return high, low + (a[0] * b[1] + a[1] * b[0])


def _residual(x: Val, a: Val, b: Val) -> Val:
    """x - a * b, where the two nearly cancel."""
    (a_high, a_low), (b_high, b_low) = _split_halves(a), _split_halves(b)
    return x - a_high * b_high - a_high * b_low - a_low * b_high - a_low * b_low


def _log(x: Val) -> Pair:
    """For a finite x above 0. With x = 2^n (1 + f) and r = f / (2 + f): n log 2 + 2r + 2r^3 / 3 + ..."""
    format = FORMATS[x.element]
    whole, excess = maths.exponent_and_excess(x)
    ratio = excess / (excess + 2)
    ratio_low = _residual(excess - ratio * 2, ratio, excess) / (excess + 2)
    square = ratio * ratio
    terms = [2 / (2 * n + 3) for n in range(format.fraction_bits // 5 + 1)]
    high, low = _two_sum(whole * format.ln2_high, ratio * 2)
    high, lower = _two_sum(high, horner(terms, square) * square * ratio)
    return _two_sum(high, low + lower + ratio_low * (square * 2 + 2) + whole * format.ln2_low)


def _exp(high: Val, low: Val, plain: Val) -> Val:
    """`plain` is the result for an exponent that is NaN, or far beyond the type's range."""
    format = FORMATS[high.element]
    whole = roundeven(high * (1 / LN2))
    rest, rest_low = _two_sum(high - whole * format.ln2_high, low - whole * format.ln2_low)
    square, square_low = _two_product(rest, rest)
    tail = horner([1 / math.factorial(n + 3) for n in range(format.fraction_bits // 5 + 3)], rest) * square * rest
    total, lost = _two_sum(constant(1.0, high.element), rest)
    total, more = _two_sum(total, square * 0.5)
    fraction = total + (tail + (lost + more + square_low * 0.5 + rest_low * total))
    half = roundeven(whole * 0.5)  # 2^whole itself may lie just outside the type
    for part in (half, whole - half):
        shifted = part + (format.rounder + format.bias)
        fraction *= (shifted.bitcast(format.integer) << format.fraction_bits).bitcast(high.element)
    return where(magnitude(whole) < format.bias * 1.5, fraction, plain)


def _if_finite(precise: Val, plain: Val) -> Val:
    """A correction is NaN where the plain result is already right: at zeros and infinities."""
    return where(magnitude(precise) < math.inf, precise, plain)


def _logarithm(ln_base: Decimal) -> Callable[[Val], Val]:
    def logarithm(x: Val) -> Val:
        high, low = _log(x) if ln_base == 1 else _multiply_pairs(_log(x), _pair_of(1 / ln_base, x))
        return maths.with_special_logarithms(x, high + low)

    return logarithm


def _out_of_range_exp(exponent: Val) -> Val:
    return where(exponent < 0.0, 0.0, exponent * math.inf)


def exp(x: Val) -> Val:
    return _exp(x, constant(0.0, x.element), _out_of_range_exp(x))


def exp2(x: Val) -> Val:
    return _exp(*_multiply_pairs((x, constant(0.0, x.element)), _pair_of(_LN2, x)), _out_of_range_exp(x))


def powf(x: Val, y: Val) -> Val:
    high, low = _log(magnitude(x))
    high = maths.with_special_logarithms(magnitude(x), high)
    size = _exp(*_multiply_pairs((high, low), (y, constant(0.0, x.element))), _out_of_range_exp(high * y))
    return maths.with_special_powers(x, y, size)


def divide(a: Val, b: Val) -> Val:
    """Refines the quotient, for a device whose own division is accurate only to a few ulps of f32."""
    quotient = a / b
    for _ in range(1 + (a.element == "f64")):
        quotient = _if_finite(quotient + _residual(a, quotient, b) / b, quotient)
    return quotient


def sqrt(x: Val) -> Val:
    """Refines such a device's square root by Newton's method."""
    root = apply("math.sqrt", x)
    for _ in range(1 + (x.element == "f64")):
        root = _if_finite(root + _residual(x, root, root) / (root * 2), root)
    return root


def remf(a: Val, b: Val) -> Val:
    """C's fmod, which never rounds: long division, with digits so short that their products are exact."""
    format = FORMATS[a.element]
    rest, size, width = magnitude(a), magnitude(b), format.fraction_bits
    ordinary = (rest < math.inf) & (size > 0.0)
    if b.constant and math.frexp(abs(b.constant))[0] == 0.5:
        rest = where(rest < size * 2.0**width * 2, rest - maths.floor(rest * (1 / abs(b.constant))) * size, 0.0)
    else:
        digit = width // 2 - 2
        gap = (rest.bitcast(format.integer) >> width).to("i32") - (size.bitcast(format.integer) >> width).to("i32")
        gap = where(ordinary, maximum(gap, 0), 0)
        steps = (maximum(_largest(gap), 1) + (digit - 1)) // digit

        def step(done: Val, state: list[Val]) -> list[Val]:
            shift = minimum(gap, (steps - 1 - done) * digit).to(format.integer)
            unit = (size.bitcast(format.integer) + (shift << width)).bitcast(a.element)
            times, (high, low) = roundeven(state[0] / unit), _split_halves(unit)
            # In halves, since a whole multiple of the unit may overflow.
            return [state[0] - times * 0.5 * high - times * 0.5 * high - times * low]

        (found,) = loop(0, steps, 1, [broadcast(rest, gap.info)], step, unroll=False)
        rest = where(size > rest, rest, where(found < 0.0, found + size, found))
    sign = binary("andi", a.bitcast(format.integer), -1 << (63 if a.element == "f64" else 31))
    return where(ordinary, (magnitude(rest).bitcast(format.integer) | sign).bitcast(a.element), math.nan)


def _largest(x: Val) -> Val:
    if not x.shape:
        return x
    return emit("llvm.intr.vector.reduce.smax", [x], [parse_type(x.element)])[0]


EXPANSIONS: dict[str, Callable[..., Val]] = maths.EXPANSIONS | {
    "math.exp": exp,
    "math.exp2": exp2,
    "math.log": _logarithm(Decimal(1)),
    "math.log2": _logarithm(_LN2),
    "math.log10": _logarithm(_LN10),
    "math.powf": powf,
    "arith.remf": remf,
}
