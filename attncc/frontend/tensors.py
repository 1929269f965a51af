"""The objects that `Graph` returns: its tensors, its nodes and their results."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import zip_longest
from numbers import Real
from typing import Any, Generic, NoReturn, TypeVar

import numpy as np

from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.labels import check_label
from attncc.core.options import NODE_OPTIONS, is_integer
from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Val
from attncc.dialects.graph import MAX_RANK, OUTPUTS, BoundOp, Dim, NodeOp, OutputOp, SdpaOp, TensorOp, shape_of
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.dialects.graph.nodes import ArrayOp, PointwiseOp

from .tape import RECORDING
from .traced import Indexable, TensorSlice, call, is_array

T = TypeVar("T")


class GraphValue(Indexable):
    """An input, an output or a result. Outside a mod, operators and NumPy's functions add nodes to its graph."""

    __slots__ = ()
    shape: tuple[Dim, ...]
    dtype: str
    _graph: Any
    _value: Val

    def view(self) -> TensorSlice:
        return TensorSlice(self, self.shape, dtypes.MLIR[self.dtype], [None] * len(self.shape))

    def __eq__(self, other: object) -> Any:
        return self._compare("equal", other)

    def __ne__(self, other: object) -> Any:
        return self._compare("not_equal", other)

    def _compare(self, name: str, other: object) -> Any:
        if RECORDING.get() is not None:
            return call(name, self, other)
        comparable = isinstance(other, Indexable | Real | np.generic) or is_array(other)
        return Comparison(name, self, other) if comparable else name == "not_equal"

    __hash__ = Indexable.__hash__


class Comparison(GraphValue):
    """`a == b` or `a != b`. It is a node only once it is used as a tensor, and its truth is that of `a is b`.

    So looking for a tensor in a list leaves the graph alone.
    """

    __slots__ = ("_graph", "_name", "_operands")
    dtype = "bool"

    def __init__(self, name: str, a: GraphValue, b: object) -> None:
        self._graph, self._name, self._operands = a._graph, name, (a, b)

    @property
    def shape(self) -> tuple[Dim, ...]:  # type: ignore[override]
        a, b = (getattr(x, "shape", ())[::-1] for x in self._operands)
        return tuple(n if m == 1 else m for m, n in zip_longest(a, b, fillvalue=1))[::-1]

    @property
    def _value(self) -> Val:  # type: ignore[override]
        result: Result = self._graph._apply(self._name, self._operands, {})
        return result._value

    def __bool__(self) -> bool:
        if RECORDING.get() is not None:
            return super().__bool__()
        return (self._operands[0] is self._operands[1]) == (self._name == "equal")


class Tensor(GraphValue):
    """An input or an output of a graph. `strides` count elements; None means that all are run-time values."""

    __slots__ = ("_graph", "_op", "_value", "by_value", "dtype", "is_output", "name", "shape", "strides", "uid")

    def __init__(self, op: BoundOp, graph: object) -> None:
        self._op, self._value, self._graph = op, op.tensor, graph
        self.name, self.uid, self.shape, self.strides = op.name, op.uid, shape_of(op.tensor), op.strides
        self.dtype = dtypes.FROM_MLIR[op.tensor.element]
        self.is_output = isinstance(op, OutputOp)
        self.by_value = isinstance(op, TensorOp) and op.by_value

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.shape}, uid={self.uid}, strides={self.strides}, dtype={self.dtype!r})"


@dataclass(frozen=True, eq=False)
class Result(GraphValue):
    """One result of a node. It is computed only if an output needs it."""

    name: str
    shape: tuple[Dim, ...]
    dtype: str
    _value: Val = field(repr=False)
    _graph: Any = field(repr=False)

    @staticmethod
    def of(value: Val, graph: object) -> Result:
        node = NodeOp.defining(value)
        name = node.kind if isinstance(node, ArrayOp) else node.outputs[node.results.index(value)]
        return Result(name, shape_of(value), dtypes.FROM_MLIR[value.element], value, graph)

    def __bool__(self) -> bool:
        if RECORDING.get() is None and self.dtype == "bool":
            raise ArgumentTypeError(
                f"a tensor of bools, of shape {self.shape}, was used in if, and, or or not; write np.where and & | ~"
            )
        return super().__bool__()


class NoSuchResultError(ArgumentError, AttributeError):
    """Also an AttributeError, so that `hasattr` works."""


@dataclass(frozen=True)
class SdpaResults:
    o: Result
    lse: Result
    max: Result
    sum_exp: Result
    rng_dump: Result
    amax_s: Result
    amax_o: Result

    def __getattr__(self, name: str) -> NoReturn:
        raise NoSuchResultError(f"there is no result {name}; sdpa gives {', '.join(OUTPUTS)}")


@dataclass(frozen=True, eq=False)
class Gradients(Generic[T]):
    """`dbias` and `dsinks` are None without their option. `captures` follows the order of score_mod's first reads."""

    dq: T
    dk: T
    dv: T
    dbias: T | None
    dsinks: T | None
    captures: list[T]

    @staticmethod
    def from_names(named: Mapping[str, T]) -> Gradients[T]:
        captures = [named[name] for n in range(len(named)) if (name := f"dcapture{n}") in named]
        return Gradients(named["dq"], named["dk"], named["dv"], named.get("dbias"), named.get("dsinks"), captures)

    def __getattr__(self, name: str) -> NoReturn:
        raise NoSuchResultError(f"there is no result {name}; the backward gives dq, dk, dv, dbias, dsinks, captures")


@dataclass(frozen=True)
class Node:
    """`options` has every keyword. A tensor appears as the graph's `Tensor`, and a mod as the text of its region.

    Only a backward node has `d_o`, `o` and `lse`, and the option `d_lse`.
    """

    name: str
    q: Tensor | Result
    k: Tensor | Result
    v: Tensor | Result
    options: dict[str, Any]
    d_o: Tensor | Result | None = None
    o: Tensor | Result | None = None
    lse: Tensor | Result | None = None

    @property
    def kind(self) -> str:
        return "sdpa" if self.d_o is None else "sdpa_backward"


@dataclass(frozen=True)
class Operation:
    """A node that is not attention. A pointwise one has the text of its region in `options["body"]`."""

    kind: str
    inputs: tuple[Tensor | Result, ...]
    result: Result
    options: dict[str, Any]
    name: str = ""


def _text(block: object) -> str:
    return re.sub(r"^\^bb\d+", "", str(block).strip())


def node_of(op: NodeOp, tensors: Mapping[str, Tensor], graph: object) -> Node | Operation:
    def tensor(x: Val) -> Tensor | Result:
        return tensors[source.name] if (source := TensorOp.match(x.owner)) else Result.of(x, graph)

    if isinstance(op, ArrayOp):
        body = {"body": _text(op.body)} if isinstance(op, PointwiseOp) else {}
        return Operation(op.kind, tuple(map(tensor, operands(op.operation))), Result.of(op.result, graph), body)
    assert isinstance(op, SdpaOp)
    options: dict[str, Any] = {name: getattr(op, name, None) for name in NODE_OPTIONS}
    options |= {name: options[name] % 2**64 for name in ("seed", "offset") if options[name] is not None}
    options |= {name: tensor(x) for name, x in op.options.items()}
    window = tuple(None if bound == -1 else bound for bound in (options.pop("left"), options.pop("right")))
    options["window"] = None if window == (None, None) else window
    options["padding_mask"] = op.has_lengths
    options["out_dtype"] = dtypes.FROM_MLIR[dict(zip(op.outputs, op.results, strict=True)).get("o", op.q).element]
    for name, block in (("score_mod", op.score_mod), ("mask_mod", op.mask_mod)):
        options[name] = None if block is None else _text(block)
    saved = []
    if isinstance(op, SdpaBackwardOp):
        saved = [tensor(op.tensors[name]) for name in ("d_o", "o", "lse")]
        options |= {"d_lse": tensor(op.tensors["d_lse"]) if "d_lse" in op.inputs else None, "out_dtype": saved[1].dtype}
    return Node(op.name, tensor(op.q), tensor(op.k), tensor(op.v), options, *saved)


def check_dims(argument: str, dims: Any) -> tuple[Dim, ...]:
    """Checks the types in a shape or strides. The verifier checks their ranges."""
    if not isinstance(dims, tuple | list) or not all(is_integer(x) or isinstance(x, str) for x in dims):
        raise ArgumentTypeError(f"{argument} was {dims!r:.80}; it must be a tuple of integers and names of symbols")
    if len(dims) > MAX_RANK:
        raise ArgumentError(f"{argument} has {len(dims)} axes; it may have up to {MAX_RANK}")
    return tuple(
        check_label(f"a symbol in {argument}", x) if isinstance(x, str) else check_i64(f"a number in {argument}", x)
        for x in dims
    )


def check_i64(argument: str, x: Any) -> int:
    if not is_integer(x):
        raise ArgumentTypeError(f"{argument} was {x!r:.60}; it must be an integer")
    if not -(2**63) <= x < 2**63:
        raise ArgumentError(f"{argument} has {int(x).bit_length()} bits; it must fit a signed 64-bit integer")
    return int(x)
