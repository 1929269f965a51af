"""One element of a graph's tensor as scalar code: pointwise nodes and transposes, traced back to what is in memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

from attncc.dialects.core.control import operands
from attncc.dialects.core.types import FLOAT_BITS
from attncc.dialects.core.values import Val
from attncc.dialects.graph import shape_of
from attncc.dialects.graph.nodes import NEW_AXIS, ArrayOp, PointwiseOp, RearrangeOp, wide_element
from attncc.passes.support.rewriting import Copier

Axes = tuple[int, ...]  # an indexing map: the root's axis for each axis of a tensor, or NEW_AXIS for a broadcast one
Access = tuple[Val, Axes]


def can_inline(node: ArrayOp) -> bool:
    """A pointwise node with an fp8 result is not inlined: it must saturate, and only a store does that."""
    return isinstance(node, RearrangeOp) or (isinstance(node, PointwiseOp) and FLOAT_BITS.get(node.result.element) != 8)


def _broadcast_access(x: Val, axes: Axes) -> Access:
    shape = shape_of(x)
    return x, tuple(NEW_AXIS if size == 1 else axes[axis] for axis, size in enumerate(shape, -len(shape)))


def _sources(node: ArrayOp, axes: Axes) -> list[Access]:
    if isinstance(node, RearrangeOp):
        moved = dict(zip(node.source_axes, axes, strict=True))
        return [(node.x, tuple(moved.get(axis, NEW_AXIS) for axis in range(len(node.x.shape))))]
    return [_broadcast_access(x, axes) for x in operands(node.operation)]


class Expression:
    """`root`, with `rank` axes, as a function of its `leaves`: the tensors that no inlined node gives."""

    def __init__(self, root: Val, rank: int) -> None:
        self.root = _broadcast_access(root, tuple(range(rank)))
        wanted: defaultdict[Val, dict[Axes, None]] = defaultdict(dict, {root: {self.root[1]: None}})
        self.steps: list[tuple[ArrayOp, Axes]] = []
        assert root.owner is not None
        for node in reversed(ArrayOp.all_in(root.owner.block)):
            for axes in wanted.pop(node.result, ()) if can_inline(node) else ():
                self.steps.insert(0, (node, axes))
                for x, along in _sources(node, axes):
                    wanted[x][along] = None
        self.leaves = [(x, axes) for x, ways in wanted.items() for axes in ways]

    def emit(self, leaf: Callable[[Val, Axes], Val]) -> Val:
        """Emits one element of the root. `leaf` emits the load of one element of a leaf."""
        values = {access: _widen(leaf(*access)) for access in self.leaves}
        for node, axes in self.steps:
            inputs = [values[access] for access in _sources(node, axes)]
            value = inputs[0]
            if isinstance(node, PointwiseOp):
                (value,) = Copier().inline(node.body, inputs)
                value = value if value.is_float else _widen(value.to(node.result.element))
            values[node.result, axes] = value
        return values[self.root]


def _widen(x: Val) -> Val:
    return x.to(wide_element(x.element))
