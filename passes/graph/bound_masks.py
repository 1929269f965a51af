"""bound-masks: derives from the mask hook which keys a block of queries can see, and which blocks are full.

Before:  mask: j <= i
After:   key_range: [0, last_i + 1)    is_full: last_j <= first_i    banded

Comparisons in which j stands alone, joined by `and` and `or`, are solved for j. If `and` alone joins them and
there is nothing else, the mask is a band and that range is all there is to know. Any other mask is block-sparse,
and also gets `non_empty` if interval arithmetic can decide some tiles. A mask that reads tables at i or at j also gets
`terms`, whose summaries those two hooks take. One that is pure data, or very long, gets no hook: its tiles are classed
by evaluating it.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val, as_val, predicate_of
from attncc.dialects.flash import FlashBackwardOp, FlashOp
from attncc.passes.analysis.intervals import Interval, Ranges, choose, greatest, least
from attncc.passes.analysis.terms import Terms
from attncc.passes.support.hooks import add_hook, copy_without_hooks, index_limits, require_scalar_code
from attncc.passes.support.rewriting import dependents
from attncc.passes.target import Target

MAX_OPS = 500  # bounds take up to ten times the mask's ops, and the seconds to compile them
ALL_KEYS = Interval(0, MAX_DIM)
SMALL = Interval(-(2**61), 2**61)  # solving subtracts one side from the other, which must not overflow


def bound_masks(module: ir.Module, target: Target) -> None:
    for flash in FlashOp.all_in(module.operation):
        if flash.mask is not None and flash.key_range is None and flash.is_full is None and flash.non_empty is None:
            flash.require(not flash.narrowed, "has narrow hooks; run bound-masks before narrow-types")
            require_scalar_code(flash)
            if len(flash.mask.operations) <= MAX_OPS:
                _Bounds(flash, flash.mask).add_hooks()


class _Bounds:
    def __init__(self, flash: FlashOp, mask: ir.Block) -> None:
        self.flash, self.ranges = flash, Ranges(mask, index_limits(flash, "mask"))
        self.keep, self.j = yielded(mask)[0], arguments(mask)[3]
        self.on_j = dependents(mask, [self.j])
        self.slopes, self.terms = self._slopes(mask), Terms(mask, index_limits(flash, "mask"), flash.accumulator)

    def add_hooks(self) -> None:
        solved = [self._slope_of_comparison(part) is not None for part in self._parts(self.keep) if part in self.on_j]
        if any(solved) or not solved:
            add_hook(self.flash, "key_range", self._key_range)
        if self.terms.all:
            add_hook(self.flash, "terms", self.terms.evaluate)
        self._add_test("is_full", "low", useless=False)
        joins = [x.owner for x in self.on_j if _is_join(x)]
        exact = self.ranges.wrapping.isdisjoint(dependents(self.ranges.block, arguments(self.ranges.block)[2:]))
        if all(solved) and exact and all(join is not None and join.name == "arith.andi" for join in joins):
            self.flash.banded = True
        if not self.flash.banded or isinstance(self.flash, FlashBackwardOp):  # the dKdV kernel needs a query range
            self._add_test("non_empty", "high", useless=True)

    def _add_test(self, name: str, end: str, *, useless: bool) -> None:
        def test(b: Val, h: Val, first_i: Val, last_i: Val, first_j: Val, last_j: Val) -> Val:
            given: list[Val | Interval] = [b, h, Interval(first_i, last_i), Interval(first_j, last_j)]
            return as_val(getattr(self.terms.ranges.at_run_time(given, self.terms.facts())[self.keep], end), "i1")

        # The bindings cannot erase an MLIR block, so build the hook on a scratch op first to see if it is constant.
        trial = copy_without_hooks(self.flash)
        add_hook(trial, name, test)
        decides = yielded(getattr(trial, name))[0].constant != useless
        trial.operation.erase()
        if decides:
            add_hook(self.flash, name, test)

    def _slopes(self, mask: ir.Block) -> dict[Val, int]:
        """Maps each integer that is affine in j, as c * j + rest, to its slope c."""
        slopes = {x: 0 for x in self.ranges.of if x not in self.on_j} | {self.j: 1}
        for operation in ops_of(mask):
            if operation.name in ("arith.addi", "arith.subi") and (result := Val(operation.result)) not in slopes:
                a, b = operands(operation)
                if a in slopes and b in slopes and result not in self.ranges.wrapping:
                    slopes[result] = slopes[a] + (slopes[b] if operation.name == "arith.addi" else -slopes[b])
        return slopes

    def _slope_of_comparison(self, condition: Val) -> int | None:
        """The slope of lhs - rhs, if `condition` is a comparison that can be solved for j."""
        comparison = condition.owner
        if comparison is None or comparison.name != "arith.cmpi":
            return None
        sides = operands(comparison)
        linear = all(x in self.slopes and x.element == "i64" and self.ranges.of[x].within(SMALL) for x in sides)
        if not linear or predicate_of(comparison) not in ("slt", "sle", "sgt", "sge", "eq"):
            return None
        slope = self.slopes[sides[0]] - self.slopes[sides[1]]
        return slope if abs(slope) == 1 else None

    def _parts(self, condition: Val) -> list[Val]:
        """The distinct conditions that `and` and `or` join into `condition`."""
        parts, seen, pending = [], set(), [condition]
        while pending:
            if (x := pending.pop()) not in seen:
                seen.add(x)
                if _is_join(x):
                    pending += operands(x.owner)
                else:
                    parts.append(x)
        return parts

    def _key_range(self, b: Val, h: Val, first_i: Val, last_i: Val) -> list[Val]:
        at_key_0 = self.ranges.at_run_time([b, h, Interval(first_i, last_i), Interval(0, 0)])
        keys = {part: self._solve(part, at_key_0) for part in self._parts(self.keep)}
        for operation in ops_of(self.ranges.block)[:-1]:
            joined = Val(operation.result)
            if _is_join(joined) and all(x in keys for x in operands(operation)):
                x, y = (keys[side] for side in operands(operation))
                start, stop = (greatest, least) if operation.name == "arith.andi" else (least, greatest)
                keys[joined] = Interval(start(x.low, y.low), stop(x.high, y.high))
        return [as_val(greatest(least(bound, MAX_DIM), 0), "i64") for bound in keys[self.keep]]

    def _solve(self, condition: Val, at_key_0: dict[Val, Interval]) -> Interval:
        """Start and stop of the keys that can satisfy one condition."""
        if condition not in self.on_j:
            possible = at_key_0[condition].high
            return Interval(choose(possible, 0, MAX_DIM), choose(possible, MAX_DIM, 0))
        if (slope := self._slope_of_comparison(condition)) is None:
            return ALL_KEYS
        lhs, rhs = (at_key_0[x] for x in operands(condition.owner))
        predicate = predicate_of(condition.owner)
        if slope < 0:
            lhs, rhs, predicate = rhs, lhs, predicate.translate(str.maketrans("lg", "gl"))
        # The comparison now reads: j PREDICATE rhs - lhs.
        start = 0 if "l" in predicate else rhs.low - lhs.high + int(predicate == "sgt")
        return Interval(start, MAX_DIM if "g" in predicate else rhs.high - lhs.low + int(predicate != "slt"))


def _is_join(x: Val) -> bool:
    return x.element == "i1" and x.owner is not None and x.owner.name in ("arith.andi", "arith.ori")
