"""Arithmetic on bools, 64-bit integers and unrounded floats, composed from the graph dialect's scalar ops.

An operand is a node or a Python number. Kinds promote from bool through integer to float. The forms are kept
simple, because passes bound masks by interval arithmetic over them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

from .tape import ARGUMENT, BOOL, CONSTANT, DETACH, INT, REAL, Expr, record, refusal

Term: TypeAlias = Expr | bool | int | float

_LARGEST_CAST = float(2**63 - 2**39)  # the largest f32 that fits an i64, since a pass may narrow the float
_LARGEST_UNROLLED_POWER = 64


def element_of(x: Term) -> str:
    if isinstance(x, Expr):
        return x.element
    if not isinstance(x, int | float):
        raise refusal(f"computes with {x!r:.60}; it can use numbers, traced values and elements of tensors")
    return BOOL if isinstance(x, bool) else INT if isinstance(x, int) else REAL


def _common(a: Term, b: Term, least: str = BOOL) -> str:
    kinds = (a.element if type(a) is Expr else element_of(a), b.element if type(b) is Expr else element_of(b), least)
    return REAL if REAL in kinds else INT if INT in kinds else BOOL


def promote(x: Term, element: str) -> Expr:
    """`x` in a type that is at least as wide as its own."""
    if isinstance(x, Expr):
        if x.element == element:
            return x
        name = "arith.extui" if element == INT else "arith.uitofp" if x.element == BOOL else "arith.sitofp"
        return record(name, element, x)
    if element_of(x) == INT and not (-(2**63) <= x < 2**63 if element == INT else abs(x) < 2**1023):
        raise refusal(f"uses an integer of {int(x).bit_length()} bits; it must fit in 64")
    return record(CONSTANT, element, detail=float(x).hex() if element == REAL else int(x))


def _binary(on_bools: str | None, on_integers: str, on_floats: str | None, a: Term, b: Term) -> Expr:
    element = _common(a, b, BOOL if on_bools else INT)
    name = on_floats if element == REAL else on_integers if element == INT else on_bools
    if name is None:
        raise refusal("uses a float in a bit operation; compare it first, or cast it with .astype(int)")
    return record(name, element, promote(a, element), promote(b, element))


def _compare(on_integers: str, on_floats: str, a: Term, b: Term) -> Expr:
    element = _common(a, b, INT)
    name, predicate = ("arith.cmpf", on_floats) if element == REAL else ("arith.cmpi", on_integers)
    return record(name, BOOL, promote(a, element), promote(b, element), detail=predicate)


def _real(name: str, x: Term) -> Expr:
    return record(name, REAL, promote(x, REAL))


def _rounding(name: str, x: Term) -> Term:
    return _real(name, x) if element_of(x) == REAL else x


add = partial(_binary, "arith.ori", "arith.addi", "arith.addf")
subtract = partial(_binary, None, "arith.subi", "arith.subf")
multiply = partial(_binary, "arith.andi", "arith.muli", "arith.mulf")
minimum = partial(_binary, "arith.andi", "arith.minsi", "arith.minimumf")
maximum = partial(_binary, "arith.ori", "arith.maxsi", "arith.maximumf")
bitwise_and = partial(_binary, "arith.andi", "arith.andi", None)
bitwise_or = partial(_binary, "arith.ori", "arith.ori", None)
bitwise_xor = partial(_binary, "arith.xori", "arith.xori", None)
equal, not_equal = partial(_compare, "eq", "oeq"), partial(_compare, "ne", "une")
less, less_equal = partial(_compare, "slt", "olt"), partial(_compare, "sle", "ole")
greater, greater_equal = partial(_compare, "sgt", "ogt"), partial(_compare, "sge", "oge")
exp, exp2, expm1 = partial(_real, "math.exp"), partial(_real, "math.exp2"), partial(_real, "math.expm1")
log, log1p, sqrt = partial(_real, "math.log"), partial(_real, "math.log1p"), partial(_real, "math.sqrt")
log2, log10 = partial(_real, "math.log2"), partial(_real, "math.log10")
tanh, sin, cos = partial(_real, "math.tanh"), partial(_real, "math.sin"), partial(_real, "math.cos")
floor, ceil = partial(_rounding, "math.floor"), partial(_rounding, "math.ceil")
rint = partial(_rounding, "math.roundeven")


def truth(x: Term) -> Expr:
    return promote(x, BOOL) if element_of(x) == BOOL else not_equal(x, 0)


def where(condition: Term, input: Term, other: Term) -> Expr:
    element = _common(input, other)
    return record("arith.select", element, truth(condition), promote(input, element), promote(other, element))


def negative(x: Term) -> Expr:
    return _real("arith.negf", x) if element_of(x) == REAL else subtract(0, x)


def absolute(x: Term) -> Term:
    element = element_of(x)
    return _real("math.absf", x) if element == REAL else maximum(x, negative(x)) if element == INT else x


def invert(x: Term) -> Expr:
    return bitwise_xor(x, True if element_of(x) == BOOL else -1)


def trunc(x: Term) -> Term:
    return where(less(x, 0), ceil(x), floor(x)) if element_of(x) == REAL else x


def sign(x: Term) -> Expr:
    return where(greater(x, 0), 1, where(less(x, 0), -1, detach(x)))


def extreme(larger: bool, a: Term, b: Term, tie: float) -> Expr:
    """`tie` is a's share of the gradient where the two are equal."""
    if _common(a, b) != REAL:
        return maximum(a, b) if larger else minimum(a, b)
    name = "arith.maximumf" if larger else "arith.minimumf"
    return record(name, REAL, promote(a, REAL), promote(b, REAL), detail=tie)


def clip(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    raised = input if min is None else extreme(True, input, min, tie=1.0)
    return raised if max is None else extreme(False, raised, max, tie=1.0)


def divide(a: Term, b: Term) -> Expr:
    return record("arith.divf", REAL, promote(a, REAL), promote(b, REAL))


def _signs_differ(rest: Expr, b: Term) -> Expr:
    """False if `rest` is 0."""
    if not isinstance(b, Expr):
        return less(rest, 0) if b > 0 else greater(rest, 0)
    return bitwise_and(not_equal(rest, 0), bitwise_xor(less(rest, 0), less(b, 0)))


def floor_divide(a: Term, b: Term, rounded: Callable[[Expr], Expr] = lambda x: x) -> Term:
    """Floats follow CPython's algorithm, each step `rounded`: floor(a / b) would make 10 of 1 // 0.1."""
    if _common(a, b) != REAL:
        return record("attn.floor_div", INT, promote(a, INT), promote(b, INT))
    rest = fmod(a, b)
    near = rounded(divide(rounded(subtract(a, rest)), b))
    near = where(_signs_differ(rest, b), rounded(subtract(near, 1)), near)
    whole = floor(near)
    whole = where(greater(rounded(subtract(near, whole)), 0.5), rounded(add(whole, 1)), whole)
    return whole if b != 0 and not isinstance(b, Expr) else where(equal(b, 0), detach(rounded(divide(a, b))), whole)


def remainder(a: Term, b: Term) -> Expr:
    if _common(a, b) != REAL:
        return record("attn.floor_mod", INT, promote(a, INT), promote(b, INT))
    rest = fmod(a, b)
    return where(_signs_differ(rest, b), add(rest, b), rest)


def fmod(a: Term, b: Term) -> Expr:
    if _common(a, b) != REAL:
        return where(_signs_differ(remainder(a, b), promote(a, INT)), subtract(remainder(a, b), b), remainder(a, b))
    return record("arith.remf", REAL, promote(a, REAL), promote(b, REAL))


def integer_trunc_divide(a: Term, b: Term) -> Expr:
    return add(floor_divide(a, b), _signs_differ(remainder(a, b), promote(a, INT)))


def shift(name: str, x: Term, count: Term) -> Expr:
    """A count outside 0 to 63 is poison in MLIR. In NumPy it shifts every bit out."""
    if not isinstance(count, Expr) and 0 <= count < 64:
        return _binary(None, name, None, x, count)
    fits = bitwise_and(greater_equal(count, 0), less(count, 64))
    shifted = _binary(None, name, None, x, where(fits, count, 63))
    return where(fits, shifted, 0) if name == "arith.shli" else shifted


def _is_nonnegative_constant(node: Expr) -> bool:
    return node.op == CONSTANT and isinstance(node.detail, int) and node.detail >= 0


def _is_nonnegative_closure_value(node: Expr) -> bool:
    """As `numbers.as_operand` records it: a 0-d i32, clamped from below."""
    if node.op != "arith.maxsi" or not _is_nonnegative_constant(node.operands[1]):
        return False
    return node.operands[0].op == "arith.extsi" and not node.operands[0].operands[0].operands


def never_negative(x: Term) -> bool:
    keeps_sign = ("arith.addi", "arith.muli", "arith.minsi", "arith.maxsi", "attn.floor_div", "attn.floor_mod")
    if not isinstance(x, Expr):
        return x >= 0
    pending, seen = [x], set()
    while pending:
        node = pending.pop()
        if node in seen or node.op == ARGUMENT or BOOL in (node.element, *(y.element for y in node.operands[-1:])):
            continue
        seen.add(node)
        if _is_nonnegative_closure_value(node):
            continue
        if node.op in keeps_sign:
            pending += node.operands[1:] if node.op == "attn.floor_mod" else node.operands
        elif not _is_nonnegative_constant(node):
            return False
    return True


def _repeated_product(base: Expr, count: int) -> Expr:
    if count <= 1:
        return base if count else promote(1, base.element)
    half = _repeated_product(base, count // 2)
    return multiply(multiply(half, half), base) if count % 2 else multiply(half, half)


def _bits_of(x: Expr) -> int:
    """An upper bound on the bit length of a non-negative integer."""
    if x.op in ("attn.floor_mod", "arith.andi", "arith.minsi") and _is_nonnegative_constant(x.operands[1]):
        return int(str(x.operands[1].detail)).bit_length()
    return 31 if x.op == ARGUMENT else 63


def integer_power(base: Term, exponent: Term) -> Expr:
    """Wraps on overflow. As in PyTorch, a negative exponent gives 0, unless the base is 1 or -1."""
    if not isinstance(exponent, Expr):
        return _repeated_product(promote(base, INT), int(exponent))
    if base == 2:
        return shift("arith.shli", 1, exponent)
    result, square = promote(1, INT), promote(base, INT)
    for bit in range(1 if base in (1, -1) else _bits_of(exponent)):
        result = where(bitwise_and(exponent, 1 << bit), multiply(result, square), result)
        square = multiply(square, square)
    if never_negative(exponent):
        return result
    return where(bitwise_or(greater_equal(exponent, 0), equal(absolute(base), 1)), result, 0)


def power(base: Term, exponent: Term) -> Expr:
    """A float power. Small constant exponents are unrolled."""
    x = promote(base, REAL)
    if isinstance(exponent, Expr) or not (
        abs(exponent) == 0.5 or (abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent == int(exponent))
    ):
        return record("math.powf", REAL, x, promote(exponent, REAL))
    result = sqrt(x) if abs(exponent) == 0.5 else _repeated_product(x, int(abs(exponent)))
    return divide(1, result) if exponent < 0 else result


def to_integer(x: Term) -> Expr:
    """Rounds toward zero and saturates. NaN gives 0."""
    return record("arith.fptosi", INT, where(equal(x, x), clip(x, -_LARGEST_CAST, _LARGEST_CAST), 0.0))


def widen(x: Expr) -> Expr:
    """A tensor's element as one of the three types that mods compute in."""
    if x.element in (BOOL, INT, REAL):
        return x
    if x.element in ("i8", "i32"):
        return record("arith.extui" if x.element == "i8" else "arith.extsi", INT, x)
    return record("arith.extf", REAL, x)


def _with_slopes(value: Term, *slopes: tuple[Term, Callable[[], Term]]) -> Term:
    """`value`, with its derivative by each operand in closed form, which is shorter than what the chain rule gives."""
    value = detach(value)
    for source, slope in slopes:
        if isinstance(source, Expr) and source.element == REAL and source.op != CONSTANT:
            value = add_gradient(value, source, slope())
    return value


def logaddexp(a: Term, b: Term) -> Term:
    is_finite = not isinstance(b, Expr) and math.isfinite(b)
    gap = promote(a, REAL) if is_finite and b == 0 else subtract(promote(a, REAL), b)
    gap = gap if is_finite else where(is_nan(gap), 0.0, gap)  # equal infinities have no difference
    excess = log1p(exp(negative(absolute(gap))))
    value = add(maximum(a, b), excess)
    if is_finite and b == 0:
        return _with_slopes(value, (a, lambda: exp(subtract(gap, value))))
    return _with_slopes(
        value,
        (a, lambda: exp(subtract(minimum(gap, 0.0), excess))),
        (b, lambda: exp(subtract(minimum(negative(gap), 0.0), excess))),
    )


def sigmoid(x: Term) -> Term:
    value = divide(1, add(1, exp(negative(x))))
    return _with_slopes(value, (x, lambda: multiply(value, subtract(1, value))))


def is_nan(x: Term) -> Expr:
    return not_equal(x, x)


def detach(x: Term) -> Term:
    if isinstance(x, Expr) and x.element == REAL and x.op not in (CONSTANT, DETACH):
        return record(DETACH, REAL, x)
    return x


def add_gradient(value: Term, source: Expr, slope: Term) -> Expr:
    return record("attn.add_gradient", REAL, promote(value, REAL), source, promote(slope, REAL))
