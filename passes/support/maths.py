"""Elementary functions in plain `arith`, for f32 and f64 scalars and vectors.

They have no branches and no tables, treat infinities and NaN as C does, and are good to a few units in the last place
even where an FMA is a multiplication and an addition. A result below the least normal number may come out as zero.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache

from numpy.polynomial import Chebyshev, Polynomial

from attncc.dialects.core.values import Val, apply, binary, constant, fma, where

LN2 = math.log(2)
MODERATE_ANGLE = 2.0**17
_PI_IN_PARTS = 3.1415927410125732, -8.742277657347586e-08, -3.4302490200117637e-15  # each is an f32


@dataclass(frozen=True)
class Format:
    integer: str  # of the same width
    fraction_bits: int
    bias: int
    ln2_high: float  # Cody-Waite: it has so few bits that its product with any exponent is exact
    ln2_low: float

    @property
    def rounder(self) -> float:
        """Adding this rounds a small number to an integer, and leaves that in the low bits."""
        return 1.5 * 2**self.fraction_bits


FORMATS = {
    "f32": Format("i32", 23, 127, 355 / 512, LN2 - 355 / 512),
    "f64": Format("i64", 52, 1023, 0.6931471803691238, 1.9082149292705877e-10),
}


def near_minimax(taylor: Callable[[int], float], low: float, high: float, terms: int) -> list[float]:
    """A near-minimax polynomial on [low, high], by Chebyshev economisation of the Taylor series."""
    series = Polynomial([taylor(n) for n in range(terms + 6)]).convert(kind=Chebyshev, domain=(low, high))
    return [float(x) for x in series.truncate(terms).convert(kind=Polynomial).coef]


# For each series: its Taylor coefficients, its interval, and the terms that f32 and f64 need.
_SERIES: dict[str, tuple[Callable[[int], float], float, float, int, int]] = {
    "(2^x - 1) / x": (lambda n: LN2 ** (n + 1) / math.factorial(n + 1), -0.5, 0.5, 5, 11),
    "(e^x - 1 - x) / x^2": (lambda n: 1 / math.factorial(n + 2), -LN2 / 2, LN2 / 2, 5, 11),
    # These are in powers of x^2.
    "(atanh x - x) / x^3": (lambda n: 1 / (2 * n + 3), 0, 0.03, 3, 7),
    "(sin x - x) / x^3": (lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, 0.62, 3, 7),
    "(sin x - x) / x^3, to pi/2": (lambda n: -((-1) ** n) / math.factorial(2 * n + 3), 0, 2.52, 5, 9),
    "(cos x - 1) / x^2": (lambda n: -((-1) ** n) / math.factorial(2 * n + 2), 0, 0.62, 4, 7),
}


@cache
def _coefficients(series: str, element: str, extra_terms: int = 0) -> list[float]:
    taylor, low, high, single, double = _SERIES[series]
    return near_minimax(taylor, low, high, (double if element == "f64" else single) + extra_terms)


def horner(coefficients: Sequence[float], x: Val) -> Val:
    total = constant(coefficients[-1], x.element)
    for coefficient in reversed(coefficients[:-1]):
        total = fma(total, x, coefficient)
    return total


def _series(series: str, x: Val) -> Val:
    return horner(_coefficients(series, x.element), x)


def _clamp(x: Val, low: float, high: float) -> Val:
    """Keeps NaN. Each side is one instruction on x86."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


def magnitude(x: Val) -> Val:
    return apply("math.absf", x)


def _is_negative(x: Val) -> Val:
    """Tests the sign bit, so -0 counts as negative."""
    return x.bitcast(FORMATS[x.element].integer) < 0


def _split(x: Val, factor: float) -> tuple[Val, Val]:
    """The integer n nearest to x * factor, and 2^(n - 1).

    The power is halved to stay finite at n = bias + 1, for results just below overflow. It is 0 at n = 1 - bias.
    """
    format = FORMATS[x.element]
    shift = format.rounder + format.bias - 1
    shifted = x + shift if factor == 1 else fma(x, factor, shift)
    return shifted - shift, (shifted.bitcast(format.integer) << format.fraction_bits).bitcast(x.element)


def exp2_of_fraction(x: Val, factor: float = 1) -> Val:
    """factor * 2^x, for x from -1/2 to 1/2."""
    return horner([factor * c for c in (1, *_coefficients("(2^x - 1) / x", x.element))], x)


def exp2(x: Val) -> Val:
    """Exact at integers."""
    bias = FORMATS[x.element].bias
    x = _clamp(x, 1 - bias, bias + 1)
    whole, half_power = _split(x, 1)
    return exp2_of_fraction(x - whole, 2) * half_power


def _exponential(x: Val) -> tuple[Val, Val]:
    """(h, q) such that e^x = 2h (1 + q)."""
    format = FORMATS[x.element]
    x = _clamp(x, (1 - format.bias) * LN2, (format.bias + 1.25) * LN2)
    whole, half_power = _split(x, 1 / LN2)
    rest = fma(whole, -format.ln2_low, fma(whole, -format.ln2_high, x))
    return half_power, fma(_series("(e^x - 1 - x) / x^2", rest), rest * rest, rest)


def exp(x: Val) -> Val:
    half_power, excess = _exponential(x)
    return fma(excess, 2, 2) * half_power


def expm1(x: Val) -> Val:
    half_power, excess = _exponential(x)
    return fma(excess, half_power, half_power - 0.5) * 2


def tanh(x: Val) -> Val:
    """(e^2x - 1) / (e^2x + 1), by exp2. Scaling x rounds it, but that matters only where tanh is flat."""
    x = _clamp(x, -20, 20) * (2 / LN2)
    whole, half_power = _split(x, 1)
    rest = x - whole
    slope = horner(
        _coefficients("(2^x - 1) / x", x.element, extra_terms=1), rest
    )  # the result has no 1 to mask its error
    half = fma(slope, rest * half_power, half_power - 0.5)
    return half / (half + 1)


def exponent_and_excess(x: Val) -> tuple[Val, Val]:
    """(n, f) such that x = 2^n (1 + f), with f as near to 0 as can be."""
    format, element = FORMATS[x.element], x.element
    width, bits = format.fraction_bits, x.bitcast(format.integer)
    # Normalise a subnormal by converting its bits as an integer, which works even if the processor flushes subnormals.
    is_subnormal = bits < 1 << width
    normal = where(is_subnormal, bits.to(element), x).bitcast(format.integer)
    exponent = binary("shrsi", normal - int((format.bias - 2 + math.sqrt(2)) * 2**width), width)
    excess = (normal - (exponent << width)).bitcast(element) - 1
    return (exponent.to("i32") - where(is_subnormal, format.bias - 1 + width, 0)).to(element), excess


def with_special_logarithms(x: Val, result: Val) -> Val:
    result = where(_is_negative(x), math.nan, where(x < math.inf, result, x))
    return where((x.bitcast(FORMATS[x.element].integer) << 1).eq(0), -math.inf, result)


def log(x: Val) -> Val:
    """With x = 2^n m and m near 1: n log 2 + 2 atanh((m - 1) / (m + 1))."""
    format, (whole, excess) = FORMATS[x.element], exponent_and_excess(x)
    ratio = excess / (excess + 2)
    square = ratio * ratio
    small = fma(ratio, fma(_series("(atanh x - x) / x^3", square), square * 2, -excess), excess)
    return with_special_logarithms(x, fma(whole, format.ln2_high, fma(whole, format.ln2_low, small)))


def log1p(x: Val) -> Val:
    total = x + 1
    lost = (x - (total - 1)) / total
    return log(total) + where(magnitude(lost) < 1, lost, 0)


def roundeven(x: Val) -> Val:
    limit, size = 2.0 ** FORMATS[x.element].fraction_bits, magnitude(x)
    rounded = where(size < limit, (size + limit) - limit, size)
    return where(_is_negative(x), -rounded, rounded)


def floor(x: Val) -> Val:
    nearest = roundeven(x)
    return where(nearest > x, nearest - 1, nearest)


def ceil(x: Val) -> Val:
    return -floor(-x)


def powf(x: Val, y: Val, wide: str = "f64") -> Val:
    """e^(y log x), computed in `wide`. If the result has that type too, its error is about |y log x| ulps."""
    return with_special_powers(x, y, exp(log(magnitude(x).to(wide)) * y.to(wide)).to(x.element))


def with_special_powers(x: Val, y: Val, size: Val) -> Val:
    """x^y, given e^(y log |x|)."""
    is_whole = roundeven(y).eq(y)
    is_odd = is_whole & roundeven(y * 0.5).ne(y * 0.5)
    size = where(y.eq(0) | magnitude(x).eq(1) & (is_whole | (x > 0)), 1, size)
    has_no_root = (x < 0) & (x > -math.inf) & ~is_whole
    return where(has_no_root, math.nan, where(_is_negative(x) & is_odd, -size, size))


@cache
def _turns_per_radian() -> list[int]:
    """1 / 2pi in 64-bit words, starting with the word before the binary point. Machin's formula gives pi."""
    words = 20
    one = 1 << 64 * (words + 1)

    def arccot(n: int) -> int:
        return sum((-1) ** k * (one // n ** (2 * k + 1) // (2 * k + 1)) for k in range(16 * words))

    turns = (one << 64 * words) // (32 * arccot(5) - 8 * arccot(239))
    return [turns >> 64 * (words - n) & 2**64 - 1 for n in range(words + 1)]


def _turns(size: Val) -> Val:
    """The fraction of a turn in `size` radians, times 2^64, for any finite size above 1/2 (Payne and Hanek).

    With size = m 2^e for an integer m, the first e bits of 1 / 2pi only add whole turns, so the product skips them.
    """
    format, table = FORMATS[size.element], _turns_per_radian()
    width, bits = format.fraction_bits, size.bitcast(format.integer).to("i64")
    mantissa = bits & (1 << width) - 1 | 1 << width
    skipped = (bits >> width) + (64 - format.bias - width)
    first, shift = skipped >> 6, skipped & 63

    @cache
    def word(n: int) -> Val:
        found = constant(table[n], "i64")
        for start in range(1, (format.bias + 64 - width) // 64 + 1):
            found = where(first.eq(start), table[start + n], found)
        return found

    def window(n: int) -> Val:
        return word(n) << shift | word(n + 1) >> 1 >> 63 - shift

    turns = mantissa * window(0)
    if size.element == "f64":  # 53 bits of mantissa reach into a second word
        turns += (mantissa.to("f64") * (window(1) >> 11).to("f64") * 2.0**-53).to("i64")
    return turns


def _sine(size: Val, quarter_turns: int) -> Val:
    """sin(size + quarter_turns * pi / 2), for size >= 0."""
    turns, is_small = _turns(size), size < math.pi / 4
    quarter = where(is_small, 0, (turns + (1 << 61)) >> 62).to("i32") + quarter_turns
    rest = where(is_small, size, (turns << 2).to(size.element) * (math.pi / 2**65))
    square = rest * rest
    sine = fma(_series("(sin x - x) / x^3", square), square * rest, rest)
    cosine = fma(_series("(cos x - 1) / x^2", square), square, 1)
    value = where((quarter & 1).eq(0), sine, cosine)
    return where(size < math.inf, where((quarter & 2).eq(0), value, -value), math.nan)


def moderate_sine(x: Val, cosine: bool) -> Val:
    """The sine or cosine of an f32 within MODERATE_ANGLE, by Cody and Waite's reduction. It needs a fused FMA."""
    rounder = FORMATS["f32"].rounder
    shifted = fma(x, 1 / math.pi, 0.5) + rounder if cosine else fma(x, 1 / math.pi, rounder)
    half_turns, rest = shifted - rounder - 0.5 * cosine, x
    for part in _PI_IN_PARTS:
        rest = fma(half_turns, -part, rest)
    square = rest * rest
    value = fma(_series("(sin x - x) / x^3, to pi/2", square), square * rest, rest)
    return (value.bitcast("i32") ^ shifted.bitcast("i32") << 31).bitcast("f32")


def sin(x: Val) -> Val:
    value = _sine(magnitude(x), 0)
    return where(_is_negative(x), -value, value)


def cos(x: Val) -> Val:
    return _sine(magnitude(x), 1)


EXPANSIONS: dict[str, Callable[..., Val]] = {
    f"math.{function.__name__}": function
    for function in (exp2, exp, expm1, tanh, log, log1p, roundeven, floor, ceil, powf, sin, cos)
}
ROUNDINGS = ("math.floor", "math.ceil", "math.roundeven")  # each is one instruction on NVIDIA's and AMD's chips
