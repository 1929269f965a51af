"""Python numbers in a mod that are passed as launch arguments, so that a new value needs no recompile.

def window(w):                                  the literal 0 is compiled in; w is read like a 0-d array
    return lambda b, h, i, j: (i - j >= 0) & (i - j < w)
"""

from __future__ import annotations

import sys
from typing import Any

import numpy as np

from attncc.core import dtypes

from .scalars import maximum, minimum, widen
from .source_sites import literals_at
from .tape import READ, Tape, record

MAX_VALUES = 16  # of one mod. A loop over a range can make thousands, and the rest are compiled in
_SMALL = 2**28  # an index plus or minus a few of these fits an i32
_LARGEST_FLOAT = 3e38  # a larger magnitude is a mask's fill value, which does not vary


class Constant(int):
    """An integer that is compiled in, wherever it comes from."""


def is_symbolic_number(x: object) -> bool:
    """Whether `x` is a SymInt or SymFloat, as torch.compile makes of a number that varies."""
    torch = sys.modules.get("torch")
    return torch is not None and isinstance(x, torch.SymInt | torch.SymFloat)


def as_source(x: Any, element: str) -> Any:
    return np.array(x, dtypes.NUMPY[dtypes.FROM_MLIR[element]]) if type(x) in (bool, int, float) else x


def as_operand(tape: Tape, x: Any, sign_matters: bool = False, real: str = "f32", most: int | None = None) -> Any:
    """An expression that reads `x` at run time, if it is a number that may vary. Anything else stays as it is.

    A small integer is clamped to a range that holds it. That changes nothing, but lets passes compute in i32, and
    bound a quotient if the divisor is positive. The range ends at `most` if it can. A float is passed as `real`, or as
    f64 if the score is that.
    """
    if type(x) in (int, float):
        fits = abs(x) < (2**63 if type(x) is int else _LARGEST_FLOAT)
        if not fits or not tape.runtime_slots or not tape.site or x in literals_at(tape.site):
            return x
        tape.runtime_slots -= 1
        is_float = type(x) is float
    elif is_symbolic_number(x):
        is_float = isinstance(x, sys.modules["torch"].SymFloat)
    else:
        return x
    element = max(real, tape.accumulator) if is_float else "i32" if -_SMALL <= x <= _SMALL else "i64"
    tape.sources.append(as_source(x, element))
    value = widen(record(READ, element, detail=len(tape.sources) - 1))
    if element != "i32":
        return value
    least = (1 if x > 0 else 0) if sign_matters and x >= 0 else -_SMALL
    return minimum(maximum(value, least), most if most is not None and x <= most else _SMALL)
