"""The order in which a kernel's programs take their blocks.

A persistent kernel under a block-sparse mask takes them from a queue, in sections of a few heads. Within a section the
largest blocks come first, so that the smallest fill the end, and its heads are few enough to stay in L2.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from attncc.core.variant import MAX_DIM
from attncc.dialects import tile
from attncc.dialects.core.control import loop, when
from attncc.dialects.core.values import Val, constant, maximum, minimum
from attncc.passes.target import Schedule, Target, Tiling

from .node import TiledNode, filled, paired
from .tensors import Buffer, KernelBuilder, Kernels, split_number

SORTED_TOGETHER = 256  # neighbouring blocks; it keeps the sorting linear in the length
SECTION_WAVES = 2
QUEUES = 2  # the most kernels that share one set of indices: those for dK and dV, or for dQ and a mod's reads


class Place(NamedTuple):
    """A program's number, and its work."""

    number: Val
    batch: Val
    head: Val
    block: Val
    part: Val


def needs_scheduler(target: Target, tiling: Tiling) -> bool:
    """Only warp-specialised kernels are persistent. Elsewhere the hardware starts programs as it has room."""
    return target.schedule is Schedule.SPECIALISED and not (tiling.split_kv or tiling.work_list or tiling.ordered_dq)


class TileScheduler:
    """`costs` has one for each block, and a batch and a head axis that may be 1."""

    def __init__(self, kernels: Kernels, tiling: Tiling, costs: Buffer) -> None:
        self.tiling, self.costs, self.order = tiling, costs, kernels.allocate("i32", costs.shape)
        self.queues = [kernels.allocate("i32", _queue_shape) for _ in range(QUEUES)]
        self.unused = iter(self.queues)

    def _turned(self, block: Val, blocks: Val) -> Val:
        """Blocks of equal cost go in this order, which is largest first under a causal mask."""
        return block if self.tiling.dkdv else blocks - 1 - block

    def sort(self, kernel: KernelBuilder, batch: Val, head: Val, block: Val) -> None:
        """One block's part, in an earlier kernel. It follows those that cost more, or the same and precede it."""
        costs, rows = kernel.buffer(self.costs), kernel.tiling.block_m
        blocks, own_cost = tile.TensorOp.defining(costs).sizes[2], tile.GatherOp.build(costs, [batch, head, block])
        own = self._turned(block, blocks)
        start = own // SORTED_TOGETHER * SORTED_TOGETHER
        stop = minimum(start + SORTED_TOGETHER, blocks)

        def count(first: Val, counts: list[Val]) -> list[Val]:
            others = first + tile.IotaOp.build(0, rows)
            cost = tile.GatherOp.build(costs, [batch, head, self._turned(minimum(others, stop - 1), blocks)])
            return [counts[0] + ((others < stop) & (cost + (others < own).to("i32") > own_cost)).to("i32")]

        place = start + tile.ReduceAllOp.build("sum", *loop(start, stop, rows, [filled(0, "i32", rows, 1)], count))
        tile.StoreScalarOp.create([block, kernel.buffer(self.order, written=True), batch, head, place])
        with when((batch | head | block).eq(0)):
            for queue in self.queues:
                for n, word in enumerate((2 * MAX_DIM - 1, 0)):  # every program runs, and none is taken yet
                    tile.StoreScalarOp.create([constant(word), kernel.buffer(queue, written=True), constant(n)])

    @contextmanager
    def grid(self, node: TiledNode, heads: Val, parts: int) -> Iterator[Place]:
        kernel, order = node.kernel, node.kernel.buffer(self.order)
        batches, own_heads, _ = tile.TensorOp.defining(order).sizes
        section = SECTION_WAVES * kernel.target.parallel_programs // maximum(node.blocks.per_head * parts, 1)
        with in_sections(node, heads, parts, section, next(self.unused)) as place:
            row = [minimum(place.batch, batches - 1), place.head * (own_heads // heads)]  # a KV head's first query head
            yield place._replace(block=tile.GatherOp.build(order, [*row, place.block]))


@contextmanager
def in_sections(
    node: TiledNode, heads: Val, parts: int, section: Val, queue: Buffer, backwards: bool = False
) -> Iterator[Place]:
    """A grid that takes `section` heads at a time: block 0 of each, then block 1, or `backwards` from the last.

    The short section goes first.
    """
    blocks, all_heads = node.blocks, node.blocks.batches * heads
    count, section = all_heads * blocks.per_head * parts, maximum(minimum(section, all_heads), 1)
    with node.kernel.grid(count, queue=node.kernel.buffer(queue, written=True)) as number:
        part, place, sections = split_number(count - 1 - number, parts, section * blocks.per_head)
        head, back = split_number(place, minimum(section, all_heads - sections * section))
        head, batch = split_number(all_heads - 1 - (sections * section + head), heads)
        yield Place(number, batch, head, back if backwards else blocks.per_head - 1 - back, part)


def _queue_shape(kernel: KernelBuilder) -> list[Val]:
    return [constant(2)]


@contextmanager
def grid_of_blocks(node: TiledNode, heads: Val, parts: int, scheduler: TileScheduler | None) -> Iterator[Place]:
    """A grid with `parts` programs for each block of each head. Neighbours take the blocks of one head.

    Without a scheduler, a mask is taken to be causal: a CTA gets a short block and a long one.
    """
    if scheduler:
        with scheduler.grid(node, heads, parts) as place:
            yield place
        return
    blocks, uneven = node.blocks, node.flash.mask is not None and not node.blocks.seqlen.packed
    with node.kernel.grid(blocks.batches * heads * blocks.per_head * parts, per_cta=2 if uneven else None) as number:
        block, part, head, batch = split_number(number, blocks.per_head, parts, heads)
        yield Place(number, batch, head, paired(number, blocks.per_head, node.tiling.dkdv) if uneven else block, part)
