"""What mods may call, under NumPy's and PyTorch's names, each composed from the graph dialect's scalar ops.

An operand is a node or a Python number. Types promote from bool through integer to float. The forms are kept
simple, because passes bound masks by interval arithmetic over them.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any, TypeAlias

from attncc import dtypes

from .tape import ARGUMENT, BOOL, CONSTANT, INT, REAL, Node, record, refusal

Term: TypeAlias = Node | bool | int | float

_ORDER = {BOOL: 0, INT: 1, REAL: 2}
_LARGEST_CAST = float(2**63 - 2**39)  # the largest f32 that fits an i64, since a pass may narrow the float
_LARGEST_UNROLLED_POWER = 64


def element_of(x: Term) -> str:
    if isinstance(x, Node):
        return x.element
    if not isinstance(x, int | float):
        raise refusal(f"computes with {x!r:.60}; it can use numbers, traced values and elements of tensors")
    return BOOL if isinstance(x, bool) else INT if isinstance(x, int) else REAL


def _common(a: Term, b: Term, least: str = BOOL) -> str:
    return max(element_of(a), element_of(b), least, key=_ORDER.__getitem__)


def promote(x: Term, element: str) -> Node:
    """`x` in a type that is at least as wide as its own."""
    if isinstance(x, Node):
        if x.element == element:
            return x
        name = "arith.extui" if element == INT else "arith.uitofp" if x.element == BOOL else "arith.sitofp"
        return record(name, element, x)
    if element_of(x) == INT and not (-(2**63) <= x < 2**63 if element == INT else abs(x) < 2**1023):
        raise refusal(f"uses an integer of {int(x).bit_length()} bits; it must fit in 64")
    return record(CONSTANT, element, detail=float(x).hex() if element == REAL else int(x))


def _binary(on_bools: str | None, on_integers: str, on_floats: str | None, a: Term, b: Term) -> Node:
    element = _common(a, b, BOOL if on_bools else INT)
    name = on_floats if element == REAL else on_integers if element == INT else on_bools
    if name is None:
        raise refusal("uses a float in a bit operation; compare it first, or cast it with .astype(int)")
    return record(name, element, promote(a, element), promote(b, element))


def _compare(on_integers: str, on_floats: str, a: Term, b: Term) -> Node:
    element = _common(a, b, INT)
    name, predicate = ("arith.cmpf", on_floats) if element == REAL else ("arith.cmpi", on_integers)
    return record(name, BOOL, promote(a, element), promote(b, element), detail=predicate)


def _real(name: str, x: Term) -> Node:
    return record(name, REAL, promote(x, REAL))


def _rounding(name: str, x: Term) -> Term:
    return _real(name, x) if element_of(x) == REAL else x


add = partial(_binary, "arith.ori", "arith.addi", "arith.addf")
subtract = partial(_binary, None, "arith.subi", "arith.subf")
multiply = partial(_binary, "arith.andi", "arith.muli", "arith.mulf")
minimum = partial(_binary, "arith.andi", "arith.minsi", "arith.minimumf")
maximum = partial(_binary, "arith.ori", "arith.maxsi", "arith.maximumf")
bitwise_and = partial(_binary, "arith.andi", "arith.andi", None)
bitwise_or = partial(_binary, "arith.ori", "arith.ori", None)
bitwise_xor = partial(_binary, "arith.xori", "arith.xori", None)
equal, not_equal = partial(_compare, "eq", "oeq"), partial(_compare, "ne", "une")
less, less_equal = partial(_compare, "slt", "olt"), partial(_compare, "sle", "ole")
greater, greater_equal = partial(_compare, "sgt", "ogt"), partial(_compare, "sge", "oge")
exp, exp2, expm1 = partial(_real, "math.exp"), partial(_real, "math.exp2"), partial(_real, "math.expm1")
log, log1p, sqrt = partial(_real, "math.log"), partial(_real, "math.log1p"), partial(_real, "math.sqrt")
tanh, sin, cos = partial(_real, "math.tanh"), partial(_real, "math.sin"), partial(_real, "math.cos")
floor, ceil = partial(_rounding, "math.floor"), partial(_rounding, "math.ceil")
rint = partial(_rounding, "math.roundeven")


def truth(x: Term) -> Node:
    return promote(x, BOOL) if element_of(x) == BOOL else not_equal(x, 0)


def where(condition: Term, input: Term, other: Term) -> Node:
    element = _common(input, other)
    return record("arith.select", element, truth(condition), promote(input, element), promote(other, element))


def negative(x: Term) -> Node:
    return _real("arith.negf", x) if element_of(x) == REAL else subtract(0, x)


def absolute(x: Term) -> Term:
    element = element_of(x)
    return _real("math.absf", x) if element == REAL else maximum(x, negative(x)) if element == INT else x


def invert(x: Term) -> Node:
    return bitwise_xor(x, True if element_of(x) == BOOL else -1)


def trunc(x: Term) -> Term:
    return where(less(x, 0), ceil(x), floor(x)) if element_of(x) == REAL else x


def sign(x: Term) -> Node:
    return where(greater(x, 0), 1, where(less(x, 0), -1, x))


def clip(input: Term, min: Term | None = None, max: Term | None = None) -> Term:
    raised = input if min is None else maximum(input, min)
    return raised if max is None else minimum(raised, max)


def divide(a: Term, b: Term) -> Node:
    return record("arith.divf", REAL, promote(a, REAL), promote(b, REAL))


def floor_divide(a: Term, b: Term) -> Term:
    if _common(a, b) == REAL:
        return floor(divide(a, b))
    return record("attn.floor_div", INT, promote(a, INT), promote(b, INT))


def remainder(a: Term, b: Term) -> Node:
    if _common(a, b) == REAL:
        return subtract(a, multiply(floor_divide(a, b), b))
    return record("attn.floor_mod", INT, promote(a, INT), promote(b, INT))


def _divide_toward_zero(a: Term, b: Term) -> Term:
    if _common(a, b) == REAL:
        return trunc(divide(a, b))
    return multiply(floor_divide(absolute(a), absolute(b)), multiply(sign(a), sign(b)))


def _torch_divide(input: Term, other: Term, *, rounding_mode: str | None = None) -> Term:
    modes = {None: divide, "floor": floor_divide, "trunc": _divide_toward_zero}
    if rounding_mode not in modes:
        raise refusal(f'divides with rounding_mode {rounding_mode!r}; it must be None, "floor" or "trunc"')
    return modes[rounding_mode](input, other)


def _shift(name: str, x: Term, count: Term) -> Node:
    """A count outside 0 to 63 is poison in MLIR. In NumPy it shifts every bit out."""
    if not isinstance(count, Node) and 0 <= count < 64:
        return _binary(None, name, None, x, count)
    fits = bitwise_and(greater_equal(count, 0), less(count, 64))
    shifted = _binary(None, name, None, x, where(fits, count, 63))
    return where(fits, shifted, 0) if name == "arith.shli" else shifted


def _is_natural_constant(node: Node) -> bool:
    return node.op == CONSTANT and isinstance(node.detail, int) and node.detail >= 0


def _is_natural_closure_value(node: Node) -> bool:
    """As `numbers.as_operand` records it: a 0-d i32, clamped from below."""
    if node.op != "arith.maxsi" or not _is_natural_constant(node.operands[1]):
        return False
    return node.operands[0].op == "arith.extsi" and not node.operands[0].operands[0].operands


def _never_negative(x: Term) -> bool:
    keeps_sign = ("arith.addi", "arith.muli", "arith.minsi", "arith.maxsi", "attn.floor_div", "attn.floor_mod")
    if not isinstance(x, Node):
        return x >= 0
    pending, seen = [x], set()
    while pending:
        node = pending.pop()
        if node in seen or node.op == ARGUMENT or BOOL in (node.element, *(y.element for y in node.operands[-1:])):
            continue
        seen.add(node)
        if _is_natural_closure_value(node):
            continue
        if node.op in keeps_sign:
            pending += node.operands[1:] if node.op == "attn.floor_mod" else node.operands
        elif not _is_natural_constant(node):
            return False
    return True


def _repeated_product(base: Node, count: int) -> Node:
    if count <= 1:
        return base if count else promote(1, base.element)
    half = _repeated_product(base, count // 2)
    return multiply(multiply(half, half), base) if count % 2 else multiply(half, half)


def _integer_power(base: Term, exponent: Term) -> Node:
    if base == 2:
        return _shift("arith.shli", 1, exponent)
    # Past 63 only the bases 0, 1 and -1 do not overflow, and for those the parity decides.
    exponent = minimum(exponent, add(bitwise_and(exponent, 1), 62))
    result, square = promote(1, INT), promote(base, INT)
    for bit in range(6):
        result = where(bitwise_and(exponent, 1 << bit), multiply(result, square), result)
        square = multiply(square, square)
    return result


def power(input: Term, exponent: Term) -> Node:
    """As in Python, an integer to a power that may be negative is a float."""
    integers = _common(input, exponent) != REAL and _never_negative(exponent)
    if not isinstance(exponent, Node):
        if integers:
            return _repeated_product(promote(input, INT), int(exponent))
        if abs(exponent) == 0.5 or (abs(exponent) <= _LARGEST_UNROLLED_POWER and exponent == int(exponent)):
            x = promote(input, REAL)
            result = sqrt(x) if abs(exponent) == 0.5 else _repeated_product(x, int(abs(exponent)))
            return divide(1, result) if exponent < 0 else result
    if integers:
        return _integer_power(input, exponent)
    if not isinstance(input, Node) and 0 < input < math.inf and input != 1:
        return exp2(exponent if input == 2 else multiply(exponent, math.log2(input)))
    return record("math.powf", REAL, promote(input, REAL), promote(exponent, REAL))


def cast(x: Term, dtype: object) -> Node:
    """Rounds or wraps to `dtype`, and widens again. Floats saturate on the way to an integer, and NaN gives 0."""
    try:
        name = dtypes.canonical(dtype)
    except TypeError:
        raise refusal(f"casts to {dtypes.spelled(dtype)}; it can cast to {', '.join(dtypes.NUMPY)}") from None
    element = dtypes.MLIR[name]
    if element == BOOL:
        return truth(x)
    if name in dtypes.FLOATS:
        wide = promote(x, REAL)
        return wide if element == REAL else widen(record("arith.truncf", element, wide))
    if element_of(x) == REAL:
        x = record("arith.fptosi", INT, where(equal(x, x), clip(x, -_LARGEST_CAST, _LARGEST_CAST), 0.0))
    wide = promote(x, INT)
    return wide if element == INT else widen(record("arith.trunci", element, wide))


def widen(x: Node) -> Node:
    """A tensor's element as one of the three types that mods compute in."""
    if x.element in _ORDER:
        return x
    if x.element in ("i8", "i32"):
        return record("arith.extui" if x.element == "i8" else "arith.extsi", INT, x)
    return record("arith.extf", REAL, x)


def _to(input: Term, *places: object, dtype: object = None, **_where_and_how: object) -> Term:
    """PyTorch's `to`, whose arguments are a type, a device or a value to be like."""
    for place in places:
        if isinstance(place, Node):
            dtype = dtypes.FROM_MLIR[place.element]
        elif type(place).__name__ != "device" and not isinstance(place, str | int):
            dtype = place
    return input if dtype is None else cast(input, dtype)


def _full_like(input: Term, fill_value: Term, dtype: object = None, device: object = None) -> Node:
    element = element_of(input) if dtype is None else dtypes.MLIR.get(dtypes.canonical(dtype), "")
    if element in _ORDER and _ORDER[element_of(fill_value)] <= _ORDER[element]:
        return promote(fill_value, element)
    return cast(fill_value, dtypes.FROM_MLIR[element])


def _new_full(input: Term, size: Any, fill_value: Term, dtype: object = None, device: object = None) -> Node:
    if size not in ((), []):
        raise refusal(f"makes a tensor of size {size!r}; a mod computes one element, so the size must be ()")
    return _full_like(input, fill_value, dtype)


def _logaddexp(a: Term, b: Term) -> Node:
    gap = where(equal(a, b), 0.0, absolute(subtract(promote(a, REAL), b)))  # equal infinities have no difference
    return add(maximum(a, b), log1p(exp(negative(gap))))


def _logical(combine: Callable[[Term, Term], Node]) -> Callable[[Term, Term], Node]:
    return lambda input, other: combine(truth(input), truth(other))


def _scaling(combine: Callable[[Term, Term], Node]) -> Callable[..., Node]:
    return lambda input, other, *, alpha=None: combine(input, other if alpha is None else multiply(other, alpha))


def _is_nan(x: Term) -> Node:
    return not_equal(x, x)


_BY_NAMES: dict[str, Callable[..., Term]] = {
    "add": _scaling(add),
    "subtract sub": _scaling(subtract),
    "rsub": lambda input, other, *, alpha=None: _scaling(subtract)(other, input, alpha=alpha),
    "multiply mul": multiply,
    "divide true_divide div": _torch_divide,
    "floor_divide": floor_divide,
    "remainder mod": remainder,
    "fmod": lambda a, b: subtract(a, multiply(_divide_toward_zero(a, b), b)),
    "power pow": power,
    "float_power": lambda a, b: power(promote(a, REAL), b),
    "negative neg": negative,
    "positive clone contiguous copy detach": lambda x: x,
    "absolute abs fabs": absolute,
    "sign": sign,
    "square": lambda x: multiply(x, x),
    "reciprocal": lambda x: divide(1, x),
    "minimum min": minimum,
    "maximum max": maximum,
    "fmin": lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, minimum(a, b))),
    "fmax": lambda a, b: where(_is_nan(a), b, where(_is_nan(b), a, maximum(a, b))),
    "clip clamp": lambda input, a_min=None, a_max=None, *, min=None, max=None: clip(
        input, a_min if min is None else min, a_max if max is None else max
    ),
    "clamp_min": lambda input, min: maximum(input, min),
    "clamp_max": lambda input, max: minimum(input, max),
    "relu": lambda x, inplace=False: maximum(x, 0),
    "where": where,
    "masked_fill": lambda input, mask, value: where(mask, value, input),
    "equal eq": equal,
    "not_equal ne": not_equal,
    "less lt": less,
    "less_equal le": less_equal,
    "greater gt": greater,
    "greater_equal ge": greater_equal,
    "isnan": _is_nan,
    "isinf": lambda x: equal(absolute(x), math.inf),
    "isfinite": lambda x: less(absolute(x), math.inf),
    "bitwise_and": bitwise_and,
    "bitwise_or": bitwise_or,
    "bitwise_xor": bitwise_xor,
    "invert bitwise_not": invert,
    "left_shift bitwise_left_shift": partial(_shift, "arith.shli"),
    "right_shift bitwise_right_shift": partial(_shift, "arith.shrsi"),
    "logical_and": _logical(bitwise_and),
    "logical_or": _logical(bitwise_or),
    "logical_xor": _logical(bitwise_xor),
    "logical_not": lambda x: invert(truth(x)),
    "floor": floor,
    "ceil": ceil,
    "trunc fix": trunc,
    "rint round around": rint,
    "exp": exp,
    "exp2": exp2,
    "expm1": expm1,
    "log": log,
    "log2": lambda x: divide(log(x), math.log(2)),
    "log10": lambda x: divide(log(x), math.log(10)),
    "log1p": log1p,
    "logaddexp": _logaddexp,
    "softplus": lambda x: _logaddexp(x, 0.0),
    "sqrt": sqrt,
    "rsqrt": lambda x: divide(1, sqrt(x)),
    "sigmoid expit": lambda x: divide(1, add(1, exp(negative(x)))),
    "sin": sin,
    "cos": cos,
    "tan": lambda x: divide(sin(x), cos(x)),
    "tanh": tanh,
    "sinh": lambda x: multiply(subtract(expm1(x), expm1(negative(x))), 0.5),
    "cosh": lambda x: multiply(add(exp(x), exp(negative(x))), 0.5),
    "arctanh atanh": lambda x: multiply(subtract(log1p(x), log1p(negative(x))), 0.5),
    "astype type": lambda input, dtype, copy=True: cast(input, dtype),
    "to type_as": _to,
    "double": lambda x: cast(x, "f64"),
    "float": lambda x: cast(x, "f32"),
    "half": lambda x: cast(x, "f16"),
    "bfloat16": lambda x: cast(x, "bf16"),
    "long": lambda x: cast(x, "i64"),
    "int": lambda x: cast(x, "i32"),
    "bool": truth,
    "full_like": _full_like,
    "zeros_like": lambda input, dtype=None, device=None: _full_like(input, False, dtype),
    "ones_like": lambda input, dtype=None, device=None: _full_like(input, True, dtype),
    "new_full": _new_full,
    "new_zeros": lambda input, size, dtype=None, device=None: _new_full(input, size, False, dtype),
    "new_ones": lambda input, size, dtype=None, device=None: _new_full(input, size, True, dtype),
}
FUNCTIONS = {name: function for names, function in _BY_NAMES.items() for name in names.split()}
