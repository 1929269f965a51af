"""Balances a mask with holes over a device whose programs are dealt in rotation, before any has run.

A kernel pairs the last block of rows with the first, and so on inwards. That evens out any work that rises from
block to block, so a small kernel sorts the blocks by the cost of their lists.
"""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.control import loop
from attncc.dialects.core.values import Val, constant, maximum, minimum, where
from attncc.passes.target import Schedule

from .block_sparse import TileLists
from .node import filled
from .tensors import Kernel, Kernels, split_number

SORTED_TOGETHER = 256  # neighbouring blocks; it keeps the sorting linear in the length
GOLDEN_RATIO = 40503  # its fraction, in units of 2^-16


def order_of(kernels: Kernels, lists: TileLists | None) -> BlockOrder | None:
    """Only warp-specialised blocks stay resident. Other devices hand out programs as they fall idle."""
    if lists is None or kernels.target.schedule != Schedule.SPECIALISED:
        return None
    rows = lists.flash.k if lists.tiling.dkdv else lists.flash.q
    return BlockOrder(kernels, lists) if len(rows.shape) == 4 and not lists.tiling.split_kv else None


class BlockOrder:
    """Building it adds the kernel."""

    def __init__(self, kernels: Kernels, lists: TileLists) -> None:
        self.lists, self.blocks = lists, kernels.allocate("i32", lists.costs.shape)
        with kernels.kernel("sort", kernels.target.plain_tiling) as kernel:
            self._sort(kernel)

    def _sort(self, kernel: Kernel) -> None:
        """A block's place is the number of blocks that cost less, or the same and come before it."""
        (batches, heads, blocks), rows = self.blocks.shape(kernel), kernel.tiling.block_m
        costs = kernel.buffer(self.lists.costs)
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
            place = start + tile.TotalOp.build("sum", *counts).to("i32")
            tile.PutOp.create([block, kernel.buffer(self.blocks, written=True), batch, head, place])

    def block_at(self, kernel: Kernel, number: Val, batch: Val, head: Val, place: Val) -> Val:
        """Pairs still differ in cost, and one processor meets only every gcd(pairs, processors)-th of them.

        So whenever the deal has come full circle, the pairs move on by the golden ratio of that gap.
        """
        processors = kernel.target.parallel_programs
        blocks = kernel.once("ordered blocks", lambda: self.blocks.shape(kernel)[2])
        pair, pairs = minimum(place, blocks - 1 - place), blocks // 2
        gap = kernel.once("gap", lambda: _gcd(blocks // 2, processors))
        circles = number // blocks // (processors // gap)
        turn = (circles * GOLDEN_RATIO & 0xFFFF) * gap >> 16
        turned = where(pair < pairs, (pair + turn) % maximum(pairs, 1), pair)
        row = [batch if self.lists.by_batch else constant(0), head if self.lists.by_head else constant(0)]
        place = where(place.eq(pair), turned, blocks - 1 - turned)
        return tile.GatherOp.build(kernel.buffer(self.blocks), [*row, place])


def _gcd(x: Val, n: int) -> Val:
    found = constant(1)
    for divisor in range(2, n + 1):
        if n % divisor == 0:
            found = where((x % divisor).eq(0), divisor, found)
    return found
