"""A lazy online softmax that seldom looks for a maximum, which is a quarter of a step's arithmetic.

A step first takes its weights against the maximum that it has. No weight exceeds the sum that it is part of, so small
sums show that no row's maximum would move. Otherwise the step is done again, with the search. Both ways give the same
bits, so no row depends on its neighbours.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import branch
from attncc.dialects.core.values import Val, apply, constant, fma

from .node import filled
from .softmax import FOLD_LIMIT, LAZY_SLACK, LOG2_E, OnlineSoftmax, rescaled

LARGEST_SUM = 0.99 * 2**LAZY_SLACK  # a little less, for the rounding of a weight


@dataclass(frozen=True)
class HopefulSoftmax:
    """`softmax` folds, has no lift and need not be exact. Weights are given as `operand`."""

    softmax: OnlineSoftmax
    operand: str

    def step(self, s: Val, m: Val, total: Val, wary: Val) -> tuple[Val, Callable[[Val], Val], Val, Val, Val]:
        """As `OnlineSoftmax.step`. The flag `wary`, at first true, skips a try that cannot serve or is unlikely to."""
        to_base_2, yes, no = self.softmax.unit * LOG2_E, constant(True, "i1"), constant(False, "i1")

        def attempt() -> list[Val]:
            p = apply("math.exp2", fma(s, to_base_2, m * -to_base_2))
            sums = tile.ReduceOp.build("sum", p, total.shape[1])
            return [p.to(self.operand), sums, tile.AnyOp.build(sums > LARGEST_SUM)]

        def search() -> list[Val]:
            p, sums, m_new, alpha, moved = self.softmax.search(s, m, total.shape[1], lazy=True)
            assert moved is not None
            # A try needs a maximum that can be folded. One that has climbed is likely to climb again.
            unfit = ~(apply("math.absf", m_new * to_base_2) <= FOLD_LIMIT) | (m_new > m) & (m > -math.inf)
            wary = tile.AnyOp.build(unfit) | tile.AnyOp.build(sums > LARGEST_SUM)
            return [p.to(self.operand), fma(total, alpha, sums), m_new, alpha, moved, wary]

        p, sums, failed = branch(wary, lambda: [filled(0.0, s.element, *s.shape).to(self.operand), total, yes], attempt)
        p, new_total, m_new, alpha, moved, wary = branch(failed, search, lambda: [p, total + sums, m, m, no, no])
        return p, partial(rescaled, alpha, moved), m_new, new_total, wary
