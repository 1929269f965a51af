"""Output buffer assignment: a result is stored in its output, even through transposes, or else in the workspace."""

from __future__ import annotations

from typing import NamedTuple

from attncc.dialects.core.values import Val
from attncc.dialects.graph import BoundOp, OutputOp, TensorOp
from attncc.dialects.graph.nodes import RearrangeOp, viewed_tensor


class OutputBuffer(NamedTuple):
    """`views` lead from the result to the output."""

    output: OutputOp
    views: tuple[RearrangeOp, ...]


def output_buffer_of(result: Val) -> OutputBuffer | None:
    """The nearest output that has each element of a computed result once."""
    paths: list[tuple[Val, tuple[RearrangeOp, ...]]] = [(result, ())]
    for x, views in paths:
        for user in x.users:
            if output := OutputOp.match(user):
                return OutputBuffer(output, views)
            if (view := RearrangeOp.match(user)) and not view.repeats:
                paths.append((view.result, (*views, view)))
    return None


def bound_behind(x: Val) -> BoundOp | None:
    """The caller's tensor that holds `x`, unless the workspace does."""
    x = viewed_tensor(x)
    return TensorOp.match(x.owner) or (buffer.output if (buffer := output_buffer_of(x)) else None)
