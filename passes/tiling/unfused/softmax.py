"""A softmax over rows in memory: one sweep finds each row's maximum and sum, and a second writes the weights."""

from __future__ import annotations

import math
from collections.abc import Callable

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat
from attncc.dialects.core.values import Val, ceil_div, constant, where
from attncc.dialects.graph.nodes import SoftmaxOp
from attncc.passes.target import Tiling
from attncc.passes.tiling.flash.node import filled
from attncc.passes.tiling.flash.softmax import OnlineSoftmax, exp, finite_or_zero
from attncc.passes.tiling.flash.tensors import Kernels, split_number

from .matrices import Stack, read, written


class Rows:
    """The constructor runs the first sweep, over `length` columns. `load` gives the tile of scores from a column on."""

    def __init__(self, load: Callable[[Val], Val], length: Val, real: str, tiling: Tiling) -> None:
        self.load, self.length, self.real, self.columns = load, length, real, tiling.block_n
        softmax = OnlineSoftmax(constant(1.0, real), fused=False)

        def step(first: Val, state: list[Val]) -> list[Val]:
            return list(softmax.step(self._scores(first), *state)[2:])

        state = [filled(number, real, tiling.block_m, 1) for number in (-math.inf, 0.0)]
        self.m, self.row_sum = loop(0, length, tiling.block_n, state, step)

    def _scores(self, first: Val) -> Val:
        inside = first + tile.IotaOp.build(1, self.columns) < self.length
        return where(inside, self.load(first).to(self.real), -math.inf)

    def weights(self, first: Val) -> Val:
        """Not yet divided by their sum."""
        return exp(self._scores(first) - finite_or_zero(self.m))


def build_softmax(kernels: Kernels, node: SoftmaxOp) -> None:
    tiling = kernels.target.plain_tiling
    with kernels.kernel("softmax", tiling) as kernel:
        stack, x, result = Stack(kernel, node.shape), read(kernel, node.x), written(kernel, node.result)
        blocks = ceil_div(stack.rows, tiling.block_m)
        with kernel.grid(stack.count * blocks) as number:
            block, matrix = split_number(number, blocks)
            at, sides = [*stack.indices(matrix), block * tiling.block_m], (tiling.block_m, tiling.block_n)
            rows = Rows(lambda first: x.load([*at, first], sides), stack.columns, node.accumulator, tiling)
            inverse = where(rows.row_sum.eq(0.0), 0.0, 1.0 / rows.row_sum)
            repeat(0, stack.columns, sides[1], lambda first: result.store([*at, first], rows.weights(first) * inverse))
