"""The reference's inputs: any arrays, copied to the host and checked as a kernel's inputs are."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

from attncc.compiler.signature import node_spec, shapes_in
from attncc.core import dtypes
from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.dialects.graph import SdpaOp
from attncc.frontend.graph import Graph
from attncc.frontend.traced import Captured, is_array
from attncc.runtime.arrays import describe, is_torch, refuse_masked
from attncc.testing.scalar_ops import Array


def as_numpy(name: str, x: Any) -> Array:
    """Converts an array of any library or device to NumPy."""
    x = x.array if isinstance(x, Captured) else x
    if isinstance(x, np.ndarray | np.generic | int | float):
        refuse_masked(name, x)
        x = np.asarray(x)
        return x if x.dtype.isnative else x.astype(x.dtype.newbyteorder())
    if is_torch(x):
        dtype = dtypes.NUMPY[describe(name, x).dtype]
        x = x.detach().cpu()
        return x.float().numpy().astype(dtype) if dtype.type.__module__ != "numpy" else x.numpy()
    if not is_array(x):
        raise ArgumentTypeError(f"{name} was {type(x).__name__}; it must be an array")
    return np.asarray(x) if hasattr(x, "__array__") else np.from_dlpack(x, device="cpu")


def _kind(dtype: np.dtype[Any]) -> str:
    return "float" if dtypes.FROM_NUMPY.get(dtype) in dtypes.FLOATS else "integer" if dtype.kind in "iu" else str(dtype)


def bind(graph: Graph, inputs: Mapping[str, Any]) -> dict[str, Array]:
    """Checks shapes and kinds. A float input may be of any float type, and is not rounded to the declared one."""
    declared = {tensor.name: tensor for tensor in graph.tensors if not tensor.is_output}
    given = graph.captured | dict(inputs)
    for names, problem in ((given.keys() - declared, "has no input"), (declared.keys() - given, "needs the input")):
        if names:
            raise ArgumentError(f"the graph {problem} {min(names)}; its inputs are {', '.join(declared)}")
    arrays: dict[str, Array] = {}
    sizes: dict[str, int] = {}
    for name, tensor in declared.items():
        x, dtype = as_numpy(name, given[name]), dtypes.NUMPY[tensor.dtype]
        if isinstance(given[name], int | float) and all(size == 1 for size in tensor.shape):
            if isinstance(given[name], int) and abs(given[name]) > sys.float_info.max:
                raise ArgumentError(f"{name} does not fit in {tensor.dtype}")
            x = (x.astype(np.float64) if tensor.dtype in dtypes.FLOATS else x).reshape(tensor.shape)
        if _kind(x.dtype) != _kind(dtype):
            raise ArgumentTypeError(f"{name} has type {x.dtype}; the graph declares {tensor.dtype}")
        for dim, size in zip(tensor.shape, x.shape, strict=False):
            if isinstance(dim, str):
                sizes.setdefault(dim, size)
        expected = tuple(sizes.get(dim, dim) if isinstance(dim, str) else dim for dim in tensor.shape)
        if x.shape != expected:
            raise ArgumentError(f"{name} has shape {x.shape}; it must be {expected}")
        arrays[name] = x if tensor.dtype in dtypes.FLOATS else x.astype(dtype, copy=False)
        if arrays[name] is not x and not np.array_equal(arrays[name], x):
            raise ArgumentError(f"{name} holds values that do not fit in {tensor.dtype}")
    shapes = shapes_in(graph._op, {name: x.shape for name, x in arrays.items()})
    for node in map(node_spec, SdpaOp.all_in(graph._op.body)):
        for dim, size in zip(node.scores, node.check_shapes(shapes), strict=True):
            least, greatest = graph._op.range_of(dim)
            if not least <= size <= greatest:
                raise ArgumentError(f"the dimension {dim} is {size}; it must be from {least} to {greatest}")
        node.check_values(shapes, arrays.__getitem__)
    return arrays
