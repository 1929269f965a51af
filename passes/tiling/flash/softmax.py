"""The online softmax (FlashAttention-2, Algorithm 1), in base 2."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from attncc.dialects import tile
from attncc.dialects.core.control import branch
from attncc.dialects.core.values import Val, apply, fma, maximum, where

LOG2_E = math.log2(math.e)
# fma(s, scale, -m * scale) is off by 2^-24 of m * scale. Up to this limit, that is far below the rounding of 16-bit P.
FUSED_LIMIT = 128.0
RESCALE_THRESHOLD = 8.0  # conditional rescaling (FlashAttention-4) keeps a stale row max until P would exceed 2^8
MAX_P_LOG2 = 14.0  # under a row max that is never updated, P may reach 2^14; f16 ends at 2^16


def finite_or_zero(m: Val) -> Val:
    """What to subtract from a row's scores. With no key yet its maximum is -inf, and subtracting that gives NaN."""
    return where(m.eq(-math.inf), 0.0, m)


def exp(x: Val) -> Val:
    """For x <= 0."""
    return apply("math.exp2", x * LOG2_E)


def rescaled(alpha: Val, needs_rescale: Val | None, o: Val) -> Val:
    return o * alpha if needs_rescale is None else branch(needs_rescale, lambda: [o * alpha], lambda: [o])[0]


class SoftmaxTile(NamedTuple):
    """P for one tile of scores, its row sums, and the new row max."""

    p: Val
    sums: Val
    m: Val
    alpha: Val  # exp(m_old - m), which rescales O and the row sum
    needs_rescale: Val | None  # with conditional rescaling: whether any row's alpha is not 1


@dataclass(frozen=True)
class OnlineSoftmax:
    """P = exp(scale * (S - m)), where m is the running row max of the unscaled scores."""

    scale: Val  # positive
    fused: bool  # one FMA subtracts the row max, scales and changes to base 2
    max_offset: int = 0  # P and the row sum come out 2^max_offset too large, so that small values fit a narrow float
    bound: float = math.inf  # on |scale * S|, from a softcap
    exact_max: bool = True  # the row max is an output, so it must never be stale
    conditional: bool = False  # conditional rescaling

    def step(self, s: Val, m: Val, row_sum: Val) -> tuple[Val, Callable[[Val], Val], Val, Val]:
        """Returns P, a function that rescales O, the new row max and the new row sum."""
        scale_log2, may_be_stale = self.scale * LOG2_E, not self.exact_max and not self.max_offset
        if may_be_stale and 2 * self.bound * LOG2_E <= MAX_P_LOG2:  # softcap <= 4.85: block 0's max is kept
            unset = m.eq(-math.inf)
            (m,) = branch(
                tile.AnyOp.build(unset), lambda: [where(unset, tile.ReduceOp.build("max", s), m)], lambda: [m]
            )
            p = apply("math.exp2", self._exponent(s, finite_or_zero(m), scale_log2))
            return p, lambda o: o, m, row_sum + tile.ReduceOp.build("sum", p, row_sum.shape[1])
        conditional = may_be_stale and self.conditional
        p, sums, m_new, alpha, needs_rescale = self.with_row_max(s, m, row_sum.shape[1], conditional)
        return p, partial(rescaled, alpha, needs_rescale), m_new, fma(row_sum, alpha, sums)

    def with_row_max(self, s: Val, m: Val, partial_sums: int, conditional: bool) -> SoftmaxTile:
        scale_log2, m_new, needs_rescale = self.scale * LOG2_E, maximum(m, tile.ReduceOp.build("max", s)), None
        if conditional:
            grew = (m_new - m) * scale_log2 > RESCALE_THRESHOLD
            m_new, needs_rescale = where(grew, m_new, m), tile.AnyOp.build(grew)
        shift = finite_or_zero(m_new)
        alpha = apply("math.exp2", (m - shift) * scale_log2)
        p = apply("math.exp2", self._exponent(s, shift, scale_log2))
        return SoftmaxTile(p, tile.ReduceOp.build("sum", p, partial_sums), m_new, alpha, needs_rescale)

    def _exponent(self, s: Val, shift: Val, scale_log2: Val) -> Val:
        if not self.fused:
            return fma(s - shift, scale_log2, float(self.max_offset)) if self.max_offset else (s - shift) * scale_log2
        offset = shift * -scale_log2
        if self.bound * LOG2_E > FUSED_LIMIT:
            # A large row max is subtracted before the FMA, which is exact.
            large = apply("math.absf", offset) > FUSED_LIMIT
            (s,) = branch(tile.AnyOp.build(large), lambda: [s - where(large, shift, 0.0)], lambda: [s])
            offset = where(large, 0.0, offset)
        return fma(s, scale_log2, offset - float(-self.max_offset))
