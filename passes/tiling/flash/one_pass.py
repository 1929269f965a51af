"""The schedule of the backward in one pass, whose dKdV kernel also adds to dQ.

Programs come from a queue, in sections of a few heads: first block 0 of each, then block 1, and so on. So the longest
under a causal mask start first, and a head's blocks run side by side and share its Q, dO and dQ in L2.

With `ordered_dq` the sums are the same on every run, because a sequence's blocks add to each tile of dQ in their order.
All walk the queries downwards, and a block waits until the one before it has passed that tile. That block is earlier in
the queue, so it has started, and no wait can last for ever.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, where
from attncc.dialects.flash import FlashOp
from attncc.dialects.graph import shape_of
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices
from .node import Program, TiledNode
from .tensors import KernelBuilder, Kernels
from .tile_scheduler import SECTION_WAVES, Place, TileScheduler, in_sections

LONG = 16  # blocks times the GQA group size, from which a head's work outweighs reading its queries twice
QUEUE_WORDS = 2


@dataclass(frozen=True)
class Turns:
    """One program's place in the order. `earlier` blocks of its sequence come before it.

    If they are known to visit no tile of queries from `reach` on, it need not wait there. Otherwise, under a mask of
    documents, each block's first step would wait for that of the block before, and a head would run serially.
    """

    progress: Val
    word: Val
    earlier: Val
    reach: Val | None

    @contextmanager
    def taking(self, program: Program, first: Val, head: Val, heads: Val, heads_innermost: bool) -> Iterator[None]:
        """Around the addition to the queries from `first`, of one of the GQA group's `heads`."""
        count = program.node.tiling.block_n
        tiles = ceil_div(program.columns.length, count)
        down = tiles - 1 - first // count
        position = down * heads + head if heads_innermost else head * tiles + down
        earlier = self.earlier
        if self.reach is not None:  # they have no position up to this one, so they count as having passed it
            earlier = where((first // count >= self.reach) & (head.eq(0) | heads_innermost), 0, earlier)
        tile.AwaitTurnOp.create([self.progress, self.word, earlier, position])
        yield
        tile.PassTurnOp.create([self.progress, self.word, position])

    def end(self) -> None:
        tile.EndTurnsOp.create([self.progress, self.word])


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
        """Blocks that take turns must start in their order, so they have no `scheduler`."""
        kernel, blocks, heads = node.kernel, node.blocks, self._heads(node.kernel)
        if scheduler:
            return scheduler.grid(node, heads, 1)
        each = maximum(blocks.per_head // maximum(blocks.sequences, 1) if blocks.seqlen.packed else blocks.per_head, 1)
        waves = where((each * node.rows.group_size("k") >= LONG) & (self.flash.mask is not None), SECTION_WAVES, 1)
        return in_sections(node, heads, 1, waves * kernel.target.parallel_programs // each, self.queue)

    def needs_zeros(self, queries: Program) -> Val:
        """For the dQ of some queries within one tile. In order, block 0 stores its part of each tile that it visits."""
        if not self.tiling.ordered_dq or self.tiling.block_sparse:
            return constant(True, "i1")
        kernel, block = queries.node.kernel, queries.block
        with kernel.prologue:
            node = TiledNode(self.flash, kernel, self.tiling)
        start, stop = Program(node, node.blocks.block_of(block.b, block.heads, constant(0))).column_tiles()
        return (block.first_row // self.tiling.block_n < start) | (block.first_row // self.tiling.block_n >= stop)

    def turns(self, program: Program, head: Val, sparse: BlockSparseIndices | None) -> Turns | None:
        """`head` is the program's KV head."""
        if not self.tiling.ordered_dq:
            return None
        kernel, blocks, (batch, block) = program.node.kernel, program.node.blocks, program.block.place
        word = (batch * self._heads(kernel) + head) * blocks.per_head + block
        progress, earlier = kernel.buffer(self.progress, written=True), program.block.first_row // blocks.rows
        return Turns(progress, word, earlier, sparse.reach_before(program) if sparse else None)
