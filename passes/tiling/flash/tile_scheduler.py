"""Orders query blocks by work, so that a round-robin scheduler stays balanced under a block-sparse mask.

A persistent kernel pairs the last block with the first, and so on inwards. That evens out any work that rises from
block to block, so a small kernel first sorts the blocks by the cost of their non-empty tiles.
"""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.passes.target import Schedule

from .block_sparse import BlockSparseIndices
from .node import filled
from .tensors import KernelBuilder, Kernels, split_number

SORTED_TOGETHER = 256  # neighbouring blocks; it keeps the sorting linear in the length
GOLDEN_RATIO = 40503  # its fraction, in units of 2^-16


def scheduler_for(kernels: Kernels, sparse: BlockSparseIndices | None) -> TileScheduler | None:
    """Only warp-specialised kernels are persistent. Elsewhere the hardware schedules blocks dynamically."""
    if sparse is None or kernels.target.schedule != Schedule.SPECIALISED:
        return None
    rows = sparse.flash.k if sparse.tiling.dkdv else sparse.flash.q
    return TileScheduler(kernels, sparse) if len(rows.shape) == 4 and not sparse.tiling.split_kv else None


class TileScheduler:
    """The constructor adds the sorting kernel."""

    def __init__(self, kernels: Kernels, sparse: BlockSparseIndices) -> None:
        self.sparse, self.blocks = sparse, kernels.allocate("i32", sparse.costs.shape)
        with kernels.kernel("sort", kernels.target.plain_tiling) as kernel:
            self._sort(kernel)

    def _sort(self, kernel: KernelBuilder) -> None:
        """A block's place is the number of blocks that cost less, or the same and come before it."""
        (batches, heads, blocks), rows = self.blocks.shape(kernel), kernel.tiling.block_m
        costs = kernel.buffer(self.sparse.costs)
        with kernel.grid(batches * heads * blocks) as number:
            block, head, batch = split_number(number, blocks, heads)
            own, start = tile.GatherOp.build(costs, [batch, head, block]), block // SORTED_TOGETHER * SORTED_TOGETHER
            stop = minimum(start + SORTED_TOGETHER, blocks)

            def count(first: Val, counts: list[Val]) -> list[Val]:
                others = first + tile.IotaOp.build(0, rows)
                cost = tile.LoadOp.build(costs, [batch, head, first], (2, tile.NO_AXIS), (rows, 1))
                earlier = (others < stop) & ((cost < own) | (cost.eq(own) & (others < block)))
                return [counts[0] + where(earlier, constant(1.0, "f32"), 0.0)]

            counts = loop(start, stop, rows, [filled(0.0, "f32", rows, 1)], count)
            place = start + tile.ReduceAllOp.build("sum", *counts).to("i32")
            tile.StoreScalarOp.create([block, kernel.buffer(self.blocks, written=True), batch, head, place])

    def block_at(self, kernel: KernelBuilder, number: Val, batch: Val, head: Val, place: Val) -> Val:
        """Pairs still differ in cost, and round-robin gives one SM only every gcd(pairs, SMs)-th of them.

        So each time the pair-to-SM mapping repeats, pair indices shift by frac(round * 0.618) * gcd(pairs, SMs).
        """
        sms = kernel.target.parallel_programs
        blocks = kernel.once("ordered blocks", lambda: self.blocks.shape(kernel)[2])
        pair, pairs = minimum(place, blocks - 1 - place), blocks // 2
        gap = kernel.once("gap", lambda: _gcd(blocks // 2, sms))
        rounds = number // blocks // (sms // gap)
        rotation = (rounds * GOLDEN_RATIO & 0xFFFF) * gap >> 16
        rotated = where(pair < pairs, (pair + rotation) % maximum(pairs, 1), pair)
        row = [batch if self.sparse.by_batch else constant(0), head if self.sparse.by_head else constant(0)]
        place = where(place.eq(pair), rotated, blocks - 1 - rotated)
        return tile.GatherOp.build(kernel.buffer(self.blocks), [*row, place])


def _gcd(x: Val, n: int) -> Val:
    found = constant(1)
    for divisor in range(2, n + 1):
        if n % divisor == 0:
            found = where((x % divisor).eq(0), divisor, found)
    return found
