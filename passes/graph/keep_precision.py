"""keep-precision: marks the float ops of hooks that later passes may not narrow, regroup or approximate.

Before:  floor(log2(x)) * tanh(s)
After:   floor {exact}(log2 {exact, wide}(x)) * tanh(s)

A value *decides* if it feeds a discontinuous op (a comparison, rounding or integer cast), where one ulp can change the
result by a whole step. Its op is marked exact. An op is marked wide, and so stays in f64, if it computes with f64 data
or if f32 would change a decision. The score has the accumulator's type, and so has all that is made from it.
"""

from __future__ import annotations

from enum import IntEnum

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands
from attncc.dialects.core.op import Op, error_at, ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.flash import FlashOp
from attncc.dialects.graph import ReadOp
from attncc.dialects.graph.mods import EXACT, STEPS, WIDE, AddGradientOp, DetachOp
from attncc.dialects.graph.nodes import PointwiseOp
from attncc.passes.support.exact_maths import EXPANSIONS
from attncc.passes.support.hooks import hooks_of, require_scalar_code
from attncc.passes.target import Target

# These give an f32 number whenever they are given such numbers.
_LOSSLESS = (
    *STEPS, "arith.extf", "arith.uitofp", "arith.negf", "math.absf", "arith.select", "arith.minimumf",
    "arith.maximumf", DetachOp.NAME, AddGradientOp.NAME,
)  # fmt: skip
# Rounding their f64 result to f32 gives what the f32 op does.
_IEEE = ("arith.addf", "arith.subf", "arith.mulf", "arith.divf", "math.sqrt", "arith.sitofp")
_PERIODIC = ("math.sin", "math.cos")  # rounding a large f64 angle to f32 would lose its phase
_SUMS = ("arith.addf", "arith.subf")


class Decides(IntEnum):
    """The precision in which a value reaches a discontinuous op."""

    NOTHING = 0
    WITH_THE_SCORE = 1
    AS_F32 = 2  # or as a narrower type: it is rounded first
    AS_F64 = 3


def keep_precision(module: ir.Module, target: Target) -> None:
    for flash in FlashOp.all_in(module.operation):
        if not flash.narrowed:
            require_scalar_code(flash)
            for block in hooks_of(flash).values():
                _mark(block, flash.accumulator, target)
    for node in PointwiseOp.all_in(module.operation):
        _mark(node.body, node.accumulator, target)


def _mark(block: ir.Block, real: str, target: Target) -> None:
    precision = Precision(block)
    for x, operation in precision.ops.items():
        if x.constant is not None or Op.match(operation):  # these compute nothing
            continue
        wide = x in precision.wide or (x in precision.better_wide and target.has_f64)
        if wide and real != "f64" and not target.has_f64:
            advice = "cast what it reads to f32, and integers too before NumPy divides them"
            raise error_at(operation, f"this computes in f64, which {target.name} does not have; {advice}")
        # A function that is accurate to a few f64 ulps is exact once it is rounded to f32.
        rounds_later = wide and precision.decides[x] < Decides.AS_F64 and operation.name in EXPANSIONS
        is_exact = precision.decides[x] and not rounds_later
        for name, is_set in ((WIDE, wide), (EXACT, is_exact)):
            if is_set:
                operation.attributes[name] = ir.BoolAttr.get(True)
            elif name in operation.attributes:
                del operation.attributes[name]


def _inputs(operation: ir.Operation) -> list[Val]:
    """The op's scalar float operands, apart from those that only shape its gradient."""
    if rule := AddGradientOp.match(operation):
        return [rule.value]
    return [x for x in operands(operation) if x.is_float and not x.is_tile]


class Precision:
    """`ops` has each op that takes or gives a float, by its result. `wide` are those results that must be computed in
    f64, and `better_wide` those that would else differ from the reference's by one f32 ulp."""

    def __init__(self, block: ir.Block) -> None:
        found = ((Val(op.result), op) for op in ops_of(block) if len(op.results))
        self.ops = {x: op for x, op in found if x.is_float or _inputs(op)}
        self.on_score = {x for x in arguments(block) if x.is_float}
        for x, operation in self.ops.items():
            if not self.on_score.isdisjoint(_inputs(operation)):
                self.on_score.add(x)
        self.decides = self._decisions()
        self.wide, self.better_wide = self._of_f64_data(), set[Val]()
        single = set(self.on_score)
        for x, operation in self.ops.items():
            fits = single.issuperset(_inputs(operation))
            if (number := x.constant) is not None:
                with np.errstate(over="ignore"):
                    is_single = float(np.float32(number)) == number or number != number
            else:
                is_single = (x.is_float and x.element != "f64") or (fits and operation.name in _LOSSLESS)
            if is_single or x in self.on_score:
                single.add(x)
            elif number is None and self.decides[x] >= Decides.AS_F32:
                is_rounded = all(user.name == "arith.truncf" and Val(user.result).element == "f32" for user in x.users)
                if not (fits and is_rounded and operation.name in _IEEE):
                    (self.wide if self.decides[x] == Decides.AS_F64 else self.better_wide).add(x)
        self.wide = {x for x in self.wide if x.constant is None and not ReadOp.match(self.ops[x])}

    def _decisions(self) -> dict[Val, Decides]:
        decides = dict.fromkeys([*self.on_score, *self.ops], Decides.NOTHING)
        for x, operation in reversed(self.ops.items()):
            inputs = _inputs(operation)
            if operation.name == "arith.truncf":
                level = Decides.AS_F32 if decides[x] or x.element != "f32" else Decides.NOTHING
            elif operation.name == "arith.cmpf" and inputs[0] == inputs[1]:  # a test for NaN
                level = Decides.NOTHING
            elif operation.name in _PERIODIC and getattr(inputs[0].owner, "name", "") != "arith.extf":
                level = max(decides[x], Decides.AS_F32 if x not in self.on_score else Decides.NOTHING)
            else:
                level = Decides.AS_F64 if operation.name in STEPS else decides[x]
            decides[x] = level
            for y in inputs:
                decides[y] = max(decides[y], min(level, Decides.WITH_THE_SCORE) if x in self.on_score else level)
        return decides

    def _of_f64_data(self) -> set[Val]:
        """What is computed from f64 reads, or from what the tracer has marked, and all that goes into that."""
        wide = set[Val]()
        for x, operation in self.ops.items():
            is_source = ReadOp.match(operation) or WIDE in operation.attributes
            if x.element == "f64" and x not in self.on_score and (is_source or wide.intersection(_inputs(operation))):
                wide.add(x)
        # Keep s + t[i] - t[j] in f64: with a large f64 t, an f32 s + t[i] would absorb s before t[j] cancels.
        data = set(wide)
        for x, operation in self.ops.items():
            if x in self.on_score and operation.name in _SUMS and data.intersection(operands(operation)):
                for y in self.on_score.intersection(operands(operation)):
                    if y in self.ops and self.ops[y].name in _SUMS and data.intersection(operands(self.ops[y])):
                        wide |= {x, y}
        needed = set[Val]()
        for x, operation in reversed(self.ops.items()):
            if x in needed or (x in wide and not self._is_as_good_in_f32(operation)):
                needed.add(x)
                needed.update(y for y in _inputs(operation) if y.element == "f64" and y not in self.on_score)
        return needed

    @staticmethod
    def _is_as_good_in_f32(operation: ir.Operation) -> bool:
        """At the end of a chain: an op that does not round, or a product with an integer, as in slopes[h] * (j - i)."""
        if operation.name == "arith.mulf":
            return any(map(_is_integer, operands(operation)))
        return operation.name in ("arith.extf", "arith.sitofp", "arith.negf", "math.absf", "arith.select")


def _is_integer(x: Val) -> bool:
    while x.owner is not None and x.owner.name in ("math.absf", "arith.negf"):
        (x,) = operands(x.owner)
    return x.owner is not None and x.owner.name in ("arith.sitofp", "arith.uitofp")
