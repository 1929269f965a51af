"""Element types: users' spellings, our names, NumPy's types and MLIR's."""

import re
from typing import Any

import ml_dtypes
import numpy as np

from .errors import ArgumentTypeError

NUMPY: dict[str, np.dtype[Any]] = {
    "f64": np.dtype(np.float64),
    "f32": np.dtype(np.float32),
    "f16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "f8e4m3": np.dtype(ml_dtypes.float8_e4m3fn),
    "f8e5m2": np.dtype(ml_dtypes.float8_e5m2),
    "i64": np.dtype(np.int64),
    "i32": np.dtype(np.int32),
    "i8": np.dtype(np.int8),
    "u8": np.dtype(np.uint8),
    "bool": np.dtype(np.bool_),
}
MLIR: dict[str, str] = {name: name for name in NUMPY} | {
    "f8e4m3": "f8E4M3FN",
    "f8e5m2": "f8E5M2",
    "i8": "si8",
    "u8": "i8",
    "bool": "i1",
}
FROM_MLIR: dict[str, str] = {element: name for name, element in MLIR.items()}
FROM_NUMPY: dict[np.dtype[Any], str] = {dtype: name for name, dtype in NUMPY.items()}
FLOATS = ("f64", "f32", "f16", "bf16", "f8e4m3", "f8e5m2")
NARROW_CACHES = ("f8e4m3", "f8e5m2", "i8")  # what k and v may be under a q of WIDE_QUERIES
WIDE_QUERIES = ("f32", "f16", "bf16")

_SPELLINGS = (
    {name: name for name in NUMPY}
    | {dtype.name: name for name, dtype in NUMPY.items()}
    | {"fp64": "f64", "double": "f64", "fp32": "f32", "fp16": "f16", "half": "f16", "long": "i64", "boolean": "bool"}
    | {"bool_": "bool", "single": "f32", "e4m3": "f8e4m3", "e4m3fn": "f8e4m3", "e5m2": "f8e5m2"}
    | {
        f"{prefix}{joint}{ending}": f"f8{ending[:4]}"
        for prefix in ("f8", "fp8")
        for joint in ("", "_")
        for ending in ("e4m3", "e4m3fn", "e5m2")
    }
)
_AMBIGUOUS = dict.fromkeys(("f8", "fp8", "float8"), "f8e4m3 or f8e5m2") | {"float": "f32 or f64", "int": "i32 or i64"}


def spelled(dtype: object) -> str:
    """A string or any library's type as lower-case text without the library's name, whether or not we know it."""
    if isinstance(dtype, type) and (issubclass(dtype, np.generic) or dtype in (bool, int, float)):
        dtype = np.dtype(dtype)
    elif isinstance(dtype, type) and isinstance(own := getattr(dtype, "dtype", None), np.dtype):  # JAX's
        dtype = own
    text = dtype.name if isinstance(dtype, np.dtype) else str(dtype)  # a name leaves out the byte order
    return re.sub(r"^([a-z_]+\.)+", "", text.strip().lower())


def canonical(spelling: object, argument: str = "dtype") -> str:
    """Our name for an element type. `argument` is for error messages."""
    known = FROM_NUMPY.get(spelling) if isinstance(spelling, np.dtype) else None
    if name := known or _SPELLINGS.get(text := spelled(spelling)):
        return name
    shown = f"{spelling!r:.60}" if isinstance(spelling, str) else f"{text:.60}"
    if text in _AMBIGUOUS:
        raise ArgumentTypeError(f"{argument} was {shown}, which may mean {_AMBIGUOUS[text]}; it must be one of those")
    raise ArgumentTypeError(f"{argument} was {shown}; it must be one of {', '.join(NUMPY)}")
