"""Kernels that compute each element by itself: a pointwise node, and the copy that gives an output its own memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from attncc.dialects import graph
from attncc.dialects.core.control import repeat, yielded
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, ceil_div
from attncc.dialects.graph.nodes import PointwiseOp
from attncc.passes.analysis.intervals import Interval, Ranges, range_of_type
from attncc.passes.graph.narrow_types import Narrower
from attncc.passes.tiling.flash.tensors import KernelBuilder, Kernels, split_number

from .matrices import Matrices, Stack, read, written


def build_pointwise(kernels: Kernels, node: PointwiseOp) -> None:
    real, integers = node.accumulator, [x.element for x in node.inputs if not x.is_float]
    ranges = Ranges(node.body, [Interval(0, 255) if x == "i8" else range_of_type(x) for x in integers])

    def narrow(x: Val, element: str) -> Val:
        if element == "i1":
            return x.ne(0)
        return x.to(real if x.is_float else "i64" if element == "i64" else "i32")

    def compute(*loaded: Val) -> Val:
        narrower = Narrower(ranges, real)
        narrower.inline(node.body, [narrow(x, source.element) for x, source in zip(loaded, node.inputs, strict=True)])
        return narrower[yielded(node.body)[0]]

    with kernels.kernel("pointwise", kernels.target.plain_tiling) as kernel:
        _sweep(kernel, node.inputs, written(kernel, node.result), compute)


def build_copy(kernels: Kernels, output: graph.OutputOp) -> None:
    with kernels.kernel("copy", kernels.target.plain_tiling) as kernel:
        result = Matrices(kernel, kernel.memory(output), graph.shape_of(output.source))
        _sweep(kernel, [output.source], result, lambda x: x)


def _sweep(kernel: KernelBuilder, inputs: Sequence[Val], result: Matrices, compute: Callable[..., Val]) -> None:
    """One program takes a block of rows from end to end."""
    rows, columns = sides = kernel.tiling.block_m, 1 if result.shape[-1] == 1 else kernel.tiling.block_n
    stack = Stack(kernel, result.shape)
    blocks = ceil_div(stack.rows, rows)

    def load(x: Val, at: list[Val]) -> Val:
        source = graph.TensorOp.match(x.owner)
        return kernel.by_value(source) if source and source.by_value else read(kernel, x).load_to_broadcast(at, sides)

    # Loads may be hoisted out of the loop, so no program may run when there is nothing to read.
    with kernel.grid(stack.count * blocks * (stack.columns > 0).to("i32")) as number:
        block, matrix = split_number(number, blocks)

        def step(first: Val) -> None:
            at = [*stack.indices(matrix), block * rows, first]
            values = compute(*(load(x, at) for x in inputs))
            result.store(at, broadcast(values, TypeInfo("tensor", values.element, sides)))

        repeat(0, stack.columns, columns, step)
