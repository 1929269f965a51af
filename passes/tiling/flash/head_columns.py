"""How a backward divides the columns of a head, for heads too wide to be held whole.

A gradient's columns are split over programs, and within a program over its column parts. S and dP still need the whole
head, and get it in one of two ways:

    `Tiling.block_d`       both operands are loaded a chunk of columns at a time, again in each step. It fits anywhere
    `Tiling.slices_head`   whole tiles are loaded once, and a gradient's matmul takes a slice of one of them
"""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.values import Val
from attncc.passes.target import Target, Tiling

from .node import round_up


def split_columns(size: int, tiling: Tiling, target: Target) -> tuple[int, int]:
    """Over how many programs a gradient's columns are split, and how many each column part of a program takes."""
    shares = -(-size // (tiling.block_dv * tiling.column_parts)) * tiling.column_parts
    width = round_up(-(-size // shares), head_multiple(tiling, target))
    return -(-size // (width * tiling.column_parts)), width


def head_multiple(tiling: Tiling, target: Target) -> int:
    return tile.SliceOp.COLUMNS if tiling.slices_head else target.head_multiple


def first_column(tiling: Tiling, program: Val, width: int) -> Val:
    """Of this column part, in that one of the programs which share the rows."""
    return (program * tiling.column_parts + tile.PartOp.build() if tiling.column_parts > 1 else program) * width


def padded_size(size: int, tiling: Tiling, target: Target) -> int:
    """The columns of all the parts of all the programs."""
    programs, width = split_columns(size, tiling, target)
    return programs * tiling.column_parts * width
