"""A Lipschitz bound: how much the score and factor hooks magnify an error in the product of q and k.

For tanh(fma(s, a, bias[i, j])) with the factor c, it is |a| * |c|. A step function, or a product with something that
varies within a head, has no such bound.
"""

from __future__ import annotations

import math

from attncc.dialects.core.control import arguments, operands, results, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val, apply, constant, maximum
from attncc.dialects.flash import FlashOp
from attncc.passes.support.hooks import add_hook, copy_without_hooks
from attncc.passes.support.rewriting import Copier, backward_slice, dependents

from .inlining import Hooks

# Each changes by at most as much as the operand that changes most.
_NON_EXPANSIVE = ("arith.negf", "arith.minimumf", "arith.maximumf", "math.absf", "math.tanh", "math.sin", "math.cos")
Parts = list[tuple[Val, Val | None]]  # operands that depend on the product, each with its multiplier if it has one


def _parts(name: str, inputs: list[Val], on_product: set[Val], varying: set[Val]) -> Parts | None:
    if name in ("arith.mulf", "math.fma"):
        pairs = [(x, y) for x, y in (inputs[:2], inputs[1::-1]) if x in on_product]
        if any(y in varying for _, y in pairs):
            return None
        return [*pairs, *((x, None) for x in inputs[2:] if x in on_product)]
    chooses = name == "arith.select" and inputs[0] not in on_product
    if chooses or name in (*_NON_EXPANSIVE, "arith.addf", "arith.subf"):
        return [(x, None) for x in inputs if x in on_product]
    return None


def _chain(flash: FlashOp) -> dict[Val, tuple[Parts, bool]] | None:
    """For each value between the product and the score, its parts and whether their changes add up."""
    s, _, _, i, j = arguments(flash.score)
    on_product, varying, chain = dependents(flash.score, [s]), dependents(flash.score, [s, i, j]), {}
    for operation in ops_of(flash.score)[:-1]:
        if (result := results(operation)[0]) in on_product:
            if (parts := _parts(operation.name, operands(operation), on_product, varying)) is None:
                return None
            chain[result] = parts, operation.name not in (*_NON_EXPANSIVE, "arith.select")
    return chain


def has_bounded_slope(flash: FlashOp) -> bool:
    return _chain(flash) is not None


def slope_of(hooks: Hooks) -> Val:
    """The bound for the head of `hooks`. It is infinite if there is no bound."""
    flash, real = hooks.flash, hooks.flash.accumulator
    if (chain := _chain(flash)) is None:
        return constant(math.inf, real)

    def slope(b: Val, h: Val) -> Val:
        s, *head = arguments(flash.score)[:3]
        copier, slopes = Copier(dict(zip(head, (b, h), strict=True))), {s: constant(1.0, real)}
        copier.copy(
            backward_slice(flash.score, [by for parts, _ in chain.values() for _, by in parts if by is not None])
        )
        for result, (parts, adds) in chain.items():
            first, *others = (slopes[x] * (1.0 if by is None else apply("math.absf", copier[by])) for x, by in parts)
            for other in others:
                first = first + other if adds else maximum(first, other)
            slopes[result] = first
        return slopes.get(yielded(flash.score)[0], constant(0.0, real))

    holder = copy_without_hooks(flash)  # only a hook can read tensors
    add_hook(holder, "factor", slope, real, "i32")
    assert holder.factor is not None
    (found,) = hooks.of_head(holder.factor)
    holder.operation.erase()
    return found if flash.factor is None else found * apply("math.absf", hooks.of_head(flash.factor)[0])
