"""fuse-attention: matches matmul, softmax, matmul, and fuses them into one `attn.sdpa`. Drops unused nodes.

Before:  matmul(softmax(where(keep, matmul(q * 0.5, transpose(k)) + bias, -inf)), v)
After:   sdpa(q, k, v) {scale = 0.5}  score_mod: s + bias[b, h, i, j]  mask_mod: keep[b, h, i, j]

All the pointwise code that leads to the softmax moves into the mods, including code that only builds a bias or a mask.
It declines when the scores or the weights are needed elsewhere, when there are more than two batch axes, and when the
target's attention does not take the head sizes or so many tensors.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from iree.compiler import ir

from attncc.core.variant import MAX_DIM
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import itemsize, parse_type
from attncc.dialects.core.values import Val, constant
from attncc.dialects.graph import (
    MAX_HEAD_SIZE,
    MAX_MOD_OPS,
    Dim,
    GraphOp,
    NodeOp,
    ReadOp,
    SdpaOp,
    YieldOp,
    graph_tensor_type,
    shape_of,
)
from attncc.dialects.graph.attention import is_narrow_cache
from attncc.dialects.graph.nodes import NEW_AXIS, MatmulOp, PointwiseOp, SoftmaxOp, TransposeOp, ViewOp, common_float
from attncc.passes.analysis.elements import Axes, Expression, can_inline
from attncc.passes.analysis.score_masks import split_mask
from attncc.passes.support.rewriting import replace
from attncc.passes.target import Target

RANK = 4
OWN_BINDINGS = 5  # q, k, v, the result and the workspace
FOLDED_SCALES = (1e-12, 1e12)  # the product of two is still a scale that a node takes


def fuse_attention(module: ir.Module, target: Target) -> None:
    for graph in GraphOp.all_in(module.operation):
        _drop_unused(graph)
        fused = True
        while fused:
            found = (_match(node, target) for node in MatmulOp.all_in(graph.body))
            if fused := (attention := next(filter(None, found), None)) is not None:
                _fuse(attention)
                _drop_unused(graph)


def _drop_unused(graph: GraphOp) -> None:
    for node in reversed(NodeOp.all_in(graph.body)):
        if not any(result.users for result in node.results):
            node.operation.erase()


@dataclass(frozen=True)
class _Attention:
    """softmax(scores) @ v, where the scores are a function of `product`, which is `scale * q @ k.T`.

    `k` is stored [keys, dim], or [dim, keys] if `k_transposed`. Both matmuls take their operands as `operand`.
    """

    last: MatmulOp
    product: Val
    scores: Expression
    q: Val
    k: Val
    v: Val
    k_transposed: bool
    scale: float
    operand: str
    real: str


def _match(last: MatmulOp, target: Target) -> _Attention | None:
    weights = last.a
    while len(weights.users) == 1 and (cast := PointwiseOp.match(weights.owner)) and _factor_of(cast) == 1:
        weights = cast.inputs[0]
    softmax = SoftmaxOp.match(weights.owner)
    if softmax is None or len(weights.users) != 1 or len(last.shape) > RANK or 0 in last.shape:
        return None
    scores = Expression(softmax.x, RANK)
    products = (MatmulOp.match(x.owner) for x, _ in scores.leaves)
    first = next((node for node in products if node and _feeds_only(node, scores, softmax)), None)
    if first is None:
        return None
    (q, q_scale), (k, k_scale) = _unscaled(first.a), _unscaled(first.b)
    if transpose := TransposeOp.match(k.owner):
        k, k_scale = _unscaled(transpose.x, k_scale)
    v = _unscaled(last.b, only_casts=True)[0]
    operand = common_float(x.element for x in (q, k, v, last.a))
    nodes = [first, softmax, last, *(node for node, _ in scores.steps)]
    real = "f64" if any(node.accumulator == "f64" for node in nodes) else "f32"
    heads = [size for size in (shape_of(q)[-1], last.shape[-1]) if isinstance(size, int) and 1 <= size <= MAX_HEAD_SIZE]
    size = itemsize(target.operand_type(operand, None))
    code = sum(len(ops_of(node.body)) + 2 for node, _ in scores.steps if isinstance(node, PointwiseOp))
    if (
        len(heads) < 2
        or not {operand, real} <= set(target.elements)
        or target.tiling_for(MAX_DIM, MAX_DIM, max(heads), size, bias_tile=True) is None
        or len({x for x, _ in scores.leaves}) - 1 > target.max_bindings - OWN_BINDINGS
        or code > MAX_MOD_OPS // 2
    ):
        return None
    return _Attention(last, first.result, scores, q, k, v, transpose is None, q_scale * k_scale, operand, real)


def _feeds_only(product: MatmulOp, scores: Expression, softmax: SoftmaxOp) -> bool:
    """Whether the product, and all that is made of it, goes element by element into the softmax and nowhere else."""
    made, users = {product.result}, {softmax.operation}
    for node, _ in scores.steps:
        if isinstance(node, PointwiseOp) and not made.isdisjoint(node.inputs):
            made.add(node.result)
            users.add(node.operation)
    return all(users.issuperset(x.users) for x in made)


def _factor_of(node: PointwiseOp) -> float | None:
    """The number that the node multiplies a float by, if that is all it does. A cast's is 1."""
    if len(node.inputs) != 1 or not (node.inputs[0].is_float and node.result.is_float and can_inline(node)):
        return None
    (x,), (y,) = arguments(node.body), yielded(node.body)
    if x == y or y.owner is None or y.owner.name not in ("arith.mulf", "arith.divf"):
        return 1.0 if x == y else None
    lhs, rhs = operands(y.owner)
    if y.owner.name == "arith.divf":
        return 1 / rhs.constant if lhs == x and rhs.constant else None
    return rhs.constant if lhs == x else lhs.constant if rhs == x else None


def _unscaled(x: Val, scale: float = 1.0, *, only_casts: bool = False) -> tuple[Val, float]:
    """Strips constant factors and widening casts off `x`. A narrowing cast stays: it sets the MMA dtype."""
    while (node := PointwiseOp.match(x.owner)) and (factor := _factor_of(node)) is not None:
        widens = common_float([node.inputs[0].element, x.element]) == x.element
        if not widens or not FOLDED_SCALES[0] <= math.fabs(scale * factor) <= FOLDED_SCALES[1]:
            break
        if only_casts and factor != 1:
            break
        x, scale = node.inputs[0], scale * factor
    return x, scale


def _fuse(found: _Attention) -> None:
    last = found.last
    batch, heads, queries, d_v = (1, 1, *last.shape)[-RANK:]
    keys, d_qk = shape_of(found.v)[-2], shape_of(found.q)[-1]

    def heads_of(x: Val) -> Dim:
        return (1, *shape_of(x))[-3]

    with ir.InsertionPoint(last.operation), last.operation.location:
        q = _converted(found.q, found.operand)
        k, v = (x if is_narrow_cache(x.element, q.element) else _converted(x, q.element) for x in (found.k, found.v))
        inputs = [
            _broadcast(q, (batch, heads, queries, d_qk)),
            _broadcast(k, (batch, heads_of(k), keys, d_qk), transposed=found.k_transposed),
            _broadcast(v, (batch, heads_of(v), keys, d_v)),
        ]
        type = graph_tensor_type((batch, heads, queries, d_v), last.result.element)
        attributes = {"outputs": ["o"], "scale": found.scale, "compute_dtype": "f64" if found.real == "f64" else None}
        draft, sdpa = (SdpaOp.create(inputs, [type], **attributes) for _ in range(2))
        split_mask(_add_score_mod(draft, found), sdpa)
        draft.operation.erase()
        o = sdpa.result
        if len(last.shape) < RANK:
            o = ViewOp.build([o], o.element, axes=tuple(range(RANK))[-len(last.shape) :], shape=last.shape).result
    replace(last.operation, [o])


def _converted(x: Val, element: str) -> Val:
    if x.element == element:
        return x
    cast = PointwiseOp.build([x], element)
    with ir.InsertionPoint(body := cast.add_block("body", [parse_type("f64")])):
        YieldOp.create(arguments(body))
    return cast.result


def _broadcast(x: Val, shape: Sequence[Dim], *, transposed: bool = False) -> Val:
    """`x`, or its transpose, broadcast to `shape`."""
    source = shape_of(x)
    if source == shape and not transposed:
        return x
    axes = [NEW_AXIS] * (RANK - len(source)) + list(range(len(source)))
    if transposed:
        axes[-2:] = reversed(axes[-2:])
    axes = [axis if axis != NEW_AXIS and source[axis] == n else NEW_AXIS for axis, n in zip(axes, shape, strict=True)]
    return ViewOp.build([x], x.element, axes=axes, shape=shape).result


def _add_score_mod(sdpa: SdpaOp, found: _Attention) -> ir.Block:
    block = sdpa.add_block("score_mod", [parse_type(element) for element in ("f64", *["i64"] * RANK)])
    score, *indices = arguments(block)

    def leaf(x: Val, axes: Axes) -> Val:
        if x == found.product:
            return score
        at = [constant(0, "i64") if axis == NEW_AXIS else indices[axis] for axis in axes]
        return ReadOp.create([x, *at], [parse_type(x.element)]).result

    with ir.InsertionPoint(block):
        YieldOp.create([found.scores.emit(leaf)])
    return block
