"""Finds the tiles of a block that a mask may keep, in a time that grows with their number and not with the length.

The mask's `non_empty` hook bounds any rectangle, so it can rule out a whole run of tiles at once. A warp tests the 32
children of a node of the pyramid, one in each row of a tile, and descends into those that pass:

    level 2    1,024 tiles each    . . . x . . . .
    level 1    32 tiles each       . . x x . . ...     a node of this level is a group
    level 0    one tile each       . . . . x x ...

The search needs a kernel with the target's plain tiling.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from attncc.dialects import tile
from attncc.dialects.core.control import branch, loop
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import greatest_sizes
from attncc.passes.target import SHORT_KEYS, Tiling

from .blocks import bit_length
from .inlining import Hooks
from .node import Program
from .summaries import Pyramid, Summaries, Wanted, summarised_fields
from .tensors import Kernels

Visit = Callable[[Val, list[Val]], list[Val]]


class TileSearch:
    """The constructor adds the kernels that summarise the mask's tables, if it reads any.

    They run only in the calls whose sizes make them `wanted`. In any other, no tile is ruled out.
    """

    def __init__(
        self, kernels: Kernels, flash: FlashOp, tiling: Tiling, wanted: Wanted = lambda _: constant(True, "i1")
    ) -> None:
        self.fan_out = kernels.target.plain_tiling.block_m
        assert self.fan_out in (4, 8, 16, 32), "a node's children are the bits of an i32"
        self.pyramid = Pyramid(flash, tiling, self.fan_out)
        worthwhile = summarised_fields(flash) and greatest_sizes(flash)[3] > SHORT_KEYS
        self.summaries = Summaries(kernels, self.pyramid, wanted) if worthwhile else None

    def of(self, program: Program) -> BlockSearch:
        if not program.node.tiling.dkdv:
            return BlockSearch(self, program, *program.column_tiles())
        length = where(program.block.in_bounds, program.columns.length, 0)
        return BlockSearch(self, program, constant(0), ceil_div(length, program.node.tiling.block_n))


@dataclass(frozen=True)
class BlockSearch:
    """For one block of rows, whose tiles lie from `start` to `stop`."""

    search: TileSearch
    program: Program
    start: Val
    stop: Val

    def each_group(self, state: list[Val], visit: Visit) -> list[Val]:
        """Visits the groups that are not ruled out, in order."""
        fan_out = self.search.fan_out
        levels = self.search.pyramid.levels if self.program.flash.non_empty is not None else 1

        def descend(level: int) -> Visit:
            if level == 0:
                return visit
            return lambda parent, state: each_bit(
                as_bits(self.non_empty(level, parent)),
                state,
                lambda child, state: descend(level - 1)(parent * fan_out + child, state),
            )

        tiles = fan_out**levels
        return loop(self.start // tiles, ceil_div(self.stop, tiles), 1, state, descend(levels - 1), unroll=False)

    def non_empty(self, level: int, parent: Val) -> Val:
        """A flag for each node of `level` under `parent`, which is false only if the mask hides it."""
        return self._test("non_empty", level, parent)

    def is_full(self, group: Val) -> Val:
        """A flag for each tile of a group, which is true only if the mask keeps it whole."""
        return self._test("is_full", 0, group)

    def _test(self, name: str, level: int, parent: Val) -> Val:
        search, program, hook = self.search, self.program, getattr(self.program.flash, name)
        tiles, columns = search.fan_out**level, search.pyramid.columns(level)
        numbers, stop = parent * search.fan_out + tile.IotaOp.build(0, search.fan_out), ceil_div(self.stop, tiles)
        inside = (numbers >= self.start // tiles) & (numbers < stop)
        unknown = inside & (name == "non_empty")
        if hook is None:
            return unknown
        numbers = minimum(numbers, stop - 1)
        span = numbers * columns, minimum((numbers + 1) * columns, program.columns.length) - 1
        queries, keys = program.queries_first((program.block.first, program.block.last), span)

        def of_head(hooks: Hooks) -> list[Val]:
            summary = search.summaries.of(program, hooks, level, numbers) if search.summaries else None
            return [inside & replace(hooks, summary=summary).of_head(hook, *queries, *keys)[0]]

        join = Val.__and__ if name == "is_full" else Val.__or__
        used = search.pyramid.has(kernel := program.node.kernel, level)
        if search.summaries:
            used &= kernel.once("summarised", partial(search.summaries.wanted, kernel))
        return branch(used, lambda: program.over_heads("mask", of_head, join), lambda: [unknown])[0]


def as_bits(flags: Val) -> Val:
    """An i32 whose bit n is row n of `flags`."""
    return tile.ReduceAllOp.build("or", where(flags, constant(1) << tile.IotaOp.build(0, flags.shape[0]), 0))


def each_bit(bits: Val, state: list[Val], visit: Visit) -> list[Val]:
    """Visits the places of the bits that are set, from the lowest."""

    def step(place: Val, state: list[Val]) -> list[Val]:
        return branch((bits >> place & 1).ne(0), lambda: visit(place, state), lambda: state)

    return loop(maximum(bit_length(bits & -bits) - 1, 0), bit_length(bits), 1, state, step, unroll=False)
