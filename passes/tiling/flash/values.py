"""How a forward divides the columns of V: over programs, and within a program over its column parts."""

from __future__ import annotations

from attncc.dialects import tile
from attncc.dialects.core.values import Val
from attncc.dialects.flash import FlashOp
from attncc.passes.target import Target, Tiling

from .node import Program, round_up
from .shared_kv import is_v_in_k


class ValueColumns:
    """A program owns `per_program` columns of O, and each of its column parts `per_part` of those."""

    def __init__(self, flash: FlashOp, target: Target, tiling: Tiling, d_v: int) -> None:
        self.parts = tiling.column_parts
        shares = -(-d_v // (tiling.block_dv * self.parts)) * self.parts
        self.per_part = round_up(-(-d_v // shares), tile.SliceOp.COLUMNS if self.parts > 1 else target.head_multiple)
        self.per_program = self.per_part * self.parts
        whole_slices = d_v % self.per_program == 0 == self.per_part % tile.SliceOp.COLUMNS
        self.in_k = whole_slices and is_v_in_k(flash, target)

    def first_of_part(self, column: Val) -> Val:
        """`column` is the program's first."""
        return column + tile.PartOp.build() * self.per_part if self.parts > 1 else column

    def load(self, program: Program, key: Val, column: Val, k: Val) -> Val:
        """The part's tile of V. `key` and `column` are the program's first, and `k` is the step's tile of K."""
        if self.in_k:
            return tile.SliceOp.build(k, self.first_of_part(column), self.per_part)
        v = program.load("v", key, column, self.per_program).to(k.element)
        return tile.SliceOp.build(v, tile.PartOp.build() * self.per_part, self.per_part) if self.parts > 1 else v
