"""The accuracy that every kernel must reach.

Against float64, an output may have twice the error of a plain implementation that rounds to the same types, plus
1e-5 of its largest value. NaN and infinities must be where float64 has them, or where it overflows the output's type.
An amax may be as far off as the values that it is the largest of: the error of one number would be a matter of luck.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from attncc import dtypes
from attncc.dialects.graph import NodeOp, SdpaOp
from attncc.dialects.nodes import ArrayOp
from attncc.errors import ArgumentError
from attncc.frontend.graph import Graph
from attncc.scalar_ops import Array, round_to
from attncc.unfused import EXACT, Arithmetic, as_numpy, evaluate, largest_of, saturate

# The largest power of two of each fp8 type. Weights are at most 1, and unlifted most of them would round to 0.
_LIFTS = {"f8e4m3": 2.0**8, "f8e5m2": 2.0**15}


class Accuracy(NamedTuple):
    """The largest error of any element of one output, which is infinite if a NaN or an infinity is misplaced."""

    error: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed


def _round_to_tf32(x: Array) -> Array:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def _plain_arithmetic(node: NodeOp) -> Arithmetic:
    if isinstance(node, ArrayOp):
        return Arithmetic(dtypes.NUMPY[node.accumulator], lambda x: x)
    assert isinstance(node, SdpaOp)
    real, operand = dtypes.NUMPY[node.accumulator], node.mma_dtype or dtypes.FROM_MLIR[node.q.element]
    if operand == "tf32":
        return Arithmetic(real, _round_to_tf32)

    def rounded(x: Array) -> Array:
        return round_to(saturate(x, operand), dtypes.NUMPY[operand]).astype(real, copy=False)

    return Arithmetic(real, rounded, _LIFTS.get(operand, 1.0))


@np.errstate(all="ignore")
def _plain_values(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    types = {tensor.name: dtypes.NUMPY[tensor.dtype] for tensor in graph.tensors}
    outputs = evaluate(graph, inputs, _plain_arithmetic, rounds=True)
    return {name: round_to(x, types[name]) for name, x in outputs.items()}


def plain(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Unfused attention with scores and mods in the accumulator's type, and all else rounded as the graph says."""
    outputs = _plain_values(graph, inputs)
    return outputs | largest_of(graph, outputs)


@np.errstate(all="ignore")
def measure(found: Array, exact: Array, yardstick: Array) -> Accuracy:
    exact = exact.astype(np.float64, copy=False)
    if (infinite := np.isinf(found)).any():
        exact = np.where(infinite & (found == round_to(exact, found.dtype)), found.astype(np.float64), exact)
    finite = np.isfinite(exact)
    found, plain_error = found.astype(np.float64), np.abs(yardstick.astype(np.float64) - exact)
    allowed = 2 * plain_error.max(initial=0, where=np.isfinite(plain_error))
    allowed += 1e-5 * np.abs(exact).max(initial=0, where=finite)
    in_place = np.where(finite, np.isfinite(found), (found == exact) | (np.isnan(found) & np.isnan(exact))).all()
    return Accuracy(float(np.abs(found - exact).max(initial=0, where=finite) if in_place else np.inf), float(allowed))


class Expected:
    """What a graph's outputs must be for some inputs. `shapes` has the shape of each."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Any]) -> None:
        self._exact, self._yardstick = evaluate(graph, inputs, lambda node: EXACT), _plain_values(graph, inputs)
        self._largest = largest_of(graph, self._exact)
        self.shapes = {name: x.shape for name, x in (self._exact | self._largest).items()}

    def check(self, outputs: Mapping[str, Any]) -> dict[str, Accuracy]:
        measured = {}
        for name, shape in self.shapes.items():
            if name not in outputs:
                raise ArgumentError(f"outputs lacks {name}; it must hold {', '.join(self.shapes)}")
            found, exact, yardstick = as_numpy(name, outputs[name]), self._exact[name], self._yardstick[name]
            if found.shape != shape:
                raise ArgumentError(f"{name} has shape {found.shape}; it must be {shape}")
            if (largest := self._largest.get(name)) is not None:
                allowed = measure(yardstick, exact, yardstick).allowed
                measured[name] = Accuracy(measure(found, largest, largest).error, allowed)
            else:
                measured[name] = measure(found, exact, yardstick)
        return measured


def check(graph: Graph, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Accuracy]:
    """Measures every element of each of the graph's outputs."""
    return Expected(graph, inputs).check(outputs)
