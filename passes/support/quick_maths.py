"""Elementary functions in f32 from a GPU's one-instruction approximations, for scores whose P is rounded to 16 bits.

The instructions have a small absolute error, which a mod could magnify where the result is near 0. A short series
serves there, so each function keeps a relative error of about 1e-6. A result below the least normal number may be 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from iree.compiler import ir
from numpy.polynomial import Chebyshev, Polynomial

from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Val, constant, where

from .maths import LN2, horner, magnitude, near_minimax, with_special_powers

NEAR_ZERO = 1 / 8
_LOG1P = near_minimax(lambda n: (-1) ** n / (n + 1), -NEAR_ZERO, NEAR_ZERO, 5)  # over x
_EXPM1 = near_minimax(lambda n: 1 / math.factorial(n + 1), -2 * NEAR_ZERO, 2 * NEAR_ZERO, 5)  # over x
_LOG1P_TO_1 = [float(x) for x in Chebyshev.interpolate(lambda x: np.log1p(x) / x, 7, (0, 1)).convert(kind=Polynomial)]


def _is_fraction(x: Val) -> bool:
    """Whether x is exp(-|y|), as in softplus."""
    for name in ("math.exp", "arith.negf", "math.absf"):
        if x.owner is None or x.owner.name != name:
            return False
        (x,) = operands(x.owner)
    return True


def log1p_of_fraction(x: Val) -> Val:
    """For x from 0 to 1, a series alone costs less than the instruction and its patch near 0."""
    return horner(_LOG1P_TO_1, x) * x


@dataclass(frozen=True)
class QuickMaths:
    """The three instructions may take subnormal numbers for zero, and flush such results."""

    exp2: Callable[[Val], Val]
    log2: Callable[[Val], Val]
    reciprocal: Callable[[Val], Val]

    def of(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val | None:
        """None for an op that has no quick form."""
        name = operation.name
        if name == "math.log1p" and _is_fraction(operands(operation)[0]):
            return log1p_of_fraction(*inputs)
        forms: dict[str, Callable[..., Val]] = {
            "math.exp": self.exp,
            "math.expm1": self.expm1,
            "math.log": self.log,
            "math.log1p": self.log1p,
            "math.powf": self.power,
            "arith.divf": self.divide,
        }
        return forms[name](*inputs) if name in forms else None

    def exp(self, x: Val) -> Val:
        return self.exp2(x * (1 / LN2))

    def expm1(self, x: Val) -> Val:
        return where(magnitude(x) < 2 * NEAR_ZERO, horner(_EXPM1, x) * x, self.exp(x) - 1.0)

    def log1p(self, x: Val) -> Val:
        return where(magnitude(x) < NEAR_ZERO, horner(_LOG1P, x) * x, self.log2(x + 1.0) * LN2)

    def log(self, x: Val) -> Val:
        excess, is_subnormal = x - 1.0, x < 2.0**-126
        far = self.log2(where(is_subnormal, x * 2.0**24, x))
        far = where(is_subnormal, far - 24.0, far) * LN2
        return where(magnitude(excess) < NEAR_ZERO, horner(_LOG1P, excess) * excess, far)

    def power(self, x: Val, y: Val) -> Val:
        if y.constant is not None and math.isfinite(y.constant) and y.constant % 1:  # a negative x has no such power
            return self.exp(self.log(where(x.eq(-math.inf), math.inf, x)) * y)
        return with_special_powers(x, y, self.exp(self.log(magnitude(x)) * y))

    def divide(self, x: Val, y: Val) -> Val:
        """Scaling keeps the reciprocal normal. It depends on `y` alone, so a row's or a head's is computed once."""
        if x.constant in (1.0, 0.5):
            return self.reciprocal(y) * x
        scale = where(magnitude(y) < 2.0**-100, constant(2.0**24, "f32"), 0.25)
        return (x * scale) * self.reciprocal(y * scale)
