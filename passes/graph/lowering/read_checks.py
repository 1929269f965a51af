"""Gives a node whose mods may read out of range an `attn.check_reads`. The node's own kernels only clamp.

Before:  flash  score: s + table[i - j]  mask: j <= i
After:   the same flash, and then  check_reads  mask: j <= i and i - j is not in [-len(table), len(table))

A read is checked unless its score is masked, or a `where`, `&` or `|` discards its value. A mask_mod masks scores
for the score_mod. An index that is in range for all sizes needs no check, and one whose range follows from the sizes
of a call is checked by the host, which then launches nothing.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce

from iree.compiler import ir

from attncc.core.options import MASK_TILE, SCORE_SHAPED
from attncc.dialects.core.control import arguments, operands, terminator, yielded
from attncc.dialects.core.op import ops_of
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, as_val, constant, where
from attncc.dialects.flash import ADDRESSING, CheckReadsOp, FlashOp
from attncc.dialects.graph import Dim, DimOp, FloorOp, ReadOp, SdpaOp, TensorOp, shape_of
from attncc.dialects.graph.mods import guards_of
from attncc.passes.analysis.intervals import Interval, Ranges
from attncc.passes.launch.plan.steps import HOST_OPS
from attncc.passes.support.hooks import add_hook, graph_of, greatest_sizes
from attncc.passes.support.rewriting import Copier, backward_slice, dependents
from attncc.passes.target import Target

Mask = Callable[[Val, Val, Val, Val], Val]


@dataclass(frozen=True)
class _Axis:
    """One axis of a tensor, and the mod or option that indexes it."""

    reader: str
    tensor: Val
    axis: int

    @property
    def size(self) -> Dim:
        return shape_of(self.tensor)[self.axis]

    def emit_size(self) -> Val:
        return DimOp.create([self.tensor], [parse_type("i64")], axis=self.axis).result

    @property
    def message(self) -> str:
        source = TensorOp.match(self.tensor.owner)
        return f"{self.reader} indexes axis {self.axis} of {source.name if source else 'a result'} out of range"


def _any(conditions: Sequence[Val]) -> Val:
    return reduce(Val.__or__, conditions, constant(False, "i1"))


class _Mod:
    """The indices that may be out of range, among a block's reads of `tensors`. Its last arguments are b, h, i, j."""

    def __init__(self, name: str, block: ir.Block, tensors: set[Val], flash: FlashOp) -> None:
        self.block, self.flash = block, flash
        self.ranges = Ranges(block, [max(size - 1, 0) for size in greatest_sizes(flash)])
        self.on_score = dependents(block, arguments(block)[:-4])
        self.indices = [
            (read.result, index, axis)
            for read in map(ReadOp.match, backward_slice(block, yielded(block)))
            if read and read.tensor in tensors
            for number, index in enumerate(read.indices)
            if not self._fits(index, (axis := _Axis(name, read.tensor, number)).size)
        ]

    def _fits(self, index: Val, size: Dim) -> bool:
        least = max(graph_of(self.flash.operation).range_of(size)[0], 1)  # the runtime refuses an empty tensor
        exact = zip(arguments(self.block)[-4:], self.flash.score_shape, strict=True)
        return (index, size) in exact or self.ranges.of[index].within(Interval(-least, least - 1))

    def _used(self, copies: Copier) -> dict[Val, Val]:
        """Whether each value reaches the result. A choice that the score decides may take either side."""
        used = {yielded(self.block)[0]: constant(True, "i1")}
        wanted = dependents(self.block, [value for value, _, _ in self.indices])
        indexed = dependents(self.block, [read.result for read in ReadOp.all_in(self.block) if read.indices])
        for operation in reversed(ops_of(self.block)[:-1]):
            inputs, result = operands(operation), Val(operation.result)
            guards = guards_of(operation, indexed)
            for position, x in enumerate(inputs):
                if x in wanted and (reaches := used.get(result)) is not None:
                    if (guard := guards.get(position)) and guard.condition not in self.on_score:
                        reaches &= copies[guard.condition] if guard.holds else ~copies[guard.condition]
                    used[x] = used[x] | reaches if used.get(x, reaches) != reaches else reaches
        return used

    def faults(self, copies: Copier, indices: Sequence[tuple[Val, Val, _Axis]], scored: bool) -> dict[_Axis, Val]:
        """Unless the block's copy is `scored`, an index that depends on the score may be anything."""
        used, found = self._used(copies), dict[_Axis, Val]()
        for value, index, axis in indices:
            fault = used[value]
            if scored or index not in self.on_score:
                x, size = copies[index].to("i64"), axis.emit_size()
                fault &= (x < -size) | (x >= size)
            found[axis] = found[axis] | fault if axis in found else fault
        return found

    def inline(self, inputs: Sequence[Val]) -> Copier:
        copies = Copier()
        copies.inline(self.block, inputs[-len(self.block.arguments) :])
        return copies

    def possible(self, lasts: Sequence[Val]) -> list[Val]:
        """For each index, whether a fault is possible, judging by sizes alone."""
        scores = [constant(0.0, "f64") for _ in arguments(self.block)[:-4]]
        spans, found = self.ranges.at_run_time([*scores, *(Interval(0, last) for last in lasts)]), []
        for _, index, axis in self.indices:
            (low, high), size = (as_val(end, "i64") for end in spans[index]), axis.emit_size()
            outside = (low < -size) | (high >= size)
            known = index not in self.on_score and _host_computes(outside)
            found.append(outside if known else constant(True, "i1"))
        return found

    def fail_in_place(self) -> None:
        """Only the node's own kernels have the scores. Where those give an index out of range, they become NaN."""
        late = [each for each in self.indices if each[1] in self.on_score]
        if late:
            end = terminator(self.block)
            with ir.InsertionPoint(end), end.location:
                fault = _any(list(self.faults(Copier(), late, scored=True).values()))
                end.operands[0] = where(fault, math.nan, yielded(self.block)[0]).value
            self.indices = [each for each in self.indices if each not in late]


def _host_computes(x: Val) -> bool:
    def is_known(operation: ir.Operation) -> bool:
        if read := ReadOp.match(operation):
            return bool((source := TensorOp.match(read.tensor.owner)) and source.by_value)
        return operation.name in HOST_OPS or bool(DimOp.match(operation) or FloorOp.match(operation))

    assert x.owner is not None
    needed = backward_slice(x.owner.block, [x])
    return all(is_known(operation) and str(operation.result.type) in ("i1", "i32", "i64") for operation in needed)


class ReadChecks:
    """`allowed` gives the mask of all options but the mask_mod."""

    def __init__(self, sdpa: SdpaOp, flash: FlashOp, allowed: Mask, target: Target) -> None:
        self.sdpa, self.flash, self.allowed = sdpa, flash, allowed
        self.mods = [
            _Mod(name, block, {read.tensor for read in ReadOp.all_in(source)}, flash)
            for name, source, block in (
                ("mask_mod", sdpa.mask_mod, sdpa.mask_mod),
                ("score_mod", sdpa.score_mod, flash.score),
            )
            if source is not None and block is not None
        ]
        self.short: dict[_Axis, tuple[int, int]] = {}
        if not target.reports_faults:
            for mod in self.mods:
                mod.fail_in_place()
            self.short = self._short_axes() if sdpa.has_lengths else {}
        self.axes = list(dict.fromkeys([*(axis for mod in self.mods for _, _, axis in mod.indices), *self.short]))

    def _short_axes(self) -> dict[_Axis, tuple[int, int]]:
        """Axes of options that may end before the lengths do: the side of each, and the positions in an element."""
        found = {}
        for name, x in self.sdpa.tensors.items():
            steps = (MASK_TILE, 8 * MASK_TILE) if name == "block_mask" else (1, 1) if name in SCORE_SHAPED else ()
            for side, step in enumerate(steps):
                if (number := len(x.shape) - 2 + side) >= 0:
                    axis, needed = _Axis(name, x, number), self.flash.score_shape[2 + side]
                    least, most = graph_of(self.flash.operation).range_of(axis.size)[0], greatest_sizes(self.flash)
                    if axis.size != needed and least * step < most[2 + side] and (axis.size, step) != (1, 1):
                        found[axis] = side, step
        return found

    def add(self) -> None:
        flash = self.flash
        written = {name: x for name, x in zip(flash.outputs, flash.results, strict=True) if name != "rng_dump"}
        if not (self.axes and written):
            return
        given = {name: x for name, x in flash.tensors.items() if name in ADDRESSING} | written
        with ir.InsertionPoint.after(flash.operation), flash.operation.location:
            check = CheckReadsOp.create(
                [flash.q, flash.k, flash.v, *given.values()],
                inputs=tuple(given),
                outputs=(),
                in_bounds=flash.in_bounds or None,
                compute_dtype=flash.compute_dtype,
                mma_dtype=flash.mma_dtype,
                faults=tuple(axis.message for axis in self.axes),
                sizes=tuple(axis.size for axis in self.axes),
            )
        add_hook(check, "score", self._number)
        add_hook(check, "mask", lambda *at: _any(list(self._faults(constant(0.0, "f64"), at, scored=False).values())))
        add_hook(check, "possible", self._possible)

    def _past_the_end(self, axis: _Axis, positions: Sequence[Val]) -> Val:
        (side, step), size = self.short[axis], axis.emit_size()
        return (positions[side] >= size * step) & (size * step).ne(1)

    def _faults(self, s: Val, at: Sequence[Val], scored: bool) -> dict[_Axis, Val]:
        found, visible = {axis: self._past_the_end(axis, at[2:]) for axis in self.short}, self.allowed(*at)
        for mod in self.mods:
            copies = mod.inline([s, *at])
            found |= {axis: visible & fault for axis, fault in mod.faults(copies, mod.indices, scored).items()}
            if (result := copies[yielded(mod.block)[0]]).element == "i1":
                visible &= result
        return found

    def _number(self, s: Val, *at: Val) -> Val:
        number = constant(0.0, "f64")
        for axis, fault in reversed(self._faults(s, at, scored=True).items()):
            number = where(fault, float(1 + self.axes.index(axis)), number)
        return number

    def _possible(self, *lasts: Val) -> list[Val]:
        """A fault may depend on the head by way of its index, or of what hides it."""
        b, h, i, j = lasts
        found = [(self._past_the_end(axis, (i, j)), False) for axis in self.short]
        hidden_by_head = self.allowed(b, h, i, j) in dependents(h.value.owner, [h])
        for mod in self.mods:
            on_h = dependents(mod.block, arguments(mod.block)[-3:-2])
            choices = (guard.condition for op in ops_of(mod.block) for guard in guards_of(op, set()).values())
            hidden_by_head = hidden_by_head or not on_h.isdisjoint(choices)
            pairs = zip(mod.possible(lasts), mod.indices, strict=True)
            found += [(possible, hidden_by_head or index in on_h) for possible, (_, index, _) in pairs]
            hidden_by_head = hidden_by_head or yielded(mod.block)[0] in on_h
        return [_any([x for x, _ in found]), _any([x for x, by_head in found if by_head])]
