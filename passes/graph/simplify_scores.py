"""simplify-scores: folds constant factors and forms FMAs, to cut the work for each score.

Before:  score: tanh((s * 0.123 + bias) / 0.8) * 0.8
After:   score: tanh(fma(s, 0.123, bias) * 1.25)    factor: 0.8

Factors that are the same for the whole head are multiplied together, a product that is only added to becomes a fused
multiply-add, and the last factor moves to its own hook. Only values that depend on the score are touched: they carry
rounding already. An op that keep-precision has marked stays as it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val, fma
from attncc.dialects.flash import FlashBackwardOp, FlashOp, GradReadOp
from attncc.dialects.graph import YieldOp
from attncc.dialects.graph.mods import WIDE, GradientRuleOp
from attncc.passes.support.hooks import add_hook, require_scalar_code, varying_within_group
from attncc.passes.support.rewriting import Copier, backward_slice, dependents, is_exact, replace
from attncc.passes.target import Target

_FOLDED = ("arith.mulf", "arith.divf", "arith.addf", "arith.subf")


def simplify_scores(module: ir.Module, target: Target) -> None:
    for flash in FlashOp.all_in(module.operation):
        if flash.factor is None:
            require_scalar_code(flash)
            _simplify(flash)


def _simplify(flash: FlashOp) -> None:
    block = flash.score
    *body, end = ops_of(block)
    # The backward scales dK after the GQA sum, so the factor may not vary in the group, nor require grad.
    kept_apart = varying_within_group(block, arguments(block)[2]) if isinstance(flash, FlashBackwardOp) else set()
    folder = _Folder(block, kept_apart | {read.result for read in GradReadOp.all_in(block)})
    with ir.InsertionPoint(end), end.location:
        folder.copy(body)
        score = folder[yielded(block)[0]]
        score, factor = folder.scaled.get(score, (score, None))
        YieldOp.create([score])
    replace(end)
    if factor is not None:

        def head_factor(b: Val, h: Val) -> Val:
            copier = Copier(dict(zip(arguments(block)[1:3], (b, h), strict=True)))
            copier.copy(backward_slice(block, [factor]))
            return copier[factor]

        add_hook(flash, "factor", head_factor, *(x.element for x in arguments(block)[:2]))


class _Folder(Copier):
    def __init__(self, block: ir.Block, kept_apart: set[Val]) -> None:
        super().__init__()
        self.is_backward = FlashBackwardOp.match(block.owner.operation) is not None
        s, _, _, i, j = arguments(block)
        self.on_score, self.varying = dependents(block, [s]), dependents(block, [s, i, j, *kept_apart])
        self.per_score = dependents(block, [s, i, j])
        self.scaled: dict[Val, tuple[Val, Val]] = {}  # a new value, as (something, a factor of the whole head)

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        name = operation.name
        if (rule := GradientRuleOp.match(operation)) and not self.is_backward:
            return [self[rule.value]]
        is_free = not is_exact(operation) and WIDE not in operation.attributes
        if name in _FOLDED and is_free and Val(operation.result) in self.on_score:
            x, y = operands(operation)
            if name in ("arith.mulf", "arith.addf") and x not in self.on_score:
                x, y = y, x
            if name == "arith.mulf" and y not in self.varying:
                return [self._scale(self[x], self[y])]
            if name == "arith.divf" and y not in self.varying:
                return [self._scale(self[x], 1.0 / self[y])]
            if name == "arith.divf" and y not in self.per_score:  # a learned divisor, or one of a head in a GQA group
                return [self[x] * (1.0 / self[y])]
            if name in ("arith.addf", "arith.subf") and self[x] in self.scaled and len(x.users) == 1:
                return [fma(*self.scaled[self[x]], self[y] if name == "arith.addf" else -self[y])]
            if name == "arith.subf" and self[y] in self.scaled and len(y.users) == 1:
                unscaled, factor = self.scaled[self[y]]
                return [fma(unscaled, -factor, self[x])]
        return super().rewrite(operation)

    def _scale(self, x: Val, factor: Val) -> Val:
        if x in self.scaled:
            x, earlier = self.scaled[x]
            factor = earlier * factor
        product = x * factor
        if product != x:
            self.scaled[product] = (x, factor)
        return product
