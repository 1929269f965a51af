"""Functions that are short for usual arguments and long for the rest: sines of large angles, and remainders.

One test for all of a thread's elements keeps the long form out of the way. No result depends on the other elements.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import NamedTuple

from iree.compiler import ir

from attncc.dialects.core.control import branch, results
from attncc.dialects.core.values import Val, fma, where
from attncc.passes.support import exact_maths, maths
from attncc.passes.support.maths import magnitude
from attncc.passes.support.rewriting import is_exact

from .thread import Thread


class FastPath(NamedTuple):
    applies: Callable[..., Val]
    short: Callable[..., Val]
    long: Callable[..., Val]

    def over(self, arguments: Sequence[Sequence[Val]]) -> list[Val]:
        def of_any(xs: Sequence[Val]) -> Val:
            return branch(self.applies(*xs), lambda: [self.short(*xs)], lambda: [self.long(*xs)])[0]

        usual = reduce(Val.__and__, (self.applies(*xs) for xs in arguments))
        return branch(usual, lambda: [self.short(*xs) for xs in arguments], lambda: list(map(of_any, arguments)))


def fast_path_of(thread: Thread, operation: ir.Operation) -> FastPath | None:
    if not thread.fuses_fma or results(operation)[0].element != "f32":
        return None
    if operation.name == "arith.remf":
        return FastPath(_has_small_quotient, _remainder, exact_maths.remf)
    if operation.name in ("math.sin", "math.cos") and not is_exact(operation):
        short = partial(maths.moderate_sine, cosine=operation.name == "math.cos")
        return FastPath(lambda x: magnitude(x) <= maths.MODERATE_ANGLE, short, maths.EXPANSIONS[operation.name])
    return None


def _has_small_quotient(a: Val, b: Val) -> Val:
    size = magnitude(b)
    return (magnitude(a) < size * 2.0**20) & (size > 2.0**-100) & (size < 2.0**100)


def _remainder(a: Val, b: Val) -> Val:
    """Exact: the nearest quotient is right or one too large, and a true remainder always fits in an f32."""
    rounder, size, step = maths.FORMATS["f32"].rounder, magnitude(a), magnitude(b)
    whole = fma(size, 1.0 / step, rounder) - rounder
    whole = where(fma(-whole, step, size) < 0.0, whole - 1.0, whole)
    return (fma(-whole, step, size).bitcast("i32") | a.bitcast("i32") & -(2**31)).bitcast("f32")
