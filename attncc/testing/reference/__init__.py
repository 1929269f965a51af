"""Naive attention in NumPy: all of a row's scores, then its softmax, then the product with v.

In float64 this is `attncc.reference`. It shares no arithmetic with the passes: only the graph and what scalar ops mean.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from typing import Any

import numpy as np

from attncc.core.errors import ArgumentTypeError
from attncc.dialects.core.values import Val
from attncc.dialects.graph import NodeOp, OutputOp, SdpaOp, TensorOp
from attncc.dialects.graph.backward import SdpaBackwardOp
from attncc.dialects.graph.nodes import ArrayOp
from attncc.frontend.graph import Graph
from attncc.passes.support.rewriting import backward_slice, uses_of
from attncc.testing.scalar_ops import DTYPES, Array, round_to

from .binding import as_numpy, bind
from .bounds import BoundedFormula, BoundedGradientFormula
from .formula import Arithmetic, Formula, saturate
from .gradients import GradientFormula, forward_results
from .nodes import compute

__all__ = ["EXACT", "Arithmetic", "as_numpy", "evaluate", "fill_forward_results", "largest_of", "reference", "saturate"]

EXACT = Arithmetic(np.dtype(np.float64), lambda x: x)


def reference(graph: Graph, /, **inputs: Any) -> dict[str, Array]:
    """The graph's outputs by name, computed and returned in float64."""
    outputs = evaluate(graph, inputs, lambda node: EXACT)
    return outputs | largest_of(graph, outputs)


def _is_amax(x: Val) -> bool:
    node = NodeOp.defining(x)
    return node.outputs[node.results.index(x)].startswith("amax")


def _largest(values: Array, amax: Val) -> Array:
    return values.max(initial=0).reshape(amax.shape)


def largest_of(graph: Graph, outputs: Mapping[str, Array]) -> dict[str, Array]:
    """The amax outputs, from what `evaluate` gives for them."""
    return {
        op.name: _largest(outputs[op.name], op.source) for op in OutputOp.all_in(graph._op.body) if _is_amax(op.source)
    }


def evaluate(
    graph: Graph,
    inputs: Mapping[str, Any],
    arithmetic: Callable[[NodeOp], Arithmetic],
    *,
    rounds: bool = False,
    bounds: dict[Val, Array] | None = None,
) -> dict[str, Array]:
    """The outputs by name. For an amax output it gives the values before the max is taken.

    With `rounds`, each result is rounded to its type before another node takes it. `bounds` receives, for each result
    of an attention node, how far that node's own rounding can move each element.
    """
    if not isinstance(graph, Graph):
        raise ArgumentTypeError(f"graph was {type(graph).__name__}; it must be an attncc.Graph")
    arrays, body = bind(graph, inputs), graph._op.body
    tensors, computed = {op.result: arrays[op.name] for op in TensorOp.all_in(body)}, dict[Val, Array]()
    outputs = OutputOp.all_in(body)
    for node in filter(None, map(NodeOp.match, backward_slice(body, [output.source for output in outputs]))):
        if isinstance(node, ArrayOp):
            found = {node.result: compute(node, tensors, arithmetic(node).real)}
        elif bounds is not None:
            bounded = BoundedGradientFormula if isinstance(node, SdpaBackwardOp) else BoundedFormula
            found = (steps := bounded(node, tensors, arithmetic(node))).results()  # type: ignore[arg-type]
            bounds |= steps.bounds(found)
        else:
            assert isinstance(node, SdpaOp)
            formula = GradientFormula if isinstance(node, SdpaBackwardOp) else Formula
            found = formula(node, tensors, arithmetic(node)).results()  # type: ignore[arg-type]
        computed |= found
        for x, values in found.items():
            values = _largest(values, x) if _is_amax(x) else values
            tensors[x] = round_to(values, DTYPES[x.element]) if rounds and x.is_float else values
    return {output.name: computed[output.source] for output in outputs}


@np.errstate(all="ignore")
def fill_forward_results(graph: Graph, inputs: Mapping[str, Any], keep: Collection[str] = ()) -> None:
    """Overwrites the NumPy arrays that are `o` and `lse` of a backward node, but for those named in `keep`."""
    for node in SdpaBackwardOp.all_in(graph._op.body):
        if not all(TensorOp.match(x.owner) for x in uses_of(node.operation) if x.is_tile):
            continue  # other nodes compute what it takes
        arrays = bind(graph, inputs)
        tensors = {op.result: arrays[op.name] for op in TensorOp.all_in(graph._op.body)}
        for x, found in forward_results(node, tensors, EXACT).items():
            if (name := TensorOp.defining(x).name) not in keep:
                inputs[name][...] = round_to(found, inputs[name].dtype).reshape(inputs[name].shape)
