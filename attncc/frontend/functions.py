"""What mods may call, under NumPy's and PyTorch's names. Each function converts its operands to one type, computes at
full width with `scalars`, and wraps or rounds the result."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce
from typing import Any

from . import scalars as s
from .numbers import as_operand
from .promotion import (
    ELEMENT_OF,
    HALVES,
    Typed,
    Value,
    cast,
    common,
    convert,
    default_float,
    floating,
    result,
    rounded,
    type_of,
)
from .scalars import Term, promote
from .tape import BOOL, INT, REAL, Expr, current_tape, refusal

Function = Callable[..., Typed]


def _as_is(x: Term, dtype: str) -> Typed:
    return Typed(promote(x, ELEMENT_OF[dtype]), dtype)


def _unary(
    compute: Callable[[Term], Term], finish: Callable[[Term, str], Typed] = result, choose: Callable[..., str] = common
) -> Function:
    return lambda input: finish(compute(convert(input, dtype := choose(input))), dtype)


def _binary(
    compute: Callable[[Term, Term], Term],
    finish: Callable[[Term, str], Typed] = result,
    choose: Callable[..., str] = common,
) -> Function:
    def function(input: Value, other: Value) -> Typed:
        dtype = choose(input, other)
        return finish(compute(convert(input, dtype), convert(other, dtype)), dtype)

    return function


def _numeric(*values: Value) -> str:
    """Between bools, PyTorch refuses these functions and NumPy gives an i8."""
    return "i64" if (dtype := common(*values)) == "bool" else dtype


def _as_bool(x: Term, dtype: str) -> Typed:
    return _as_is(x, "bool")


def _comparison_type(*values: Value) -> str:
    """NumPy compares an integer with any Python integer by value, where PyTorch wraps the number first."""
    dtype = common(*values)
    return "i64" if ELEMENT_OF[dtype] == INT and not current_tape().for_torch else dtype


def _factor(x: Value, dtype: str, sign_matters: bool = False) -> Term:
    """PyTorch multiplies or divides a 16-bit float by a Python number without rounding the number to that type."""
    unrounded = dtype in HALVES and type(x) is not Typed and current_tape().for_torch
    return convert(x, "f32" if unrounded else dtype, sign_matters)


_real = partial(_unary, choose=floating)
_comparison = partial(_binary, finish=_as_bool, choose=_comparison_type)
add, subtract = _binary(s.add), _binary(s.subtract, choose=_numeric)


def multiply(input: Value, other: Value) -> Typed:
    dtype = common(input, other)
    return result(s.multiply(_factor(input, dtype), _factor(other, dtype)), dtype)


def divide(input: Value, other: Value) -> Typed:
    dtype = dtype if ELEMENT_OF[dtype := common(input, other)] == REAL else default_float()
    return result(s.divide(convert(input, dtype), _factor(other, dtype)), dtype)


def _number_over(input: Value, other: Value) -> Typed:
    """What the operator / does with a Python number on its left."""
    if type(input) is Typed or not current_tape().for_torch:
        return divide(input, other)
    return multiply(_reciprocal(other), input)


def _reciprocal(input: Value) -> Typed:
    dtype = _numeric(input)
    if ELEMENT_OF[dtype] == INT and not current_tape().for_torch:
        return result(s.integer_trunc_divide(1, convert(input, dtype)), dtype)
    return _real(lambda x: s.divide(1, x))(input)


def floor_divide(input: Value, other: Value) -> Typed:
    dtype = _numeric(input, other)
    in_f32 = dtype in HALVES and not (current_tape().for_torch and type(other) is Typed)
    steps = partial(rounded, dtype="f32" if in_f32 else dtype)
    return result(s.floor_divide(convert(input, dtype), _factor(other, dtype, sign_matters=True), steps), dtype)


def _torch_divide(input: Value, other: Value, *, rounding_mode: str | None = None) -> Typed:
    if rounding_mode not in (None, "floor", "trunc"):
        raise refusal(f'divides with rounding_mode {rounding_mode!r}; it must be None, "floor" or "trunc"')
    if rounding_mode != "trunc":
        return divide(input, other) if rounding_mode is None else floor_divide(input, other)
    dtype = _numeric(input, other)
    a, b = convert(input, dtype), _factor(other, dtype, sign_matters=True)
    if ELEMENT_OF[dtype] == INT:
        return result(s.integer_trunc_divide(a, b), dtype)
    in_f32 = dtype in HALVES and type(other) is not Typed
    return result(s.trunc(rounded(s.divide(a, b), "f32" if in_f32 else dtype)), dtype)


def _remainder(compute: Callable[[Term, Term], Expr]) -> Function:
    def function(input: Value, other: Value) -> Typed:
        dtype = _numeric(input, other)
        found = compute(convert(input, dtype), convert(other, dtype, sign_matters=True))
        return result(found, dtype) if found.element == REAL else Typed(found, dtype)

    return function


def power(input: Value, exponent: Value) -> Typed:
    """NumPy refuses an integer to a negative power. As in Python, one that may be negative makes it a float."""
    dtype = _numeric(input, exponent)
    if ELEMENT_OF[dtype] == REAL:
        return result(s.power(convert(input, dtype), convert(exponent, dtype)), dtype)
    base, times = convert(input, dtype), convert(exponent, dtype, sign_matters=True, most=63)
    if s.never_negative(times) or (isinstance(times, Expr) and (current_tape().for_torch or dtype != "i64")):
        return result(s.integer_power(base, times), dtype)
    return result(s.power(base, times), default_float())


def where(condition: Value, input: Value, other: Value) -> Typed:
    dtype = common(input, other)
    return Typed(s.where(convert(condition, "bool"), convert(input, dtype), convert(other, dtype)), dtype)


def _masked_fill(input: Value, mask: Value, value: Value) -> Typed:
    return where(mask, Typed(convert(value, dtype := common(input)), dtype), input)


def _clip(input: Value, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Typed:
    bounds = (a_min if min is None else min, a_max if max is None else max)
    dtype = common(input, *(x for x in bounds if x is not None))
    limits = _comparison_type(Typed(0, dtype))
    return _as_is(s.clip(convert(input, dtype), *(x if x is None else convert(x, limits) for x in bounds)), dtype)


def _ignoring_nan(larger: bool, a: Term, b: Term) -> Term:
    return s.where(s.is_nan(b), a, s.where(s.is_nan(a), b, s.extreme(larger, a, b, tie=1.0)))


def _sign(x: Term) -> Term:
    """The sign of NaN is NaN in NumPy, and 0 in PyTorch."""
    if s.element_of(x) == REAL and current_tape().for_torch:
        return s.where(s.is_nan(x), 0.0, s.sign(x))
    return x if s.element_of(x) == BOOL else s.sign(x)


def _to(input: Typed, *places: object, dtype: object = None, **_where_and_how: object) -> Typed:
    """PyTorch's `to`, whose arguments are a dtype, a device, or a value whose dtype to take."""
    for place in places:
        if isinstance(place, Typed):
            dtype = place.dtype
        elif type(place).__name__ != "device" and not isinstance(place, str | int):
            dtype = place
    return input if dtype is None else cast(input, dtype)


def _full_like(input: Value, fill_value: Value, dtype: object = None, device: object = None) -> Typed:
    return cast(fill_value, type_of(input) if dtype is None else dtype)


def _new_full(input: Value, size: Any, fill_value: Value, dtype: object = None, device: object = None) -> Typed:
    if size not in ((), []):
        raise refusal(f"makes a tensor of size {size!r}; a mod computes one element, so the size must be ()")
    return _full_like(input, fill_value, dtype)


def _logical(combine: Callable[[Term, Term], Expr]) -> Function:
    return _binary(combine, choose=lambda *_: "bool")


def _scaling(combine: Function) -> Function:
    def function(input: Value, other: Value, *, alpha: Value | None = None) -> Typed:
        if alpha is None:
            return combine(input, other)
        dtype = common(input, other)
        return combine(input, Typed(s.multiply(convert(other, dtype), convert(alpha, dtype)), dtype))

    return function


def detach(input: Typed) -> Typed:
    return Typed(s.detach(input.term), input.dtype)


def total(items: list[Typed], others: list[Typed] | None = None) -> Typed:
    """The sum of `items`, or of their products with `others`. Both libraries add 16-bit floats up in f32."""
    dtype = common(*items[:1], *(others or [])[:1])
    if others is None and ELEMENT_OF[dtype] != REAL:
        dtype = "i64"
    terms = [convert(x, dtype) for x in items]
    if others is not None:
        terms = [s.multiply(x, convert(y, dtype)) for x, y in zip(terms, others, strict=True)]
    return result(reduce(s.add, terms), dtype)


def as_index(x: Any) -> Term:
    return x.term if type(x) is Typed else as_operand(current_tape(), x)


_BY_NAMES: dict[str, Function] = {
    "add": _scaling(add),
    "subtract sub": _scaling(subtract),
    "rsub": lambda input, other, *, alpha=None: _scaling(subtract)(other, input, alpha=alpha),
    "multiply mul": multiply,
    "divide true_divide div": _torch_divide,
    "rdiv": lambda input, other: _number_over(other, input),
    "floor_divide": floor_divide,
    "remainder mod": _remainder(s.remainder),
    "fmod": _remainder(s.fmod),
    "power pow": power,
    "float_power": _binary(s.power, choose=lambda *_: "f64"),
    "negative neg": _unary(s.negative, choose=_numeric),
    "positive clone contiguous copy": lambda input: input,
    "view_as expand_as": lambda input, other: input,
    "detach": detach,
    "absolute abs": _unary(s.absolute),
    "fabs": _real(s.absolute),
    "sign": _unary(_sign, _as_is),
    "square": _unary(lambda x: s.multiply(x, x), choose=_numeric),
    "reciprocal": _reciprocal,
    "minimum min": _binary(s.minimum, _as_is),
    "maximum max": _binary(s.maximum, _as_is),
    "fmin": _binary(partial(_ignoring_nan, False), _as_is),
    "fmax": _binary(partial(_ignoring_nan, True), _as_is),
    "clip clamp": _clip,
    "clamp_min": lambda input, min: _clip(input, min=min),
    "clamp_max": lambda input, max: _clip(input, max=max),
    "relu": _unary(lambda x: s.extreme(True, x, False, tie=0.0), _as_is),
    "where": where,
    "masked_fill": _masked_fill,
    "equal eq": _comparison(s.equal),
    "not_equal ne": _comparison(s.not_equal),
    "less lt": _comparison(s.less),
    "less_equal le": _comparison(s.less_equal),
    "greater gt": _comparison(s.greater),
    "greater_equal ge": _comparison(s.greater_equal),
    "isnan": _unary(s.is_nan, _as_bool),
    "isinf": _unary(lambda x: s.equal(s.absolute(x), math.inf) if s.element_of(x) == REAL else False, _as_bool),
    "isfinite": _unary(lambda x: s.less(s.absolute(x), math.inf) if s.element_of(x) == REAL else True, _as_bool),
    "bitwise_and": _binary(s.bitwise_and, _as_is),
    "bitwise_or": _binary(s.bitwise_or, _as_is),
    "bitwise_xor": _binary(s.bitwise_xor, _as_is),
    "invert bitwise_not": _unary(s.invert),
    "left_shift bitwise_left_shift": _binary(partial(s.shift, "arith.shli"), choose=_numeric),
    "right_shift bitwise_right_shift": _binary(partial(s.shift, "arith.shrsi"), _as_is, _numeric),
    "logical_and": _logical(s.bitwise_and),
    "logical_or": _logical(s.bitwise_or),
    "logical_xor": _logical(s.bitwise_xor),
    "logical_not": _unary(s.invert, choose=lambda _: "bool"),
    "floor": _unary(s.floor, _as_is),
    "ceil": _unary(s.ceil, _as_is),
    "trunc fix": _unary(s.trunc, _as_is),
    "round around": _unary(s.rint, _as_is),
    "rint": _real(s.rint, _as_is),
    "exp": _real(s.exp),
    "exp2": _real(s.exp2),
    "expm1": _real(s.expm1),
    "log": _real(s.log),
    "log2": _real(s.log2),
    "log10": _real(s.log10),
    "log1p": _real(s.log1p),
    "logaddexp": _binary(s.logaddexp, choose=floating),
    "softplus": _real(lambda x: s.logaddexp(x, 0.0)),
    "sqrt": _real(s.sqrt),
    "rsqrt": _real(lambda x: s.divide(1, s.sqrt(x))),
    "sigmoid expit": _real(s.sigmoid),
    "sin": _real(s.sin),
    "cos": _real(s.cos),
    "tan": _real(lambda x: s.divide(s.sin(x), s.cos(x))),
    "tanh": _real(s.tanh),
    "sinh": _real(lambda x: s.multiply(s.subtract(s.expm1(x), s.expm1(s.negative(x))), 0.5)),
    "cosh": _real(lambda x: s.multiply(s.add(s.exp(x), s.exp(s.negative(x))), 0.5)),
    "arctanh atanh": _real(lambda x: s.multiply(s.subtract(s.log1p(x), s.log1p(s.negative(x))), 0.5)),
    "astype type": lambda input, dtype, copy=True: cast(input, dtype),
    "to type_as": _to,
    "double": partial(cast, dtype="f64"),
    "float": partial(cast, dtype="f32"),
    "half": partial(cast, dtype="f16"),
    "bfloat16": partial(cast, dtype="bf16"),
    "long": partial(cast, dtype="i64"),
    "int": partial(cast, dtype="i32"),
    "short": partial(cast, dtype="i16"),
    "char": partial(cast, dtype="i8"),
    "byte": partial(cast, dtype="u8"),
    "bool": partial(cast, dtype="bool"),
    "full_like": _full_like,
    "zeros_like": lambda input, dtype=None, device=None: _full_like(input, False, dtype),
    "ones_like": lambda input, dtype=None, device=None: _full_like(input, True, dtype),
    "new_full": _new_full,
    "new_zeros": lambda input, size, dtype=None, device=None: _new_full(input, size, False, dtype),
    "new_ones": lambda input, size, dtype=None, device=None: _new_full(input, size, True, dtype),
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
