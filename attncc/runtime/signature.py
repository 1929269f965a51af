"""A graph's signature: the types, shapes and strides of a call. Kernels check no bounds, so the host checks these."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from attncc.core.errors import ArgumentError, ArgumentTypeError
from attncc.core.variant import MAX_ALIGNED_STRIDE, MAX_DIM, Variant

from .arrays import ITEMSIZES, Array, dense_strides
from .nodes import NodeSpec, Results, Shape, with_results
from .overlap import overlaps_itself
from .plan import signed

Dim: TypeAlias = int | str
_KEY_LOAD_COST = 8


@dataclass(frozen=True)
class TensorSpec:
    """`strides` count elements, and are free when None. `options` names the options whose value this tensor is.

    `largest` bounds that value if it is a scale, an fp8 factor or a softcap, and bounds a softcap's reciprocal too.
    """

    name: str
    uid: int | None
    dtype: str
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...] | None
    output: bool = False
    by_value: bool = False
    options: tuple[str, ...] = ()
    largest: float | None = None

    @property
    def label(self) -> str:
        return self.name if self.uid is None else f"{self.name} (uid {self.uid})"


class Symbols:
    """The values that symbolic sizes and strides have in one call, and where each was first met."""

    def __init__(self) -> None:
        self.values: dict[str, int] = {}
        self._sources: dict[str, str] = {}

    def mismatch(self, declared: Dim, actual: int, source: str) -> str | None:
        """Gives a new symbol its value. Returns what `actual` should have been, if it is something else."""
        if isinstance(declared, int):
            return None if declared == actual else str(declared)
        self._sources.setdefault(declared, source)
        expected = self.values.setdefault(declared, actual)
        return None if expected == actual else f"{declared}, which is {expected} in {self._sources[declared]}"

    def shape(self, spec: TensorSpec) -> tuple[int, ...]:
        return tuple(self.values[size] if isinstance(size, str) else size for size in spec.shape)

    def strides(self, spec: TensorSpec) -> tuple[int, ...]:
        """In elements, for a new array. An unbound symbolic stride becomes the extent of the other axes."""
        shape = self.shape(spec)
        if spec.strides is None:
            return dense_strides(shape)
        for symbol in reversed(spec.strides):
            if isinstance(symbol, str) and symbol not in self.values:
                known = (self.values.get(n, 0) if isinstance(n, str) else n for n in spec.strides)
                reach = sum(abs(stride) * max(size - 1, 0) for stride, size in zip(known, shape, strict=True))
                self.mismatch(symbol, reach + 1, spec.name)
        return tuple(self.values[stride] if isinstance(stride, str) else stride for stride in spec.strides)

    def stride_mismatch(self, spec: TensorSpec, array: Array) -> str | None:
        """The error message, if any. Strides of empty arrays and of axes of size 1 are ignored."""
        if spec.strides is None or not array.size:
            return None
        for axis, (declared, size, stride) in enumerate(zip(spec.strides, array.shape, array.strides, strict=True)):
            if size == 1:
                continue
            whole = stride % array.itemsize == 0
            wanted = self.mismatch(declared, stride // array.itemsize, spec.name) if whole else "a whole number"
            if wanted:
                actual = ", ".join(f"{stride / array.itemsize:.15g}" for stride in array.strides)
                return (
                    f"{spec.label} has strides ({actual}) in elements, but the graph's are {spec.strides}: "
                    f"that of axis {axis} must be {wanted}"
                )
        return None


@dataclass(frozen=True)
class Signature:
    """Inputs come before outputs. `bounds` holds (symbolic dimension, least, greatest)."""

    tensors: tuple[TensorSpec, ...]
    nodes: tuple[NodeSpec, ...]
    bounds: tuple[tuple[str, int, int], ...] = ()
    results: Results = ()

    def shapes(self, arrays: Mapping[str, Array]) -> dict[str, Shape]:
        """The shapes of the arrays, and of the intermediate results between nodes."""
        declared = ((spec.name, spec.shape) for spec in self.tensors)
        return with_results({name: array.shape for name, array in arrays.items()}, declared, self.nodes, self.results)

    @property
    def summary(self) -> str:
        """As in "(q: f16[B, 8, Sq, 64], scale: f32) -> (o: f16[B, 8, Sq, 64])"."""
        typed = {x: f"{x.name}: {x.dtype}" + f"[{', '.join(map(str, x.shape))}]" * bool(x.shape) for x in self.tensors}
        return " -> ".join(f"({', '.join(typed[x] for x in typed if x.output == output)})" for output in (False, True))

    @property
    def has_indices(self) -> bool:
        """Whether `check_indices` has anything to check."""
        return any(node.has_indices for node in self.nodes)

    @cached_property
    def in_memory(self) -> tuple[TensorSpec, ...]:
        return tuple(spec for spec in self.tensors if not spec.by_value)

    @cached_property
    def dims(self) -> dict[str, tuple[int, int]]:
        """The range of each symbolic dimension, those that nodes derive included."""
        shapes = [*(spec.shape for spec in self.tensors), *(node.scores for node in self.nodes)]
        names = (size for shape in shapes for size in shape if isinstance(size, str))
        return dict.fromkeys(names, (0, MAX_DIM)) | {name: (low, high) for name, low, high in self.bounds}

    def check_shapes(self, arrays: Mapping[str, Array]) -> Symbols:
        """`arrays` holds the inputs, and perhaps the outputs. Checks all but strides and addresses."""

        def mismatch(declared: Dim, size: int, source: str) -> str:
            low, high = self.dims[declared] if isinstance(declared, str) else (0, MAX_DIM)
            return symbols.mismatch(declared, size, source) or ("" if low <= size <= high else f"from {low} to {high}")

        symbols, first = Symbols(), next(iter(arrays))
        for spec in self.in_memory:
            if (array := arrays.get(spec.name)) is None:
                continue
            if array.dtype != spec.dtype:
                raise ArgumentTypeError(f"{spec.label} has type {array.dtype}; it must be {spec.dtype}")
            if array.device != arrays[first].device:
                raise ArgumentError(
                    f"{spec.label} is on {array.device} and {first} is on {arrays[first].device}; "
                    "all arrays must be on one device"
                )
            if len(array.shape) != len(spec.shape):
                raise ArgumentError(f"{spec.label} has shape {array.shape}; it must be {spec.shape}")
            for axis, (declared, size) in enumerate(zip(spec.shape, array.shape, strict=True)):
                if wanted := mismatch(declared, size, spec.name):
                    raise ArgumentError(
                        f"{spec.label} has shape {array.shape}, but the graph's is {spec.shape}: "
                        f"the size of axis {axis} must be {wanted}"
                    )
        shapes = self.shapes(arrays)
        for node in self.nodes:
            scores = node.check_shapes(shapes)
            for name, declared, size in zip(("B", "Hq", "Sq", "Skv"), node.scores, scores, strict=True):
                if wanted := mismatch(declared, size, "the scores"):
                    raise ArgumentError(f"{node.q} and {node.k} give scores of shape {scores}: {name} must be {wanted}")
        return symbols

    def check_indices(self, arrays: Mapping[str, Array], read: Callable[[str], Any], values: Sequence[int]) -> None:
        """Lengths and page numbers change from call to call, so this check is never cached.

        `values` are the bits of the by-value tensors.
        """

        def read_any(name: str) -> Any:
            if name in arrays:
                return read(name)
            bits = dict(zip((spec for spec in self.tensors if spec.by_value), values, strict=True))
            return next(np.array(signed(x, 8 * ITEMSIZES[spec.dtype])) for spec, x in bits.items() if spec.name == name)

        shapes = self.shapes(arrays)
        for node in self.nodes:
            if node.has_indices:
                node.check_values(shapes, read_any)

    def work(self, arrays: Mapping[str, Array]) -> float:
        """A call's cost in multiply-adds. Loading a key costs about as much as `_KEY_LOAD_COST` queries' work on it."""
        if self.results:
            return math.inf
        shapes, total = self.shapes(arrays), 0
        for node in self.nodes:
            batch, heads, queries, keys = node.sizes(shapes)
            total += batch * heads * (queries + _KEY_LOAD_COST) * keys * (shapes[node.q][-1] + shapes[node.v][-1])
        return total

    def check(self, arrays: Mapping[str, Array]) -> dict[str, int]:
        """Checks all that does not depend on addresses, and returns the symbolic dimensions."""
        symbols = self.check_shapes(arrays)
        dims = dict(symbols.values)
        for spec in self.in_memory:
            array = arrays[spec.name]
            if problem := symbols.stride_mismatch(spec, array):
                raise ArgumentError(problem)
            if spec.output and not array.writeable:
                raise ArgumentError(f"the output {spec.label} is read-only; it must be writeable")
            if spec.output and overlaps_itself(array):
                raise ArgumentError(
                    f"the output {spec.label}, of shape {array.shape} and byte strides {array.strides}, "
                    "overlaps itself; each element must have memory of its own"
                )
        return dims


def choose_variant(
    variants: Sequence[Variant], dims: Mapping[str, int], arrays: Mapping[str, Array], alignment: int
) -> Variant:
    """The first variant whose size bounds, alignment and views the call meets."""
    aligned = {name for name, array in arrays.items() if _is_aligned(array, alignment)}
    for variant in variants:
        viewed = (view in arrays and _is_view(arrays[view], arrays.get(base)) for view, base in variant.views)
        if aligned.issuperset(variant.aligned) and within(variant, dims) and all(viewed):
            return variant
    raise ArgumentError(f"none of the variants {', '.join(x.name for x in variants)} serves these sizes and strides")


def within(variant: Variant, dims: Mapping[str, int]) -> bool:
    """Whether the given dimensions lie within the variant's bounds."""
    return all(low <= dims.get(name, low) <= high for name, low, high in variant.bounds)


def _is_view(view: Array, base: Array | None) -> bool:
    if base is None or view.address != base.address or view.dtype != base.dtype:
        return False
    return view.shape[:-1] == base.shape[:-1] and view.shape[-1:] <= base.shape[-1:] and view.steps == base.steps


def _is_aligned(array: Array, alignment: int) -> bool:
    if not array.size:
        return True
    dense = not array.shape or array.shape[-1] == 1 or array.strides[-1] == array.itemsize
    outer = all(0 <= stride < MAX_ALIGNED_STRIDE and stride % alignment == 0 for stride in array.steps[:-1])
    return dense and outer and array.address % alignment == 0
