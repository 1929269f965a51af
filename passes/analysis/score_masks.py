"""Finds the masks in scalar code that computes a score.

Before:  where(a, s, -inf) * 2 + where(b, -inf, 0)
After:   score_mod: s * 2 + 0    mask_mod: a & ~b

A select of minus infinity is a mask if its condition does not depend on the score, and only additions and positive
factors follow it. As under any mask, a NaN that would have been added to a masked score is then discarded.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.values import Val, constant
from attncc.dialects.graph import SdpaOp, YieldOp
from attncc.passes.clean_up import erase_unused
from attncc.passes.support.rewriting import Copier, backward_slice, dependents


def split_mask(block: ir.Block, sdpa: SdpaOp) -> None:
    """Gives `sdpa` the mods that together do what `block`, a score mod, does."""
    kept, (score, *indices) = _masking_selects(block), arguments(block)
    simplified = yielded(block)[0]
    while simplified in kept:
        simplified = operands(simplified.owner)[1 if kept[simplified] else 2]
    if simplified != score:
        with ir.InsertionPoint(mod := sdpa.add_block("score_mod", [x.type for x in arguments(block)])):
            YieldOp.create(_Unmasked(kept).inline(block, arguments(mod)))
        erase_unused(mod)
    if kept:
        conditions = dict.fromkeys((operands(select.owner)[0], side) for select, side in kept.items())
        with ir.InsertionPoint(mod := sdpa.add_block("mask_mod", [x.type for x in indices])):
            copier, keep = Copier(dict(zip(indices, arguments(mod), strict=True))), constant(True, "i1")
            copier.copy(backward_slice(block, [condition for condition, _ in conditions]))
            for condition, side in conditions:
                keep &= copier[condition] if side else ~copier[condition]
            YieldOp.create([keep])
        erase_unused(mod)


def _masking_selects(block: ir.Block) -> dict[Val, bool]:
    """Each select that masks a key, with the value that its condition has where the key is visible."""
    on_score, kept = dependents(block, arguments(block)[:1]), dict[Val, bool]()
    reached = yielded(block)  # minus infinity in any of these reaches the result, unless the key is masked anyway
    for x in reached:
        name, inputs = (x.owner.name, operands(x.owner)) if x.owner else ("", [])
        onward: Sequence[Val] = ()
        if name == "arith.select" and inputs[0] not in on_score and -math.inf in (y.constant for y in inputs[1:]):
            kept[x] = inputs[2].constant == -math.inf
            onward = [inputs[1 if kept[x] else 2]]
        elif name in ("arith.addf", "arith.subf"):
            onward = inputs if name == "arith.addf" else inputs[:1]
        elif name in ("arith.mulf", "arith.divf") and _is_positive(inputs[1]):
            onward = inputs[:1]
        elif name == "arith.mulf" and _is_positive(inputs[0]):
            onward = inputs[1:]
        reached += [y for y in dict.fromkeys(onward) if y not in reached]
    return kept


def _is_positive(x: Val) -> bool:
    return 0 < (x.constant or 0) < math.inf


class _Unmasked(Copier):
    def __init__(self, kept: dict[Val, bool]) -> None:
        super().__init__()
        self.kept = kept

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        if (side := self.kept.get(Val(operation.result))) is not None:
            return [self[operands(operation)[1 if side else 2]]]
        return super().rewrite(operation)
