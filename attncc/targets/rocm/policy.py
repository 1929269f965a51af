"""Tile sizes for AMD chips, by shape. The first rule that fits is taken.

LDS is the scarce thing, at 64 KiB a block before gfx950, so q stays in registers where it can. Tiles for many queries
leave room for two waves on each SIMD, so that one's softmax can overlap the other's products.
"""

from __future__ import annotations

from attncc.passes.target import FEW_QUERIES, TileRule, Tiling

ONE, SHORT = 16, 64  # queries that one wave takes; keys


def _tiles(rows: int, keys: int, warps: int, slots: int = 2, columns: int = 256, held: bool = True) -> Tiling:
    return Tiling(rows, keys, block_dv=columns, warps=warps, stages=slots, lhs_in_registers=held)


def _cdna(keys: int) -> tuple[TileRule, ...]:
    """`keys` is the step for a head of 128 and many queries."""
    return (
        TileRule(_tiles(16, 32, 1), queries=ONE, keys=SHORT, head=128, itemsize=2),
        TileRule(_tiles(64, 64, 4), queries=FEW_QUERIES, head=128, itemsize=2),
        TileRule(_tiles(128, 64, 4), head=64, itemsize=2),
        TileRule(_tiles(128, keys, 4), head=128, itemsize=2),
        TileRule(_tiles(64, 32, 4), queries=FEW_QUERIES, head=256, itemsize=2),
        TileRule(_tiles(128, 32, 8), head=256, itemsize=2),
        TileRule(_tiles(64, 32, 4, slots=1), head=576, itemsize=2),
        TileRule(_tiles(64, 32, 4), head=64, itemsize=4),
        TileRule(_tiles(64, 16, 4), head=256, itemsize=4),
        TileRule(_tiles(64, 16, 4, slots=1, columns=128), head=576, itemsize=4),
    )


# A wave takes 32 queries of fp8: the instruction for 16 would need heads that are multiples of 64.
_FP8_RULES = (
    TileRule(_tiles(32, 32, 1), queries=ONE, keys=SHORT, head=128, itemsize=1),
    TileRule(_tiles(64, 64, 2), queries=FEW_QUERIES, head=128, itemsize=1),
    TileRule(_tiles(128, 64, 4), head=128, itemsize=1),
    TileRule(_tiles(128, 32, 4), head=576, itemsize=1),
)

CDNA2_RULES, CDNA3_RULES, CDNA4_RULES = _cdna(32), _FP8_RULES + _cdna(32), _FP8_RULES + _cdna(64)

_FMA_RULES = (
    TileRule(_tiles(64, 32, 4, held=False), head=64, itemsize=4),
    TileRule(_tiles(64, 16, 8, held=False), head=128, itemsize=4),
    TileRule(_tiles(32, 16, 4, slots=1, columns=128, held=False), head=256, itemsize=4),
    TileRule(_tiles(64, 16, 8, slots=1, columns=128), head=576, itemsize=4),
)

# RDNA 3 needs all of a query in each of its two lanes, which is too much to hold.
RDNA3_RULES = (
    TileRule(_tiles(16, 16, 1, held=False), queries=ONE, keys=SHORT, head=128, itemsize=2),
    TileRule(_tiles(64, 32, 4, held=False), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(_tiles(128, 32, 8, held=False), head=128, itemsize=2),
    TileRule(_tiles(64, 16, 4, columns=128, held=False), head=256, itemsize=2),
    TileRule(_tiles(32, 16, 2, slots=1, columns=128, held=False), head=576, itemsize=2),
    *_FMA_RULES,
)

RDNA4_RULES = (
    TileRule(_tiles(16, 16, 1), queries=ONE, keys=SHORT, head=128, itemsize=2),
    TileRule(_tiles(64, 32, 4), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(_tiles(128, 64, 8), head=64, itemsize=2),
    TileRule(_tiles(128, 32, 8), head=128, itemsize=2),
    TileRule(_tiles(128, 32, 8, columns=128), head=256, itemsize=2),
    TileRule(_tiles(32, 16, 2, slots=1, columns=128, held=False), head=576, itemsize=2),
    *_FMA_RULES,
)
