"""An attention node cut into blocks (`TiledNode`), and the block that one program instance works on (`Program`)."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import TypeVar

from iree.compiler import ir

from attncc.dialects.core.control import arguments, loop, yielded
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import depends_on, varying_within_group
from attncc.passes.target import Tiling

from .blocks import Block, Blocks, last_that_holds
from .inlining import Hooks, Positions, Term
from .sequences import SideTensors
from .tensors import KernelBuilder

T = TypeVar("T")
Join = Callable[[Val, Val], Val]


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def filled(number: float, element: str, rows: int, columns: int) -> Val:
    return broadcast(constant(number, element), TypeInfo("tensor", element, (rows, columns)))


def paired(number: Val, blocks: Val, dkdv: bool = False) -> Val:
    """The block of program `number`, in the order first, last, second, ...: under a causal mask all pairs cost alike.

    A pair's shorter block (in a dKdV kernel, the later one) runs first, so that the longer finds those tiles in L2.
    With an odd block count, every other head runs in reverse, so that two heads' middle blocks form a pair.
    """
    block = number % blocks
    block = where((number - block & 1).eq(0), block, blocks - 1 - block)
    near, far = block // 2, blocks - 1 - block // 2
    return where((block & 1).eq(0), *((far, near) if dkdv else (near, far)))


class TiledNode:
    """`tiling`, which may differ from the kernel's own, cuts the scores' rows into blocks and columns into tiles.

    Rows are queries and columns keys, except in a dKdV kernel.
    """

    def __init__(self, flash: FlashOp, kernel: KernelBuilder, tiling: Tiling) -> None:
        self.flash, self.kernel, self.tiling = flash, kernel, tiling
        rows, columns = ("kv", "q") if tiling.dkdv else ("q", "kv")
        self.blocks = Blocks(flash, kernel, tiling)
        self.rows, self.columns = SideTensors(flash, kernel, rows), SideTensors(flash, kernel, columns)

    def result(self, output: str) -> Val | None:
        """The memory of an output, if it was asked for."""
        outputs = self.flash.outputs
        return self.kernel.output(self.flash.results[outputs.index(output)]) if output in outputs else None

    def program(self, batch: Val, heads: Val, number: Val) -> Program:
        return Program(self, self.blocks.block(batch, heads, number))


class Program:
    """One block of rows, and the columns of its sequence."""

    def __init__(self, node: TiledNode, block: Block) -> None:
        self.node, self.flash, self.block = node, node.flash, block
        self.columns = node.columns.seqlen.span(block.b)
        lengths = self.queries_first(block.span.length, self.columns.length)
        self.hooks = Hooks(node.flash, node.kernel, block.b, block.first_head, lengths)  # for its first head

    def queries_first(self, of_rows: T, of_columns: T) -> tuple[T, T]:
        """The order in which hooks take them."""
        return (of_columns, of_rows) if self.node.tiling.dkdv else (of_rows, of_columns)

    def on_tile(
        self, hook: ir.Block, rows: Positions, columns: Positions, *scores: Val, terms: list[Term] | None = None
    ) -> Val:
        return self.hooks.on_tile(hook, *self.queries_first(rows, columns), *scores, terms=terms)

    def factor(self) -> Val:
        """The score's last multiplication: the softmax scale, or a softcap. It is [rows, 1] if their heads differ."""
        if (hook := self.flash.factor) is None:
            return constant(1.0, self.flash.accumulator)
        by_row = yielded(hook)[0] in varying_within_group(hook, arguments(hook)[1])
        return (self.positions()[0] if by_row else self.hooks).of_head(hook)[0]

    def over_heads(self, hook: str, of_head: Callable[[Hooks], list[Val]], *joins: Join) -> list[Val]:
        """Joins what `of_head` gives for each head in the block, if that hook tells several apart."""
        if not (self.node.tiling.pack_gqa and depends_on(self.flash, hook, "h")):
            return of_head(self.hooks)

        def join(n: Val, so_far: list[Val]) -> list[Val]:
            found = of_head(replace(self.hooks, h=self.block.first_head + n))
            return [join(x, y) for join, x, y in zip(joins, so_far, found, strict=True)]

        return loop(1, self.node.blocks.group, 1, of_head(self.hooks), join, unroll=False)

    def load(self, name: str, first: Val, column: Val, width: int) -> Val:
        """A step's tile of k or v (in a dKdV kernel, of q or d_o), from the position `first`."""
        block, shape = self.block, (self.node.tiling.block_n, width)
        return self.node.columns.load(name, block.b, block.first_head, self.columns, first, column, shape)

    def positions(self) -> tuple[Hooks, Val]:
        """The hooks with each row's own head, and each row's position."""
        heads, queries = self.node.blocks.positions(self.block)
        return replace(self.hooks, h=heads), queries

    def column_tiles(self) -> tuple[Val, Val]:
        """Start and stop of the tiles of columns that the block can see."""
        block, count = self.block, self.node.tiling.block_n
        start, stop = constant(0), where(block.in_bounds, self.columns.length, 0)
        if self.node.tiling.dkdv:
            return self._non_empty_tiles(stop)
        if (hook := self.flash.key_range) is not None:
            start, last = self.over_heads(
                "key_range", lambda hooks: hooks.of_head(hook, block.first, block.last), minimum, maximum
            )
            stop = minimum(last, stop)
            stop = where(start < stop, stop, 0)
            start = minimum(start, stop)
        return start // count, ceil_div(stop, count)

    def diagonal_tile(self) -> Val:
        """The key tile in which the block's last row meets the bottom-right-aligned diagonal."""
        return maximum(self.block.last - self.block.span.length + self.columns.length, 0) // self.node.tiling.block_n

    def _non_empty_tiles(self, length: Val) -> tuple[Val, Val]:
        """Trims the empty tiles at each end. It can bisect, as `non_empty` is false for any part of an empty run."""
        count = self.node.tiling.block_n
        tiles, last = ceil_div(length, count), maximum(length - 1, 0)
        if self.flash.non_empty is None:
            return constant(0), tiles
        before = last_that_holds(lambda n: ~self.test("non_empty", constant(0), maximum(n * count - 1, 0), True), tiles)
        after = last_that_holds(
            lambda n: ~self.test("non_empty", minimum((tiles - n) * count, last), last, True), tiles
        )
        return before, maximum(tiles - after, before)

    def test(self, hook: str, first_column: Val, last_column: Val, otherwise: bool) -> Val:
        """Runs the hook `is_full` or `non_empty` on the block's rows and those columns."""
        if (block := getattr(self.flash, hook)) is None:
            return constant(otherwise, "i1")
        queries, keys = self.queries_first((self.block.first, self.block.last), (first_column, last_column))
        join = Val.__and__ if hook == "is_full" else Val.__or__
        return self.over_heads(hook, lambda hooks: hooks.of_head(block, *queries, *keys), join)[0]
