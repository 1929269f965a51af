"""Run-time bounds on a mask's floats, such as `abs(time[i] - time[j]) < 5`.

Rounding is monotonic, so a copy of an op, in its own precision, bounds it from the ends of its operands. An interval
that may hold NaN has an end that is not finite. Every rule keeps that so, and a comparison then decides nothing.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import reduce

from iree.compiler import ir

from attncc.dialects.core.control import operands
from attncc.dialects.core.op import attributes_of
from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import FLOAT_PREDICATES, Val, apply, binary, constant, predicate_of
from attncc.dialects.graph.mods import EXACT, WIDE

Ends = tuple[Val, Val]
RISING = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.addf", "math.floor", "math.ceil", "math.roundeven")


def ordered_bits(x: Val, element: str) -> Val:
    """An i64 that sorts as `x` does, with NaN at both ends. `element` is the type in which `x` is computed."""
    return _flip(_bitcast(x.to(element), f"i{BITS[element]}").to("i64"), element)


def from_ordered_bits(bits: Val, element: str) -> Val:
    """The inverse. A number past the type's bits gives NaN."""
    half = 1 << BITS[element] - 1
    bits = _flip(binary("maxsi", binary("minsi", bits, half - 1), -half), element)
    return _bitcast(bits.to(f"i{BITS[element]}"), element)


def _flip(bits: Val, element: str) -> Val:
    return bits ^ binary("shrsi", bits, 63) & (1 << BITS[element] - 1) - 1


def _bitcast(x: Val, element: str) -> Val:
    return apply("arith.bitcast", x, element=element, **({WIDE: True} if BITS[element] == 64 else {}))


def _like(operation: ir.Operation, name: str, *inputs: Val | float, element: str | None = None, **more: int) -> Val:
    """Another op, in the precision of `operation`."""
    marks = {key: True for key in attributes_of(operation) if key in (WIDE, EXACT)}
    return apply(name, *inputs, element=element, **marks, **more)


def _compare(operation: ir.Operation, predicate: str, x: Val, y: Val | float) -> Val:
    return _like(operation, "arith.cmpf", x, y, element="i1", predicate=FLOAT_PREDICATES.index(predicate))


def bound_float(operation: ir.Operation, args: Sequence[Ends]) -> Ends | None:
    name, element, (low, high) = operation.name, Val(operation.result).element, args[0]

    def at(*inputs: Val) -> Val:
        return _like(operation, name, *inputs, element=element)

    if name in RISING and BITS[element] > 8:  # fp8 saturates
        return at(*(x[0] for x in args)), at(*(x[1] for x in args))
    if name == "arith.subf":
        return at(low, args[1][1]), at(high, args[1][0])
    if name == "arith.negf":
        return at(high), at(low)
    if name == "math.absf":
        least = _like(operation, "arith.maximumf", low, _like(operation, "arith.negf", high))
        return _like(operation, "arith.maximumf", least, 0.0), _like(operation, "arith.maximumf", at(low), at(high))
    factor = operands(operation)[-1].constant
    if name in ("arith.mulf", "arith.divf") and factor is not None and 2.0**-100 < factor < 2.0**100:
        return at(low, args[1][0]), at(high, args[1][0])
    return None


def bound_comparison(operation: ir.Operation, a: Ends, b: Ends) -> Ends:
    """Whether an `arith.cmpf` surely holds, and whether it may."""

    def at_most(x: Ends, y: Ends) -> Ends:
        return _compare(operation, "ole", x[1], y[0]), _compare(operation, "ole", x[0], y[1])

    def negation(x: Ends) -> Ends:
        return ~x[1], ~x[0]

    below, above = at_most(a, b), at_most(b, a)
    equal = below[0] & above[0], below[1] & above[1]
    cases = {"le": below, "ge": above, "lt": negation(above), "gt": negation(below), "eq": equal, "ne": negation(equal)}
    surely, maybe = cases.get(predicate_of(operation)[1:], (constant(False, "i1"), constant(True, "i1")))
    sizes = (_like(operation, "math.absf", x) for x in dict.fromkeys((*a, *b)))
    finite = reduce(Val.__and__, (_compare(operation, "olt", x, math.inf) for x in sizes))
    return surely & finite, maybe | ~finite
