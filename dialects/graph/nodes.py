"""The graph dialect's nodes besides attention: matmul, softmax, transpose and pointwise code.

The type of a float result is the least precision that it is kept in: a pass that fuses it away keeps more.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Self

from attncc.dialects.core.control import operands
from attncc.dialects.core.op import Attr, Operand, Operands, Region
from attncc.dialects.core.types import FLOAT_BITS, dtype_name
from attncc.dialects.core.values import Val

from .mods import ReadOp, verify_mod
from .tensors import ELEMENTS, MAX_RANK, Dim, NodeOp, TensorOp, graph_tensor_type, shape_of

NEW_AXIS = -1


def wide_element(element: str) -> str:
    """The type that scalar code computes in, for a tensor of that element."""
    return "f64" if element in FLOAT_BITS else "i1" if element == "i1" else "i64"


def common_float(elements: Iterable[str]) -> str:
    """The common type of these floats. It holds each of them exactly, and has at least 16 bits."""
    given = set(elements)
    wide = {element for element in given if FLOAT_BITS[element] > 8} or {"bf16"}
    return "f64" if "f64" in wide else wide.pop() if len(wide) == 1 else "f32"


class ArrayOp(NodeOp):
    """A node with one result. It stores its `shape`, which saves walking back to the graph's inputs."""

    RESULTS = 1
    outputs = Attr[tuple[str, ...]](tuple, ("result",), items=(str,))
    shape = Attr[tuple[Dim, ...]](tuple, items=(int, str))

    @classmethod
    def build(cls, inputs: Sequence[Val], element: str, **attributes: Any) -> Self:
        draft = cls.create(inputs, **attributes)
        draft.verify_inputs()
        shape = attributes.pop("shape", None) or draft.infer_shape()
        draft.operation.erase()
        return cls.create(inputs, [graph_tensor_type(shape, element)], shape=shape, **attributes)

    @property
    def kind(self) -> str:
        return self.NAME.removeprefix("attn.")

    @property
    def accumulator(self) -> str:
        """The type that floats are computed in."""
        return "f64" if any(x.element == "f64" for x in (*operands(self.operation), self.result)) else "f32"

    def shape_of_output(self, output: str) -> tuple[Dim, ...]:
        return self.shape

    def infer_shape(self) -> tuple[Dim, ...]:
        raise NotImplementedError

    def verify_inputs(self) -> None:
        """Verifies everything that the result's shape is inferred from."""
        for x in operands(self.operation):
            self.require_earlier("each operand", x)
            self.require(x.element in ELEMENTS, "an operand has type i8, which only attention's k and v may have")
            source = TensorOp.match(x.owner)
            in_memory = source is None or not source.by_value or isinstance(self, PointwiseOp)
            self.require(in_memory, "an operand is passed by value; it must be in memory")

    def verify(self) -> None:
        self.require("outputs" not in self.operation.attributes, "has one result, and so no attribute outputs")
        self.verify_inputs()
        shape, element = self.infer_shape(), self.result.element
        self.require(self.shape == shape, f"shape is {self.shape}; its operands give {shape}")
        self.require(element in ELEMENTS, f"gives {element}; it must be one of {', '.join(ELEMENTS)}")
        expected = graph_tensor_type(shape, element)
        self.require(self.result.type == expected, f"gives {self.result.type}; it must be {expected}")

    def require_floats(self, name: str, x: Val, least_rank: int) -> None:
        self.require(x.is_float, f"{name} has type {dtype_name(x.element)}; it must be a float type")
        self.require_rank(name, x, least_rank)

    def require_rank(self, name: str, x: Val, least: int) -> None:
        axes = "one axis" if least == 1 else f"{least} axes"
        self.require(len(x.shape) >= least, f"{name} has shape {shape_of(x)}; it must have at least {axes}")

    def require_element(self, element: str) -> None:
        self.require(self.result.element == element, f"gives {self.result.element}; its operands give {element}")

    def broadcast(self, shapes: Sequence[tuple[Dim, ...]], skip: int = 0) -> tuple[Dim, ...]:
        """By NumPy's rules, without the last `skip` axes. A symbol never stands for a size that broadcasts."""
        sizes = []
        for axis in range(-max(map(len, shapes)), -skip):
            found = {shape[axis] for shape in shapes if len(shape) >= -axis} - {1}
            rule = "along each axis the sizes must be 1, or one number or symbol"
            self.require(len(found) <= 1, f"the shapes {' and '.join(map(str, shapes))} do not broadcast; {rule}")
            sizes.append(found.pop() if found else 1)
        return tuple(sizes)


class MatmulOp(ArrayOp):
    """`a @ b` over the last two axes. The others broadcast."""

    NAME = "attn.matmul"
    a, b = Operand(), Operand()

    def infer_shape(self) -> tuple[Dim, ...]:
        self.require_floats("a", self.a, 2)
        self.require_floats("b", self.b, 2)
        a, b = shape_of(self.a), shape_of(self.b)
        self.require(a[-1] == b[-2], f"a has shape {a} and b has shape {b}; b must have {a[-1]} rows")
        return *self.broadcast([a, b], skip=2), a[-2], b[-1]

    def verify(self) -> None:
        super().verify()
        self.require_element(common_float([self.a.element, self.b.element]))


class SoftmaxOp(ArrayOp):
    """Over the last axis. A row of minus infinity gives zeros."""

    NAME = "attn.softmax"
    x = Operand()

    def infer_shape(self) -> tuple[Dim, ...]:
        self.require_floats("x", self.x, 1)
        return shape_of(self.x)

    def verify(self) -> None:
        super().verify()
        self.require_element(common_float([self.x.element]))


class RearrangeOp(ArrayOp):
    """A view of `x`, with no copy. Axis n is x's axis `source_axes[n]`; a NEW_AXIS broadcasts."""

    x = Operand()

    @property
    def source_axes(self) -> tuple[int, ...]:
        raise NotImplementedError

    @property
    def repeats(self) -> bool:
        return any(axis == NEW_AXIS and size != 1 for axis, size in zip(self.source_axes, self.shape, strict=True))

    def verify(self) -> None:
        super().verify()
        self.require_element(self.x.element)


class TransposeOp(RearrangeOp):
    """Swaps the last two axes."""

    NAME = "attn.transpose"

    @property
    def source_axes(self) -> tuple[int, ...]:
        rank = len(self.x.shape)
        return *range(rank - 2), rank - 1, rank - 2

    def infer_shape(self) -> tuple[Dim, ...]:
        self.require_rank("x", self.x, 2)
        return tuple(shape_of(self.x)[axis] for axis in self.source_axes)


class ViewOp(RearrangeOp):
    """Permutes, broadcasts or drops axes of size 1. Only passes create it."""

    NAME = "attn.view"
    axes = Attr[tuple[int, ...]](tuple, items=(int,))

    @property
    def source_axes(self) -> tuple[int, ...]:
        return self.axes

    def infer_shape(self) -> tuple[Dim, ...]:
        source, kept = shape_of(self.x), [axis for axis in self.axes if axis != NEW_AXIS]
        needed = {axis for axis, size in enumerate(source) if size != 1}
        fits = len(set(kept)) == len(kept) and needed <= set(kept) <= set(range(len(source)))
        fits = fits and len(self.axes) == len(self.shape) <= MAX_RANK
        self.require(fits, f"axes is {self.axes}; for each of its axes it must name another of {source}, or be -1")
        return tuple(n if axis == NEW_AXIS else source[axis] for axis, n in zip(self.axes, self.shape, strict=True))


class PointwiseOp(ArrayOp):
    """Runs `body` on each element of its operands, which broadcast. Like a mod, that computes in f64, i64 and i1.

    An integer result wraps to its type, and one of fp8 saturates.
    """

    NAME = "attn.pointwise"
    inputs = Operands()
    body = Region()

    def infer_shape(self) -> tuple[Dim, ...]:
        self.require(bool(self.inputs), "needs at least one operand")
        return self.broadcast([shape_of(x) for x in self.inputs])

    def verify(self) -> None:
        super().verify()
        takes = [wide_element(x.element) for x in self.inputs]
        self.verify_region("body", self.body, takes, [wide_element(self.result.element)])
        self.require(not ReadOp.all_in(self.body), "body may not read a tensor; it must be an operand")
        verify_mod(self, "body", self.body)


def viewed_tensor(x: Val) -> Val:
    """The input or computed result that `x` is a view of."""
    while view := RearrangeOp.match(x.owner):
        x = view.x
    return x
