"""Recognises Toeplitz tiles, which are constant along their diagonals, such as a relative-position index."""

from __future__ import annotations

from functools import cache

from attncc.dialects import tile
from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Val
from attncc.passes.support.rewriting import is_elementwise


def is_diagonal(index: Val) -> bool:
    """Whether element [r, c] provably depends on c - r alone."""

    @cache
    def slopes(x: Val) -> tuple[int, int] | None:
        """For an integer that is affine in the position: its increments per row and per column."""
        if not x.is_tile:
            return 0, 0
        if x.owner is None:
            return None
        if iota := tile.IotaOp.match(x.owner):
            return 1 - iota.axis, iota.axis
        if tile.BroadcastOp.match(x.owner) or x.owner.name == "arith.extsi":
            return slopes(operands(x.owner)[0])
        if x.owner.name not in ("arith.addi", "arith.subi"):
            return None
        (a, b), sign = map(slopes, operands(x.owner)), 1 if x.owner.name == "arith.addi" else -1
        return a and b and (a[0] + sign * b[0], a[1] + sign * b[1])

    @cache
    def follows(x: Val) -> bool:
        if (found := slopes(x)) is not None:
            return sum(found) == 0
        pointwise = x.owner is not None and (is_elementwise(x.owner) or tile.GatherOp.match(x.owner) is not None)
        return pointwise and all(map(follows, operands(x.owner)))

    return follows(index)
