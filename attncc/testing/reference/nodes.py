"""The nodes besides attention, on whole arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from attncc.core import dtypes
from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Val
from attncc.dialects.graph.nodes import ArrayOp, MatmulOp, PointwiseOp, SoftmaxOp, TransposeOp, wide_element
from attncc.testing.scalar_ops import DTYPES, Array

from .formula import saturate
from .mods import mod_function


@np.errstate(all="ignore")
def compute(node: ArrayOp, tensors: Mapping[Val, Array], real: np.dtype[Any]) -> Array:
    """Floats are computed in `real`, and not rounded to the result's type."""
    given = operands(node.operation)
    inputs = [np.asarray(tensors[x], real if x.is_float else DTYPES[wide_element(x.element)]) for x in given]
    if isinstance(node, MatmulOp):
        found = inputs[0] @ inputs[1]
    elif isinstance(node, SoftmaxOp):
        highest = inputs[0].max(axis=-1, keepdims=True, initial=-np.inf)
        weights = np.exp(inputs[0] - np.where(highest == -np.inf, 0, highest))
        found = weights / np.where(highest == -np.inf, 1, weights.sum(axis=-1, keepdims=True))
    elif isinstance(node, TransposeOp):
        found = inputs[0].swapaxes(-1, -2)
    else:
        assert isinstance(node, PointwiseOp)
        function = mod_function(node.body, {}, real)
        found = np.array(np.broadcast_to(function(*inputs), np.broadcast_shapes(*(x.shape for x in inputs))))
    dtype = dtypes.FROM_MLIR[node.result.element]
    return saturate(found, dtype) if node.result.is_float else found.astype(dtypes.NUMPY[dtype])
