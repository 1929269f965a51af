"""Tensors as stacks of matrices that broadcast, which is how every unfused kernel visits them."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce

from attncc.dialects import graph, tile
from attncc.dialects.core.values import Val, constant
from attncc.dialects.graph.nodes import NEW_AXIS
from attncc.passes.tiling.flash.epilogue import saturated
from attncc.passes.tiling.flash.tensors import KernelBuilder, split_number


def as_matrices(shape: Sequence[graph.Dim]) -> tuple[graph.Dim, ...]:
    return (*[1] * (2 - len(shape)), *shape)


class Stack:
    """The axes of a result before its last two."""

    def __init__(self, kernel: KernelBuilder, shape: Sequence[graph.Dim]) -> None:
        *self.sizes, self.rows, self.columns = map(kernel.size, as_matrices(shape))
        self.count = reduce(Val.__mul__, self.sizes, constant(1))

    def indices(self, number: Val) -> list[Val]:
        return split_number(number, *self.sizes[:0:-1])[::-1] if self.sizes else []


class Matrices:
    """`memory` holds a tensor of `shape`. Its axes line up with the last of a stack's."""

    def __init__(self, kernel: KernelBuilder, memory: Val, shape: Sequence[graph.Dim]) -> None:
        self.shape = as_matrices(shape)
        axes = [NEW_AXIS] * (len(self.shape) - len(shape)) + list(range(len(shape)))
        self.memory = memory if len(shape) >= 2 else kernel.rearranged(memory, axes, self.shape)
        self.axes = (len(self.shape) - 2, len(self.shape) - 1)

    def _origin(self, at: Sequence[Val]) -> list[Val]:
        return [constant(0) if size == 1 else at[axis] for axis, size in enumerate(self.shape, -len(self.shape))]

    def load(self, at: Sequence[Val], shape: Sequence[int]) -> Val:
        """The box whose first element is `at`, with zeros past the end."""
        return tile.LoadOp.build(self.memory, self._origin(at), self.axes, shape)

    def load_to_broadcast(self, at: Sequence[Val], shape: Sequence[int]) -> Val:
        """Likewise, but a side of one element stays so, and a single element is a scalar."""
        spans = [size != 1 for size in self.shape[-2:]]
        if not any(spans):
            return tile.GatherOp.build(self.memory, self._origin(at))
        axes = [axis if spanned else tile.NO_AXIS for axis, spanned in zip(self.axes, spans, strict=True)]
        sides = [side if spanned else 1 for side, spanned in zip(shape, spans, strict=True)]
        return tile.LoadOp.build(self.memory, self._origin(at), axes, sides)

    def store(self, at: Sequence[Val], values: Val) -> None:
        element = self.memory.element
        values = values if values.element == element else saturated(values, element)
        axes = (self.axes[0], self.axes[1] if values.shape[1] > 1 else tile.NO_AXIS)
        tile.StoreOp.create([values.to(element), self.memory, *self._origin(at)], axes=axes)


def read(kernel: KernelBuilder, x: Val) -> Matrices:
    return Matrices(kernel, kernel.input(x), graph.shape_of(x))


def written(kernel: KernelBuilder, result: Val) -> Matrices:
    return Matrices(kernel, kernel.output(result), graph.shape_of(result))
