"""Checks on the device the options' values that the host cannot read. An invalid one makes its heads' results NaN.

The check runs once for each program. A forward puts the NaN in its attention sink, which no mod or mask can hide, and a
backward in its output scale.
"""

from __future__ import annotations

from functools import reduce

from attncc.core.options import LARGEST_FACTOR, LIMITS, OPTIONS, ROUNDING_SLACK
from attncc.dialects.core.values import Val
from attncc.dialects.graph import SdpaOp, TensorOp
from attncc.passes.target import Target


def device_options(sdpa: SdpaOp, target: Target) -> list[str]:
    """The options with limits that are in device memory, or that another node computes."""

    def is_read(x: Val) -> bool:
        source = TensorOp.match(x.owner)
        return source is not None and (source.by_value or target.host_memory)

    return [name for name, x in sdpa.tensors.items() if name in LIMITS and not is_read(x)]


def are_valid(values: dict[str, Val], accumulator: str) -> Val:
    """`Limits.violated_by`, as device code, of the options' values for one head. NaN fails each comparison."""

    def is_valid(name: str, x: Val) -> Val:
        if choices := OPTIONS[name].choices:
            return reduce(Val.__or__, [x.eq(n) for n in range(len(choices))])
        if not x.is_float:
            return x >= LIMITS[name].least
        x = x.to("f64" if "f64" in (x.element, accumulator) else "f32")  # some devices have no f64
        least, most = LIMITS[name].within(LARGEST_FACTOR[accumulator] * ROUNDING_SLACK)
        return (x <= most) & (x.eq(0.0) | (x >= least) if least > 0 else x >= least)

    return reduce(Val.__and__, [is_valid(name, x) for name, x in values.items()])
