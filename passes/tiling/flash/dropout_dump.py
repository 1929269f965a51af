"""`rng_dump`: a kernel that writes dropout's keep mask for every score, masked and padded ones too."""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.control import repeat
from attncc.dialects.core.values import Val, broadcast, ceil_div, constant, where
from attncc.dialects.flash import FlashOp

from .inlining import Hooks, Positions
from .node import filled
from .tensors import Kernels, split_number


def dump_dropout_mask(kernels: Kernels, flash: FlashOp, result: Val) -> None:
    tiling = kernels.target.plain_tiling
    with kernels.kernel("dump", tiling) as kernel:
        batches, heads, len_q, len_kv = map(kernel.size, flash.score_shape)
        blocks = ceil_div(len_q, tiling.block_m)
        with kernel.grid(batches * heads * blocks) as number:
            block, h, b = split_number(number, blocks, heads)
            hooks, first_query = Hooks(flash, kernel, b, h, (len_q, len_kv)), block * tiling.block_m
            queries = Positions.starting_at(first_query, 0, tiling.block_m)

            def write(first_key: Val) -> None:
                kept = filled(1.0, result.element, tiling.block_m, tiling.block_n)
                if flash.dropout_keep is not None:
                    keys = Positions.starting_at(first_key, 1, tiling.block_n)
                    keep = hooks.on_tile(flash.dropout_keep, queries, keys)
                    kept = broadcast(where(keep, constant(1.0, result.element), 0.0), kept.info)
                tile.StoreOp.create([kept, kernel.output(result), b, h, first_query, first_key], axes=(2, 3))

            repeat(0, len_kv, tiling.block_n, write)
