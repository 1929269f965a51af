"""One-element tensors: packs those passed by value as launch arguments, and checks the values of options."""

from __future__ import annotations

import math
import numbers
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from attncc.core.dtypes import FLOATS, NUMPY
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.options import LIMITS, ROUNDING_SLACK

from .arrays import HOST, describe
from .signature import TensorSpec

_FORMATS = {
    "f64": (float, struct.Struct("<d")),
    "f32": (float, struct.Struct("<f")),
    "i64": (int, struct.Struct("<q")),
    "i32": (int, struct.Struct("<i")),
}


def check_option(spec: TensorSpec, value: float) -> None:
    for option in spec.options:
        if rule := LIMITS[option].violated_by(value, spec.largest, ROUNDING_SLACK):
            finite = "" if math.isfinite(value) or "finite" in rule else "finite, and "
            raise ArgumentError(f"{spec.label} holds {value}; {option} must be {finite}{rule}")


def check_option_tensor(spec: TensorSpec, values: NDArray[Any]) -> None:
    """Each limit on a tensor of several elements is a range, so its extremes stand for it. NaN is both of them."""
    if values.size == 1:
        check_option(spec, values.item())
    elif values.size:
        values = values.astype(np.float64)
        for value in (values.min(), values.max()):
            check_option(spec, float(value))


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
