"""The objects that a mod computes with. Operators, methods, NumPy and PyTorch all lead to `call`."""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from attncc.core import dtypes
from attncc.core.errors import ArgumentTypeError, TraceError
from attncc.runtime.arrays import is_torch

from . import scalars
from .functions import FUNCTIONS, as_index, detach, total
from .promotion import ELEMENT_OF, Typed, cast, of_numpy
from .scalars import element_of, promote, widen
from .source_sites import user_site
from .tape import INT, READ, REAL, RECORDING, Expr, Tape, current_tape, record, refusal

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
_TORCH_METHODS = frozenset(name for name in FUNCTIONS if not hasattr(np.ndarray, name))


class AttributeTraceError(TraceError, AttributeError):
    """An unknown method. Libraries probe for attributes, and expect an AttributeError."""


class Symbolic:
    """The base of every value that is known only when the kernel runs. It traces operators and library calls."""

    __slots__ = ()

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: object, **keywords: object) -> Any:
        if not isinstance(inputs[0], np.generic):  # else this is an operator, and a constant made by NumPy
            _note_library(for_torch=False)
        return call(ufunc.__name__ if method == "__call__" else f"{ufunc.__name__}.{method}", *inputs, **keywords)

    def __array_function__(self, function: Any, types: object, inputs: Sequence[Any], keywords: Any) -> Any:
        if function.__name__ in ("min", "max"):  # NumPy's reduce; PyTorch's take two values
            raise refusal(f"calls np.{function.__name__}; write np.{function.__name__}imum(a, b)")
        _note_library(for_torch=False)
        return call(function.__name__, *inputs, **keywords)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, inputs: Sequence[Any] = (), keywords: Any = None) -> Any:
        name, keywords = function.__name__.removeprefix("special_"), keywords or {}
        _note_library(for_torch=True)
        if name == "__getitem__":
            return Captured(inputs[0])[inputs[1]]
        if name.startswith("__") and hasattr(Symbolic, name):
            return getattr(Symbolic, name)(*inputs)
        if name == "where" and function is sys.modules["torch"].Tensor.where:
            return Symbolic.where(*inputs, **keywords)
        return call(name, *inputs, **keywords)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name in _TORCH_METHODS or name == "astype":
            _note_library(for_torch=name != "astype")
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

    def __iter__(self) -> Iterator[Any]:
        raise refusal("loops over a traced value or a tensor; loop over a range and index with that")

    def __len__(self) -> int:
        raise refusal("calls len() on a traced value or a captured tensor; write .shape[0]")

    def __hash__(self) -> int:
        return id(self)

    def item(self) -> NoReturn:
        raise refusal("calls .item(); use the traced value as it is")


def _note_library(*, for_torch: bool) -> None:
    if (tape := RECORDING.get()) is not None:
        tape.uses.add(for_torch)


def _add_operators() -> None:
    def forward(name: str) -> Callable[..., Any]:
        return lambda *operands: call(name, *operands)

    def reflected(name: str) -> Callable[..., Any]:
        return lambda right, left: call("rdiv", right, left) if name == "divide" else call(name, left, right)

    def augmented(name: str) -> Callable[..., Any]:
        def operator(left: Any, right: Any) -> Any:
            found = call(name, left, right)
            if not (isinstance(found, Computed) and current_tape().for_torch):
                return found
            if type(left) is not type(found):
                return _assigned(left, found)
            left.become(_assigned(left, found))  # PyTorch writes in place, which every name of the value sees
            return left

        return operator

    for operator, name in (_BINARY | _ONE_WAY).items():
        setattr(Symbolic, f"__{operator}__", forward(name))
    for operator, name in _BINARY.items():
        setattr(Symbolic, f"__r{operator}__", reflected(name))
        setattr(Symbolic, f"__i{operator}__", augmented(name))  # Dynamo's graphs call these by name


_add_operators()


class Computed(Symbolic):
    """A value or a row that the mod has made, and so may change in place."""

    __slots__ = ()

    def become(self, other: Any) -> None:
        raise NotImplementedError

    @property
    def data(self) -> Any:
        return call("detach", self)

    def __getattr__(self, name: str) -> Callable[..., Any]:
        """PyTorch's in-place methods, such as `add_`."""
        if not (name.endswith("_") and name[:-1] in FUNCTIONS):
            return super().__getattr__(name)

        def in_place(*operands: object, **keywords: object) -> Computed:
            _note_library(for_torch=True)
            found = call(name[:-1], self, *operands, **keywords)
            self.become(found if name == "detach_" else _assigned(self, found))
            return self

        return in_place

    def __setitem__(self, mask: object, value: object) -> None:
        if not isinstance(mask, Computed) or any(x.typed.dtype != "bool" for x in _items(mask)):
            raise refusal(f"assigns to the element {mask!r:.60}; it can assign only by a condition, as in x[x < 0] = 0")
        self.become(_assigned(self, call("masked_fill", self, mask, value)))


class Traced(Computed):
    """One bool, integer or float."""

    __slots__ = ("tape", "typed")
    shape, ndim = (), 0

    def __init__(self, tape: Tape, typed: Typed) -> None:
        self.tape, self.typed = tape, typed

    @property
    def dtype(self) -> object:
        return self.tape.dtypes[self.typed.dtype]

    def become(self, other: Any) -> None:
        if not isinstance(typed := as_term(self.tape, other), Typed):
            raise refusal("changes one value in place by a row; sum the row first")
        self.typed = typed

    def __hash__(self) -> int:
        raise refusal("looks a traced value up in a dict or set; index attncc.capture(array), or use np.where")

    def __repr__(self) -> str:
        return f"<traced {self.typed.dtype}>"


class TracedRow(Computed):
    """Elementwise results along one axis of a tensor, unrolled, to be summed or indexed."""

    __slots__ = ("items",)
    ndim = 1

    def __init__(self, items: list[Traced]) -> None:
        self.items = items

    @property
    def shape(self) -> tuple[int]:
        return (len(self.items),)

    @property
    def dtype(self) -> object:
        return self.items[0].dtype

    def become(self, other: Any) -> None:
        self.items = _items(other)

    def __getitem__(self, key: Any) -> Any:
        keys = [x for x in (key if isinstance(key, tuple) else [key]) if x is not Ellipsis] or [slice(None)]
        if len(keys) > 1 or not isinstance(keys[0], int | np.integer | slice):
            raise refusal(f"indexes a computed row with {key!r:.60}; use an integer or a slice, or index its tensors")
        if isinstance(keys[0], slice) and (items := self.items[keys[0]]):
            return TracedRow(items)
        if isinstance(keys[0], slice) or not -len(self.items) <= keys[0] < len(self.items):
            raise refusal(f"takes {keys[0]} of a row of {len(self.items)} elements; it must lie within them")
        return call("clone", self.items[keys[0]])

    def __iter__(self) -> Iterator[Traced]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __repr__(self) -> str:
        return f"<row of {len(self.items)} traced values>"


def _items(x: Computed) -> list[Traced]:
    if isinstance(x, TracedRow):
        return x.items
    assert isinstance(x, Traced)
    return [x]


def _assigned(target: Any, value: Computed) -> Computed:
    """What PyTorch leaves in `target` when it writes `value` there: the type stays, and under no_grad the gradient."""
    tape = current_tape()
    olds = as_term(tape, target)
    olds = [x.typed for x in olds.items] if isinstance(olds, TracedRow) else [olds] * len(_items(value))
    items = []
    for old, new in zip(olds, (x.typed for x in _items(value)), strict=True):
        if isinstance(old, Typed) and ELEMENT_OF[old.dtype] == ELEMENT_OF[new.dtype]:
            new = cast(new, old.dtype)
            if isinstance(old.term, Expr) and old.term.element == REAL and not _records_gradients(tape):
                new = Typed(scalars.add_gradient(new.term, old.term, 1.0), new.dtype)
        items.append(Traced(tape, new))
    return TracedRow(items) if isinstance(value, TracedRow) else items[0]


def _records_gradients(tape: Tape) -> bool:
    return tape.records_gradients is None or tape.records_gradients()


class Indexable(Symbolic):
    """A tensor, or a part of one: `indices` has None for each axis that is still free."""

    __slots__ = ()

    def view(self) -> TensorSlice:
        raise NotImplementedError

    def __getitem__(self, key: object) -> Any:
        tape, view = current_tape(), self.view()
        tape.site = user_site()
        free = [axis for axis, index in enumerate(view.indices) if index is None]
        keys = list(key) if isinstance(key, tuple) else [key]
        if ellipses := [n for n, x in enumerate(keys) if x is Ellipsis]:
            keys[ellipses[0] : ellipses[0] + 1] = [slice(None)] * (len(free) - len(keys) + 1)
        if len(keys) > len(free):
            raise refusal(f"uses {len(keys)} indices on a tensor of shape {view.shape}")
        indices = list(view.indices)
        for axis, index in zip(free, keys, strict=False):
            if not (isinstance(index, slice) and index.start is index.stop is index.step is None):
                indices[axis] = _index(tape, index)
        view = TensorSlice(
            view.source, view.sizes, view.element, indices, view.detached or not _records_gradients(tape)
        )
        return view if any(index is None for index in indices) else Traced(tape, view.read(tape))

    def __eq__(self, other: object) -> Any:
        return self is other if RECORDING.get() is None else call("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return self is not other if RECORDING.get() is None else call("not_equal", self, other)

    def __bool__(self) -> bool:
        return RECORDING.get() is None or super().__bool__()

    __hash__ = Symbolic.__hash__


class TensorSlice(Indexable):
    __slots__ = ("detached", "element", "indices", "sizes", "source")

    def __init__(
        self, source: object, sizes: Sequence[int | str], element: str, indices: Sequence[Any], detached: bool = False
    ) -> None:
        self.source, self.sizes, self.element, self.indices, self.detached = source, sizes, element, indices, detached

    def view(self) -> TensorSlice:
        return self

    @property
    def shape(self) -> tuple[int | str, ...]:
        return tuple(size for size, index in zip(self.sizes, self.indices, strict=True) if index is None)

    @property
    def dtype(self) -> object:
        return current_tape().dtypes[dtypes.FROM_MLIR[self.element]]

    def at(self, tape: Tape, number: int) -> Typed:
        """The element whose free indices all equal `number`."""
        indices = [promote(number, INT) if index is None else index for index in self.indices]
        return TensorSlice(self.source, self.sizes, self.element, indices, self.detached).read(tape)

    def read(self, tape: Tape) -> Typed:
        if self.element == dtypes.MLIR["i8"]:
            raise refusal("reads a tensor of i8; only attention's k and v may have that type, so make it u8 or i32")
        if (self.indices and isinstance(self.source, np.ndarray)) or is_torch(self.source):
            tape.uses.add(not isinstance(self.source, np.ndarray))
        node = widen(record(READ, self.element, *self.indices, detail=tape.source_number(self.source)))
        return Typed(scalars.detach(node) if self.detached else node, dtypes.FROM_MLIR[self.element])


class Captured(Indexable):
    """An array that mods may index. The kernel reads it at each run."""

    __slots__ = ("array", "dtype", "shape")

    def __init__(self, array: Any) -> None:
        if not is_array(array):
            raise ArgumentTypeError(f"capture was given {type(array).__name__}; it takes a NumPy or DLPack array")
        self.array, self.shape, self.dtype = array, tuple(array.shape), array.dtype
        dtypes.canonical(self.dtype, "the type of a captured array")

    def view(self) -> TensorSlice:
        return TensorSlice(self.array, self.shape, dtypes.MLIR[dtypes.canonical(self.dtype)], [None] * len(self.shape))

    def __repr__(self) -> str:
        return f"<captured {dtypes.canonical(self.dtype)} array of shape {self.shape}>"


def is_array(x: object) -> bool:
    return hasattr(type(x), "__dlpack__") and hasattr(x, "shape") and not isinstance(x, np.generic)


def capture(array: Any) -> Captured:
    """Lets mods index `array` with traced values. It is not copied: each run reads what it holds by then."""
    return array if isinstance(array, Captured) else Captured(array)


def _index(tape: Tape, index: object) -> Expr:
    term = as_index(as_term(tape, index))
    if not isinstance(term, Expr | int | float):
        raise refusal(f"uses {index!r:.60} as an index; it can use integers, traced integers and `:`")
    if element_of(term) != INT:
        raise refusal("uses a float or a bool as an index; divide with //, or cast with .astype(int)")
    return promote(term, INT)


def as_term(tape: Tape, x: Any) -> Any:
    """One value becomes a `Typed` or a number, and several a `TracedRow`. A dtype or a device is returned as is."""
    if type(x) is Traced:
        if x.tape is not tape:
            raise refusal("uses a traced value from another call of a mod; compute it again from the arguments")
        return x.typed
    if type(x) in (int, float):
        return x
    if type(x) is TracedRow and len(x.items) == 1:
        return as_term(tape, x.items[0])
    if isinstance(x, np.generic | np.ndarray):
        if x.ndim:
            raise refusal(f"computes with a whole array of shape {x.shape}; write attncc.capture(array)[index]")
        return of_numpy(x)
    if is_torch(x):
        x = Captured(x)
    if not isinstance(x, Indexable):
        return x
    view = x.view()
    if all(size == 1 for size in view.shape):
        return view.at(tape, 0)
    if len(view.shape) > 1 or isinstance(length := view.shape[0], str) or not 0 < length <= MAX_ROW:
        raise refusal(
            f"computes with a tensor of shape {view.shape}; index every axis, or sum over one whose size is a "
            f"number from 1 to {MAX_ROW}"
        )
    return TracedRow([Traced(tape, view.at(tape, n)) for n in range(length)])


def _what_can_be_called() -> str:
    return f"mods can use operators and these, from NumPy or PyTorch: {', '.join(sorted([*FUNCTIONS, *_REDUCTIONS]))}"


def _sum(tape: Tape, name: str, terms: Sequence[Any], keywords: Mapping[str, object]) -> Typed:
    """Sums one row, or the products of two."""
    count = 1 if name == "sum" else 2
    axes = [*terms[count:], *keywords.values()]
    if len(terms) < count or keywords.keys() - {"axis", "dim"} or any(axis not in (0, -1, None) for axis in axes):
        raise refusal("sums with options; it can sum the one axis that is left, as in (a[i] * b[j]).sum()")
    columns = [[as_term(tape, x) for x in column] for column in _columns(terms[:count])]
    return total(*map(list, zip(*columns, strict=True)))


def _columns(terms: Sequence[Any]) -> list[list[Any]]:
    lengths = {len(x.items) for x in terms if isinstance(x, TracedRow)} or {1}
    if len(lengths) > 1:
        raise refusal(f"combines rows of lengths {sorted(lengths)}; they must match")
    return [[x.items[n] if isinstance(x, TracedRow) else x for x in terms] for n in range(lengths.pop())]


def call(name: str, /, *operands: object, **keywords: object) -> Any:
    """Records the function of that name. Over rows, it does so for each element.

    Outside a mod, a graph's tensor among the operands makes it a node of that graph.
    """
    if RECORDING.get() is None:
        for x in (*operands, *keywords.values()):
            if isinstance(x, Indexable) and (graph := getattr(x, "_graph", None)):
                return graph._apply(name, operands, keywords)
    tape = current_tape()
    tape.site = user_site()
    function = FUNCTIONS.get(name)
    if function is None and name not in _REDUCTIONS:
        if name == "divmod":
            return call("floor_divide", *operands), call("remainder", *operands)
        raise refusal(f"calls {name}; {_what_can_be_called()}")
    if name == "detach" and isinstance(operands[0], Indexable):
        view = operands[0].view()
        return TensorSlice(view.source, view.sizes, view.element, view.indices, detached=True)
    if keywords and keywords.pop("inplace", False) and isinstance(operands[0], Computed):
        return getattr(operands[0], f"{name}_")(*operands[1:], **keywords)
    terms = [as_term(tape, x) for x in operands]
    if keywords:
        keywords = {key: as_term(tape, x) for key, x in keywords.items()}
    if function is None:
        result = _sum(tape, name, terms, keywords)
    elif TracedRow in map(type, terms):
        return TracedRow([call(name, *column, **keywords) for column in _columns(terms)])
    else:
        try:
            result = function(*terms, **keywords)
        except TypeError as error:
            if isinstance(error, TraceError):
                raise
            takes = ", ".join(inspect.signature(function).parameters)
            raise refusal(f"calls {name} with arguments that it cannot use; here it takes ({takes})") from error
        for x in operands:
            if type(x) not in (Traced, int, float) and getattr(x, "shape", None) == (1,):  # a row of one
                return TracedRow([Traced(tape, result if _records_gradients(tape) else detach(result))])
    return Traced(tape, result if _records_gradients(tape) else detach(result))
