"""The graph dialect's tensors: the inputs and outputs that a caller binds, and the nodes that lie between them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ClassVar, TypeAlias

from iree.compiler import ir

from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, operands, terminator
from attncc.dialects.core.op import Attr, Op, Operand
from attncc.dialects.core.types import FLOAT_BITS, itemsize, tensor_type
from attncc.dialects.core.values import Val

MAX_RANK = 8
MAX_SPAN = 2**62  # bytes from a tensor's first element to its last, so that every offset fits an i64
ELEMENTS = (*FLOAT_BITS, "i64", "i32", "i8", "i1")  # what nodes and mods compute with
STORED_ELEMENTS = (*ELEMENTS, "si8")  # the last is only for k and v

Dim: TypeAlias = int | str  # a string is symbolic: known when the kernel runs, and equal wherever it appears
Shapes: TypeAlias = dict[Val, tuple[Dim, ...]]

_shapes: ContextVar[Shapes | None] = ContextVar("shapes", default=None)


def graph_tensor_type(shape: Sequence[Dim], element: str) -> ir.Type:
    return tensor_type([-1 if isinstance(size, str) else size for size in shape], element)


def is_graph_tensor(x: Val) -> bool:
    return bool(TensorOp.match(x.owner) or NodeOp.match(x.owner))


def shape_of(tensor: Val) -> tuple[Dim, ...]:
    """The shape of a graph-level tensor, with the names of its symbolic dimensions."""
    if declared := TensorOp.match(tensor.owner):
        return declared.shape
    if (known := _shapes.get()) is None:
        known = {}
    if tensor not in known:
        node = NodeOp.defining(tensor)
        known[tensor] = node.shape_of_output(node.outputs[node.results.index(tensor)])
    return known[tensor]


@contextmanager
def remembering_shapes(known: Shapes) -> Iterator[None]:
    """Inside, `shape_of` walks a chain of attention nodes once. `known` holds until a node is changed or erased."""
    token = _shapes.set(known)
    try:
        yield
    finally:
        _shapes.reset(token)


def overlaps_itself(shape: Sequence[Dim], strides: Sequence[Dim]) -> bool:
    """Whether a static stride is less than the span of the smaller-strided axes. The runtime checks the rest."""
    axes = [(abs(step), n) for n, step in zip(shape, strides, strict=True) if type(n) is int and type(step) is int]
    span = 1
    for step, size in sorted(axes):
        if size > 1 and step < span:
            return 0 not in shape
        span += step * (size - 1)
    return False


class NodeOp(Op):
    """An op that computes tensors. `outputs` names the results, in order."""

    RESULTS: ClassVar[int | None] = None
    outputs = Attr[tuple[str, ...]](tuple, items=(str,))

    def shape_of_output(self, output: str) -> tuple[Dim, ...]:
        raise NotImplementedError

    def require_earlier(self, name: str, x: Val) -> None:
        """MLIR does not check the order of ops in the region of an op that it does not know."""
        owner = x.owner
        earlier = owner is not None and is_graph_tensor(x) and owner.block == self.operation.block
        earlier = earlier and owner is not None and owner.is_before_in_block(self.operation)
        self.require(earlier, f"{name} must be one of the graph's inputs, or the result of an earlier node")

    def verify_region(self, name: str, block: ir.Block | None, takes: Sequence[str], gives: Sequence[str]) -> None:
        if block is None:
            return
        self.require([str(x.type) for x in arguments(block)] == list(takes), f"{name} must take ({', '.join(takes)})")
        ends = len(block.operations) > 0 and terminator(block).name == "attn.yield"
        ends = ends and [str(x.type) for x in operands(terminator(block))] == list(gives)
        self.require(ends, f"{name} must end in attn.yield of ({', '.join(gives)})")


class BoundOp(Op):
    """A tensor that the caller binds, by name or uid.

    `strides` count elements; a symbolic one is a run-time value, and so are all of them when it is absent.
    `aligned` is a promise of the variant being compiled (see `attncc.core.variant.Variant`).
    """

    name = Attr[str](str)
    uid = Attr[int | None](int, None)
    strides = Attr[tuple[Dim, ...] | None](tuple, None, items=(int, str))
    aligned = Attr[bool](bool, False)

    @property
    def tensor(self) -> Val:
        raise NotImplementedError

    def verify(self) -> None:
        self.require(self.name != "", "needs a name that is not empty")
        self.require(self.tensor.is_tile, f"{self.name} must be a ranked tensor")
        element, rank = self.tensor.element, len(self.tensor.shape)
        allowed = ", ".join(STORED_ELEMENTS)
        self.require(element in STORED_ELEMENTS, f"{self.name} has type {element}; it must be one of {allowed}")
        self.require(rank <= MAX_RANK, f"{self.name} has {rank} axes; it may have up to {MAX_RANK}")
        fits = self.strides is None or len(self.strides) == rank
        self.require(fits, f"{self.name} has strides {self.strides}; it needs one for each of its {rank} axes")
        steps = zip(self.tensor.shape, self.strides or (), strict=False)
        span = sum(abs(step) * max(size - 1, 1) for size, step in steps if isinstance(step, int)) * itemsize(element)
        self.require(span < MAX_SPAN, f"{self.name} has strides {self.strides}; it must span less than 2^62 bytes")


class TensorOp(BoundOp):
    """An input. With `by_value` it has one element, which is passed as a launch argument, not in memory.

    `view_of` is a promise of the variant being compiled: the inputs whose first columns this one is.
    """

    NAME = "attn.tensor"
    shape = Attr[tuple[Dim, ...]](tuple, items=(int, str))
    by_value = Attr[bool](bool, False)
    view_of = Attr[tuple[str, ...]](tuple, (), items=(str,))

    @property
    def tensor(self) -> Val:
        return self.result

    def verify(self) -> None:
        super().verify()
        for size in self.shape:
            fits = isinstance(size, str) or 0 <= size <= MAX_DIM
            self.require(fits, f"{self.name} has shape {self.shape}; each size must be from 0 to {MAX_DIM}")
        expected = graph_tensor_type(self.shape, self.result.element)
        self.require(self.result.type == expected, f"{self.name} has shape {self.shape}, so its type is {expected}")
        single = all(size == 1 for size in self.shape)
        self.require(single or not self.by_value, f"{self.name} is passed by value, so it must have one element")
        self.require(self.result.element in ELEMENTS or not self.by_value, f"{self.name} is i8, so it is not by value")


class OutputOp(BoundOp):
    """Names a node's result and says where it is stored. Only such results are computed."""

    NAME, RESULTS = "attn.output", 0
    source = Operand()

    @property
    def tensor(self) -> Val:
        return self.source

    def verify(self) -> None:
        super().verify()
        self.require(NodeOp.match(self.source.owner) is not None, f"{self.name} must be the result of a node")
        shape = shape_of(self.source)
        apart = self.strides is None or not overlaps_itself(shape, self.strides)
        self.require(apart, f"{self.name} has shape {shape} and strides {self.strides}; its elements must not overlap")
