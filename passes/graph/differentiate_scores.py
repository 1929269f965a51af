"""differentiate-scores: derives a backward's gradient hook from its score hook, in reverse mode.

Before:  score: tanh(s + grad_read bias[i, j])
After:   gradient(s, seed): t = tanh(s + bias[i, j]);  z = seed * (1 - t * t);  accumulate(z, bias[i, j]);  yield z

The seed (the cotangent) is 0 at a masked key, and a `where` hands 0 to the side not taken. The derivative there
may be infinite or NaN, so a product with one is a select unless the derivative is known to be finite.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial, reduce

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import error_at, ops_of
from attncc.dialects.core.values import Val, apply, constant, fma, where
from attncc.dialects.flash import AccumulateOp, FlashBackwardOp, GradReadOp
from attncc.dialects.graph.mods import WIDE, AddGradientOp, DetachOp, tie_of
from attncc.passes.support.hooks import add_hook, varying_within_group
from attncc.passes.support.rewriting import Copier, backward_slice, dependents
from attncc.passes.target import Target


def _share(operation: ir.Operation, position: int, x: Val, y: Val) -> Val:
    """An operand's share of a min's or max's gradient. As in PyTorch, a NaN gives a whole share to each side."""
    mine, other = (y, x) if position else (x, y)
    low, high = (other, mine) if operation.name == "arith.minimumf" else (mine, other)
    tie = 1 - tie_of(operation) if position else tie_of(operation)
    share = where(low < high if tie else low <= high, 0.0, constant(1.0, x.element))
    return share if tie in (0, 1) else where(x.eq(y), tie, share)


def _power_by_base(x: Val, y: Val, r: Val) -> Val:
    return where(y.eq(0.0), 0.0, y * apply("math.powf", x, y - 1.0))


# For each operand, its derivative from the operands and the result r.
PARTIALS: dict[str, tuple[Callable[..., Val | float], ...]] = {
    "arith.addf": (lambda x, y, r: 1.0, lambda x, y, r: 1.0),
    "arith.subf": (lambda x, y, r: 1.0, lambda x, y, r: -1.0),
    "arith.negf": (lambda x, r: -1.0,),
    "arith.extf": (lambda x, r: 1.0,),
    "arith.truncf": (lambda x, r: 1.0,),
    "arith.mulf": (lambda x, y, r: y, lambda x, y, r: x),
    "math.fma": (lambda x, y, z, r: y, lambda x, y, z, r: x, lambda x, y, z, r: 1.0),
    "arith.divf": (lambda x, y, r: 1.0 / y, lambda x, y, r: -r * (1.0 / y)),
    "arith.remf": (lambda x, y, r: 1.0, lambda x, y, r: apply("math.roundeven", (r - x) / y)),
    "math.absf": (lambda x, r: (x > 0.0).to(x.element) - (x < 0.0).to(x.element),),
    "math.exp": (lambda x, r: r,),
    "math.exp2": (lambda x, r: r * math.log(2),),
    "math.expm1": (lambda x, r: r + 1.0,),
    "math.log": (lambda x, r: 1.0 / x,),
    "math.log2": (lambda x, r: 1.0 / (x * math.log(2)),),
    "math.log10": (lambda x, r: 1.0 / (x * math.log(10)),),
    "math.log1p": (lambda x, r: 1.0 / (x + 1.0),),
    "math.tanh": (lambda x, r: fma(-r, r, 1.0),),
    "math.sin": (lambda x, r: apply("math.cos", x),),
    "math.cos": (lambda x, r: -apply("math.sin", x),),
    "math.sqrt": (lambda x, r: 0.5 / r,),
    "math.powf": (_power_by_base, lambda x, y, r: where(x.eq(0.0), 0.0, r * apply("math.log", x))),
    AddGradientOp.NAME: (lambda *_: 1.0, lambda value, source, slope, r: slope),
}
_NO_GRADIENT = ("math.floor", "math.ceil", "math.roundeven", DetachOp.NAME)
_EXTREMES = ("arith.minimumf", "arith.maximumf")
_CHOICES = ("arith.select", *_EXTREMES, AddGradientOp.NAME)
_LINEAR = ("arith.mulf", "math.fma", "arith.addf", "arith.subf")
_FINITE = ("arith.addf", "arith.subf", "arith.negf", "arith.mulf", "math.fma", "math.tanh")


def differentiate_scores(module: ir.Module, target: Target) -> None:
    for flash in FlashBackwardOp.all_in(module.operation):
        flash.require(not flash.narrowed, "has narrow hooks; run differentiate-scores before narrow-types")
        if flash.gradient is None:
            scaled, factors = _scaled_product(flash.score)
            add_hook(flash, "gradient", partial(_gradient, flash.score, scaled))
            if factors:
                add_hook(flash, "gradient_scale", partial(_product_of, flash.score, factors))


def _scaled_product(score: ir.Block) -> tuple[Val, list[Val]]:
    """The last value of the form `q @ k.T * factors + anything`, with factors that a GQA group shares; and those.

    The epilogue applies them. Folded into dS, a factor such as scale / softcap would underflow an f16 MMA operand.
    """
    (x, _, h, i, j), factors = arguments(score), list[Val]()
    varying = dependents(score, [x, i, j, *(read.result for read in GradReadOp.all_in(score))])
    varying |= varying_within_group(score, h)
    while len(x.users) == 1 and (user := x.users[0]).name in _LINEAR and operands(user)[0] == x:
        if user.name in ("arith.mulf", "math.fma"):
            if operands(user)[1] in varying:
                break
            factors.append(operands(user)[1])
        x = Val(user.result)
    return x, factors


def _product_of(score: ir.Block, factors: list[Val], b: Val, h: Val) -> Val:
    copier = Copier(dict(zip(arguments(score)[1:3], (b, h), strict=True)))
    copier.copy(backward_slice(score, factors))
    return reduce(Val.__mul__, copier.each(factors))


def _gradient(score: ir.Block, scaled: Val, product: Val, seed: Val, *indices: Val) -> Val:
    forward, body, (s, _, _, i, j) = Copier(), ops_of(score)[:-1], arguments(score)
    forward.inline(score, [product, *indices])
    sources = [s, *(read.result for read in GradReadOp.all_in(score))]
    active, varying = dependents(score, sources), dependents(score, [s, i, j])
    # Values made from q @ k.T and per-head constants, by ops that keep them finite.
    known_finite = {s}
    for operation in body:
        if operation.name in _FINITE and all(x in known_finite or x not in varying for x in operands(operation)):
            known_finite.add(Val(operation.result))

    adjoints, gated = {yielded(score)[0]: seed}, set[Val]()  # gated: values that a select may discard
    for operation in reversed(body):
        result, inputs = Val(operation.result), operands(operation)
        if (adjoint := adjoints.get(result)) is None or result not in active or operation.name in _NO_GRADIENT:
            continue
        with operation.location:
            if read := GradReadOp.match(operation):
                AccumulateOp.create([adjoint, read.tensor, *forward.each(read.indices)], output=read.output)
                continue
            for position, x in enumerate(inputs[:2] if AddGradientOp.match(operation) else inputs):
                if x in active and x.is_float:
                    values = forward.each([*inputs, result])
                    slope = None if operation.name == "arith.select" else _slope(operation, position, values)
                    finite = result not in gated and (result in known_finite or _per_head(operation, position, varying))
                    if result in gated or operation.name in _CHOICES:
                        gated.add(x)
                    if slope is None:
                        share = where(values[0], *((adjoint, 0.0) if position == 1 else (0.0, adjoint)))
                    elif isinstance(slope, float) or finite:
                        share = adjoint * slope
                    else:
                        share = where(adjoint.eq(0.0), 0.0, adjoint * slope)
                    adjoints[x] = adjoints[x] + share if x in adjoints else share
    return adjoints.get(scaled, constant(0.0, "f64"))


def _slope(operation: ir.Operation, position: int, values: list[Val]) -> Val | float:
    if operation.name in _EXTREMES:
        slope: Val | float = _share(operation, position, *values[:2])
    elif operation.name in PARTIALS:
        slope = PARTIALS[operation.name][position](*values)
    else:
        raise error_at(operation, "score_mod uses this on a value that needs a gradient, and it has no derivative")
    if isinstance(slope, float):
        return slope
    if WIDE in operation.attributes:
        _keep_wide(slope, values)
    return slope.to("f64")


def _keep_wide(slope: Val, given: list[Val]) -> None:
    """The derivative of an op in f64, such as the cosine of a large angle, needs f64 as much as the op does."""
    if slope not in given and slope.constant is None and (operation := slope.owner) is not None:
        operation.attributes[WIDE] = ir.BoolAttr.get(True)
        for x in operands(operation):
            _keep_wide(x, given)


def _per_head(operation: ir.Operation, position: int, varying: set[Val]) -> bool:
    """Whether the derivative is a factor that is the same for the whole head."""
    return operation.name in ("arith.mulf", "math.fma") and operands(operation)[1 - position] not in varying
