"""The memory layout of a call's results. An adapter chooses the one that it returns, which saves it a copy."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, TypeAlias

from attncc.runtime.arrays import dense_strides

# Contiguous as [B, H, S, D]; as [B, S, H, D]; or with the axes in the order of an input's strides.
ResultLayout: TypeAlias = Literal["dense", "bshd", "inputs"]


def result_strides(layout: ResultLayout, shape: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """In elements, for `out`, `dq`, `dk` or `dv`. `like` holds the strides of q, or of the gradient's input."""
    if layout == "dense" or len(shape) != 4:
        return dense_strides(shape)
    outer = (0, 2, 1) if layout == "bshd" else sorted(range(3), key=lambda axis: (like[axis] != 0, -abs(like[axis])))
    order = [*outer, 3]
    strides = dense_strides([shape[axis] for axis in order])
    return tuple(strides[order.index(axis)] for axis in range(4))
