"""Options in memory that the host does not read: a value that it would refuse makes the node's results NaN.

The test is made once a program. A forward takes the NaN from its sink, which no mod or mask can hide, and a backward
from its gain.
"""

from __future__ import annotations

from functools import reduce

from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant
from attncc.dialects.graph import ReadOp, SdpaOp, TensorOp
from attncc.dialects.graph.sdpa import LARGEST_FACTOR
from attncc.passes.target import Target
from attncc.runtime.scalars import CHECKED_OPTIONS, ROUNDING


def unread_options(sdpa: SdpaOp, target: Target) -> dict[str, Val]:
    """Those in a device's memory, and those that another node computes."""

    def is_read(x: Val) -> bool:
        source = TensorOp.match(x.owner)
        return source is not None and (source.by_value or target.host_memory)

    return {name: x for name, x in sdpa.tensors.items() if name in CHECKED_OPTIONS and not is_read(x)}


def are_valid(options: dict[str, Val], accumulator: str) -> Val:
    """The rules of `runtime.scalars.check_option`. NaN fails each comparison."""

    def is_valid(name: str, tensor: Val) -> Val:
        x = ReadOp.create([tensor, *(constant(0, "i64") for _ in tensor.shape)], [parse_type(tensor.element)]).result
        if not x.is_float:
            return x.eq(0) | x.eq(1) if name == "align" else x >= -1
        x = x.to("f64" if "f64" in (x.element, accumulator) else "f32")  # some devices have no f64
        largest = LARGEST_FACTOR[accumulator] * ROUNDING
        return (x <= largest) & (x.eq(0.0) | (x >= 1 / largest) if name == "softcap" else x >= -largest)

    return reduce(Val.__and__, [is_valid(name, x) for name, x in options.items()])
