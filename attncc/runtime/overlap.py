"""Whether strided arrays share bytes. Only addresses are compared, so this serves device arrays too."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from attncc.core.errors import ArgumentError

from .arrays import Array

_MAX_WORK = 100_000  # the exact problem is NP-hard; layouts that are met in practice take a few steps
_MAX_DISTANCES = 64


def overlap(a: Array, b: Array) -> bool:
    """Exact, except that layouts too tangled to decide count as overlapping."""
    try:
        return bool(np.shares_memory(a.view(), b.view(), max_work=_MAX_WORK))  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return True


def overlap_check(
    layouts: Sequence[Array],
    places: Sequence[int],
    written: Sequence[int],
    labels: Sequence[str],
    role: str = "the output ",
) -> Callable[[Sequence[int]], None]:
    """A function of a call's addresses, which raises if one of the `written` arrays overlaps another array.

    `layouts[n]` lies at `addresses[places[n]]`. The distance between two arrays settles nearly every pair. For
    interleaved ones, such as the k and v halves of a cache, the exact answer at that distance is remembered.
    """
    spans, pairs = [x.span for x in layouts], []
    for n in written:
        for other, (low, high) in enumerate(spans):
            if high and spans[n][1] and (other < n or other not in written):
                pairs.append((places[n], places[other], low - spans[n][1], high - spans[n][0], (n, other)))
    apart: set[tuple[tuple[int, int], int]] = set()

    def decide(pair: tuple[int, int], *addresses: int) -> None:
        found = (layouts[n] for n in pair)
        a, b = (Array(at, x.shape, x.strides, x.dtype, "", None, True) for at, x in zip(addresses, found, strict=True))
        if overlap(a, b):
            raise ArgumentError(f"{role}{labels[pair[0]]} overlaps {labels[pair[1]]}; it must have memory of its own")
        if len(apart) >= _MAX_DISTANCES:
            apart.clear()
        apart.add((pair, a.address - b.address))

    def check(addresses: Sequence[int]) -> None:
        for a, b, least, most, pair in pairs:
            if least < addresses[a] - addresses[b] < most and (pair, addresses[a] - addresses[b]) not in apart:
                decide(pair, addresses[a], addresses[b])

    return check


def has_nested_strides(array: Array) -> bool:
    """Whether each stride steps over all that the smaller ones span, as in any slice or transpose of a dense array."""
    reach = array.itemsize
    axes = [(abs(stride), size) for stride, size in zip(array.strides, array.shape, strict=True) if size > 1]
    for stride, size in sorted(axes):
        if stride < reach:
            return not array.size
        reach += stride * (size - 1)
    return True


def overlaps_itself(array: Array) -> bool:
    return not has_nested_strides(array) and any(_overlaps_along(array, axis) for axis in range(len(array.shape)))


def _overlaps_along(array: Array, axis: int) -> bool:
    """Two elements that first differ along `axis` can be shifted until one has index 0 on it and on all before it."""
    size, inner, strides = array.shape[axis], array.shape[axis + 1 :], array.strides[axis:]
    first = replace(array, shape=(1, *inner), strides=strides)
    return overlap(first, replace(first, address=array.address + strides[0], shape=(size - 1, *inner)))
