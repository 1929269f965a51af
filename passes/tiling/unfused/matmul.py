"""A batched matmul. One program sums one tile of the result, in the tile sizes that attention has for P V."""

from __future__ import annotations

from attncc.core.variant import MAX_DIM
from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, ceil_div
from attncc.dialects.graph.nodes import MatmulOp, TransposeOp
from attncc.passes.support.hooks import graph_of
from attncc.passes.tiling.flash.node import filled, round_up
from attncc.passes.tiling.flash.tensors import Kernels, split_number

from .matrices import Stack, read, written

COLUMNS = 128  # of a program's tile, at most


def build_matmul(kernels: Kernels, node: MatmulOp) -> None:
    target, real = kernels.target, node.accumulator
    most_rows, most_columns = (graph_of(node.operation).range_of(size)[1] for size in node.shape[-2:])
    operand = target.operand_type(node.result.element, None)
    tiling = target.tiling_for(most_rows, MAX_DIM, COLUMNS, itemsize(operand))
    assert tiling is not None, "every target has a rule for this head size"
    rows, depth = tiling.block_m, round_up(tiling.block_n, target.head_multiple)
    columns = round_up(min(max(most_columns, 2), COLUMNS, tiling.block_dv), target.head_multiple)
    transpose = TransposeOp.match(node.b.owner)  # its source is the one that wide copies can fetch
    with kernels.kernel("matmul", tiling) as kernel:
        stack, a = Stack(kernel, node.shape), read(kernel, node.a)
        b, result = read(kernel, transpose.x if transpose else node.b), written(kernel, node.result)
        blocks, parts = ceil_div(stack.rows, rows), ceil_div(stack.columns, columns)
        with kernel.grid(stack.count * blocks * parts) as number:
            part, block, matrix = split_number(number, parts, blocks)
            batch, row, column = stack.indices(matrix), block * rows, part * columns

            def step(first: Val, state: list[Val]) -> list[Val]:
                lhs = a.load([*batch, row, first], (rows, depth)).to(operand)
                corner, sides = (
                    ([column, first], (columns, depth)) if transpose else ([first, column], (depth, columns))
                )
                rhs = b.load([*batch, *corner], sides).to(operand)
                transposed = transpose is not None or None
                return tile.MatmulOp.create([lhs, rhs, *state], [state[0].type], transposed=transposed).results

            (total,) = loop(0, kernel.size(a.shape[-1]), depth, [filled(0.0, real, rows, columns)], step)
            result.store([*batch, row, column], total)
