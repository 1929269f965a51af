"""Copies host arrays whose strides or alignment a kernel cannot take."""

from __future__ import annotations

import numpy as np

from attncc.core.errors import ArgumentError

from .allocation import copy_with_strides
from .arrays import HOST, Array, dense_strides
from .overlap import overlaps_itself
from .signature import TensorSpec

_SPARSE_SPAN_BYTES = 64 << 20


def in_graph_order(spec: TensorSpec, array: Array, strides: tuple[int, ...]) -> Array:
    copy = copy_with_strides(array, strides)
    bits = f"u{array.itemsize}"
    if overlaps_itself(copy) and not np.array_equal(copy.view().view(bits), array.view().view(bits)):
        raise ArgumentError(
            f"{spec.label} has the strides {spec.strides} in the graph, so its elements share memory; "
            "the array that was given must repeat its values likewise"
        )
    return copy


def strides_for_gpu(spec: TensorSpec, array: Array) -> tuple[int, ...] | None:
    """The strides to repack to before an upload, if the elements are misaligned or the span is mostly gaps."""
    if array.device != HOST:
        if not array.elements_aligned:
            raise ArgumentError(f"{spec.label} is misaligned; on a GPU, elements must lie at multiples of their size")
        return None
    sparse = spec.strides is None and array.buffer_bytes > _SPARSE_SPAN_BYTES + 4 * array.size * array.itemsize
    if array.elements_aligned and not sparse:
        return None
    if spec.strides is not None:
        return array.steps
    stored = [size if step else 1 for size, step in zip(array.shape, array.steps, strict=True)]
    return tuple(n * bool(step) for n, step in zip(dense_strides(stored, array.itemsize), array.steps, strict=True))
