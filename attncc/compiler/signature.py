"""Describes a graph to the runtime, which never sees its IR."""

from __future__ import annotations

import math
from collections.abc import Mapping

from attncc.core.dtypes import FROM_MLIR
from attncc.core.errors import ArgumentError
from attncc.core.options import LARGEST_FACTOR, LIMITS, SCORE_SHAPED
from attncc.dialects.core.values import Val
from attncc.dialects.graph import AttentionOp, BoundOp, GraphOp, NodeOp, OutputOp, ReadOp, SdpaOp, TensorOp, shape_of
from attncc.dialects.graph.append import AppendKvOp
from attncc.runtime.nodes import NodeSpec, Results, Shape, with_results
from attncc.runtime.signature import Signature, TensorSpec


def name_of(x: Val) -> str:
    """An input's own name, or one for a node's result, which `check_label` refuses to users."""
    if source := TensorOp.match(x.owner):
        return source.name
    node = NodeOp.defining(x)
    number = [op.operation for op in NodeOp.all_in(node.operation.block)].index(node.operation)
    return _name_of_result(number, node, x)


def _name_of_result(number: int, node: NodeOp, x: Val) -> str:
    return f"nodes[{number}]\u00a0{node.outputs[node.results.index(x)]}"


def _in_memory(x: Val) -> bool:
    return (source := TensorOp.match(x.owner)) is None or not source.by_value


def node_spec(node: AttentionOp) -> NodeSpec:
    given = {option: name_of(x) for option, x in node.tensors.items() if _in_memory(x)}
    indexed = [name for option, name in given.items() if option in (*SCORE_SHAPED, "block_mask")]
    reads = [*indexed, *(name_of(op.tensor) for op in ReadOp.all_in(node.operation) if _in_memory(op.tensor))]
    q, k, v = map(name_of, (node.q, node.k, node.v))
    window = node.window if isinstance(node, SdpaOp) else ()
    return NodeSpec(
        q,
        k,
        v,
        node.score_shape,
        tuple(dict.fromkeys(reads)),
        tuple(given),
        tuple(given.values()),
        tuple(x if isinstance(x, int) else name_of(node.tensors[x]) for x in window),
    )


def results_of(graph: GraphOp) -> Results:
    """The intermediates: results that another node takes, and all results of matmuls, softmaxes and the like."""
    return tuple(
        (_name_of_result(number, node, x), shape_of(x))
        for number, node in enumerate(NodeOp.all_in(graph.body))
        for x in node.results
        if not isinstance(node, AttentionOp | AppendKvOp) or not all(map(OutputOp.match, x.users))
    )


def shapes_in(graph: GraphOp, inputs: Mapping[str, Shape]) -> dict[str, Shape]:
    """The inputs' shapes, and the shapes of the intermediates that follow from them."""
    declared = [(op.name, op.shape) for op in TensorOp.all_in(graph.body)]
    return with_results(
        inputs, declared, [node_spec(node) for node in AttentionOp.all_in(graph.body)], results_of(graph)
    )


def signature_of(graph: GraphOp) -> Signature:
    nodes, options = AttentionOp.all_in(graph.body), dict[str, list[str]]()
    largest: dict[str, float] = {}
    for node in nodes:
        for option, x in node.tensors.items():
            if option in LIMITS:
                options.setdefault(name := name_of(x), []).append(option)
                largest[name] = min(largest.get(name, math.inf), LARGEST_FACTOR[node.accumulator])
    tensors = [
        TensorSpec(
            op.name,
            op.uid,
            FROM_MLIR[op.tensor.element],
            shape_of(op.tensor),
            op.strides,
            output=isinstance(op, OutputOp),
            by_value=isinstance(op, TensorOp) and op.by_value,
            options=tuple(options.get(op.name, ())),
            largest=largest.get(op.name),
        )
        for op in sorted(BoundOp.all_in(graph.body), key=lambda op: isinstance(op, OutputOp))
    ]
    if not any(spec.output for spec in tensors):
        raise ArgumentError(f"the graph {graph.name!r} has no output; name one with graph.output(result.o, 'o')")
    bounds = tuple((name, *range) for name, range in graph.bounds.items())
    return Signature(tuple(tensors), tuple(map(node_spec, nodes)), bounds, results_of(graph))
