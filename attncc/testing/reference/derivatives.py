"""Reverse-mode differentiation of a score mod's region, in NumPy.

Each adjoint carries a mask of where it is live. A `where` clears that mask on the side not taken, so an infinite
or NaN derivative there is never multiplied by 0.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.graph import ReadOp
from attncc.dialects.graph.mods import tie_of
from attncc.testing.scalar_ops import Array

from .mods import compile_steps, narrowed, places

# From the result y and the operands, the derivative by each operand. An op that is not here passes no gradient.
_PARTIALS: dict[str, Callable[..., tuple[Any, ...]]] = {
    "arith.addf": lambda y, a, b: (1, 1),
    "arith.subf": lambda y, a, b: (1, -1),
    "arith.mulf": lambda y, a, b: (b, a),
    "arith.divf": lambda y, a, b: (1 / b, -y / b),
    "arith.negf": lambda y, a: (-1,),
    "arith.extf": lambda y, a: (1,),
    "arith.truncf": lambda y, a: (1,),
    "arith.select": lambda y, condition, a, b: (0, 1, 1),
    "arith.minimumf": lambda y, a, b: (1, 1),
    "arith.maximumf": lambda y, a, b: (1, 1),
    "arith.remf": lambda y, a, b: (1, np.rint((y - a) / b)),
    "attn.add_gradient": lambda y, value, source, slope: (1, slope, 0),
    "math.absf": lambda y, a: (np.sign(a),),
    "math.exp": lambda y, a: (y,),
    "math.exp2": lambda y, a: (y * math.log(2),),
    "math.expm1": lambda y, a: (np.exp(a),),
    "math.log": lambda y, a: (1 / a,),
    "math.log2": lambda y, a: (1 / (a * math.log(2)),),
    "math.log10": lambda y, a: (1 / (a * math.log(10)),),
    "math.log1p": lambda y, a: (1 / (1 + a),),
    "math.tanh": lambda y, a: (1 - y * y,),
    "math.sin": lambda y, a: (np.cos(a),),
    "math.cos": lambda y, a: (-np.sin(a),),
    "math.sqrt": lambda y, a: (0.5 / y,),
    "math.powf": lambda y, a, b: (np.where(b == 0, 0, b * a ** (b - 1)), np.where(a == 0, 0, y * np.log(a))),
}
# For ops that select, each operand's share of the gradient. `tie` is the first one's where the two are equal.
_TAKEN: dict[str, Callable[..., tuple[Any, ...]]] = {
    "arith.select": lambda tie, condition, a, b: (False, condition, ~condition),
    "arith.minimumf": lambda tie, a, b: (np.where(a == b, tie, ~(a > b)), np.where(a == b, 1 - tie, ~(b > a))),
    "arith.maximumf": lambda tie, a, b: (np.where(a == b, tie, ~(a < b)), np.where(a == b, 1 - tie, ~(b < a))),
    "attn.add_gradient": lambda tie, value, source, slope: (True, slope != 0, False),
}


class Share(NamedTuple):
    """What one read adds to the gradient of a capture: `values` at `places`, which broadcast to them."""

    capture: int
    places: tuple[Array, ...]
    values: Array


class _ForwardStep(NamedTuple):
    op: str
    function: Callable[..., Array]
    inputs: list[int]
    capture: int | None
    tie: float


class Differentiated:
    """A score mod and its VJP. Values are numbered as by `compile_steps`, so the score is 0."""

    def __init__(self, block: ir.Block, tensors: Mapping[Val, Array], captures: list[Val], real: np.dtype[Any]) -> None:
        self.real, self.shapes = real, [tensors[x].shape for x in captures]
        (steps, self.result), self.steps = compile_steps(block, tensors, real), dict[int, _ForwardStep]()
        for slot, (operation, step) in enumerate(zip(ops_of(block), steps, strict=False), len(block.arguments)):
            read = ReadOp.match(operation)
            capture = captures.index(read.tensor) if read and read.tensor.is_float else None
            self.steps[slot] = _ForwardStep(operation.name, *step, capture, tie_of(operation))

    def values(self, *given: Array) -> list[Array]:
        values = list(given)
        for step in self.steps.values():
            values.append(step.function(*(values[slot] for slot in step.inputs)))
        values[self.result] = narrowed(values[self.result], self.real)
        return values

    def pull_back(self, values: list[Array], adjoint: Array, live: Array) -> tuple[Array, list[Share]]:
        """The VJP: from the result's adjoint, which is 0 where it is not live, to the score's and the captures'."""
        adjoints, shares = {self.result: (adjoint, live)}, []
        for slot, step in reversed(self.steps.items()):
            if slot not in adjoints:
                continue
            (outer, alive), inputs = adjoints.pop(slot), [values[n] for n in step.inputs]
            if step.capture is not None:
                shares.append(Share(step.capture, places(inputs, self.shapes[step.capture]), outer))
            elif step.op in _PARTIALS:
                taken = _TAKEN[step.op](step.tie, *inputs) if step.op in _TAKEN else (True,) * len(inputs)
                for n, partial, part in zip(step.inputs, _PARTIALS[step.op](values[slot], *inputs), taken, strict=True):
                    (total, reached), used = adjoints.get(n, (0, False)), alive & (part != 0)
                    inner = np.where(used, outer * np.asarray(partial * part, self.real), 0)
                    adjoints[n] = total + inner, reached | used
        return adjoints[0][0] if 0 in adjoints else np.zeros_like(adjoint), shares
