"""The reference's check of a mod's reads. A value read out of range is marked, and so is all that is made from it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import NamedTuple

import numpy as np
from iree.compiler import ir

from attncc.dialects.control import arguments, operands, yielded
from attncc.dialects.graph import ReadOp, TensorOp
from attncc.dialects.values import Val
from attncc.errors import ArgumentError
from attncc.passes.rewriting import backward_slice, dependents
from attncc.scalar_ops import Array, function_of

from .mods import places


class _Step(NamedTuple):
    """`compute` is absent if no index or choice needs the value. A read has the number of each axis's fault."""

    compute: Callable[..., Array] | None
    inputs: list[int]
    chooses: bool
    axes: list[tuple[int, int]]  # a fault's number, and the size


def _read(array: Array, *indices: Array) -> Array:
    return array[places(indices, array.shape)]


class ReadCheck:
    """Reads all that it needs from the IR when it is made."""

    def __init__(self, option: str, block: ir.Block, tensors: Mapping[Val, Array]) -> None:
        body, self.faults = backward_slice(block, yielded(block)), [""]
        reads = [read for read in map(ReadOp.match, body) if read and read.indices]
        marked, on_score = dependents(block, [x.result for x in reads]), dependents(block, arguments(block)[:-4])
        # The score may take either side of a choice, whatever it is in this call.
        selects = [op for op in body if op.name == "arith.select" and not marked.isdisjoint(operands(op)[1:])]
        choices = {op: operands(op)[0] for op in selects if operands(op)[0] not in on_score}
        needed = set(backward_slice(block, [*choices.values(), *(x for read in reads for x in read.indices)]))
        slots, self.steps = {x: n for n, x in enumerate(arguments(block))}, list[_Step]()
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
            self.steps.append(_Step(compute, [slots[x] for x in inputs], operation in choices, axes))
            slots[Val(operation.result)] = len(slots)

    def __call__(self, counts: Callable[[], Array], *given: Array) -> None:
        """Raises if the mod's result is marked at a place that counts."""
        values, marks = list(given), dict[int, Array]()
        for step in self.steps:
            inputs, found = [values[n] for n in step.inputs], [marks[n] for n in step.inputs if n in marks]
            if step.chooses and found:
                condition, yes, no = (marks.get(n, 0) for n in step.inputs)
                found = [condition, np.where(inputs[0], yes, no)]
            for index, (number, size) in zip(inputs, step.axes, strict=False):
                if np.any(outside := (np.int64(-size) > index) | (index >= np.int64(size))):
                    found.append(np.where(outside, number, 0))
            if found:
                marks[len(values)] = reduce(np.maximum, found)
            values.append(step.compute(*inputs) if step.compute else None)
        if (mark := marks.get(len(values) - 1)) is not None and (number := np.max(mark * counts())):
            raise ArgumentError(self.faults[number])
