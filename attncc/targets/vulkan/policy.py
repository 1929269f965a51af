"""Tile sizes for Vulkan devices, by shape. The first rule that fits the shape and the device is taken."""

from __future__ import annotations

from dataclasses import replace

from attncc.passes.target import FEW_QUERIES, TileRule, multistage

SHORT = 64  # keys
PLAIN_THREADS = 128  # every device allows that many, and every subgroup size divides it


# Both are keyed by the cooperative matrix's M. With M = 16 a lane has about 256 registers; with Intel's 8, it has 128.
SUBGROUPS = {16: (32,), 8: (8, 16)}
MATRIX_RULES = {
    16: (
        TileRule(multistage(32, 32, 2), queries=16, keys=SHORT, head=128, itemsize=2),
        TileRule(multistage(64, 32, 4), queries=FEW_QUERIES, head=64, itemsize=2),
        TileRule(multistage(128, 32, 4), head=64, itemsize=2),
        TileRule(multistage(64, 32, 4), head=128, itemsize=2),
        TileRule(multistage(64, 32, 4, stages=1), head=128, itemsize=2),
        TileRule(multistage(64, 16, 4), head=256, itemsize=2),
        TileRule(multistage(64, 16, 4, stages=1, block_dv=128), head=576, itemsize=2),
    ),
    8: (
        TileRule(multistage(8, 16, 1, stages=1, block_dv=64, rs=False), queries=8, keys=SHORT, head=128, itemsize=2),
        TileRule(multistage(32, 16, 4, block_dv=64, rs=False), queries=FEW_QUERIES, head=128, itemsize=2),
        TileRule(multistage(128, 32, 16, block_dv=64, rs=False), head=64, itemsize=2),
        TileRule(multistage(128, 16, 16, block_dv=64, rs=False), head=128, itemsize=2),
        TileRule(multistage(32, 16, 4, block_dv=64, rs=False), head=128, itemsize=2),
        TileRule(multistage(64, 16, 8, stages=1, block_dv=64, rs=False), head=256, itemsize=2),
        TileRule(multistage(32, 16, 4, stages=1, block_dv=64, rs=False), head=256, itemsize=2),
        TileRule(multistage(32, 16, 4, stages=1, block_dv=64, rs=False), head=576, itemsize=2),
        TileRule(multistage(8, 16, 1, stages=1, block_dv=64, rs=False), head=576, itemsize=2),
    ),
}

# For f32 FMAs. Four lanes share a row, so a block covers 32 rows at once; `plain_rules` fills in the warps.
_PLAIN_RULES = (
    TileRule(multistage(32, 32, 1, stages=1, rs=False), queries=32, head=64, itemsize=4),
    TileRule(multistage(64, 16, 1, stages=1, rs=False), head=64, itemsize=4),
    TileRule(multistage(32, 16, 1, stages=1), head=128, itemsize=4),
    TileRule(multistage(32, 16, 1, stages=1, block_dv=128), head=256, itemsize=4),
    TileRule(multistage(32, 8, 1, stages=1, block_dv=192), head=576, itemsize=4),
)


def plain_rules(subgroup: int) -> tuple[TileRule, ...]:
    return tuple(replace(x, tiling=replace(x.tiling, warps=PLAIN_THREADS // subgroup)) for x in _PLAIN_RULES)


def matrix_rules(rows: int, subgroup: int) -> tuple[TileRule, ...]:
    """A rule's `block_dv` is for the narrowest subgroup of its table. One twice as wide holds twice as many."""
    more = subgroup // SUBGROUPS[rows][0]
    return tuple(replace(x, tiling=replace(x.tiling, block_dv=x.tiling.block_dv * more)) for x in MATRIX_RULES[rows])
