"""Classes a tile that bounds leave in doubt as empty, partial or full, by evaluating the mask."""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, constant, fma, minimum, where

from .inlining import Hooks, Positions
from .node import Program, filled

KEEPS, HIDES = 1, 2  # the bits of a class: a partial tile has both


def class_of(program: Program, number: Val, strip: Val, strips: Val) -> Val:
    """`strips` programs may share the tile's rows. Its class is then the union of theirs."""
    first = number * program.node.tiling.block_n
    last = minimum(first + program.node.tiling.block_n, program.columns.length) - 1

    def of_head(hooks: Hooks) -> list[Val]:
        found = _probe(program, hooks, first, last)
        return branch(
            found.eq(KEEPS | HIDES), lambda: [found], lambda: [_evaluate(program, hooks, strip, strips, first, last)]
        )

    return program.over_heads("mask", of_head, Val.__or__)[0]


def _probe(program: Program, hooks: Hooks, first_column: Val, last_column: Val) -> Val:
    """The class of a lattice of points that includes the corners. It shows most partial tiles to be so."""
    block, count, mask = program.block, program.node.kernel.tiling.block_m, program.flash.mask
    assert mask is not None
    down, points = 1 << (count.bit_length() - 1) // 2, tile.IotaOp.build(0, count)
    rows = block.first + (block.last - block.first) * (points % down) // (down - 1)
    columns = first_column + (last_column - first_column) * (points // down) // (count // down - 1)
    (keep,) = hooks.of_head(mask, *program.queries_first(rows, columns))
    return tile.ReduceAllOp.build("or", broadcast(where(keep, KEEPS, HIDES), TypeInfo("tensor", "i32", (count, 1))))


def _evaluate(program: Program, hooks: Hooks, strip: Val, strips: Val, first_column: Val, last_column: Val) -> Val:
    """The class of a strip's share, from every element of the mask. Counts are f32, and exact within a row."""
    sizes, block, mask, one = program.node.kernel.tiling, program.block, program.flash.mask, constant(1.0, "f32")
    assert mask is not None

    def down(first_row: Val, classes: list[Val]) -> list[Val]:
        rows = Positions.starting_at(first_row, 0, sizes.block_m)

        def across(first: Val, sums: list[Val]) -> list[Val]:
            columns = Positions.starting_at(first, 1, sizes.block_n)
            inside = where((columns.all >= first_column) & (columns.all <= last_column), one, 0.0)
            keep = hooks.on_tile(mask, *program.queries_first(rows, columns))
            return [fma(where(keep, one, 0.0), inside, sums[0])]

        start = first_column // sizes.block_n * sizes.block_n
        nothing = filled(0.0, "f32", sizes.block_m, sizes.block_n)
        kept = tile.ReduceOp.build("sum", loop(start, last_column + 1, sizes.block_n, [nothing], across)[0])
        found = where(kept > 0.0, KEEPS, 0) | where(kept < (last_column + 1 - first_column).to("f32"), HIDES, 0)
        return [classes[0] | where((rows.all >= block.first) & (rows.all <= block.last), found, 0)]

    start = (block.first // sizes.block_m + strip) * sizes.block_m
    (classes,) = loop(start, block.last + 1, strips * sizes.block_m, [filled(0, "i32", sizes.block_m, 1)], down)
    return tile.ReduceAllOp.build("or", classes)
