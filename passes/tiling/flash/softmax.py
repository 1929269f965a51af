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
# A folded exponent is off by 2^-24 of the row's maximum. Up to here that is far below the rounding of 16-bit weights.
FOLD_LIMIT = 128.0
# How far, as a power of two, a weight may exceed 1 because its row's maximum was left behind. f16 ends at 2^16.
LAZY_SLACK, GREATEST_SLACK = 8.0, 14.0


def finite_or_zero(m: Val) -> Val:
    """What to subtract from a row's scores. With no key yet its maximum is -inf, and subtracting that gives NaN."""
    return where(m.eq(-math.inf), 0.0, m)


def exp(x: Val) -> Val:
    """For x <= 0."""
    return apply("math.exp2", x * LOG2_E)


def rescaled(alpha: Val, moved: Val | None, o: Val) -> Val:
    return o * alpha if moved is None else branch(moved, lambda: [o * alpha], lambda: [o])[0]


class Found(NamedTuple):
    """Of one tile whose maximum was searched for."""

    weights: Val
    sums: Val
    m: Val
    alpha: Val  # the factor of all earlier terms
    moved: Val | None  # if the maximum is lazy: whether any row's alpha is not 1


@dataclass(frozen=True)
class OnlineSoftmax:
    """The true scores are `unit`, which is positive, times the ones passed in. The maximum is kept in the latter.

    With `fold`, the subtraction of the maximum shares one fused multiply-add with the change of base. Weights and
    their sums come out 2^lift too large, which keeps small ones within the range of a narrow float.

    No true score's magnitude exceeds `bound`. Unless it must be `exact`, the maximum may lag behind the scores: a
    little if `lazy`, and for good if the bound is so tight that a row's first visible tile tells enough.
    """

    unit: Val
    fold: bool
    lift: int = 0
    bound: float = math.inf
    exact: bool = True
    lazy: bool = False

    def step(self, s: Val, m: Val, total: Val) -> tuple[Val, Callable[[Val], Val], Val, Val]:
        """Returns the weights, what rescales a sum of earlier terms, and the rows' new maximum and sum."""
        to_base_2, may_lag = self.unit * LOG2_E, not self.exact and not self.lift
        if may_lag and 2 * self.bound * LOG2_E <= GREATEST_SLACK:
            unset = m.eq(-math.inf)
            (m,) = branch(
                tile.AnyOp.build(unset), lambda: [where(unset, tile.ReduceOp.build("max", s), m)], lambda: [m]
            )
            p = self._weights(s, finite_or_zero(m), to_base_2)
            return p, lambda o: o, m, total + tile.ReduceOp.build("sum", p, total.shape[1])
        found = self.search(s, m, total.shape[1], may_lag and self.lazy)
        return found.weights, partial(rescaled, found.alpha, found.moved), found.m, fma(total, found.alpha, found.sums)

    def search(self, s: Val, m: Val, partial_sums: int, lazy: bool) -> Found:
        to_base_2, m_new, moved = self.unit * LOG2_E, maximum(m, tile.ReduceOp.build("max", s)), None
        if lazy:
            moves = (m_new - m) * to_base_2 > LAZY_SLACK
            m_new, moved = where(moves, m_new, m), tile.AnyOp.build(moves)
        shift = finite_or_zero(m_new)
        alpha, p = apply("math.exp2", (m - shift) * to_base_2), self._weights(s, shift, to_base_2)
        return Found(p, tile.ReduceOp.build("sum", p, partial_sums), m_new, alpha, moved)

    def _weights(self, s: Val, shift: Val, to_base_2: Val) -> Val:
        return apply("math.exp2", self._exponent(s, shift, to_base_2))

    def _exponent(self, s: Val, shift: Val, to_base_2: Val) -> Val:
        if not self.fold:
            return fma(s - shift, to_base_2, float(self.lift)) if self.lift else (s - shift) * to_base_2
        offset = shift * -to_base_2
        if self.bound * LOG2_E > FOLD_LIMIT:
            # A row whose maximum is large has it taken off first, which is exact.
            large = apply("math.absf", offset) > FOLD_LIMIT
            (s,) = branch(tile.AnyOp.build(large), lambda: [s - where(large, shift, 0.0)], lambda: [s])
            offset = where(large, 0.0, offset)
        return fma(s, to_base_2, offset - float(-self.lift))
