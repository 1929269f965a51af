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

Axes = tuple[int, ...]  # for each axis of a tensor, the one of the root that runs along it; NEW_AXIS if none does
Place = tuple[Val, Axes]


def can_inline(node: ArrayOp) -> bool:
    """An fp8 result saturates, which only its store does."""
    return isinstance(node, RearrangeOp) or (isinstance(node, PointwiseOp) and FLOAT_BITS.get(node.result.element) != 8)


def _trailing(x: Val, axes: Axes) -> Place:
    shape = shape_of(x)
    return x, tuple(NEW_AXIS if size == 1 else axes[axis] for axis, size in enumerate(shape, -len(shape)))


def _sources(node: ArrayOp, axes: Axes) -> list[Place]:
    if isinstance(node, RearrangeOp):
        moved = dict(zip(node.source_axes, axes, strict=True))
        return [(node.x, tuple(moved.get(axis, NEW_AXIS) for axis in range(len(node.x.shape))))]
    return [_trailing(x, axes) for x in operands(node.operation)]


class Expression:
    """`root`, with `rank` axes, as a function of its `leaves`: the tensors that no inlined node gives."""

    def __init__(self, root: Val, rank: int) -> None:
        self.root = _trailing(root, tuple(range(rank)))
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
        """`leaf` gives an element of one of the leaves."""
        values = {place: _widen(leaf(*place)) for place in self.leaves}
        for node, axes in self.steps:
            inputs = [values[place] for place in _sources(node, axes)]
            value = inputs[0]
            if isinstance(node, PointwiseOp):
                (value,) = Copier().inline(node.body, inputs)
                value = value if value.is_float else _widen(value.to(node.result.element))
            values[node.result, axes] = value
        return values[self.root]


def _widen(x: Val) -> Val:
    return x.to(wide_element(x.element))
