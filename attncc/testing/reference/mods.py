"""A mod's region as a function of NumPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from iree.compiler import ir

from attncc.compiler.signature import name_of
from attncc.core.errors import ArgumentError
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.graph import ReadOp
from attncc.passes.graph.keep_precision import Precision
from attncc.testing.scalar_ops import DTYPES, Array, function_of

ModStep = tuple[Callable[..., Array], list[int]]


def places(indices: Sequence[Array], shape: Sequence[int]) -> tuple[Array, ...]:
    """A negative index counts from the end. One still out of range is clamped here, and judged by `ReadCheck`."""
    return tuple(np.clip(np.where(x < 0, x + n, x), 0, n - 1) for x, n in zip(indices, shape, strict=True))


def reader(name: str, array: Array) -> Callable[..., Array]:
    def read(*indices: Array) -> Array:
        if array.size == 0:
            raise ArgumentError(f"a mod reads {name}, which has shape {array.shape}; it must not be empty")
        return array[places(indices, array.shape)]

    return read


def element_types(block: ir.Block, real: np.dtype[Any]) -> Callable[[ir.Operation], dict[str, np.dtype[Any]]]:
    """How each op's result is held. `real` stands in for f64 only where a kernel may narrow it too."""
    precision = Precision(block)
    wide = precision.wide | precision.better_wide
    wide |= {y for x in wide for y in operands(precision.ops[x]) if y.constant is not None}
    return lambda operation: DTYPES if Val(operation.result) in wide else DTYPES | {"f64": real}


def narrowed(x: Array, real: np.dtype[Any]) -> Array:
    return x.astype(real, copy=False) if x.dtype == np.float64 else x


def scalar_function(operation: ir.Operation, types: dict[str, np.dtype[Any]]) -> Callable[..., Array]:
    function, real = function_of(operation, types), types["f64"]
    converts = [x.element == "f64" and operation.name != "arith.truncf" for x in operands(operation)]
    return lambda *xs: function(*(x.astype(real, copy=False) if c else x for x, c in zip(xs, converts, strict=True)))


def compile_steps(block: ir.Block, tensors: Mapping[Val, Array], real: np.dtype[Any]) -> tuple[list[ModStep], int]:
    """Each op's function and operands, and the result. Values are numbered: the arguments, then each op's result."""
    slots, types, steps = {x: n for n, x in enumerate(arguments(block))}, element_types(block, real), []
    for operation in ops_of(block)[:-1]:
        if read := ReadOp.match(operation):
            function, inputs = reader(name_of(read.tensor), tensors[read.tensor]), read.indices
        else:
            function, inputs = scalar_function(operation, types(operation)), operands(operation)
        steps.append((function, [slots[x] for x in inputs]))
        slots[Val(operation.result)] = len(slots)
    return steps, slots[yielded(block)[0]]


def mod_function(block: ir.Block, tensors: Mapping[Val, Array], real: np.dtype[Any]) -> Callable[..., Array]:
    steps, result = compile_steps(block, tensors, real)
    last_use = {slot: n for n, (_, inputs) in enumerate(steps) for slot in inputs if slot != result}

    def run(*given: Array) -> Array:
        values = list(given)
        for n, (function, inputs) in enumerate(steps):
            values.append(function(*(values[slot] for slot in inputs)))
            for slot in inputs:
                if last_use.get(slot) == n:
                    values[slot] = None
        return narrowed(values[result], real)

    return run
