"""The schedule of the backward in one pass, whose dKdV kernel also adds to dQ.

Programs come from a queue, in sections of a few heads: first block 0 of each, then block 1, and so on. So the longest
under a causal mask start first, and a head's blocks run side by side and share its Q, dO and dQ in L2.

With `ordered_dq` the sums are the same on every run, because a sequence's blocks add to each tile of dQ in a fixed
order. They leave the queue in that order too, so no wait can last for ever. A block stores, and does not wait, where
none before it reaches. Otherwise each block's first step would wait for that of the block before.

    mask            blocks go    and walk the queries   so a block starts
    block-sparse    0, 1, ...    downwards              past the `Reach` of the earlier ones, under documents
    any other       ..., 1, 0    upwards                at its own diagonal, under a causal mask or a window
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from attncc.core.variant import MAX_DIM
from attncc.dialects import tile
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashOp
from attncc.dialects.graph import shape_of
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices
from .blocks import last_that_holds
from .node import Program, TiledNode
from .tensors import KernelBuilder, Kernels
from .tile_scheduler import SECTION_WAVES, Place, TileScheduler, in_sections

LONG = 16  # blocks times the GQA group size, from which a head's work outweighs reading its queries twice
QUEUE_WORDS = 2


@dataclass(frozen=True)
class Turns:
    """One program's place in the order. `earlier` blocks of its sequence come before it."""

    progress: Val
    word: Val
    earlier: Val

    @contextmanager
    def taking(
        self, program: Program, n_block: Val, head: Val, heads: Val, innermost: bool, is_first: Val
    ) -> Iterator[None]:
        """Around the addition to a tile of one of the GQA group's `heads`, whose loop may be the `innermost`."""
        tiles = ceil_div(program.columns.length, program.node.tiling.block_n)
        step = tiles - 1 - n_block if program.node.tiling.walks_down else n_block
        position = step * heads + head if innermost else head * tiles + step
        before_head = constant(-1) if innermost else head * tiles - 1  # to pass a position is to pass all before it
        tile.AwaitTurnOp.create([self.progress, self.word, self.earlier, where(is_first, before_head, position)])
        yield
        tile.PassTurnOp.create([self.progress, self.word, position])

    def end(self) -> None:
        tile.EndTurnsOp.create([self.progress, self.word])


def _keys_from(program: Program, first: Val) -> Program:
    """As if its block were all the keys from `first` on."""
    block = program.block
    rest = replace(block, first=first, last=maximum(block.span.length - 1, first), in_bounds=first < block.span.length)
    return Program(program.node, rest)


def first_at(program: Program, sparse: BlockSparseIndices | None) -> Callable[[Val], Val]:
    """Tells for a tile of queries whether the program is known to be the first that adds to it."""
    if not program.node.tiling.ordered_dq:
        return lambda n_block: constant(False, "i1")
    if sparse:
        reach = sparse.reach_before(program)
        return lambda n_block: n_block >= reach
    later = _keys_from(program, program.block.first_row + program.node.tiling.block_m)
    shared = where(later.block.in_bounds, later.column_tiles()[0], MAX_DIM)
    return lambda n_block: n_block < shared


def heads_at_a_tile(program: Program, group_size: Val, stop: Val) -> Val:
    """How many heads of a GQA group take each tile in turn, for a block whose tiles end at `stop`.

    Blocks that start at the last queries stay in step. Under a window they are some tiles apart, and with all the heads
    between, a tile would leave L2 before the next block came. Blocks that take turns must all choose alike.
    """
    tiling = program.node.tiling
    if tiling.ordered_dq or tiling.block_sparse or program.flash.mask is None:
        return group_size
    return where(stop * tiling.block_n < program.columns.length, 1, group_size)


class OnePassSchedule:
    def __init__(self, kernels: Kernels, flash: FlashOp, tiling: Tiling) -> None:
        self.flash, self.tiling = flash, tiling
        self.queue = kernels.allocate("i32", lambda kernel: [constant(QUEUE_WORDS)])
        words = tile.AwaitTurnOp.WORDS * tiling.ordered_dq
        self.progress = kernels.allocate("i32", lambda kernel: [maximum(self._programs(kernel) * words, 1)])

    def _heads(self, kernel: KernelBuilder) -> Val:
        return kernel.size(shape_of(self.flash.k)[1])

    def _programs(self, kernel: KernelBuilder) -> Val:
        blocks = TiledNode(self.flash, kernel, self.tiling).blocks
        return blocks.batches * self._heads(kernel) * blocks.per_head

    def resetting_programs(self, kernel: KernelBuilder) -> Val:
        return ceil_div(self.progress.shape(kernel)[0], kernel.tiling.block_m)

    def reset(self, kernel: KernelBuilder, number: Val) -> None:
        """One program's part, in an earlier kernel."""
        rows, queue = kernel.tiling.block_m, kernel.buffer(self.queue, written=True)
        zeros = tile.IotaOp.build(0, rows) * 0
        tile.StoreOp.create([zeros, kernel.buffer(self.progress, written=True), number * rows], axes=(0, tile.NO_AXIS))
        for n, word in enumerate((self._programs(kernel), constant(0))):
            tile.StoreScalarOp.create([word, queue, constant(n)])

    def grid(self, node: TiledNode, scheduler: TileScheduler | None) -> AbstractContextManager[Place]:
        kernel, blocks, heads = node.kernel, node.blocks, self._heads(node.kernel)
        if scheduler:
            return scheduler.grid(node, heads, 1)
        each = maximum(blocks.per_head // maximum(blocks.sequences, 1) if blocks.seqlen.packed else blocks.per_head, 1)
        uneven = self.flash.mask is not None and self.tiling.walks_down  # upwards, more than a wave overflows L2
        waves = where((each * node.rows.group_size("k") >= LONG) & uneven, SECTION_WAVES, 1)
        section = waves * kernel.target.parallel_programs // each
        return in_sections(node, heads, 1, section, self.queue, backwards=not self.tiling.walks_down)

    def needs_zeros(self, queries: Program) -> Val:
        """For the dQ of some queries within one tile: whether no block is sure to store there first."""
        if self.tiling.walks_down:
            return constant(True, "i1")
        kernel, block, rows, count = queries.node.kernel, queries.block, self.tiling.block_m, self.tiling.block_n
        with kernel.prologue:
            node = TiledNode(self.flash, kernel, self.tiling)
        keys = Program(node, node.blocks.block_of(block.b, block.heads, constant(0)))
        first, last, length = block.first_row // count * count, keys.columns.length - 1, keys.block.span.length
        if self.flash.non_empty is None:
            return (first > last) | length.eq(0)

        def reaches(program: Program) -> Val:
            return program.test("non_empty", constant(0), first + (count - 1), True)

        number = last_that_holds(lambda n: reaches(_keys_from(keys, n * rows)), maximum(length - 1, 0) // rows)
        owner = Program(node, node.blocks.block_of(block.b, block.heads, number))
        visits = reaches(owner) & owner.test("non_empty", minimum(first, last), last, True)
        return (first > last) | length.eq(0) | ~visits

    def turns(self, program: Program, head: Val) -> Turns | None:
        """`head` is the program's KV head."""
        if not self.tiling.ordered_dq:
            return None
        kernel, blocks, (batch, block) = program.node.kernel, program.node.blocks, program.block.place
        earlier = program.block.first_row // blocks.rows
        if not self.tiling.walks_down:
            block, earlier = blocks.per_head - 1 - block, ceil_div(program.block.span.length, blocks.rows) - 1 - earlier
        word = (batch * self._heads(kernel) + head) * blocks.per_head + block
        return Turns(kernel.buffer(self.progress, written=True), word, earlier)
