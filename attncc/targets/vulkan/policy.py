"""Tile sizes for Vulkan devices, by shape. The first rule that fits the shape and the device is taken."""

from __future__ import annotations

from dataclasses import replace

from attncc.passes.target import FEW_QUERIES, TileRule, Tiling

SHORT = 64  # keys
PLAIN_THREADS = 128  # every device allows that many, and every subgroup size divides it


def _tiling(rows: int, keys: int, warps: int, slots: int = 2, columns: int = 256, held: bool = True) -> Tiling:
    return Tiling(rows, keys, block_dv=columns, warps=warps, stages=slots, lhs_in_registers=held)


# Both by the rows of a matrix. Devices with 16 give a lane about 256 registers. Intel's, with 8, give it 128.
SUBGROUPS = {16: (32,), 8: (8, 16)}
MATRIX_RULES = {
    16: (
        TileRule(_tiling(32, 32, 2), queries=16, keys=SHORT, head=128, itemsize=2),
        TileRule(_tiling(64, 32, 4), queries=FEW_QUERIES, head=64, itemsize=2),
        TileRule(_tiling(128, 32, 4), head=64, itemsize=2),
        TileRule(_tiling(64, 32, 4), head=128, itemsize=2),
        TileRule(_tiling(64, 32, 4, slots=1), head=128, itemsize=2),
        TileRule(_tiling(64, 16, 4), head=256, itemsize=2),
        TileRule(_tiling(64, 16, 4, slots=1, columns=128), head=576, itemsize=2),
    ),
    8: (
        TileRule(_tiling(8, 16, 1, slots=1, columns=64, held=False), queries=8, keys=SHORT, head=128, itemsize=2),
        TileRule(_tiling(32, 16, 4, columns=64, held=False), queries=FEW_QUERIES, head=128, itemsize=2),
        TileRule(_tiling(128, 32, 16, columns=64, held=False), head=64, itemsize=2),
        TileRule(_tiling(128, 16, 16, columns=64, held=False), head=128, itemsize=2),
        TileRule(_tiling(32, 16, 4, columns=64, held=False), head=128, itemsize=2),
        TileRule(_tiling(64, 16, 8, slots=1, columns=64, held=False), head=256, itemsize=2),
        TileRule(_tiling(32, 16, 4, slots=1, columns=64, held=False), head=256, itemsize=2),
        TileRule(_tiling(32, 16, 4, slots=1, columns=64, held=False), head=576, itemsize=2),
        TileRule(_tiling(8, 16, 1, slots=1, columns=64, held=False), head=576, itemsize=2),
    ),
}

# For f32 operands. Four lanes share a row, so a block covers 32 rows at once; `plain_rules` fills in the warps.
_PLAIN_RULES = (
    TileRule(_tiling(32, 32, 1, slots=1, held=False), queries=32, head=64, itemsize=4),
    TileRule(_tiling(64, 16, 1, slots=1, held=False), head=64, itemsize=4),
    TileRule(_tiling(32, 16, 1, slots=1), head=128, itemsize=4),
    TileRule(_tiling(32, 16, 1, slots=1, columns=128), head=256, itemsize=4),
    TileRule(_tiling(32, 8, 1, slots=1, columns=192), head=576, itemsize=4),
)


def plain_rules(subgroup: int) -> tuple[TileRule, ...]:
    return tuple(replace(x, tiling=replace(x.tiling, warps=PLAIN_THREADS // subgroup)) for x in _PLAIN_RULES)


def matrix_rules(rows: int, subgroup: int) -> tuple[TileRule, ...]:
    """A rule's columns of v are for the narrowest subgroup of its table. One twice as wide holds twice as many."""
    more = subgroup // SUBGROUPS[rows][0]
    return tuple(replace(x, tiling=replace(x.tiling, block_dv=x.tiling.block_dv * more)) for x in MATRIX_RULES[rows])
