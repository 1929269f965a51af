"""`Val`: an SSA value whose operators emit `arith` ops at the current insertion point.

The same expression works on scalars, vectors and tiles. Python numbers take the other operand's type, shapes
broadcast, and constants fold, so code that is written for run-time sizes costs nothing when they are static.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

from iree.compiler import ir

from .types import BITS, FLOAT_BITS, TypeInfo, make_type, parse_type, to_attribute, type_info, vector_type

Number: TypeAlias = bool | int | float
Like: TypeAlias = "Val | Number"

# In the order of arith's enums.
INTEGER_PREDICATES = ("eq", "ne", "slt", "sle", "sgt", "sge", "ult", "ule", "ugt", "uge")
FLOAT_PREDICATES = ("false", "oeq", "ogt", "oge", "olt", "ole", "one", "ord", "ueq", "ugt", "uge", "ult", "ule", "une",
                    "uno", "true")  # fmt: skip


class Val:
    """`==` and hashing are by identity, so values can key a dict; `eq` and `ne` emit comparisons.

    `<`, `<=`, `>` and `>=` are signed. `//`, `%` and `>>` are unsigned: they serve indices that cannot be negative.
    """

    __slots__ = ("info", "value")

    def __init__(self, value: ir.Value) -> None:
        self.value = value
        self.info = type_info(value.type)

    @property
    def type(self) -> ir.Type:
        return self.value.type

    @property
    def element(self) -> str:
        return self.info.element

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    @property
    def is_float(self) -> bool:
        return self.info.element in FLOAT_BITS

    @property
    def is_tile(self) -> bool:
        return self.info.kind == "tensor"

    @property
    def owner(self) -> ir.Operation | None:
        """The op that defines this value, or None for a block argument."""
        owner = self.value.owner
        return None if isinstance(owner, ir.Block) else owner.operation

    @property
    def users(self) -> list[ir.Operation]:
        return [use.owner.operation for use in self.value.uses]

    @property
    def constant(self) -> Number | None:
        """The value of every element, if that is a known number."""
        owner = self.owner
        if owner is None:
            return None
        name = owner.name
        if name == "arith.constant":
            return getattr(owner.attributes["value"], "value", None)
        return Val(owner.operands[0]).constant if name in ("tile.broadcast", "vector.broadcast") else None

    def to(self, element: str) -> Val:
        """Converts by value. i1 and i8 are unsigned; floats round to nearest, and toward zero into integers."""
        source = self.element
        if source == element:
            return self
        if not self.is_float and not self.shape and (number := self.constant) is not None:
            return constant(number % 256 if source == "i8" else number, element)
        wider, unsigned = BITS[element] > BITS[source], source in ("i1", "i8")
        if self.is_float and element in FLOAT_BITS:
            if BITS[element] == BITS[source]:
                return self.to("f32").to(element)
            name = "extf" if wider else "truncf"
        elif self.is_float:
            name = "fptosi"
        elif element in FLOAT_BITS:
            name = "uitofp" if unsigned else "sitofp"
        elif "index" in (source, element):
            name = "index_cast"
        else:
            name = ("extui" if unsigned else "extsi") if wider else "trunci"
        return apply(f"arith.{name}", self, element=element)

    def bitcast(self, element: str) -> Val:
        return self if element == self.element else apply("arith.bitcast", self, element=element)

    # fmt: off
    def __add__(self, other: Like) -> Val: return _arithmetic("add", self, other)
    def __radd__(self, other: Like) -> Val: return _arithmetic("add", self, other)
    def __sub__(self, other: Like) -> Val: return _arithmetic("sub", self, other)
    def __rsub__(self, other: Like) -> Val: return _arithmetic("sub", other, self)
    def __mul__(self, other: Like) -> Val: return _arithmetic("mul", self, other)
    def __rmul__(self, other: Like) -> Val: return _arithmetic("mul", self, other)
    def __truediv__(self, other: Like) -> Val: return binary("divf", self, other)
    def __rtruediv__(self, other: Like) -> Val: return binary("divf", other, self)
    def __floordiv__(self, other: Like) -> Val: return binary("divui", self, other)
    def __rfloordiv__(self, other: Like) -> Val: return binary("divui", other, self)
    def __mod__(self, other: Like) -> Val: return binary("remui", self, other)
    def __and__(self, other: Like) -> Val: return binary("andi", self, other)
    def __or__(self, other: Like) -> Val: return binary("ori", self, other)
    def __xor__(self, other: Like) -> Val: return binary("xori", self, other)
    def __lshift__(self, other: Like) -> Val: return binary("shli", self, other)
    def __rshift__(self, other: Like) -> Val: return binary("shrui", self, other)
    def __invert__(self) -> Val: return binary("xori", self, -1)
    def __lt__(self, other: Like) -> Val: return compare("olt" if self.is_float else "slt", self, other)
    def __le__(self, other: Like) -> Val: return compare("ole" if self.is_float else "sle", self, other)
    def __gt__(self, other: Like) -> Val: return compare("ogt" if self.is_float else "sgt", self, other)
    def __ge__(self, other: Like) -> Val: return compare("oge" if self.is_float else "sge", self, other)
    def eq(self, other: Like) -> Val: return compare("oeq" if self.is_float else "eq", self, other)
    def ne(self, other: Like) -> Val: return compare("une" if self.is_float else "ne", self, other)
    # fmt: on

    def __neg__(self) -> Val:
        if self.is_float and self.constant is None:
            return apply("arith.negf", self)
        return self * -1 if self.is_float else 0 - self

    def __bool__(self) -> NoReturn:
        raise AssertionError("an IR value has no truth value while compiling")

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Val) and self.value == other.value

    def __hash__(self) -> int:
        return hash(self.value)

    def __repr__(self) -> str:
        return f"Val({self.type})"


def emit(name: str, operands: Sequence[Val] = (), results: Sequence[ir.Type] = (), **attributes: Any) -> list[Val]:
    """Creates any op without regions."""
    converted = {key: to_attribute(value) for key, value in attributes.items()}
    operation = ir.Operation.create(name, list(results), [x.value for x in operands], converted)
    return [Val(result) for result in operation.results]


def constant(number: Number, element: str = "i32") -> Val:
    """A scalar constant. Integers wrap to the type's width."""
    type = parse_type(element)
    if element in FLOAT_BITS:
        attribute = ir.FloatAttr.get(type, float(number))
    elif element == "i1":
        attribute = ir.BoolAttr.get(bool(int(number) & 1))
    else:
        half = 1 << BITS[element] - 1
        attribute = ir.IntegerAttr.get(type, (int(number) + half) % (2 * half) - half)
    return emit("arith.constant", (), [type], value=attribute)[0]


def as_val(x: Like, element: str = "i32") -> Val:
    return x if isinstance(x, Val) else constant(x, element)


def broadcast(x: Val, like: TypeInfo) -> Val:
    """`x` with the shape and layout of `like`, keeping its element type."""
    if x.shape == like.shape:
        return x
    name = "tile.broadcast" if like.kind == "tensor" else "vector.broadcast"
    return emit(name, [x], [make_type(like._replace(element=x.element))])[0]


def _unify(operands: Sequence[Like]) -> list[Val]:
    """Gives numbers the type of the last value among the operands, and all of them one shape."""
    element = next(x.element for x in reversed(operands) if isinstance(x, Val))
    values = [as_val(x, element) for x in operands]
    shaped = [x.info for x in values if x.shape]
    if not shaped:
        return values
    like = shaped[0]._replace(shape=tuple(map(max, zip(*(info.shape for info in shaped), strict=True))))
    return [broadcast(x, like) for x in values]


def apply(name: str, *operands: Like, element: str | None = None, **attributes: Any) -> Val:
    """An elementwise op. The result has the last operand's element type unless `element` names another."""
    values = _unify(operands)
    info = values[-1].info
    return emit(name, values, [make_type(info._replace(element=element) if element else info)], **attributes)[0]


_FOLDS: dict[str, Callable[[Any, Any], Any]] = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_, "ori": operator.or_,
    "xori": operator.xor, "minsi": min, "maxsi": max, "addf": operator.add, "subf": operator.sub, "mulf": operator.mul,
    "eq": operator.eq, "ne": operator.ne, "slt": operator.lt, "sle": operator.le, "sgt": operator.gt,
    "sge": operator.ge, "oeq": operator.eq, "olt": operator.lt, "ole": operator.le, "ogt": operator.gt,
    "oge": operator.ge,
}  # fmt: skip
_FOLDS_OF_POSITIVES: dict[str, Callable[[Any, Any], Any]] = {
    "divui": operator.floordiv, "remui": operator.mod, "divf": operator.truediv, "shrui": operator.rshift,
}  # fmt: skip
_NEUTRAL = {"addi": 0, "subi": 0, "muli": 1, "divui": 1, "ori": 0, "xori": 0, "andi": -1, "shli": 0, "shrui": 0,
            "mulf": 1, "divf": 1, "subf": 0}  # fmt: skip
_ABSORBING = {"muli": 0, "andi": 0, "ori": -1}
_COMMUTATIVE = ("addi", "muli", "andi", "ori", "xori", "mulf")


def _known(x: Like, element: str) -> Number | None:
    """The constant in `x`, with an i1's true as -1: all its bits are set."""
    number = x.constant if isinstance(x, Val) else x
    return -(int(number) & 1) if element == "i1" and number is not None else number


def binary(name: str, lhs: Like, rhs: Like) -> Val:
    """`arith.NAME`, folded where an operand is constant."""
    values = [x for x in (lhs, rhs) if isinstance(x, Val)]
    element = values[0].element
    a, b = _known(lhs, element), _known(rhs, element)
    if a is not None and b is not None and not any(x.shape for x in values):
        if name in _FOLDS:
            return constant(_FOLDS[name](a, b), element)
        if name in _FOLDS_OF_POSITIVES and a >= 0 and b > 0:
            return constant(_FOLDS_OF_POSITIVES[name](a, b), element)
    if a is not None and b is None and name in _COMMUTATIVE:
        lhs, rhs, b = rhs, lhs, a
    if b is not None:
        if b == _NEUTRAL.get(name):
            return _unify([lhs, rhs])[0]
        if b == _ABSORBING.get(name):
            return _unify([lhs, rhs])[1]
        if name == "remui" and b == 1:
            return _unify([lhs, 0])[1]
    return apply(f"arith.{name}", lhs, rhs)


def _arithmetic(name: str, lhs: Like, rhs: Like) -> Val:
    is_float = any(isinstance(x, Val) and x.is_float for x in (lhs, rhs))
    return binary(name + ("f" if is_float else "i"), lhs, rhs)


def compare(predicate: str, lhs: Val, rhs: Like) -> Val:
    a, b = _known(lhs, lhs.element), _known(rhs, lhs.element)
    if a is not None and b is not None and predicate in _FOLDS and not lhs.shape and not getattr(rhs, "shape", ()):
        return constant(_FOLDS[predicate](a, b), "i1")
    name, predicates = ("arith.cmpf", FLOAT_PREDICATES) if lhs.is_float else ("arith.cmpi", INTEGER_PREDICATES)
    return apply(name, lhs, rhs, element="i1", predicate=predicates.index(predicate))


def predicate_of(comparison: ir.Operation) -> str:
    predicates = FLOAT_PREDICATES if comparison.name == "arith.cmpf" else INTEGER_PREDICATES
    return predicates[comparison.attributes["predicate"].value]


def where(condition: Val, yes: Like, no: Like) -> Val:
    """`arith.select`. If both choices are Python numbers, the result is an i32."""
    element = next((x.element for x in (yes, no) if isinstance(x, Val)), "i32")
    operands = _unify([condition, as_val(yes, element), as_val(no, element)])
    if (known := condition.constant) is not None:
        return operands[1 if known else 2]
    return apply("arith.select", *operands)


def maximum(lhs: Val, rhs: Like) -> Val:
    """Signed for integers. For floats it ignores a NaN operand."""
    return binary("maxnumf" if lhs.is_float else "maxsi", lhs, rhs)


def minimum(lhs: Val, rhs: Like) -> Val:
    return binary("minnumf" if lhs.is_float else "minsi", lhs, rhs)


def ceil_div(numerator: Val, denominator: Like) -> Val:
    return (numerator + (denominator - 1)) // denominator


def fma(lhs: Like, rhs: Like, addend: Like) -> Val:
    return apply("math.fma", lhs, rhs, addend)


def pack(elements: Sequence[Val]) -> Val:
    """Builds a vector from scalars."""
    return emit("vector.from_elements", elements, [vector_type(len(elements), elements[0].element)])[0]


def unpack(vector: Val) -> list[Val]:
    element = parse_type(vector.element)
    positions = (ir.DenseI64ArrayAttr.get([n]) for n in range(vector.shape[0]))
    return [emit("vector.extract", [vector], [element], static_position=position)[0] for position in positions]
