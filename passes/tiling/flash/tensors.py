"""Builders of `tile.kernel` ops, which declare a graph's tensors, symbolic dimensions and workspace buffers."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import lru_cache, partial, reduce

from iree.compiler import ir

from attncc.dialects import graph, tile
from attncc.dialects.core.types import itemsize, parse_type
from attncc.dialects.core.values import Val, apply, ceil_div, constant, minimum
from attncc.dialects.graph.nodes import NEW_AXIS, RearrangeOp
from attncc.passes.target import Target, Tiling
from attncc.runtime.arrays import BASE_ALIGNMENT

from .output_buffers import output_buffer_of

BUFFER_ALIGNMENT = 16  # bytes: of the workspace, and of each buffer in it
Sizes = Callable[["KernelBuilder"], Sequence[Val]]


@dataclass(frozen=True, eq=False)
class Buffer:
    """A dense tensor in the workspace. `shape` emits its sizes in any kernel's prologue.

    If it is `padded`, its rows are aligned whatever their length, so that wide copies can fetch them.
    """

    element: str
    shape: Sizes
    padded: bool = False
    fragment_order: bool = False

    def spans(self, kernel: KernelBuilder) -> list[Val]:
        """Its size in bytes, and then its strides in bytes."""
        spans = [constant(itemsize(self.element), "i64")]
        for size in reversed(self.shape(kernel)):
            span = spans[-1] * size.to("i64")
            spans.append(_align(span) if self.padded and len(spans) == 1 else span)
        return spans[::-1]


class Kernels:
    """The kernels of one graph, in the order of their launches, and the workspace that they share."""

    def __init__(self, before: ir.Operation, target: Target) -> None:
        self.before, self.target = before, target
        self.buffers: list[Buffer] = []
        self.virtual: dict[Val, Buffer] = {}  # for intermediate results
        self.diagonal_tables: dict[Val, Buffer] = {}  # for those values of hooks that are tabulated
        self.count = self.fault_count = 0
        self._status: Buffer | None = None
        self.condition: Callable[[KernelBuilder], Val] | None = None  # see `only_if`

    def status(self) -> Buffer:
        """The word in which a CPU kernel reports a fault. The host finds it at the start of the workspace."""
        if self._status is None:
            assert not self.buffers
            self._status = self.allocate("i64", lambda kernel: [constant(1)])
        return self._status

    @contextmanager
    def only_if(self, condition: Callable[[KernelBuilder], Val]) -> Iterator[None]:
        """The kernels that are built inside run no program unless `condition` holds on the device."""
        self.condition = condition
        yield
        self.condition = None

    def allocate(self, element: str, shape: Sizes, fragment_order: bool = False) -> Buffer:
        self.buffers.append(Buffer(element, shape, fragment_order=fragment_order))
        return self.buffers[-1]

    def allocate_like(self, element: str, shape: Sequence[graph.Dim]) -> Buffer:
        padded = len(shape) > 1 and shape[-1] != 1
        self.buffers.append(Buffer(element, _sizes_of(tuple(shape)), padded))
        return self.buffers[-1]

    @contextmanager
    def kernel(self, name: str, tiling: Tiling) -> Iterator[KernelBuilder]:
        """Inside, ops go to the prologue of a new kernel until its grid is entered."""
        with ir.InsertionPoint(self.before):
            op = tile.KernelOp.create(name=f"{name}{self.count}", tiling=asdict(tiling))
        self.count += 1
        kernel = KernelBuilder(self, op.add_block("body"), tiling)
        with kernel.prologue:
            yield kernel
            if self.buffers:
                tile.WorkspaceOp.create([kernel.offset_of(len(self.buffers))])


class KernelBuilder:
    """Declares each size, tensor and buffer in the kernel's prologue when it is first asked for."""

    def __init__(self, kernels: Kernels, body: ir.Block, tiling: Tiling) -> None:
        self.kernels, self.target, self.body, self.tiling = kernels, kernels.target, body, tiling
        with ir.InsertionPoint(body):
            self.prologue = ir.InsertionPoint(constant(0).owner)  # an op to insert before
        self.declared: dict[object, Val] = {}

    @contextmanager
    def grid(self, count: Val, per_cta: int | None = None, queue: Val | None = None) -> Iterator[Val]:
        """Inside, ops go to the program whose number this yields."""
        with ir.InsertionPoint(self.body):
            conditions = [self.kernels.condition(self)] if self.kernels.condition else []
            grid = tile.GridOp.create([count, *conditions, *([] if queue is None else [queue])], per_cta=per_cta)
        with ir.InsertionPoint(grid.add_block("body", [parse_type("i32")])):
            yield grid.program

    def once(self, key: object, declare: Callable[[], Val]) -> Val:
        if key not in self.declared:
            with self.prologue:
                self.declared[key] = declare()
        return self.declared[key]

    def size(self, size: graph.Dim) -> Val:
        if isinstance(size, int):
            return self.once(size, lambda: constant(size))
        return self.once(("dim", size), lambda: tile.ArgumentOp.build("dim", "i32", size))

    def by_value(self, source: graph.TensorOp) -> Val:
        return self.once(
            ("tensor", source.name), lambda: tile.ArgumentOp.build("value", source.result.element, source.name)
        )

    def input(self, tensor: Val) -> Val:
        """The memory of an input of the graph, or of an earlier node's result."""
        if source := graph.TensorOp.match(tensor.owner):
            return self.memory(source)
        if view := RearrangeOp.match(tensor.owner):
            return self.rearranged(self.input(view.x), view.source_axes, view.shape)
        return self._stored(tensor, written=False)

    def output(self, result: Val) -> Val:
        return self._stored(result, written=True)

    def _stored(self, result: Val, *, written: bool) -> Val:
        if (buffer := output_buffer_of(result)) is None:
            kernels = self.kernels
            if result not in kernels.virtual:
                kernels.virtual[result] = kernels.allocate_like(_stored_element(result), graph.shape_of(result))
            return self.buffer(kernels.virtual[result], written=written)
        memory = self.memory(buffer.output)
        for view in reversed(buffer.views):
            shape, axes = graph.shape_of(view.x), view.source_axes
            back = [axes.index(axis) if axis in axes else NEW_AXIS for axis in range(len(shape))]
            memory = self.rearranged(memory, back, shape)
        return memory

    def rearranged(self, memory: Val, axes: Sequence[int], shape: Sequence[graph.Dim]) -> Val:
        """The same bytes, with axis n along the old axes[n]. Along a NEW_AXIS they repeat."""

        def declare() -> Val:
            old = tile.TensorOp.defining(memory)
            return tile.TensorOp.build(
                memory.element,
                old.offset,
                [self.size(size) for size in shape],
                [constant(0, "i64") if axis == NEW_AXIS else old.strides[axis] for axis in axes],
                name=old.name,
                alignment=old.alignment if axes and axes[-1] == len(memory.shape) - 1 >= 0 else None,
                written=old.written or None,
            )

        return self.once((memory, tuple(axes), tuple(shape)), declare)

    def memory(self, bound: graph.BoundOp) -> Val:
        with bound.operation.location:
            return self.once(("tensor", bound.name), lambda: self._declare(bound))

    def _declare(self, bound: graph.BoundOp) -> Val:
        shape, element = graph.shape_of(bound.tensor), _stored_element(bound.tensor)

        def has_elements() -> Val | int:
            """A mod's read may be hoisted out of a loop over no keys. An empty tensor's strides must then be 0."""
            if not any(map(graph.ReadOp.match, bound.tensor.users)):
                return 1
            return reduce(minimum, map(self.size, shape), constant(1)).to("i64")

        def stride(axis: int) -> Val:
            fixed = bound.strides[axis] if bound.strides else None
            if bound.aligned and axis == len(shape) - 1:
                return constant(itemsize(element), "i64")
            if shape[axis] == 1:
                return constant(0, "i64")
            if isinstance(fixed, int):
                return constant(fixed * itemsize(element), "i64") * has_elements()
            return tile.ArgumentOp.build("stride", "i64", bound.name, axis)

        starts_buffer = bound.aligned and self.target.alignment % BASE_ALIGNMENT == 0
        return tile.TensorOp.build(
            element,
            constant(0, "i64") if starts_buffer else tile.ArgumentOp.build("offset", "i64", bound.name),
            [self.size(size) for size in shape],
            [stride(axis) for axis in range(len(shape))],
            name=bound.name,
            alignment=self.target.alignment if bound.aligned else None,
            written=isinstance(bound, graph.OutputOp) or None,
        )

    def buffer(self, buffer: Buffer, *, written: bool = False, columns: int | None = None) -> Val:
        """With `columns`, its last axis is folded into rows of that many."""

        def declare() -> Val:
            sizes = buffer.shape(self)
            spans = buffer.spans(self)[1:]
            if columns:
                sizes = [*sizes[:-1], sizes[-1] // columns, constant(columns)]
                spans = [*spans[:-1], spans[-1] * columns, spans[-1]]
            row_bytes = (sizes[-1].constant or 1) * itemsize(buffer.element) if sizes else 1
            aligned = (BUFFER_ALIGNMENT if buffer.padded else row_bytes) % self.target.alignment == 0
            return tile.TensorOp.build(
                buffer.element,
                self.offset_of(self.kernels.buffers.index(buffer)),
                sizes,
                spans,
                alignment=self.target.alignment if aligned else None,
                written=written or None,
                fragment_order=buffer.fragment_order or None,
            )

        return self.once((buffer, columns), declare)

    def offset_of(self, number: int) -> Val:
        """The bytes of the workspace that the buffers before this one take."""
        offset = constant(0, "i64")
        # Equal buffers are counted, or each kernel of a deep graph would hold a sum as long as the graph.
        for kind, count in Counter((x.element, x.shape, x.padded) for x in self.kernels.buffers[:number]).items():
            offset += self.once(kind, partial(self._bytes_of, Buffer(*kind))) * count
        return offset

    def _bytes_of(self, buffer: Buffer) -> Val:
        return _align(buffer.spans(self)[0])


@lru_cache(maxsize=1024)
def _sizes_of(shape: tuple[graph.Dim, ...]) -> Sizes:
    """Equal shapes get the same function, by which `offset_of` recognises equal buffers."""
    return lambda kernel: [kernel.size(size) for size in shape]


def _align(size: Val) -> Val:
    return ceil_div(size, BUFFER_ALIGNMENT) * BUFFER_ALIGNMENT


def _stored_element(tensor: Val) -> str:
    return "i8" if tensor.element in ("i1", "si8") else tensor.element


def as_floats(loaded: Val, source: Val) -> Val:
    """A tile of the graph's tensor `source`, as floats: the bytes of an int8 cache are signed."""
    return apply("arith.sitofp", loaded, element="f32") if source.element == "si8" else loaded


def split_number(number: Val, *counts: Val | int) -> list[Val]:
    """The digits of `number` in a mixed radix, lowest first. The last is whatever is left."""
    digits = []
    for count in counts:
        digits.append(number % count)
        number = number // count
    return [*digits, number]
