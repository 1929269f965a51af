"""Interval arithmetic over the integer and boolean code of a hook.

A bound is a Python number or an IR value, and one set of rules serves both. With numbers for the hook's arguments
the result is a bounds about every call; with values it is code that bounds one tile at run time:

    i in [128, 255], j in [384, 511]   ->   i - j in [-383, -129]   ->   (j <= i) in [false, false]
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any, NamedTuple

from iree.compiler import ir

from attncc.dialects.core import values
from attncc.dialects.core.control import arguments, operands
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import Val, as_val, predicate_of
from attncc.dialects.flash import FlashOp, KvHeadOp, LengthOp
from attncc.dialects.graph import DimOp, FloorDivOp, FloorModOp, FloorOp, ReadOp, shape_of
from attncc.passes.support.hooks import graph_of
from attncc.passes.support.rewriting import Copier, dependents

from .float_bounds import bound_comparison, bound_float

Bound = Any  # an int or an i64 value; for a boolean, a bool or an i1 value


class Interval(NamedTuple):
    """Both ends are included. A boolean is always true if `low` is true, and always false if `high` is false."""

    low: Bound
    high: Bound

    def within(self, other: Interval) -> bool:
        return other.low <= self.low and self.high <= other.high


class Facts(NamedTuple):
    """What is known of one tile from data. `may_equal` has equalities, and is false if their sides share no value.

    `as_assumed` tells whether the values that `Ranges` was given a range for are within it.
    """

    spans: Mapping[Val, Interval] = {}
    may_equal: Mapping[Val, Val] = {}
    as_assumed: Bound = True


NO_FACTS = Facts()


def range_of_type(element: str) -> Interval:
    if element == "i1":
        return Interval(False, True)
    half = 1 << BITS[element] - 1
    return Interval(-half, half - 1)


def _on_either(
    static: Callable[[Any, Any], Any], emit: Callable[[Val, Val], Val], element: str
) -> Callable[..., Bound]:
    def combine(a: Bound, b: Bound) -> Bound:
        if isinstance(a, Val) or isinstance(b, Val):
            return emit(as_val(a, element), as_val(b, element))
        return static(a, b)

    return lambda *bounds: reduce(combine, bounds)


def _floor_op(kind: type[FloorOp]) -> Callable[[Val, Val], Val]:
    return lambda a, b: kind.create([a, b], [a.type]).result


least = _on_either(min, values.minimum, "i64")
greatest = _on_either(max, values.maximum, "i64")
_both = _on_either(lambda a, b: bool(a and b), Val.__and__, "i1")
_either = _on_either(lambda a, b: bool(a or b), Val.__or__, "i1")
_floor_div = _on_either(lambda a, b: a // b, _floor_op(FloorDivOp), "i64")
_floor_mod = _on_either(lambda a, b: a % b, _floor_op(FloorModOp), "i64")
_shift_right = _on_either(lambda a, b: a >> b, lambda a, b: values.binary("shrsi", a, b), "i64")
_shift_left = _on_either(lambda a, b: a << b, Val.__lshift__, "i64")


def _not(x: Bound) -> Bound:
    return ~x if isinstance(x, Val) else not x


def choose(condition: Bound, yes: Bound, no: Bound) -> Bound:
    if isinstance(condition, Val):
        return values.where(condition, as_val(yes, "i64"), as_val(no, "i64"))
    return yes if condition else no


def _corners(function: Callable[[Bound, Bound], Bound], a: Interval, b: Interval) -> Interval:
    """Bounds a function that is monotonic in each argument, by its values at the four corners."""
    found = [function(x, y) for x in dict.fromkeys(a) for y in dict.fromkeys(b)]
    return Interval(least(*found), greatest(*found))


def _remainders(a: Interval, divisor: Bound) -> Interval:
    wraps = _floor_div(a.low, divisor) < _floor_div(a.high, divisor)
    low, high = _floor_mod(a.low, divisor), _floor_mod(a.high, divisor)
    return Interval(choose(wraps, 0, low), choose(wraps, divisor - 1, high))


def _negation(a: Interval) -> Interval:
    return Interval(_not(a.high), _not(a.low))


def _conjunction(a: Interval, b: Interval) -> Interval:
    return Interval(_both(a.low, b.low), _both(a.high, b.high))


def _disjunction(a: Interval, b: Interval) -> Interval:
    return Interval(_either(a.low, b.low), _either(a.high, b.high))


def _difference(a: Interval, b: Interval) -> Interval:
    return _disjunction(_conjunction(a, _negation(b)), _conjunction(_negation(a), b))


def _comparison(predicate: str, a: Interval, b: Interval) -> Interval | None:
    def at_most(x: Interval, y: Interval) -> Interval:
        return Interval(x.high <= y.low, x.low <= y.high)

    match predicate:
        case "sle" | "sge":
            return at_most(a, b) if predicate == "sle" else at_most(b, a)
        case "slt" | "sgt":
            return _negation(at_most(b, a) if predicate == "slt" else at_most(a, b))
        case "eq" | "ne":
            equal = _conjunction(at_most(a, b), at_most(b, a))
            return equal if predicate == "eq" else _negation(equal)
    return None


def _if_may_equal(predicate: str, a: Interval, may_equal: Val) -> Interval:
    """Tightens the bounds of an "eq" or a "ne"."""
    unless = Interval(True, may_equal)
    return _conjunction(a, unless) if predicate == "eq" else _negation(_conjunction(_negation(a), unless))


def _logic(operation: ir.Operation, *args: Interval) -> Interval | None:
    """Ops whose last operand is a boolean."""
    match operation.name:
        case "arith.andi":
            return _conjunction(*args)
        case "arith.ori":
            return _disjunction(*args)
        case "arith.xori":
            return _difference(*args)
        case "arith.cmpi" if predicate_of(operation) in ("eq", "ne"):
            return _difference(*args) if predicate_of(operation) == "ne" else _negation(_difference(*args))
        case "arith.select":
            return _disjunction(_conjunction(args[0], args[1]), _conjunction(_negation(args[0]), args[2]))
        case "arith.extui":
            return Interval(choose(args[0].low, 1, 0), choose(args[0].high, 1, 0))
    return None


def _arithmetic(operation: ir.Operation, args: Sequence[Interval], static: Sequence[Interval]) -> Interval | None:
    """Ops on integers, as if nothing overflowed. `static` are the operands' static ranges."""
    a, b = args[0], args[-1]
    match operation.name:
        case "arith.addi":
            return Interval(a.low + b.low, a.high + b.high)
        case "arith.subi":
            return Interval(a.low - b.high, a.high - b.low)
        case "arith.muli":
            return _corners(lambda x, y: x * y, a, b)
        case "arith.minsi":
            return Interval(least(a.low, b.low), least(a.high, b.high))
        case "arith.maxsi":
            return Interval(greatest(a.low, b.low), greatest(a.high, b.high))
        case "arith.shli" | "arith.shrsi" if static[1].within(Interval(0, 63)):
            return _corners(_shift_left if operation.name == "arith.shli" else _shift_right, a, b)
        case "arith.extsi" | "arith.trunci" if Val(operation.result).element != "i1":
            return a
        case "arith.extui":
            count = 2 ** BITS[operands(operation)[0].element]
            return a if static[0].low >= 0 else _remainders(a, count)
        case "arith.andi" if limits := [bounds.high for bounds in static if bounds.low >= 0]:
            return Interval(0, min(limits))
        case "arith.ori" | "arith.xori" if min(bounds.low for bounds in static) >= 0:
            return Interval(0, 2 ** max(bounds.high for bounds in static).bit_length() - 1)
        case "arith.cmpi":
            return _comparison(predicate_of(operation), a, b)
        case "arith.select":
            (surely, maybe), yes, no = args
            low = choose(surely, yes.low, choose(maybe, least(yes.low, no.low), no.low))
            return Interval(low, choose(surely, yes.high, choose(maybe, greatest(yes.high, no.high), no.high)))
        case FloorDivOp.NAME if static[1].low > 0:
            return _corners(_floor_div, a, b)
        case FloorModOp.NAME if static[1].low > 0:
            return _remainders(a, b.low) if b.low == b.high else Interval(0, b.high - 1)
    return None


def _rule(operation: ir.Operation, known: dict[Val, Interval], static: dict[Val, Interval]) -> Interval | None:
    inputs = operands(operation)
    if not inputs or any(x not in known or x.is_float for x in inputs):
        return None
    args = [known[x] for x in inputs]
    if inputs[-1].element == "i1":
        return _logic(operation, *args)
    return _arithmetic(operation, args, [static[x] for x in inputs])


def _float_rule(operation: ir.Operation, known: dict[Val, Interval]) -> Interval | None:
    inputs = operands(operation)
    if any(x not in known or not (x.is_float or x.element == "i64") for x in inputs):
        return None
    if operation.name != "arith.cmpf" and not Val(operation.result).is_float:
        return None
    args = [(as_val(known[x].low, "i64"), as_val(known[x].high, "i64")) for x in inputs]
    found = bound_comparison(operation, *args) if operation.name == "arith.cmpf" else bound_float(operation, args)
    return None if found is None else Interval(*found)


def _integer_ops(block: ir.Block) -> list[tuple[ir.Operation, Val]]:
    pairs = [(operation, Val(operation.result)) for operation in ops_of(block) if len(operation.results)]
    return [(operation, result) for operation, result in pairs if not result.is_float]


def _range_of_length(flash: FlashOp, axis: int) -> Interval:
    least, greatest = graph_of(flash.operation).range_of(flash.score_shape[axis])
    return Interval(0 if any("seq_len" in name for name in flash.inputs) else least, greatest)


class Ranges:
    """The static range of each integer and boolean of `block`, when its index arguments are within `limits`.

    A limit that is a number n means the range from 0 to n. The values in `assumed` are taken to have those ranges.
    """

    def __init__(
        self, block: ir.Block, limits: Sequence[int | Interval], assumed: Mapping[Val, Interval] | None = None
    ) -> None:
        self.block, self.assumed = block, assumed or {}
        indices = [x for x in arguments(block) if not x.is_float]
        self.of = {x: Interval(0, n) if isinstance(n, int) else n for x, n in zip(indices, limits, strict=True)}
        self.wrapping: set[Val] = set()  # may overflow or come from data, so no rule holds for them
        for operation, result in _integer_ops(block):
            if (number := result.constant) is not None:
                found: Interval | None = Interval(number, number)
            elif result in self.assumed:
                found = self.assumed[result]
            elif dim := DimOp.match(operation):
                found = Interval(*graph_of(operation).range_of(shape_of(dim.tensor)[dim.axis]))
            elif length := LengthOp.match(operation):
                found = _range_of_length(FlashOp(block.owner.operation), length.axis)
            elif head := KvHeadOp.match(operation):
                found = Interval(0, self.of[head.h].high)
            else:
                found = _rule(operation, self.of, self.of)
            if found is None or not found.within(range_of_type(result.element)):
                found = range_of_type(result.element)
                self.wrapping.add(result)
            self.of[result] = found

    def at_run_time(self, given: Sequence[Val | Interval], facts: Facts = NO_FACTS) -> dict[Val, Interval]:
        """Emits bounds for each value, given each argument as one value or as an interval within its limits."""
        pairs = list(zip(arguments(self.block), given, strict=True))
        intervals = {x: interval for x, interval in pairs if isinstance(interval, Interval)}
        varying = dependents(self.block, intervals)
        exact = Copier({x: value for x, value in pairs if isinstance(value, Val)})
        exact.copy(op for op in ops_of(self.block)[:-1] if Val(op.result) not in varying)
        for x in self.of:
            if x not in varying:
                number = exact[x].constant
                point = number if number is not None else exact[x] if x.element == "i1" else widen(exact[x])
                intervals[x] = Interval(point, point)
        intervals |= facts.spans
        unsure = set[Val]()  # numbers whose bounds rest on an assumption
        floats = any(x.is_float for x in facts.spans)
        for operation in ops_of(self.block)[:-1]:
            result, inputs = Val(operation.result), operands(operation)
            with operation.location:
                if result.is_float and floats and result not in varying:
                    intervals[result] = Interval(exact[result], exact[result])
                if result not in varying or result in facts.spans:
                    continue
                found = _float_rule(operation, intervals) if floats else None
                if not (found or result.is_float):
                    found = None if result in self.wrapping else _rule(operation, intervals, self.of)
                    found = self._refine(operation, intervals, found or self.of[result])
                if found is None:
                    continue
                if result in facts.may_equal:
                    found = _if_may_equal(predicate_of(operation), found, facts.may_equal[result])
                if result.element != "i1" and any(x in unsure or x in self.assumed for x in inputs):
                    unsure.add(result)
                elif not unsure.isdisjoint(inputs):
                    found = Interval(_both(found.low, facts.as_assumed), _either(found.high, _not(facts.as_assumed)))
                intervals[result] = found
        return intervals

    def _refine(self, operation: ir.Operation, intervals: dict[Val, Interval], loose: Interval) -> Interval:
        """Evaluates a read or a bitwise op exactly where its operands are uniform over the tile, as in a block mask.

        i and j always vary within a tile, so ops directly on them are skipped.
        """
        read, inputs = ReadOp.match(operation), operands(operation)
        sources = read.indices if read else inputs
        wanted = read is not None or operation.name in ("arith.andi", "arith.ori", "arith.xori")
        if not wanted or any(x.element != "i64" or x in arguments(self.block)[-2:] for x in sources):
            return loose
        uniform = _both(True, *(intervals[x].low >= intervals[x].high for x in sources))
        (exact,) = Copier({x: as_val(intervals[x].low, "i64") for x in sources}).rewrite(operation)
        if exact.element == "i1":
            return Interval(_both(uniform, exact), _either(_not(uniform), exact))
        return Interval(*(choose(uniform, widen(exact), bound) for bound in loose))


def widen(x: Val) -> Val:
    return x if x.element == "i64" else values.apply("arith.extsi", x, element="i64")
