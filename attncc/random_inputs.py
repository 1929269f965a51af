"""Seeded inputs for any graph, laid out as it declares."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from attncc.compiler.signature import node_spec, shapes_in
from attncc.core import dtypes
from attncc.core.errors import ArgumentError
from attncc.core.options import FACTORS, LENGTHS, MASK_TILE, SCORE_SHAPED
from attncc.core.variant import MAX_DIM
from attncc.dialects.graph import SdpaOp
from attncc.frontend.graph import Graph
from attncc.frontend.tensors import Tensor
from attncc.runtime.nodes import NodeSpec, Shape
from attncc.testing.reference import as_numpy, fill_forward_results
from attncc.testing.scalar_ops import Array

_ALIGNMENT = 128  # bytes, as device allocators give


def _inputs(graph: Graph) -> list[Tensor]:
    return [tensor for tensor in graph.tensors if not tensor.is_output]


def symbols_of(graph: Graph) -> list[str]:
    """The graph's symbolic dimensions, but for those that follow from others."""
    return list(dict.fromkeys(dim for tensor in _inputs(graph) for dim in tensor.shape if isinstance(dim, str)))


def strided_zeros(shape: Sequence[int], strides: Sequence[int], dtype: np.dtype[Any]) -> Array:
    """An array with those strides, in elements. Only the pages that are written cost memory."""
    reaches = [stride * max(size - 1, 0) * dtype.itemsize for size, stride in zip(shape, strides, strict=True)]
    below, above = -sum(x for x in reaches if x < 0), sum(x for x in reaches if x > 0)
    storage = np.zeros(below + above + dtype.itemsize + _ALIGNMENT, np.uint8)
    offset = below + -(storage.ctypes.data + below) % _ALIGNMENT
    return np.ndarray(shape, dtype, storage, offset, [stride * dtype.itemsize for stride in strides])


def _strides(tensor: Tensor, shape: Sequence[int], symbols: dict[str, int]) -> list[int]:
    """The declared strides. Each symbolic or missing one gets the span of those before it, from the last axis on."""
    declared: Sequence[int | str | None] = tensor.strides or [None] * len(shape)
    known = [symbols.get(x) if isinstance(x, str) else x for x in declared]
    span = max([1] + [abs(x) * size for x, size in zip(known, shape, strict=True) if x is not None])
    strides = []
    for size, name, stride in reversed(list(zip(shape, declared, known, strict=True))):
        if stride is None:
            stride, span = symbols.setdefault(name, span) if isinstance(name, str) else span, span * max(size, 1)
        strides.append(stride)
    return strides[::-1]


class _Usage(NamedTuple):
    """The option that a tensor is passed as. `most` bounds each value or length, and `total` the sum of the lengths."""

    option: str = ""
    most: int = 7
    total: int = 2**31 - 1


def _usage(option: str, node: NodeSpec, shapes: Mapping[str, Shape]) -> _Usage:
    scores = node.check_shapes(shapes)
    if option in LENGTHS:
        axis, stored = (-2, node.q) if option.endswith("_q") else (-1, node.k)
        reach = [scores[axis]]
        for other, name in node.given.items():
            size = (1, 1, *shapes[name])[axis]
            if other == "block_mask":
                reach.append(size * MASK_TILE * (8 if axis == -1 else 1))
            elif other in SCORE_SHAPED and size != 1:
                reach.append(size)
        return _Usage(option, min(reach), scores[axis]) if len(shapes[stored]) == 3 else _Usage(option, min(reach))
    if option.startswith("page_table"):
        return _Usage(option, max(shapes[node.given[option[-1]]][0] - 1, 0))
    limits = {"scale": shapes[node.q][-1], "left": scores[3], "right": scores[3], "align": 1}
    return _Usage(option, limits.get(option, 2**31 - 1))


def _usages(graph: Graph, shapes: Mapping[str, Shape]) -> dict[str, _Usage]:
    """A tensor that is passed as several options gets the tightest of their limits."""
    usages: dict[str, _Usage] = {}
    for node in map(node_spec, SdpaOp.all_in(graph._op.body)):
        for option, name in zip(node.options, node.tensors, strict=True):
            new = _usage(option, node, shapes)
            old = usages.get(name, new)
            usages[name] = _Usage(option, min(old.most, new.most), min(old.total, new.total))
    return usages


def _values(rng: np.random.Generator, tensor: Tensor, shape: Shape, usage: _Usage) -> Array:
    if usage.option in ("scale", "softcap", *FACTORS):
        return rng.uniform(0.5, 2, shape) * {"scale": 1 / math.sqrt(usage.most or 1), "softcap": 2}.get(usage.option, 1)
    if usage.option == "alibi":
        return 2.0 ** rng.uniform(-8, -1, shape)
    if usage.option == "block_mask":
        return np.packbits(rng.random((*shape, 8)) < 0.75, axis=-1)[..., 0]
    if usage.option.startswith("cu_seq_len"):
        longest = min(usage.most, 2 * usage.total // shape[0])
        lengths = rng.integers(0, longest, shape[0] - 1, endpoint=True)
        return np.minimum(np.cumsum([0, *lengths]), usage.total).reshape(shape)
    if tensor.dtype == "bool" or usage.option == "dropout_mask":
        return rng.random(shape, np.float32) < 0.75
    if tensor.dtype in dtypes.FLOATS:
        return rng.standard_normal(shape, np.float64 if tensor.dtype == "f64" else np.float32)
    return rng.integers(-2, 3, shape) if tensor.dtype == "i8" else rng.integers(0, usage.most + 1, shape)


def _fit_into_rooms(graph: Graph, inputs: dict[str, Any]) -> None:
    """Shortens each packed sequence that has a length of its own to the room between its offsets."""
    for node in map(node_spec, SdpaOp.all_in(graph._op.body)):
        for side in ("q", "kv"):
            lengths, offsets = (node.given.get(f"{form}seq_len_{side}") for form in ("", "cu_"))
            if lengths and offsets and lengths not in graph.captured:
                rooms = np.diff(as_numpy(offsets, inputs[offsets]).ravel())
                inputs[lengths] %= rooms.reshape(inputs[lengths].shape) + 1


def random_inputs(graph: Graph, dims: Mapping[str, int] | None = None, seed: int = 0) -> dict[str, Any]:
    """A NumPy array for each input, by name; `dims` sizes the symbolic dimensions. Captured arrays are kept.

    Floats are standard normal, bools mostly true and integers small. A tensor that is an option gets a valid value,
    and a backward node gets the forward's true `o` and `lse`.
    """
    symbols, needed = dict(dims or {}), symbols_of(graph)
    for name in needed:
        if name not in symbols:
            raise ArgumentError(f"the dimension {name} needs a size; the graph's are {', '.join(needed)}")
        if not 0 <= symbols[name] <= MAX_DIM:
            raise ArgumentError(f"the dimension {name} was {symbols[name]}; it must be from 0 to {MAX_DIM}")

    shapes = {x.name: tuple(symbols[dim] if isinstance(dim, str) else dim for dim in x.shape) for x in _inputs(graph)}
    usages = _usages(graph, shapes_in(graph._op, shapes))
    rng, inputs = np.random.default_rng(seed), graph.captured
    for tensor in _inputs(graph):
        if tensor.name not in inputs:
            shape = shapes[tensor.name]
            try:
                array = strided_zeros(shape, _strides(tensor, shape, symbols), dtypes.NUMPY[tensor.dtype])
                array[...] = _values(rng, tensor, shape, usages.get(tensor.name, _Usage()))
            except (MemoryError, ValueError):
                raise ArgumentError(f"{tensor.name}, of shape {shape}, does not fit in memory") from None
            inputs[tensor.name] = array.item() if tensor.by_value else array
    _fit_into_rooms(graph, inputs)
    fill_forward_results(graph, inputs)
    return inputs
