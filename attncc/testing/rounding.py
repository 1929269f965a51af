"""How far rounding alone can move the results of attention, from the float64 values of one block of scores.

Every error here is a magnitude. A sum of n errors is at most their total, and if they are independent it is also within
three times their root sum of squares: a rounding's standard deviation is about 0.42 of its bound, so that is 7 sigma.

With weights (0.5, 0.5) in bf16 and values (3, -3), the output is 0, and its bound is 2^-8 * (1.5 + 1.5).
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from types import ModuleType
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attncc.core import dtypes
from attncc.dialects.graph import FILL_LIMIT

# P is scaled by the largest power of two of its fp8 type. Weights are at most 1, and most would otherwise round to 0.
P_SCALES = {"f8e4m3": 2.0**8, "f8e5m2": 2.0**15}
TANH_ERROR = 2.0**-16  # relative error of NVIDIA's tanh.approx, which tests/hardware measures
_RSS_FACTOR = 3
_DOT_ROUNDOFFS = 4  # of |a| |b|: a sum in any order stays within that, as do three tf32 products
_NEGLIGIBLE_WEIGHT = {"f32": 2.0**-110, "f64": 2.0**-1000}  # near the end of the range, exp may flush to 0
_LSE_LIMIT = 2.0**-10  # however large a row's scores are, its recomputed weights must sum to 1 within this


def unit_roundoff(dtype: str) -> float:
    return float(ml_dtypes.finfo(dtypes.NUMPY["f16" if dtype == "tf32" else dtype]).eps) / 2


def _underflow(dtype: str) -> float:
    """The error of a value too small for the type."""
    least = float(ml_dtypes.finfo(dtypes.NUMPY["f32" if dtype == "tf32" else dtype]).smallest_subnormal)
    return least / 2 or least  # float64 cannot hold half of its own


def stored(xp: ModuleType, exact: Any, error: Any, dtype: str) -> Any:
    """The bound of a result once it is rounded to `dtype`: half a unit in the last place more."""
    size = abs(exact) + error
    half_ulp = xp.exp2(xp.floor(xp.log2(size))) * unit_roundoff(dtype)
    return xp.where(size > 0, error + half_ulp.clip(min=_underflow(dtype)), 0)


class ErrorSum(NamedTuple):
    """The sum of some independent errors, and the sum of their squares."""

    total: Any
    squares: Any

    @classmethod
    def of_product(cls, errors: Any, x: Any) -> ErrorSum:
        return cls(errors @ abs(x), (errors * errors) @ (x * x))

    def plus(self, other: ErrorSum) -> ErrorSum:
        return ErrorSum(self.total + other.total, self.squares + other.squares)

    @property
    def bound(self) -> Any:
        return self.total.clip(max=_RSS_FACTOR * (self.squares + sys.float_info.min) ** 0.5)  # squares underflow


class Softmax(NamedTuple):
    """Some rows of attention. `scores` are what the softmax takes, and `keep` is each weight's factor after it.

    `cap_errors` are how far the scores move when the softcap's tanh is off, for a mod may enlarge or cancel its result.
    """

    q: Any
    k: Any
    v: Any
    scale: Any  # a number, or one for each head
    scores: Any
    weights: Any
    keep: Any = 1.0
    cap_errors: Any = 0.0


class ForwardErrors(NamedTuple):
    out: Any
    lse: Any  # [..., rows, 1]
    scores: Any
    weights: Any


class BackwardErrors(NamedTuple):
    """`d_scores` are independent. `delta` is one number a row, and reaches each of its scores times the weight."""

    dq: Any
    dk: ErrorSum
    dv: ErrorSum
    d_scores: Any
    delta: Any

    def terms(self, weights: Any, slope: Any) -> ErrorSum:
        """What each score adds to a gradient that sums `slope` times dS, as those of a bias and of captures do.

        A row's weights sum to at most 1, so any part of them squares to at most its sum (Cauchy-Schwarz).
        """
        squares = self.d_scores * self.d_scores + weights * (self.delta * self.delta)
        return ErrorSum((self.d_scores + weights * self.delta) * abs(slope), squares * (slope * slope))


def _norms(x: Any) -> Any:
    return (x * x).sum(-1)[..., None] ** 0.5


@dataclass(frozen=True)
class Rounding:
    """`xp` is NumPy or PyTorch. Matmuls take the type `operand`, which `narrows` the inputs if it cannot hold them."""

    xp: ModuleType = np
    operand: str = "f32"
    accumulator: str = "f32"
    narrows: bool = False
    approximates: bool = False  # the score has a tanh, for which a 16-bit kernel takes one instruction

    def dot(self, norms: Any, result: Any) -> Any:
        """The error of a dot product of two vectors whose norms multiply to `norms`."""
        return (norms + 2 * abs(result)) * (_DOT_ROUNDOFFS * unit_roundoff(self.accumulator))

    def _as_operand(self, x: Any) -> Any:
        least = x.clip(max=_underflow(self.operand) / P_SCALES.get(self.operand, 1))
        return (x * (unit_roundoff(self.operand) * (1 + self.narrows))).clip(min=least)

    def _softmax(self, x: Softmax) -> tuple[Any, Any, Any]:
        """The errors of scores, weights and lse. A weight near 1 hardly moves: the row's sum moves with it."""
        xp = self.xp
        norms = (_norms(x.q) * abs(x.scale)) * _norms(x.k).swapaxes(-1, -2)
        absorbs = abs(x.scores) * unit_roundoff(self.accumulator) > norms + 1  # a mask value so large that qk is lost
        scores = xp.where(x.weights > 0, self.dot(norms + 1, xp.where(absorbs, 0, x.scores)), 0)
        shares = x.weights * scores
        lse = ErrorSum(shares.sum(-1)[..., None], (shares * shares).sum(-1)[..., None]).bound
        if self.approximates and unit_roundoff(self.operand) > TANH_ERROR:
            errors = (abs(x.scores) * TANH_ERROR).clip(min=x.cap_errors)
            errors = xp.where((x.weights > 0) & (x.scores > FILL_LIMIT), errors, 0)
            scores, lse = scores + errors, lse + (x.weights * errors).sum(-1)[..., None]  # near scores err alike
        weight_errors = (xp.minimum(x.weights, abs(1 - x.weights)) * xp.expm1(scores.clip(max=700))).clip(max=1)
        weight_errors = weight_errors + x.weights.clip(max=_NEGLIGIBLE_WEIGHT[self.accumulator])
        return scores, weight_errors, lse

    def forward(self, x: Softmax, out: Any) -> ForwardErrors:
        """Every weight may be inexact, even 1: a kernel rounds P before normalising, against a possibly stale row max.

        In fp8 the row max is exact, and so is the largest weight.
        """
        scores, weight_errors, lse = self._softmax(x)
        inexact = self.xp.minimum(x.weights, 1 - x.weights) if self.operand in P_SCALES else x.weights
        terms = ErrorSum.of_product((weight_errors + self._as_operand(inexact)) * abs(x.keep), x.v)
        return ForwardErrors(terms.bound + abs(out) * _norms(weight_errors), lse, scores, weight_errors)

    def backward(
        self, x: Softmax, d_out: Any, out: Any, d_weights: Any, delta: Any, slope: Any = None, out_error: Any = None
    ) -> BackwardErrors:
        """dS = P (dP - delta) may cancel to 0, but keeps the rounding of the two dot products.

        `d_weights` is dP. `slope` is the derivative of the cap and the mod. `out_error` is for an `out` that is not
        given, but computed by a forward kernel.
        """
        xp, weights, live = self.xp, x.weights, x.weights > 0
        scores, weight_errors, lse = self._softmax(x)
        weight_errors = weight_errors + weights * (scores + lse).clip(max=_LSE_LIMIT)
        delta_error = self.dot(_norms(d_out) * _norms(out), delta)
        if out_error is not None:
            delta_error = delta_error + 2 * _norms(d_out * out_error)
        delta_error = xp.where(live.any(-1)[..., None], delta_error, 0)
        dp_minus_delta = xp.where(live, abs(d_weights - delta), 0)
        norms = _norms(d_out) * _norms(x.v).swapaxes(-1, -2) * abs(x.keep)
        d_scores = errors = xp.where(live, weight_errors * dp_minus_delta + weights * self.dot(norms, d_weights), 0)
        scaled_weights = weights
        if slope is not None:  # it is as inexact as the score, even where it is 0
            errors = d_scores * abs(slope) + weights * dp_minus_delta * scores.clip(max=_LSE_LIMIT)
            scaled_weights = weights * slope
        errors = errors + self._as_operand(abs(scaled_weights) * dp_minus_delta)
        return BackwardErrors(
            (ErrorSum.of_product(errors, x.k).bound + delta_error * abs(scaled_weights @ x.k)) * abs(x.scale),
            ErrorSum.of_product((errors + abs(scaled_weights) * delta_error).swapaxes(-1, -2), x.q * x.scale),
            ErrorSum.of_product(((weight_errors + self._as_operand(weights)) * abs(x.keep)).swapaxes(-1, -2), d_out),
            d_scores,
            delta_error,
        )
