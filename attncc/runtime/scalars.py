"""One-element tensors: those that travel by value, and the values that options may take."""

from __future__ import annotations

import math
import numbers
import struct
from collections.abc import Callable

import numpy as np

from attncc.core.dtypes import FLOATS, NUMPY
from attncc.core.errors import ArgumentError, ArgumentTypeError

from .arrays import HOST, describe
from .signature import TensorSpec

_FACTORS = ("dropout_scale", "descale_q", "descale_k", "descale_v", "descale_s", "scale_s", "scale_o")
_BOUND = (lambda x: x >= -1, "a window bound must be -1 (unbounded) or more")
_RULES: dict[str, tuple[Callable[[float], bool], str]] = {
    "scale": (math.isfinite, "a scale must be finite"),
    "softcap": (lambda x: 0 <= x < math.inf, "a softcap must be finite and positive, or 0 for none"),
    "left": _BOUND,
    "right": _BOUND,
    "align": (lambda x: x in (0, 1), "align must be 0 (top left) or 1 (bottom right)"),
} | {name: (math.isfinite, f"{name} must be finite") for name in _FACTORS}
CHECKED_OPTIONS = tuple(_RULES)
ROUNDING = 1 + 2**-7  # a limit itself, rounded to a tensor's type, is within the limit
_FORMATS = {
    "f64": (float, struct.Struct("<d")),
    "f32": (float, struct.Struct("<f")),
    "i64": (int, struct.Struct("<q")),
    "i32": (int, struct.Struct("<i")),
}


def check_option(spec: TensorSpec, value: float) -> None:
    for option in spec.options:
        holds, rule = _RULES[option]
        if not holds(value):
            raise ArgumentError(f"{spec.label} holds {value}; {rule}")
        if spec.largest and value and option in ("scale", "softcap", *_FACTORS):
            least = 1 / spec.largest if option == "softcap" else -spec.largest
            if not least <= value / ROUNDING <= spec.largest and not least <= value * ROUNDING <= spec.largest:
                raise ArgumentError(f"{spec.label} holds {value}; {option} must be from {least:g} to {spec.largest:g}")


def bits_of(spec: TensorSpec, given: object) -> int:
    """The bits of a by-value tensor, given as a number or as a host array of one element."""
    kind, packer = _FORMATS.get(spec.dtype, (None, None))
    value = given if isinstance(given, int | float) and type(given) is kind else _number(spec, given)
    try:
        if packer:
            data = packer.pack(value)
        else:
            with np.errstate(over="ignore"):
                rounded = np.array(value, NUMPY[spec.dtype])
            data, value = rounded.tobytes(), rounded.item()
    except (struct.error, OverflowError):
        raise ArgumentError(f"{spec.label} was {value}; it must fit in {spec.dtype}") from None
    check_option(spec, value)
    return int.from_bytes(data, "little")


def _number(spec: TensorSpec, given: object) -> float:
    value = given
    if not isinstance(given, numbers.Real) and (isinstance(given, np.generic) or hasattr(given, "shape")):
        array = describe(spec.name, given)
        if array.device != HOST or array.size != 1:
            raise ArgumentError(
                f"{spec.label} was an array of shape {array.shape} on {array.device}; "
                "it is passed by value, so it must be a number or one element on the host"
            )
        value = array.view().item()
    if isinstance(value, numbers.Integral):
        return int(value)
    if isinstance(value, numbers.Real) and spec.dtype in FLOATS:
        return float(value)
    raise ArgumentTypeError(
        f"{spec.label} was {value!r}; it must be {'a number' if spec.dtype in FLOATS else 'an integer'}"
    )
