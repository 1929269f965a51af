"""Summarises the tables that a mask reads, on the device, for its `is_full` and `non_empty` hooks.

The `summarise` kernel reduces the mask's terms (see `passes/analysis/terms.py`) over each block of rows and each tile
of columns. Those tiles are level 0 of a pyramid. For long sequences, `merge_summaries` adds the levels above, in which
a node covers `fan_out` nodes of the level below.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce

from attncc.dialects import tile
from attncc.dialects.core.control import arguments, loop, when, yielded
from attncc.dialects.core.types import TypeInfo
from attncc.dialects.core.values import Val, broadcast, constant, minimum, where
from attncc.dialects.flash import FlashOp, SummaryOp
from attncc.passes.support.hooks import depends_on, greatest_sizes, varies_by_batch
from attncc.passes.support.rewriting import dependents
from attncc.passes.target import Tiling

from .blocks import Block, Blocks
from .inlining import Hooks, Summary
from .node import Program
from .sequences import SeqlenInfo
from .tensors import Buffer, KernelBuilder, Kernels, split_number

MAX_LEVELS = 3
FEW_NODES = 4  # a level with no more nodes than this saves less than it costs
Field = tuple[int, str]  # a result of the `terms` hook, and how it is reduced
Wanted = Callable[[KernelBuilder], Val]


class Pyramid:
    """The levels over a node's tiles of columns."""

    def __init__(self, flash: FlashOp, tiling: Tiling, fan_out: int) -> None:
        self.flash, self.tiling, self.fan_out = flash, tiling, fan_out
        self.axis = 2 if tiling.dkdv else 3  # of the scores
        longest = greatest_sizes(flash)[self.axis]
        self.levels = 1 + sum(longest > FEW_NODES * self.columns(level) for level in range(1, MAX_LEVELS))

    def columns(self, level: int) -> int:
        return int(self.tiling.block_n * self.fan_out**level)

    def has(self, kernel: KernelBuilder, level: int) -> Val:
        """Whether this call is long enough to use a level."""
        size = kernel.size(self.flash.score_shape[self.axis])
        return size > FEW_NODES * self.columns(level) if level else constant(True, "i1")

    def nodes(self, kernel: KernelBuilder, level: int) -> Blocks:
        """They are numbered as the blocks of the other side's kernel are."""
        return Blocks(self.flash, kernel, Tiling(self.columns(level), 1, dkdv=not self.tiling.dkdv))


def summarised_fields(flash: FlashOp) -> list[Field]:
    hooks = [hook for hook in (flash.non_empty, flash.is_full) if hook is not None]
    return sorted({(op.term, op.kind) for hook in hooks for op in SummaryOp.all_in(hook)})


class Summaries:
    """The constructor adds the kernels. They have no programs unless the sizes make them `wanted`."""

    def __init__(self, kernels: Kernels, pyramid: Pyramid, wanted: Wanted) -> None:
        self.flash, self.tiling, self.pyramid, self.wanted = pyramid.flash, pyramid.tiling, pyramid, wanted
        terms = self.flash.terms
        assert terms is not None
        self.by_batch, self.by_head = varies_by_batch(self.flash, "terms"), depends_on(self.flash, "terms", "h")
        on_columns, fields = dependents(terms, [arguments(terms)[pyramid.axis]]), summarised_fields(self.flash)
        self.column_fields = [x for x in fields if yielded(terms)[x[0]] in on_columns]
        self.row_fields = [x for x in fields if x not in self.column_fields]
        self.rows = kernels.allocate("i64", self._shape_of_rows)
        levels = range(pyramid.levels if self.column_fields else 0)
        self.levels = [kernels.allocate("i64", partial(self._shape_of_level, level)) for level in levels]
        lanes = Tiling(2 * kernels.target.plain_tiling.block_m, 1)
        with kernels.kernel("summarise", lanes) as kernel:
            self._summarise(kernel)
        if len(self.levels) > 1:
            with kernels.kernel("merge_summaries", lanes) as kernel:
                self._merge(kernel)

    def _shape(self, blocks: Blocks, fields: list[Field], used: Val) -> list[Val]:
        batches = blocks.batches if self.by_batch else minimum(blocks.batches, 1)
        heads = blocks.head_groups if self.by_head else minimum(blocks.head_groups, 1)
        return [batches, heads, constant(len(fields)), where(used & self.wanted(blocks.kernel), blocks.per_head, 0)]

    def _shape_of_rows(self, kernel: KernelBuilder) -> list[Val]:
        blocks = Blocks(self.flash, kernel, self.tiling)
        return self._shape(blocks, self.row_fields, constant(bool(self.row_fields), "i1"))

    def _shape_of_level(self, level: int, kernel: KernelBuilder) -> list[Val]:
        return self._shape(self.pyramid.nodes(kernel, level), self.column_fields, self.pyramid.has(kernel, level))

    def _fill(self, kernel: KernelBuilder, jobs: Sequence[tuple[Buffer, Blocks, Callable[[Block], list[Val]]]]) -> None:
        """A grid in which a program writes the fields of one block to one of the buffers."""
        shapes = [buffer.shape(kernel) for buffer, _, _ in jobs]
        counts = [batches * heads * blocks for batches, heads, _, blocks in shapes]
        with kernel.grid(reduce(Val.__add__, counts)) as number:
            for (buffer, blocks, summarise), shape, count in zip(jobs, shapes, counts, strict=True):
                with when((number >= 0) & (number < count)):
                    # Hoisted divisions must not trap when another job has all the programs.
                    index, head, batch = split_number(number, *(x + x.eq(0).to("i32") for x in (shape[3], shape[1])))
                    for field, x in enumerate(summarise(blocks.block(batch, head, index))):
                        memory = kernel.buffer(buffer, written=True)
                        tile.StoreScalarOp.create([x, memory, batch, head, constant(field), index])
                number -= count

    def _summarise(self, kernel: KernelBuilder) -> None:
        sides = [(self.rows, Blocks(self.flash, kernel, self.tiling), self.row_fields)] if self.row_fields else []
        sides += [(buffer, self.pyramid.nodes(kernel, 0), self.column_fields) for buffer in self.levels[:1]]
        self._fill(kernel, [(x, blocks, partial(self._of_block, blocks, fields)) for x, blocks, fields in sides])

    def _of_block(self, blocks: Blocks, fields: list[Field], block: Block) -> list[Val]:
        kernel, flash, of_keys = blocks.kernel, self.flash, blocks.tiling.dkdv
        other = SeqlenInfo(flash, "q" if of_keys else "kv", kernel).span(block.b).length
        lengths = (other, block.span.length) if of_keys else (block.span.length, other)

        def values(rows: Val) -> list[Val]:
            assert flash.terms is not None
            hooks = Hooks(flash, kernel, block.b, block.first_head + rows % blocks.group, lengths)
            positions = minimum(rows // blocks.group, block.last)
            terms = hooks.of_head(flash.terms, *((constant(0), positions) if of_keys else (positions, constant(0))))
            return [terms[term] for term, _ in fields]

        return _reduce(kernel, fields, block.first_row, block.first_row + (blocks.rows - 1), values)

    def _merge(self, kernel: KernelBuilder) -> None:
        """Every level is made straight from level 0, so one launch makes them all."""
        tiles, size = self.pyramid.nodes(kernel, 0), self.tiling.block_n

        def of_node(block: Block) -> list[Val]:
            def values(numbers: Val) -> list[Val]:
                return self._read(kernel, 0, tiles, block.b, block.heads, numbers)

            return _reduce(kernel, self.column_fields, block.first // size, block.last // size, values)

        levels = list(enumerate(self.levels))[1:]
        self._fill(kernel, [(buffer, self.pyramid.nodes(kernel, level), of_node) for level, buffer in levels])

    def _read(self, kernel: KernelBuilder, level: int, nodes: Blocks, b: Val, h: Val, numbers: Val) -> list[Val]:
        """The fields of some nodes, by their numbers within sequence `b`."""
        memory, zero = kernel.buffer(self.levels[level]), constant(0)
        if nodes.seqlen.packed:  # an idle node may lie past the end
            numbers = minimum(nodes.first_block(b) + numbers, nodes.per_head - 1)
        place = [b if self.by_batch and not nodes.seqlen.packed else zero, h if self.by_head else zero]
        return [tile.GatherOp.build(memory, [*place, constant(n), numbers]) for n in range(len(self.column_fields))]

    def of(self, program: Program, hooks: Hooks, level: int, numbers: Val) -> Summary:
        """For the program's rows, and some nodes of a level."""
        kernel, block, zero = program.node.kernel, program.block, constant(0)
        batch, head = block.place[0] if self.by_batch else zero, block.heads if self.by_head else zero
        found = {
            field: tile.GatherOp.build(kernel.buffer(self.rows), [batch, head, constant(n), block.place[1]])
            for n, field in enumerate(self.row_fields)
        }
        if self.column_fields:
            with kernel.prologue:
                nodes = self.pyramid.nodes(kernel, level)
            found |= zip(self.column_fields, self._read(kernel, level, nodes, block.b, hooks.h, numbers), strict=True)
        return found


def _reduce(
    kernel: KernelBuilder, fields: list[Field], first: Val, last: Val, values: Callable[[Val], list[Val]]
) -> list[Val]:
    """Over the numbers from `first` to `last`. Spare lanes repeat the last, which changes no field."""
    lanes = kernel.tiling.block_m
    like = TypeInfo("tensor", "i64", (lanes, 1))

    def join(start: Val, so_far: list[Val]) -> list[Val]:
        found = values(minimum(start + tile.IotaOp.build(0, lanes), last))
        return [tile.ReduceAllOp.JOINS[kind](x, y) for (_, kind), x, y in zip(fields, so_far, found, strict=True)]

    nothing = [broadcast(constant(~SummaryOp.UNKNOWN[kind], "i64"), like) for _, kind in fields]
    joined = loop(first, last + 1, lanes, nothing, join, unroll=False)
    return [tile.ReduceAllOp.build(kind, x) for (_, kind), x in zip(fields, joined, strict=True)]
