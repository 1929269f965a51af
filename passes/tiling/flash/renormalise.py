"""Recomputes the softmax statistics of rows whose lse is too large to recover P from.

At an lse of 1e8, an f32 has no bits left for log(row sum). So in a head with such a row, a kernel finds each row's
maximum and sum again. The backward then subtracts the maximum from the score, which is exact, before it scales.
A call may hold only some of the keys that made its lse: the new sum is used only if it accounts for all of it.
"""

from __future__ import annotations

import math
from dataclasses import replace
from functools import reduce

from attncc.dialects import tile
from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.values import Val, apply, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import FlashBackwardOp
from attncc.passes.target import Tiling

from .block_sparse import BlockSparseIndices, kv_iterator
from .derivatives import product_factor
from .inlining import Positions
from .node import Program, TiledNode, filled
from .preprocess import LseAndDelta
from .scores import Scores
from .softmax import OnlineSoftmax, exp, finite_or_zero
from .tensors import Kernels, split_number

# The share of an lse, or of its terms, by which two sound computations of it may differ: 16 to 32 ulp.
LSE_TOLERANCE = {"f32": 2.0**-19, "f64": 2.0**-48}


def renormalise(kernels: Kernels, stats: LseAndDelta, tiling: Tiling, sparse: BlockSparseIndices | None) -> None:
    """Adds the kernel. It has few programs, because nearly always each only reads its head's flag."""
    tiling = replace(tiling, warps=tiling.row_warps, column_parts=1)
    with kernels.kernel("renormalise", tiling) as kernel:
        node = TiledNode(stats.flash, kernel, tiling)
        blocks = node.blocks
        heads = blocks.batches * blocks.head_groups
        ways = minimum(blocks.per_head, ceil_div(constant(2 * kernel.target.parallel_programs), maximum(heads, 1)))
        with kernel.grid(heads * ways) as number:
            head, batch, way = split_number(number, blocks.head_groups, blocks.batches)
            stop = where(stats.has_large_rows(kernel, batch, head), blocks.per_head, 0)
            repeat(way, stop, ways, lambda block: _rewrite_stats(stats, node.program(batch, head, block), sparse))


def _row_statistics(scores: Scores, sparse: BlockSparseIndices | None) -> list[Val]:
    """The unscaled row max, the row sum, and the magnitude of the terms that make up the scores.

    A row's scores may all be small because terms cancel. Q K^T at masked positions shows how large those are.
    """
    program, flash, tiling = scores.program, scores.flash, scores.program.node.tiling
    iterator, softmax = kv_iterator(program, sparse), OnlineSoftmax(scores.scale, fused=False)
    assert isinstance(flash, FlashBackwardOp) and flash.gradient is not None
    gradient = flash.gradient

    def step(number: Val, state: list[Val]) -> list[Val]:
        key_tile, is_full = iterator.tile_at(number)
        keys = Positions.starting_at(key_tile * tiling.block_n, 1, tiling.block_n)
        s = scores.of_product(product := scores.product(keys), keys, is_full)
        slope = scores.hooks.on_tile(gradient, scores.queries, keys, product, constant(1.0, s.element))
        sizes = (apply("math.absf", x) for x in (product, where(s > -math.inf, slope, 0.0)))
        size = reduce(Val.__mul__, (tile.ReduceOp.build("max", where(x < math.inf, x, 0.0)) for x in sizes))
        return [*softmax.step(s, *state[:2])[2:], maximum(state[2], size)]

    state = [filled(x, flash.accumulator, tiling.block_m, 1) for x in (-math.inf, 0.0, 0.0)]
    shift, row_sum, size = loop(iterator.start, iterator.stop, 1, state, step)
    return [shift, row_sum, size * apply("math.absf", product_factor(program))]


def _rewrite_stats(stats: LseAndDelta, program: Program, sparse: BlockSparseIndices | None) -> None:
    flash, block, rows, scores = program.flash, program.block, program.node.tiling.block_m, Scores(program)
    shift, row_sum, size = _row_statistics(scores, sparse)
    with when(block.in_bounds):
        lse = stats.lse_of(program, rows)
        highest = m = shift * scores.scale
        sink = program.hooks.of_head(flash.sink)[0] if flash.sink is not None else None
        if sink is not None:
            highest = maximum(m, sink)
            row_sum = row_sum * exp(m - finite_or_zero(highest)) + exp(sink - finite_or_zero(highest))
        log_sum, is_large = apply("math.log", row_sum), stats.is_large(lse)
        tolerance = LSE_TOLERANCE[flash.tensors["lse"].element] * maximum(apply("math.absf", lse), size)
        has_all_keys = is_large & (lse - highest - log_sum <= tolerance)

        def log_p(score: Val) -> Val:
            return where(has_all_keys, score - highest - log_sum, score + stats.offset_of(lse))

        origin, kernel = stats.origin(program, block.first_row, rows), program.node.kernel
        offset = where(is_large, log_p(m), stats.offset_of(lse))
        rewritten = {
            stats.offsets: where(is_large, -finite_or_zero(shift), 0.0),
            stats.late_offsets: stats.in_base(offset),
        }
        if stats.sink_terms and sink is not None:
            neg_delta = tile.LoadOp.build(kernel.buffer(stats.neg_deltas), origin, (2, tile.NO_AXIS), (rows, 1))
            rewritten[stats.sink_terms] = exp(log_p(sink)) * neg_delta
        stats.store(kernel, rewritten, origin)
