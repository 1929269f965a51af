"""The reference's bounds check of a mod's reads. A value read out of range taints all that is computed from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from attncc.core.errors import ArgumentError
from attncc.dialects.core.control import arguments, operands, yielded
from attncc.dialects.core.values import Val
from attncc.dialects.graph import ReadOp, TensorOp
from attncc.dialects.graph.mods import guards_of
from attncc.passes.support.rewriting import backward_slice, dependents
from attncc.testing.scalar_ops import Array, function_of

from .mods import places


class _CheckStep(NamedTuple):
    """`compute` is absent if no index or choice needs the value. A read has the number of each axis's fault."""

    compute: Callable[..., Array] | None
    inputs: list[int]
    guards: dict[int, tuple[int, bool]]  # by position: a condition's slot, and the value that lets that input through
    axes: list[tuple[int, int]]  # a fault's number, and the size


def _read(array: Array, *indices: Array) -> Array:
    return array[places(indices, array.shape)]


class ReadCheck:
    """Reads the IR only in its constructor, so that worker threads may call it."""

    def __init__(self, option: str, block: ir.Block, tensors: Mapping[Val, Array]) -> None:
        body, self.faults = backward_slice(block, yielded(block)), [""]
        reads = [read for read in map(ReadOp.match, body) if read and read.indices]
        tainted, on_score = dependents(block, [x.result for x in reads]), dependents(block, arguments(block)[:-4])
        # The score may take either side of a choice, whatever it is in this call.
        guards = {
            op: {
                n: x
                for n, x in guards_of(op, tainted).items()
                if x.condition not in on_score and operands(op)[n] in tainted
            }
            for op in body
        }
        conditions = [guard.condition for found in guards.values() for guard in found.values()]
        needed = set(backward_slice(block, [*conditions, *(x for read in reads for x in read.indices)]))
        slots, self.steps = {x: n for n, x in enumerate(arguments(block))}, list[_CheckStep]()
        for operation in body if reads else ():
            axes, inputs = [], operands(operation)
            if read := ReadOp.match(operation):
                array, inputs = tensors[read.tensor], read.indices
                name = source.name if (source := TensorOp.match(read.tensor.owner)) else "a result"
                for axis, size in enumerate(array.shape):
                    axes.append((len(self.faults), size))
                    self.faults.append(
                        f"{option} indexes axis {axis} of {name} out of range; that axis has the size {size}"
                    )
            compute = None if operation not in needed else partial(_read, array) if read else function_of(operation)
            guarded = {n: (slots[guard.condition], guard.holds) for n, guard in guards[operation].items()}
            self.steps.append(_CheckStep(compute, [slots[x] for x in inputs], guarded, axes))
            slots[Val(operation.result)] = len(slots)

    def __call__(self, counts: Callable[[], Array], *given: Array) -> None:
        """Raises if the mod's result is tainted where `counts()` is true."""
        values, taints = list(given), dict[int, Array]()
        for step in self.steps:
            inputs, found = [values[n] for n in step.inputs], []
            for position, n in enumerate(step.inputs):
                if n in taints:
                    guard = step.guards.get(position)
                    found.append(np.where(values[guard[0]] == guard[1], taints[n], 0) if guard else taints[n])
            for index, (number, size) in zip(inputs, step.axes, strict=False):
                if np.any(outside := (np.int64(-size) > index) | (index >= np.int64(size))):
                    found.append(np.where(outside, number, 0))
            if found:
                taints[len(values)] = reduce(np.maximum, found)
            values.append(step.compute(*inputs) if step.compute else None)
        if (taint := taints.get(len(values) - 1)) is not None and (number := np.max(taint * counts())):
            raise ArgumentError(self.faults[number])
