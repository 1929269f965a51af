"""Speculative softmax: conditional rescaling that also skips the row max, which is a quarter of a step's arithmetic.

A step first computes P with the previous row max. No element of P exceeds its row sum, so sums under the rescale
threshold prove that conditional rescaling would have kept that max. Otherwise the step is redone with a new row max.
Both paths give the same bits, so no row's result depends on its neighbours.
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
from .softmax import FUSED_LIMIT, LOG2_E, RESCALE_THRESHOLD, OnlineSoftmax, rescaled

LARGEST_SUM = 0.99 * 2**RESCALE_THRESHOLD  # a little less, for the rounding of P


@dataclass(frozen=True)
class SpeculativeSoftmax:
    """`softmax` must be `fused`, without `max_offset` or `exact_max`. P comes out in the type `operand`."""

    softmax: OnlineSoftmax
    operand: str

    def step(self, s: Val, m: Val, row_sum: Val, force_max: Val) -> tuple[Val, Callable[[Val], Val], Val, Val, Val]:
        """As `OnlineSoftmax.step`. `force_max` skips the speculation, and the next step's flag is returned last."""
        scale_log2, yes, no = self.softmax.scale * LOG2_E, constant(True, "i1"), constant(False, "i1")

        def speculate() -> list[Val]:
            p = apply("math.exp2", fma(s, scale_log2, m * -scale_log2))
            sums = tile.ReduceOp.build("sum", p, row_sum.shape[1])
            return [p.to(self.operand), sums, tile.AnyOp.build(sums > LARGEST_SUM)]

        def with_row_max() -> list[Val]:
            p, sums, m_new, alpha, needs_rescale = self.softmax.with_row_max(s, m, row_sum.shape[1], conditional=True)
            assert needs_rescale is not None
            # Speculation needs a row max within FUSED_LIMIT. A max that has just grown is likely to grow again.
            risky = ~(apply("math.absf", m_new * scale_log2) <= FUSED_LIMIT) | (m_new > m) & (m > -math.inf)
            force_max = tile.AnyOp.build(risky) | tile.AnyOp.build(sums > LARGEST_SUM)
            return [p.to(self.operand), fma(row_sum, alpha, sums), m_new, alpha, needs_rescale, force_max]

        def skip() -> list[Val]:
            return [filled(0.0, s.element, *s.shape).to(self.operand), row_sum, yes]

        p, sums, redo = branch(force_max, skip, speculate)
        p, new_sum, m_new, alpha, rescale, force = branch(redo, with_row_max, lambda: [p, row_sum + sums, m, m, no, no])
        return p, partial(rescaled, alpha, rescale), m_new, new_sum, force
