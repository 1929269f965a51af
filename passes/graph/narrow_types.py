"""narrow-types: takes hooks from f64 and i64 to the types that hardware is fast at.

Floats go to the accumulator's type, unless keep-precision has marked them wide. An integer op goes to i32 where range
analysis shows that nothing overflows, and stays in i64 elsewhere, as for i * j over symbolic lengths.

Floor division becomes `arith` ops. A read's indices become non-negative i32s, so tiling adds only the upper clamp.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import partial

from iree.compiler import ir

from attncc.dialects.core.control import operands, yielded
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, apply, binary, constant, maximum, minimum, where
from attncc.dialects.flash import AccumulateOp, FlashOp, KvHeadOp, LengthOp, SummaryOp
from attncc.dialects.graph import DimOp, FloorDivOp, FloorOp, ReadOp
from attncc.dialects.graph.mods import WIDE, GradientRuleOp
from attncc.passes.analysis.intervals import Interval, Ranges, range_of_type
from attncc.passes.support.hooks import add_hook, copy_without_hooks, hooks_of, index_limits, require_scalar_code
from attncc.passes.support.rewriting import Copier, is_exact, reapply, replace
from attncc.passes.target import Target

I32 = range_of_type("i32")
LOGARITHMS = {"math.log2": 2, "math.log10": 10}
F32_MAX = (2 - 2**-23) * 2**127
CASTS = ("arith.extf", "arith.truncf", "arith.sitofp", "arith.uitofp", "arith.fptosi", "arith.extsi", "arith.extui",
         "arith.trunci")  # fmt: skip


def narrow_types(module: ir.Module, target: Target) -> None:
    for flash in FlashOp.all_in(module.operation):
        if flash.narrowed:
            continue
        require_scalar_code(flash)
        narrowed = copy_without_hooks(flash)
        for name, block in hooks_of(flash).items():
            narrower = Narrower(Ranges(block, index_limits(flash, name)), flash.accumulator)
            add_hook(
                narrowed,
                name,
                partial(narrower.hook, block, "i64" if name == "terms" else "i32"),
                flash.accumulator,
                "i32",
            )
        replace(flash.operation, narrowed.results)


class Narrower(Copier):
    """The copy of an i64 is an i32 or an i64 of the same value, and that of an f64 is an f32 or an f64. Users convert
    it to the width they work in."""

    def __init__(self, ranges: Ranges, real: str) -> None:
        super().__init__()
        self.ranges, self.real = ranges.of, real

    def hook(self, block: ir.Block, gives: str, *inputs: Val) -> list[Val]:
        self.inline(block, inputs)
        return [self._operand(x, gives) for x in yielded(block)]

    def _width(self, *values: Val) -> str:
        return "i32" if all(self.ranges[x].within(I32) for x in values if str(x.type) == "i64") else "i64"

    def _operand(self, x: Val, width: str, real: str | None = None) -> Val:
        if x.element != "f64":
            return self[x].to(width) if x.element == "i64" else self[x]
        if (real or self.real) == "f64":
            return self[x].to("f64") if x.constant is None else constant(x.constant, "f64")
        return _to_f32(self[x]) if self[x].element == "f64" else self[x]

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        if term := AccumulateOp.match(operation):
            indices = [self._index(term.tensor, axis, x) for axis, x in enumerate(term.indices)]
            return AccumulateOp.create([self[term.value], term.tensor, *indices], output=term.output).results
        result, inputs = Val(operation.result), operands(operation)
        if rule := GradientRuleOp.match(operation):
            return [self[rule.value]]
        width, real = self._width(result, *inputs), "f64" if WIDE in operation.attributes else self.real
        element = {"f64": real, "i64": width}.get(result.element, result.element)
        if (number := result.constant) is not None:
            finite = element == "f32" and math.isfinite(number)
            return [constant(min(max(number, -F32_MAX), F32_MAX) if finite else number, element)]
        if read := ReadOp.match(operation):
            indices = [self._index(read.tensor, axis, x) for axis, x in enumerate(read.indices)]
            return ReadOp.create([read.tensor, *indices], [result.type]).results
        if SummaryOp.match(operation):
            return super().rewrite(operation)
        if dim := DimOp.match(operation):
            return [DimOp.create([dim.tensor], [parse_type("i32")], axis=dim.axis).result]
        if length := LengthOp.match(operation):
            return [LengthOp.create([self[length.b]], [parse_type("i32")], axis=length.axis).result]
        if head := KvHeadOp.match(operation):
            return [KvHeadOp.create([self[head.h]], [parse_type("i32")], of=head.of).result]
        if operation.name in CASTS:
            source = self._operand(inputs[0], width, real) if operation.name == "arith.fptosi" else self[inputs[0]]
            if operation.name == "arith.uitofp" and inputs[0].element == "i64":
                return [apply(operation.name, source.to("i64"), element=element)]
            if source.element == element or (source.is_float and result.is_float) or inputs[0].element == "i64":
                return [source.to(element) if element != "i1" else apply("arith.trunci", source, element="i1")]
            return [apply(operation.name, source, element=element)]
        if operation.name in ("arith.shli", "arith.shrsi", "arith.shrui") and not self.ranges[inputs[1]].within(
            Interval(0, 31)
        ):
            width = "i64"
        narrowed = [self._operand(x, width, real) for x in inputs]
        if not is_exact(operation) and (cheaper := _cheaper_form(operation, narrowed)) is not None:
            return [cheaper]
        if floor := FloorOp.match(operation):
            a, b = narrowed
            quotient, remainder = _floor_division(a, b, self.ranges[floor.lhs], self.ranges[floor.rhs])
            return [quotient if FloorDivOp.match(operation) else remainder]
        return [reapply(operation, narrowed, element)]

    def _index(self, tensor: Val, axis: int, index: Val) -> Val:
        known = self.ranges[index]
        if known.within(Interval(0, I32.high)):
            return self[index].to("i32")
        x = self[index].to("i32" if known.within(I32) else "i64")
        size = DimOp.create([tensor], [parse_type("i32")], axis=axis).result.to(x.element)
        x = maximum(where(x < 0, x + size, x), 0)
        return x if x.element == "i32" else minimum(x, size).to("i32")


def _cheaper_form(operation: ir.Operation, inputs: Sequence[Val]) -> Val | None:
    """Rewrites log2, log10 and powers of a constant with log and exp2, which targets are fastest at."""
    if operation.name in LOGARITHMS:
        return apply("math.log", inputs[0]) * (1 / math.log(LOGARITHMS[operation.name]))
    base = operands(operation)[0].constant if operation.name == "math.powf" else None
    if base is not None and 0 < base < math.inf and base != 1:
        return apply("math.exp2", inputs[1] * math.log2(base))
    return None


def _to_f32(x: Val) -> Val:
    """Saturates, so a finite number stays finite: the lowest f64 is a score, whereas minus infinity is a mask."""
    rounded = x.to("f32")
    return where(apply("math.absf", x) < math.inf, maximum(minimum(rounded, F32_MAX), -F32_MAX), rounded)


def _floor_division(a: Val, b: Val, a_range: Interval, b_range: Interval) -> tuple[Val, Val]:
    """Python's a // b and a % b, with 0 for both when b is 0. No division here can trap."""
    if b_range.low > 0:
        if b_range.low == b_range.high and b_range.low.bit_count() == 1:
            return binary("shrsi", a, b_range.low.bit_length() - 1), a & (b_range.low - 1)
        if a_range.low >= 0:
            return a // b, a % b
        negative = a < 0
        quotient = where(negative, ~a, a) // b
        quotient = where(negative, ~quotient, quotient)
        return quotient, a - quotient * b
    trivial = b.eq(0) | b.eq(-1)
    divisor = where(trivial, 1, b)
    quotient, remainder = binary("divsi", a, divisor), binary("remsi", a, divisor)
    rounded_up = remainder.ne(0) & ((remainder < 0) ^ (b < 0))
    return where(trivial, a * b, where(rounded_up, quotient - 1, quotient)), where(rounded_up, remainder + b, remainder)
