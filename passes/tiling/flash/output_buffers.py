"""Where a node's result is stored: in an output if it is one, even by way of transposes, and else in the workspace."""

from __future__ import annotations

from typing import NamedTuple

from attncc.dialects.core.values import Val
from attncc.dialects.graph import BoundOp, OutputOp, TensorOp
from attncc.dialects.graph.nodes import RearrangeOp, viewed_tensor


class Home(NamedTuple):
    """`views` lead from the result to the output."""

    output: OutputOp
    views: tuple[RearrangeOp, ...]


def home_of(result: Val) -> Home | None:
    """The nearest output that has each element of a computed result once."""
    paths: list[tuple[Val, tuple[RearrangeOp, ...]]] = [(result, ())]
    for x, views in paths:
        for user in x.users:
            if output := OutputOp.match(user):
                return Home(output, views)
            if (view := RearrangeOp.match(user)) and not view.repeats:
                paths.append((view.result, (*views, view)))
    return None


def bound_behind(x: Val) -> BoundOp | None:
    """The caller's tensor that holds `x`, unless the workspace does."""
    x = viewed_tensor(x)
    return TensorOp.match(x.owner) or (home.output if (home := home_of(x)) else None)
