"""Tile sizes for AMD chips, by shape. The first rule that fits is taken.

Q stays in registers (`rs`) where it can, because a block has only 64 KiB of LDS before gfx950. Tiles for many queries
leave room for two waves on each SIMD, so that one's softmax can overlap the other's matmuls.
"""

from __future__ import annotations

from attncc.passes.target import FEW_QUERIES, TileRule, multistage

ONE_WAVE, SHORT = 16, 64  # queries that one wave takes; keys


def _cdna(block_n: int) -> tuple[TileRule, ...]:
    """`block_n` is for a head of 128 and many queries."""
    return (
        TileRule(multistage(16, 32, 1), queries=ONE_WAVE, keys=SHORT, head=128, itemsize=2),
        TileRule(multistage(64, 64, 4), queries=FEW_QUERIES, head=128, itemsize=2),
        TileRule(multistage(128, 64, 4), head=64, itemsize=2),
        TileRule(multistage(128, block_n, 4), head=128, itemsize=2),
        TileRule(multistage(64, 32, 4), queries=FEW_QUERIES, head=256, itemsize=2),
        TileRule(multistage(128, 32, 8), head=256, itemsize=2),
        TileRule(multistage(64, 32, 4, stages=1), head=576, itemsize=2),
        TileRule(multistage(64, 32, 4), head=64, itemsize=4),
        TileRule(multistage(64, 16, 4), head=256, itemsize=4),
        TileRule(multistage(64, 16, 4, stages=1, block_dv=128), head=576, itemsize=4),
    )


# A wave takes 32 queries of fp8: the instruction for 16 would need heads that are multiples of 64.
_FP8_RULES = (
    TileRule(multistage(32, 32, 1), queries=ONE_WAVE, keys=SHORT, head=128, itemsize=1),
    TileRule(multistage(64, 64, 2), queries=FEW_QUERIES, head=128, itemsize=1),
    TileRule(multistage(128, 64, 4), head=128, itemsize=1),
    TileRule(multistage(128, 32, 4), head=576, itemsize=1),
)

CDNA2_RULES, CDNA3_RULES, CDNA4_RULES = _cdna(32), _FP8_RULES + _cdna(32), _FP8_RULES + _cdna(64)

_FMA_RULES = (
    TileRule(multistage(64, 32, 4, rs=False), head=64, itemsize=4),
    TileRule(multistage(64, 16, 8, rs=False), head=128, itemsize=4),
    TileRule(multistage(32, 16, 4, stages=1, block_dv=128, rs=False), head=256, itemsize=4),
    TileRule(multistage(64, 16, 8, stages=1, block_dv=128), head=576, itemsize=4),
)

# RDNA 3 needs all of a query in each of its two lanes, which is too much to keep in registers.
RDNA3_RULES = (
    TileRule(multistage(16, 16, 1, rs=False), queries=ONE_WAVE, keys=SHORT, head=128, itemsize=2),
    TileRule(multistage(64, 32, 4, rs=False), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(multistage(128, 32, 8, rs=False), head=128, itemsize=2),
    TileRule(multistage(64, 16, 4, block_dv=128, rs=False), head=256, itemsize=2),
    TileRule(multistage(32, 16, 2, stages=1, block_dv=128, rs=False), head=576, itemsize=2),
    *_FMA_RULES,
)

RDNA4_RULES = (
    TileRule(multistage(16, 16, 1), queries=ONE_WAVE, keys=SHORT, head=128, itemsize=2),
    TileRule(multistage(64, 32, 4), queries=FEW_QUERIES, head=128, itemsize=2),
    TileRule(multistage(128, 64, 8), head=64, itemsize=2),
    TileRule(multistage(128, 32, 8), head=128, itemsize=2),
    TileRule(multistage(128, 32, 8, block_dv=128), head=256, itemsize=2),
    TileRule(multistage(32, 16, 2, stages=1, block_dv=128, rs=False), head=576, itemsize=2),
    *_FMA_RULES,
)
