"""The objects that a mod computes with. Operators, methods, NumPy and PyTorch all lead to `call`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NoReturn

import numpy as np

from attncc import dtypes
from attncc.errors import ArgumentTypeError, TraceError
from attncc.runtime.arrays import is_torch

from .functions import FUNCTIONS, add, element_of, multiply, promote, widen
from .numbers import as_operand, is_symbolic_number
from .places import user_place
from .tape import INT, READ, RECORDING, Node, Tape, current_tape, record, refusal

MAX_ROW = 512  # a sum over a row is unrolled

# Python's name for an operator, and ours for its function.
_BINARY = {
    "add": "add", "sub": "subtract", "mul": "multiply", "truediv": "divide", "floordiv": "floor_divide",
    "mod": "remainder", "pow": "power", "and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor",
    "lshift": "left_shift", "rshift": "right_shift", "matmul": "matmul", "divmod": "divmod",
}  # fmt: skip
_ONE_WAY = {
    "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal", "eq": "equal", "ne": "not_equal",
    "neg": "negative", "pos": "positive", "abs": "absolute", "invert": "invert", "floor": "floor", "ceil": "ceil",
    "trunc": "trunc", "round": "rint",
}  # fmt: skip
_REDUCTIONS = ("sum", "dot", "matmul", "inner")
_SIGN_MATTERS = ("floor_divide", "remainder", "mod", "div", "power", "pow")  # that of the second operand


class AttributeTraceError(TraceError, AttributeError):
    """An unknown method. Libraries probe for attributes, and expect an AttributeError."""


class Symbolic:
    """What a mod may do with any value that is known only when the kernel runs."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object) -> Any:
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *inputs, **keywords)

    def __array_function__(self, function: Any, types: object, inputs: Sequence[Any], keywords: Any) -> Any:
        if function.__name__ in ("min", "max"):  # NumPy's reduce; PyTorch's take two values
            raise refusal(f"calls np.{function.__name__}; write np.{function.__name__}imum(a, b)")
        return call(function.__name__, *inputs, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, inputs: Sequence[Any] = (), keywords: Any = None) -> Any:
        name, keywords = function.__name__.removeprefix("special_"), keywords or {}
        if name == "__getitem__":
            return Captured(inputs[0])[inputs[1]]
        if name.startswith("__") and hasattr(Symbolic, name):
            return getattr(Symbolic, name)(*inputs)
        if name == "where" and function is sys.modules["torch"].Tensor.where:
            return Symbolic.where(*inputs, **keywords)
        return call(name, *inputs, **keywords)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in FUNCTIONS or name in _REDUCTIONS:
            return partial(call, name, self)
        if RECORDING.get() is None or name.startswith("_"):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        raise AttributeTraceError(*refusal(f"uses .{name}; {_what_can_be_called()}").args)

    def where(self, condition: object, other: object) -> Any:
        return call("where", condition, self, other)

    @property
    def device(self) -> object:
        return current_tape().device

    def __bool__(self) -> bool:
        raise refusal(
            "branches on a traced value (if, and, or, not, a < b < c, min or max); write np.where(condition, a, b), "
            "& | ~ with each comparison in parentheses, np.minimum or np.maximum"
        )

    def __index__(self) -> NoReturn:
        raise refusal(
            "uses a traced value as a Python integer; cast with .astype(int), and index attncc.capture(array) "
            "in place of a list"
        )

    def __float__(self) -> NoReturn:
        raise refusal("uses a traced value as a Python float; write np.tanh for math.tanh, .astype(float) for float()")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise refusal(
            "indexes a NumPy array with a traced value, or makes an array of one; write attncc.capture(array)[i], "
            "and cast with .astype(dtype)"
        )

    def __iter__(self) -> NoReturn:
        raise refusal("loops over a traced value or a tensor; loop over a range and index with that")

    def __len__(self) -> NoReturn:
        raise refusal("calls len() on a traced value or a captured tensor; write .shape[0]")

    def __hash__(self) -> int:
        return id(self)

    def item(self) -> NoReturn:
        raise refusal("calls .item(); use the traced value as it is")


def _add_operators() -> None:
    def forward(name: str) -> Callable[..., Any]:
        return lambda *operands: call(name, *operands)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda right, left: call(name, left, right)

    for operator, name in (_BINARY | _ONE_WAY).items():
        setattr(Symbolic, f"__{operator}__", forward(name))
    for operator, name in _BINARY.items():
        setattr(Symbolic, f"__r{operator}__", reflected(name))
        setattr(Symbolic, f"__i{operator}__", forward(name))  # by name too, as in a graph of Dynamo's


_add_operators()


class Traced(Symbolic):
    """One bool, integer or float."""

    __slots__ = ("node", "tape")
    shape, ndim = (), 0

    def __init__(self, tape: Tape, node: Node) -> None:
        self.tape, self.node = tape, node

    @property
    def dtype(self) -> object:
        return self.tape.dtypes[self.node.element]

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """PyTorch's `add_` and its kin change the value in place."""
        if not (name.endswith("_") and name[:-1] in FUNCTIONS):
            return super().__getattr__(name)

        def in_place(*operands: object, **keywords: object) -> Traced:
            self.node = as_term(self.tape, call(name[:-1], self, *operands, **keywords))
            return self

        return in_place

    def __hash__(self) -> int:
        raise refusal("looks a traced value up in a dict or set; index attncc.capture(array), or use np.where")

    def __repr__(self) -> str:
        return f"<traced {dtypes.FROM_MLIR[self.node.element]}>"


class Row(Symbolic):
    """Elementwise results along one axis of a tensor, on their way to a sum."""

    __slots__ = ("items",)

    def __init__(self, items: list[Traced]) -> None:
        self.items = items


class Indexable(Symbolic):
    """A tensor, or a part of one: `indices` has None for each axis that is still free."""

    __slots__ = ()

    def view(self) -> View:
        raise NotImplementedError

    def __getitem__(self, key: object) -> Any:
        tape, view = current_tape(), self.view()
        tape.place = user_place()
        free = [axis for axis, index in enumerate(view.indices) if index is None]
        keys = list(key) if isinstance(key, tuple) else [key]
        if tape.spare_values:
            keys = [as_operand(tape, x) for x in keys]
        if ellipses := [n for n, x in enumerate(keys) if x is Ellipsis]:
            keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(free) - len(keys) + 1)
        if len(keys) > len(free):
            raise refusal(f"uses {len(keys)} indices on a tensor of shape {view.shape}")
        indices = list(view.indices)
        for axis, index in zip(free, keys, strict=False):
            if not (isinstance(index, slice) and index.start is index.stop is index.step is None):
                indices[axis] = _index(tape, index)
        view = View(view.source, view.sizes, view.element, indices)
        return view if any(index is None for index in indices) else Traced(tape, view.read(tape))

    def __eq__(self, other: object) -> Any:
        return self is other if RECORDING.get() is None else call("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self is not other if RECORDING.get() is None else call("not_equal", self, other)

    def __bool__(self) -> bool:
        return RECORDING.get() is None or super().__bool__()

    __hash__ = Symbolic.__hash__


class View(Indexable):
    __slots__ = ("element", "indices", "sizes", "source")

    def __init__(self, source: object, sizes: Sequence[int | str], element: str, indices: Sequence[Any]) -> None:
        self.source, self.sizes, self.element, self.indices = source, sizes, element, indices

    def view(self) -> View:
        return self

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(size for size, index in zip(self.sizes, self.indices, strict=True) if index is None)

    def at(self, tape: Tape, number: int) -> Node:
        """The element whose free indices all equal `number`."""
        indices = [promote(number, INT) if index is None else index for index in self.indices]
        return View(self.source, self.sizes, self.element, indices).read(tape)

    def read(self, tape: Tape) -> Node:
        return widen(record(READ, self.element, *self.indices, detail=tape.source_number(self.source)))


class Captured(Indexable):
    """An array that mods may index. The kernel reads it at each run."""

    __slots__ = ("array", "dtype", "shape")

    def __init__(self, array: Any) -> None:
        if not is_array(array):
            raise ArgumentTypeError(f"capture was given {type(array).__name__}; it takes a NumPy or DLPack array")
        self.array, self.shape, self.dtype = array, tuple(array.shape), array.dtype
        dtypes.canonical(self.dtype, "the type of a captured array")

    def view(self) -> View:
        return View(self.array, self.shape, dtypes.MLIR[dtypes.canonical(self.dtype)], [None] * len(self.shape))

    def __repr__(self) -> str:
        return f"<captured {dtypes.canonical(self.dtype)} array of shape {self.shape}>"


def is_array(x: object) -> bool:
    return hasattr(type(x), "__dlpack__") and hasattr(x, "shape") and not isinstance(x, np.generic)


def capture(array: Any) -> Captured:
    """Lets mods index `array` with traced values. It is not copied: each run reads what it holds by then."""
    return array if isinstance(array, Captured) else Captured(array)


def _index(tape: Tape, index: object) -> Node:
    term = as_term(tape, index)
    if not isinstance(term, Node | int | float):
        raise refusal(f"uses {index!r:.60} as an index; it can use integers, traced integers and `:`")
    if element_of(term) != INT:
        raise refusal("uses a float or a bool as an index; divide with //, or cast with .astype(int)")
    return promote(term, INT)


def as_term(tape: Tape, x: Any) -> Any:
    """A node or number for one value, a `Row` for several, and anything else (a type, a device) as it is."""
    if type(x) is Traced:
        if x.tape is not tape:
            raise refusal("uses a traced value from another call of a mod; compute it again from the arguments")
        return x.node
    if type(x) in (int, float):
        return x
    if isinstance(x, np.generic | np.ndarray):
        if x.ndim:
            raise refusal(f"computes with a whole array of shape {x.shape}; write attncc.capture(array)[index]")
        return x.item()
    if is_torch(x):
        x = Captured(x)
    if not isinstance(x, Indexable):
        return as_operand(tape, x) if is_symbolic_number(x) else x
    view = x.view()
    if all(size == 1 for size in view.shape):
        return view.at(tape, 0)
    if len(view.shape) > 1 or isinstance(length := view.shape[0], str) or not 0 < length <= MAX_ROW:
        raise refusal(
            f"computes with a tensor of shape {view.shape}; index every axis, or sum over one whose size is a "
            f"number from 1 to {MAX_ROW}"
        )
    return Row([Traced(tape, view.at(tape, n)) for n in range(length)])


def _what_can_be_called() -> str:
    return f"mods can use operators and these, from NumPy or PyTorch: {', '.join(sorted([*FUNCTIONS, *_REDUCTIONS]))}"


def _sum(tape: Tape, terms: Sequence[Any], keywords: Mapping[str, object]) -> Traced:
    row, *axes = terms
    if keywords.keys() - {"axis", "dim"} or any(axis not in (0, -1, None) for axis in [*axes, *keywords.values()]):
        raise refusal("sums with options; it can sum the one axis that is left, as in (a[i] * b[j]).sum()")
    items = [as_term(tape, x) for x in row.items] if isinstance(row, Row) else [row]
    return Traced(tape, reduce(add, items[1:], multiply(items[0], 1) if element_of(items[0]) == "i1" else items[0]))


def call(name: str, /, *operands: object, **keywords: object) -> Any:
    """Records the function of that name. Over rows, it does so for each element.

    Outside a mod, a graph's tensor among the operands makes it a node of that graph.
    """
    if RECORDING.get() is None:
        for x in (*operands, *keywords.values()):
            if isinstance(x, Indexable) and (graph := getattr(x, "_graph", None)):
                return graph._apply(name, operands, keywords)
    tape = current_tape()
    tape.place = user_place()
    function = FUNCTIONS.get(name)
    if function is None:
        if name == "divmod":
            return call("floor_divide", *operands), call("remainder", *operands)
        if name not in _REDUCTIONS:
            raise refusal(f"calls {name}; {_what_can_be_called()}")
        summed = operands if name == "sum" else [call("multiply", *operands)]
        return _sum(tape, [as_term(tape, x) for x in summed], keywords)
    terms = [as_term(tape, x) for x in operands]
    if keywords:
        keywords = {key: as_term(tape, x) for key, x in keywords.items()}
    if tape.spare_values and name != "to":  # whose integer is a device
        terms = [as_operand(tape, x, name in _SIGN_MATTERS and n > 0) for n, x in enumerate(terms)]
        keywords = {key: as_operand(tape, x) for key, x in keywords.items()}
    if name == "detach" and isinstance(terms[0], Node):
        tape.detached.append((terms[0], tape.place))
    if Row in map(type, terms):
        lengths = {len(x.items) for x in terms if isinstance(x, Row)}
        if len(lengths) > 1:
            raise refusal(f"combines rows of lengths {sorted(lengths)}; they must match")
        columns = ([x.items[n] if isinstance(x, Row) else x for x in terms] for n in range(lengths.pop()))
        return Row([call(name, *column, **keywords) for column in columns])
    try:
        result = function(*terms, **keywords)
    except TypeError as error:
        if isinstance(error, TraceError):
            raise
        takes = ", ".join(inspect.signature(function).parameters)
        raise refusal(f"calls {name} with arguments that it cannot use; here it takes ({takes})") from error
    return Traced(tape, result if isinstance(result, Node) else promote(result, element_of(result)))
