"""Type promotion in mods, by PyTorch's rules or by NumPy's.

A node holds a bool, an i64 or an f64. A value of a narrower type is one that has been wrapped or rounded to it:

    i.int() * 1103515245        extsi(trunci(i * 1103515245 : i32))
"""

from __future__ import annotations

import sys
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from attncc.core import dtypes

from . import scalars
from .numbers import as_operand, is_symbolic_number
from .scalars import Term, element_of, promote, widen
from .tape import BOOL, DOUBLE, INT, READ, REAL, SINGLE, Expr, current_tape, record, refusal

# No tensor has these types, but a mod may cast to them.
_CAST_ONLY = {"i16": np.int16, "u16": np.uint16, "u32": np.uint32}
TYPES: dict[str, np.dtype[Any]] = dtypes.NUMPY | {name: np.dtype(x) for name, x in _CAST_ONLY.items()}
_NAMES = {dtype.name: name for name, dtype in TYPES.items()}
_RANGES = {name: range(np.iinfo(x).min, np.iinfo(x).max + 1) for name, x in TYPES.items() if x.kind in "iu"}
ELEMENT_OF = dict.fromkeys(_RANGES, INT) | dict.fromkeys(dtypes.FLOATS, REAL) | {"bool": BOOL}
HALVES = ("f16", "bf16")
_PYTHON = {bool: "bool", int: "int", float: "float"}  # the last two take the other operand's type if they can


@dataclass(slots=True, eq=False)
class Typed:
    """An expression, or a NumPy scalar's Python value, with its dtype."""

    term: Term
    dtype: str


Value: TypeAlias = Typed | bool | int | float


def named(dtype: object) -> str:
    if (name := _NAMES.get(spelled := dtypes.spelled(dtype), spelled)) in TYPES:
        return name
    try:
        return dtypes.canonical(dtype)
    except TypeError:
        raise refusal(f"casts to {spelled}; it can cast to {', '.join(TYPES)}") from None


def of_numpy(x: Any) -> Value:
    """PyTorch takes one of NumPy's scalars for a Python number."""
    name = _NAMES.get(x.dtype.name)
    number: bool | int | float = x.item()
    return number if current_tape().for_torch or name is None else Typed(number, name)


def type_of(x: Any) -> str:
    if type(x) is Typed:
        return x.dtype
    if name := _PYTHON.get(type(x)):
        return name
    if is_symbolic_number(x):
        return "float" if isinstance(x, sys.modules["torch"].SymFloat) else "int"
    return {BOOL: "bool", INT: "int", REAL: "float"}[element_of(x)]


def default_float() -> str:
    if not current_tape().for_torch:
        return "f64"
    torch = sys.modules.get("torch")
    return "f32" if torch is None or (dtype := torch.get_default_dtype()) is torch.float32 else named(dtype)


@cache
def _kind(dtype: str) -> int:
    return 0 if dtype == "bool" else 1 if dtype == "int" or dtype in _RANGES else 2


@cache
def _promoted(a: str, b: str, for_torch: bool) -> str:
    """Neither library computes in fp8, so those count as f32."""
    a, b = sorted(("f32" if x.startswith("f8") else x for x in (a, b)), key=lambda x: (_kind(x), x in TYPES))
    if a == b or a not in TYPES or b not in TYPES or (for_torch and _kind(a) < _kind(b)):
        return b
    found = (np.ones(1, TYPES[a]) + np.ones(1, TYPES[b])).dtype
    return _NAMES[found.name]


def common(*values: Any) -> str:
    """The type in which an operation takes its operands."""
    dtype = number = "bool"
    for x in values:
        if (own := x.dtype if type(x) is Typed else type_of(x)) in TYPES:
            same = dtype in (own, "bool") and own[:2] != "f8"
            dtype = own if same else _promoted(dtype, own, current_tape().for_torch)
        elif number != "float":
            number = own
    if number == "bool" or _kind(number) <= _kind(dtype):
        return dtype
    return "i64" if number == "int" else default_float()


def floating(*values: Any) -> str:
    """The type in which a float function takes its operands. NumPy picks the narrowest that holds each integer."""
    if ELEMENT_OF[dtype := common(*values)] == REAL:
        return dtype
    if current_tape().for_torch:
        return default_float()
    return common(Typed(0, "f16"), *(x for x in values if type(x) is Typed)) if dtype != "i64" else "f64"


def convert(x: Any, dtype: str, sign_matters: bool = False, most: int | None = None) -> Term:
    """Converts an operand for an operation in `dtype`. A Python number stays a Python number where it can."""
    term, own = (x.term, x.dtype) if type(x) is Typed else (x, type_of(x))
    if own == dtype and type(term) is Expr:
        return term
    element = ELEMENT_OF[dtype]
    if not isinstance(term, Expr):
        tape = current_tape()
        limited = own == "int" and element == INT and dtype != "i64" and not tape.for_torch
        if limited and not _RANGES[dtype].start <= term < _RANGES[dtype].stop:
            raise refusal(f"uses {term} with a value of type {dtype}, which cannot hold it; cast that to int first")
        if tape.runtime_slots or type(term) not in _PYTHON:
            term = as_operand(tape, term, sign_matters, "f64" if dtype == "f64" else "f32", most)
        if not isinstance(term, Expr):
            return _number(term, dtype)
        own = "i32" if own == "int" and term.op == "arith.minsi" else "f32" if term.op == "arith.extf" else ""
    if own == dtype:
        return term
    if element == BOOL:
        return scalars.truth(term)
    if element == INT:
        if term.element == REAL:
            return wrapped(scalars.to_integer(term), dtype)
        holds = own == "bool" or (own in _RANGES and _promoted(own, dtype, False) == dtype)
        return promote(term, INT) if holds else wrapped(term, dtype)
    if term.element == REAL:
        return term if dtype == "f64" or (dtype == "f32" and own not in ("f64", "")) else rounded(term, dtype, own)
    real = promote(term, REAL)
    read = term.operands[0] if term.op == "arith.extsi" else term
    if dtype == "f64" and read.op == READ and read.operands and own != "bool":  # f32 would round a timestamp
        return record(DOUBLE, REAL, real)
    return real if own == "bool" else rounded(real, dtype)


def _number(x: bool | int | float, dtype: str) -> Term:
    element = ELEMENT_OF[dtype]
    if element == BOOL:
        return bool(x)
    if element == INT:
        if isinstance(x, float):
            return wrapped(scalars.to_integer(x), dtype)
        values = _RANGES[dtype]
        return int(x) if dtype == "i64" else (int(x) - values.start) % len(values) + values.start
    if abs(x) <= (2**24 if dtype == "f32" else 8) and x == int(x):  # which the type holds
        return float(x)
    if isinstance(x, int) and abs(x) >= 2**1023:
        promote(x, REAL)  # refuses it
    if dtype == "f64" or (nearest := nearest_of(float(x), dtype)) == x:
        return float(x)
    return rounded(promote(x, REAL), dtype) if dtype == "f32" else nearest


@lru_cache(maxsize=1024)
@np.errstate(all="ignore")
def _nearest(spelling: str, dtype: str) -> float:
    return float(TYPES[dtype].type(float.fromhex(spelling)))


def nearest_of(x: float, dtype: str) -> float:
    return _nearest(x.hex(), dtype)


def wrapped(x: Term, dtype: str) -> Expr:
    x = promote(x, INT)
    if dtype in ("i64", "i32"):
        return x if dtype == "i64" else widen(record("arith.trunci", "i32", x))
    values = _RANGES[dtype]
    if values.start == 0:
        return scalars.bitwise_and(x, len(values) - 1)
    return scalars.add(scalars.bitwise_and(scalars.subtract(x, values.start), len(values) - 1), values.start)


def rounded(x: Expr, dtype: str, source: str = "") -> Expr:
    """Rounds to `dtype`. A narrower type than f32 is reached through f32, except in NumPy's f64 to f16."""
    tape = current_tape()
    if dtype == "f64":
        return x
    if dtype == "f32" and tape.accumulator == "f32" and source != "f64":
        return x if x.op == SINGLE else record(SINGLE, REAL, x)
    if dtype != "f32" and (tape.for_torch or source != "f64" or dtype != "f16"):
        x = rounded(x, "f32", source)
    return widen(record("arith.truncf", dtypes.MLIR[dtype], x))


def result(x: Term, dtype: str) -> Typed:
    """What an operation has computed at full width, as a value of `dtype`."""
    element = ELEMENT_OF[dtype]
    node = x if type(x) is Expr and x.element == element else promote(x, element)
    if dtype in ("bool", "i64", "f64"):
        return Typed(node, dtype)
    return Typed(wrapped(node, dtype) if element == INT else rounded(node, dtype), dtype)


def cast(x: Any, dtype: object) -> Typed:
    name, own = named(dtype), type_of(x)
    if own == "int" and name in _RANGES:
        x = Typed(x, "i64")
    node = promote(convert(x, name), ELEMENT_OF[name])
    on_purpose = name == "f64" and own in TYPES and own != "f64"
    return Typed(record(DOUBLE, REAL, node) if on_purpose else node, name)
