"""The accuracy that every kernel must reach.

Each block of 16 rows of an output is judged alone, against float64. It may have twice the error that a low-precision
baseline has there, plus 1e-5 of its largest value. The baseline can be lucky, in a block of few values or where terms
cancel, so a block may instead have the error that rounding alone can cause, which `attncc.testing.rounding` bounds.

NaN and infinities must be where float64 has them, or where its allowance reaches past the output's type.
An amax may be as far off as the values that it is the largest of.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from attncc.core import dtypes
from attncc.core.errors import ArgumentError
from attncc.dialects.core.values import Val
from attncc.dialects.graph import NodeOp, OutputOp, SdpaOp, TensorOp
from attncc.dialects.graph.nodes import ArrayOp
from attncc.frontend.graph import Graph
from attncc.passes.support.rewriting import uses_of
from attncc.testing.reference import EXACT, Arithmetic, as_numpy, evaluate, largest_of, saturate
from attncc.testing.rounding import P_SCALES
from attncc.testing.scalar_ops import Array, round_to

BLOCK_ROWS = 16
_FLOOR = 1e-5  # of a block's largest value
_NO_CORRECT_DIGITS = 0.25  # a relative error that only cancellation explains


class Accuracy(NamedTuple):
    """The largest error in the block of an output that uses most of its allowance.

    It is infinite if a NaN or an infinity is misplaced.
    """

    error: float
    allowed: float

    @property
    def passes(self) -> bool:
        return self.error <= self.allowed

    @property
    def share(self) -> float:
        """The error as a fraction of the allowance."""
        return self.error / self.allowed if self.allowed else math.inf if self.error else 0.0


def worst(measured: Iterable[Accuracy]) -> Accuracy:
    return max(measured, key=lambda x: x.share)


def _round_to_tf32(x: Array) -> Array:
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**11), exponent - 11)


def _baseline_arithmetic(node: NodeOp) -> Arithmetic:
    if isinstance(node, ArrayOp):
        return Arithmetic(dtypes.NUMPY[node.accumulator], lambda x: x)
    assert isinstance(node, SdpaOp)
    real, operand = dtypes.NUMPY[node.accumulator], node.mma_dtype or dtypes.FROM_MLIR[node.q.element]
    if operand == "tf32":
        return Arithmetic(real, _round_to_tf32)

    def rounded(x: Array) -> Array:
        return round_to(saturate(x, operand), dtypes.NUMPY[operand]).astype(real, copy=False)

    return Arithmetic(real, rounded, P_SCALES.get(operand, 1.0))


@np.errstate(all="ignore")
def _baseline_values(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    types = {tensor.name: dtypes.NUMPY[tensor.dtype] for tensor in graph.tensors}
    outputs = evaluate(graph, inputs, _baseline_arithmetic, rounds=True)
    return {name: round_to(x, types[name]) for name, x in outputs.items()}


def low_precision_baseline(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Unfused attention with scores and mods in the accumulator's type, and all else rounded as the graph says."""
    outputs = _baseline_values(graph, inputs)
    return outputs | largest_of(graph, outputs)


def _block_max(x: Array) -> Array:
    """The largest finite magnitude in each block of rows of [..., rows, columns]."""
    rows = np.abs(np.atleast_2d(x)).max(axis=-1, initial=0, where=np.isfinite(x))
    return np.maximum.reduceat(rows, np.arange(0, rows.shape[-1], BLOCK_ROWS), axis=-1).ravel()


def _estimated_bounds(baseline_errors: Array, sizes: Array) -> Array:
    """Allows each block the baseline's worst relative error in any block, up to its worst absolute error."""
    cancels = baseline_errors >= _NO_CORRECT_DIGITS * sizes
    relative = (baseline_errors / sizes).max(initial=0, where=~cancels)
    scaled = 2 * np.minimum(relative * sizes, baseline_errors.max())
    return scaled + _FLOOR * np.where(cancels, sizes.max(), sizes)


@np.errstate(all="ignore")
def _allowances(exact: Array, baseline: Array, bounds: Array | None, estimates: bool) -> Array:
    errors, sizes = _block_max(baseline.astype(np.float64) - exact), _block_max(exact)
    allowed = 2 * errors + _FLOOR * sizes
    if bounds is not None:
        allowed = np.maximum(allowed, _block_max(bounds))
    return np.maximum(allowed, _estimated_bounds(errors, sizes)) if estimates else allowed


@np.errstate(all="ignore")
def _measure(found: Array, exact: Array, allowed: Array) -> Accuracy:
    if (overflowed := np.isinf(found) & np.isfinite(exact)).any():  # it stands for the nearest value that overflows
        info = ml_dtypes.finfo(found.dtype)
        least = float(info.max) * (1 + float(info.eps) / 4)
        nearest = np.where(found > 0, np.maximum(exact, least), np.minimum(exact, -least))
        found = np.where(overflowed, nearest, found.astype(np.float64))
    found = found.astype(np.float64)
    in_place = np.where(np.isfinite(exact), np.isfinite(found), (found == exact) | (np.isnan(found) & np.isnan(exact)))
    if not in_place.all():
        return Accuracy(math.inf, float(allowed.max()))
    errors = _block_max(found - exact)
    block = np.lexsort((allowed, np.where(errors > 0, errors / allowed, 0)))[-1]
    return Accuracy(float(errors[block]), float(allowed[block]))


def measure(found: Array, exact: Array, baseline: Array, bounds: Array | None = None) -> Accuracy:
    """Measures arrays [..., rows, columns]. Without `bounds`, it estimates them from the baseline's errors."""
    if not exact.size:
        return Accuracy(0.0, 0.0)
    exact = exact.astype(np.float64, copy=False)
    return _measure(found, exact, _allowances(exact, baseline, bounds, estimates=bounds is None))


def _as_rows(result: Val, x: Array) -> Array:
    """A result as [..., rows, columns], so that no block holds rows of two heads."""
    node = NodeOp.defining(result)
    name = node.outputs[node.results.index(result)]
    if name in ("o", "amax_o", "dq", "dk", "dv"):
        return x.swapaxes(0, 1) if x.ndim == 3 else x  # packed
    if name in ("lse", "max", "sum_exp", "amax_s"):
        return x[..., None]
    return x.reshape(-1, 1, 1) if name == "dsinks" else x


def _takes_only_inputs(result: Val) -> bool:
    return all(TensorOp.match(x.owner) for x in uses_of(NodeOp.defining(result).operation) if x.is_tile)


class Expected:
    """What a graph's outputs must be for some inputs. `shapes` has the shape of each."""

    def __init__(self, graph: Graph, inputs: Mapping[str, Any]) -> None:
        bounds: dict[Val, Array] = {}
        self._exact, baseline = (
            evaluate(graph, inputs, lambda node: EXACT, bounds=bounds),
            _baseline_values(graph, inputs),
        )
        self._largest = largest_of(graph, self._exact)
        self.shapes = {name: x.shape for name, x in (self._exact | self._largest).items()}
        self._results = {op.name: op.source for op in OutputOp.all_in(graph._op.body)}
        self._graph, self._allowed = graph, {}  # the graph owns those values
        for name, result in self._results.items():
            rows = partial(_as_rows, result)
            exact, known = rows(self._exact[name].astype(np.float64, copy=False)), result in bounds
            self._allowed[name] = (
                _allowances(
                    exact,
                    rows(baseline[name]),
                    rows(bounds[result]) if known else None,
                    estimates=not (known and _takes_only_inputs(result)),  # bounds leave out other nodes' rounding
                )
                if exact.size
                else np.zeros(1)
            )

    def check(self, outputs: Mapping[str, Any]) -> dict[str, Accuracy]:
        measured = {}
        for name, shape in self.shapes.items():
            if name not in outputs:
                raise ArgumentError(f"outputs lacks {name}; it must hold {', '.join(self.shapes)}")
            found, allowed = as_numpy(name, outputs[name]), self._allowed[name]
            if found.shape != shape:
                raise ArgumentError(f"{name} has shape {found.shape}; it must be {shape}")
            if (largest := self._largest.get(name)) is not None:
                measured[name] = _measure(found, largest, allowed.max(keepdims=True))
            elif found.size:
                exact = self._exact[name].astype(np.float64, copy=False)
                rows = partial(_as_rows, self._results[name])
                measured[name] = _measure(rows(found), rows(exact), allowed)
            else:
                measured[name] = Accuracy(0.0, 0.0)
        return measured


def check(graph: Graph, inputs: Mapping[str, Any], outputs: Mapping[str, Any]) -> dict[str, Accuracy]:
    """Measures every element of each of the graph's outputs."""
    return Expected(graph, inputs).check(outputs)
