"""An online softmax that seldom looks for a maximum, which is a quarter of a step's arithmetic.

A step first takes its weights against the maximum that it has. No weight exceeds the sum that it is part of, so small
sums show that no row's maximum has to move. Otherwise the step is done again with care. That gives every row whose
maximum stays the same bits, so no row depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.control import branch
from attncc.dialects.values import Val, apply, constant, fma, maximum, minimum, where

from .node import filled
from .softmax import FOLD_LIMIT, LAZY_SLACK, LOG2_E, OnlineSoftmax, finite_or_zero

# Lifted weights have little room above them: 2^8.75 is just under the largest e4m3. So a row's maximum is set up to
# HEADROOM powers of two too high, though never past the log of its sum, which is what an error is relative to.
LIFTED_SLACK, HEADROOM = 0.75, 4.0
MARGIN = 0.99  # for the rounding of a weight against that of its exponent


@dataclass(frozen=True)
class HopefulSoftmax:
    """Weights are given as `operand`."""

    softmax: OnlineSoftmax
    operand: str

    @staticmethod
    def suits(softmax: OnlineSoftmax) -> bool:
        return softmax.fold and not (softmax.exact or softmax.is_settled)

    def step(self, s: Val, m: Val, total: Val, wary: Val) -> tuple[Val, Callable[[Val], Val], Val, Val, Val]:
        """As `OnlineSoftmax.step`. The flag `wary`, at first true, skips a try that cannot serve or is unlikely to."""
        yes, no = constant(True, "i1"), constant(False, "i1")

        def attempt() -> list[Val]:
            to_base_2 = self.softmax.unit * LOG2_E
            p = apply("math.exp2", fma(s, to_base_2, m * -to_base_2 - float(-self.softmax.lift)))
            sums = tile.ReduceOp.build("sum", p, total.shape[1])
            return [p.to(self.operand), sums, self._is_too_large(sums)]

        p, sums, failed = branch(wary, lambda: [filled(0.0, s.element, *s.shape).to(self.operand), total, yes], attempt)
        p, total, m, alpha, moved, wary = branch(
            failed, lambda: self._with_care(s, m, total), lambda: [p, total + sums, m, m, no, no]
        )
        return p, lambda o: branch(moved, lambda: [o * alpha], lambda: [o])[0], m, total, wary

    @property
    def _slack(self) -> float:
        return LIFTED_SLACK if self.softmax.lift else LAZY_SLACK

    def _is_too_large(self, sums: Val) -> Val:
        return tile.AnyOp.build(sums > MARGIN * 2 ** (self.softmax.lift + self._slack))

    def _with_care(self, s: Val, m: Val, total: Val) -> list[Val]:
        to_base_2, lift = self.softmax.unit * LOG2_E, self.softmax.lift
        largest = maximum(m, tile.ReduceOp.build("max", s))
        moves = (largest - m) * to_base_2 > self._slack
        m_new = where(moves, largest, m)
        shift = finite_or_zero(m_new)
        alpha, p = apply("math.exp2", (m - shift) * to_base_2), self.softmax.weights(s, shift, to_base_2)
        sums = tile.ReduceOp.build("sum", p, total.shape[1])
        total = fma(total, alpha, sums)
        if lift:
            room = minimum(apply("math.log", tile.ReduceOp.build("sum", total)) * LOG2_E - float(lift), HEADROOM)
            room = apply("math.floor", room)  # which keeps the largest weight exact
            raised = where(moves & (room > 0.0), shift + room * (1.0 / to_base_2), shift)
            factor = apply("math.exp2", (shift - raised) * to_base_2)
            p, sums, total, alpha = (x * factor for x in (p, sums, total, alpha))
            m_new = where(moves, raised, m)
        # A try needs a maximum that can be folded. One that climbs, as under ALiBi, is likely to climb again.
        unfit = ~(apply("math.absf", m_new * to_base_2) <= FOLD_LIMIT) | moves & (m > -math.inf)
        wary = tile.AnyOp.build(unfit) | self._is_too_large(sums)
        return [p.to(self.operand), total, m_new, alpha, tile.AnyOp.build(moves), wary]
