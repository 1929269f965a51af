"""What MLIR's elementwise ops compute, in NumPy. The reference, the interpreter and the simulator share it.

A value is a NumPy array of any shape whose type is `DTYPES[element]`. Integers are signless in MLIR: they are held
as signed (an i8 as unsigned, as in memory) and each op reads their bits its own way. Call under
`np.errstate(all="ignore")`: overflow and NaN are ordinary results here.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from iree.compiler import ir

from attncc.core import dtypes
from attncc.dialects.core.op import error_at
from attncc.dialects.core.types import type_info
from attncc.dialects.core.values import predicate_of
from attncc.dialects.graph.mods import EXACT

Array: TypeAlias = Any  # an ndarray or a NumPy scalar
Function: TypeAlias = Callable[..., Array]

DTYPES: dict[str, np.dtype[Any]] = {element: dtypes.NUMPY[name] for element, name in dtypes.FROM_MLIR.items()} | {
    "index": np.dtype(np.int64),
    "i16": np.dtype(np.int16),
}


def signed(x: Array) -> Array:
    """An i1's true is -1."""
    return -x.astype(np.int8) if x.dtype == np.bool_ else x.view(f"i{x.dtype.itemsize}")


def unsigned(x: Array) -> Array:
    return x.view(f"u{x.dtype.itemsize}")


def wrap(x: Array, dtype: np.dtype[Any]) -> Array:
    """The low bits of an integer."""
    return (x & 1 if dtype == np.bool_ and x.dtype != np.bool_ else x).astype(dtype, copy=False)


def _to_odd(rounded: Array, residual: Array) -> Array:
    """Round to odd: moves an inexact result to its odd neighbour, which prevents double rounding errors."""
    inexact = np.isfinite(rounded) & ((residual > 0) | (residual < 0)) & (unsigned(rounded) & 1 == 0)
    return np.where(inexact, np.nextafter(rounded, np.copysign(np.inf, residual).astype(rounded.dtype)), rounded)


def round_to(x: Array, dtype: np.dtype[Any]) -> Array:
    """The nearest float of `dtype`, ties to even."""
    if x.dtype == np.float64 and dtype.type.__module__ == ml_dtypes.__name__:  # these convert by way of f32
        single = x.astype(np.float32)
        x = _to_odd(single, x - single)
    return x.astype(dtype, copy=False)


def fma(a: Array, b: Array, c: Array) -> Array:
    if a.dtype == np.float64:
        return a.astype(np.longdouble) * b + c
    product, addend = a.astype(np.float64) * b.astype(np.float64), c.astype(np.float64)  # the product is exact
    total = product + addend
    share = total - product
    return _to_odd(total, (product - (total - share)) + (addend - share))


# By how the op reads its operands. The result is then wrapped or rounded to its own type.
_SIGNED: dict[str, Function] = {
    "arith.addi": np.add, "arith.subi": np.subtract, "arith.muli": np.multiply, "arith.minsi": np.minimum,
    "arith.maxsi": np.maximum, "arith.shrsi": np.right_shift, "arith.remsi": np.fmod, "math.absi": np.abs,
    "arith.divsi": lambda a, b: (a - np.fmod(a, b)) // b, "arith.floordivsi": np.floor_divide,
    "arith.ceildivsi": lambda a, b: a // b + (a % b != 0),
    "arith.extsi": np.positive, "arith.index_cast": np.positive, "arith.sitofp": np.positive,
    "attn.floor_div": np.floor_divide, "attn.floor_mod": np.remainder,
}  # fmt: skip
_UNSIGNED: dict[str, Function] = {
    "arith.minui": np.minimum, "arith.maxui": np.maximum, "arith.shli": np.left_shift, "arith.shrui": np.right_shift,
    "arith.divui": np.floor_divide, "arith.remui": np.remainder, "arith.ceildivui": lambda a, b: a // b + (a % b != 0),
    "arith.extui": np.positive, "arith.index_castui": np.positive, "arith.uitofp": np.positive,
    "arith.trunci": np.positive, "math.ctpop": np.bitwise_count,
}  # fmt: skip
_FLOAT: dict[str, Function] = {
    "arith.addf": np.add, "arith.subf": np.subtract, "arith.mulf": np.multiply, "arith.divf": np.divide,
    "arith.remf": np.fmod, "arith.negf": np.negative, "arith.minimumf": np.minimum, "arith.maximumf": np.maximum,
    "arith.minnumf": np.fmin, "arith.maxnumf": np.fmax, "arith.extf": np.positive, "arith.truncf": np.positive,
    "math.absf": np.abs, "math.exp": np.exp, "math.exp2": np.exp2, "math.expm1": np.expm1, "math.log": np.log,
    "math.log2": np.log2, "math.log1p": np.log1p, "math.tanh": np.tanh, "math.sin": np.sin, "math.cos": np.cos,
    "math.log10": np.log10, "attn.detach": np.positive, "attn.add_gradient": lambda value, source, slope: value,
    "math.sqrt": np.sqrt, "math.rsqrt": lambda x: 1 / np.sqrt(x), "math.powf": np.power, "math.floor": np.floor,
    "math.ceil": np.ceil, "math.trunc": np.trunc, "math.roundeven": np.rint, "math.copysign": np.copysign,
    "math.erf": np.vectorize(math.erf, otypes=[np.float64]),
}  # fmt: skip
_EXACT: dict[str, Function] = {
    "arith.andi": np.bitwise_and, "arith.ori": np.bitwise_or, "arith.xori": np.bitwise_xor, "arith.select": np.where,
    "math.fma": fma, "math.isnan": np.isnan, "math.isinf": np.isinf, "math.isfinite": np.isfinite,
    "arith.fptosi": lambda x: x.astype(np.float64).astype(np.int64),
    "arith.fptoui": lambda x: x.astype(np.float64).astype(np.uint64),
}  # fmt: skip
_RELATIONS: dict[str, Function] = {
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip


def _widened(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype.itemsize < 4 else x


def _integer_comparison(predicate: str) -> Function:
    relation, read = _RELATIONS[predicate[-2:]], unsigned if predicate[0] == "u" else signed
    return lambda a, b: relation(read(a), read(b))


def _float_comparison(predicate: str) -> Function:
    if predicate in ("true", "false"):
        return lambda a, b: np.full(np.broadcast(a, b).shape, predicate == "true")
    if predicate in ("ord", "uno"):
        return lambda a, b: (np.isnan(a) | np.isnan(b)) == (predicate == "uno")
    relation = _RELATIONS[predicate[1:]]
    if predicate[0] == "u":
        return lambda a, b: relation(a, b) | np.isnan(a) | np.isnan(b)
    return (lambda a, b: (a < b) | (a > b)) if predicate == "one" else relation


def _constant(operation: ir.Operation, dtype: np.dtype[Any]) -> Array:
    def number(attribute: ir.Attribute) -> Array:
        value = np.asarray(attribute.value)
        return round_to(value, dtype) if isinstance(attribute, ir.FloatAttr) else wrap(value, dtype)

    attribute, shape = operation.attributes["value"], type_info(operation.result.type).shape
    if not shape:
        return number(attribute)
    if attribute.is_splat:
        return np.full(shape, number(attribute.get_splat_value()))
    return np.array([attribute[n] for n in range(len(attribute))]).astype(dtype).reshape(shape)


def is_known(name: str) -> bool:
    special = ("arith.constant", "arith.cmpi", "arith.cmpf", "arith.bitcast")
    return name in special or any(name in table for table in (_SIGNED, _UNSIGNED, _FLOAT, _EXACT))


def function_of(operation: ir.Operation, types: dict[str, np.dtype[Any]] = DTYPES) -> Function:
    """The op as a function from its operands' arrays to its result's. `types` says how each element type is held."""
    name = operation.name
    if not is_known(name):
        raise error_at(operation, "this op has no meaning in NumPy")
    element = type_info(operation.result.type).element
    dtype = types[element]
    if name == "arith.constant":
        value = _constant(operation, dtype)
        return lambda: value
    if name == "arith.cmpi":
        return _integer_comparison(predicate_of(operation))
    if name == "arith.cmpf":
        return _float_comparison(predicate_of(operation))
    if name == "arith.bitcast":
        return lambda x: x.view(dtype)
    if EXACT in operation.attributes and name in _FLOAT and dtype == np.float32:  # NumPy's own are good to 4 ulp
        return lambda *operands: round_to(_FLOAT[name](*(x.astype(np.float64) for x in operands)), dtype)
    store = round_to if element[0] in "fb" else wrap
    for table, read in ((_SIGNED, signed), (_UNSIGNED, unsigned), (_FLOAT, _widened)):
        if name in table:
            compute = table[name]
            return lambda *operands: store(compute(*map(read, operands)), dtype)
    exact = _EXACT[name]
    return lambda *operands: store(exact(*operands), dtype)
