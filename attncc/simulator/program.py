"""Decodes a function, once, into a flat list of steps. Control flow becomes jumps under lane masks.

To model an op, register a function that takes the `DecodedProgram` and the op and emits its steps:

    @op("rocdl.exp2")
    def _exp2(program: DecodedProgram, operation: ir.Operation) -> None:
        program.compute(operation, np.exp2)
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from iree.compiler import ir

from attncc.dialects.core.op import ops_of, place
from attncc.dialects.core.types import type_info
from attncc.testing import scalar_ops
from attncc.testing.scalar_ops import DTYPES, Array

from .faults import Fault, Kind, SimulationError, require
from .warp import Blocked, Frame, WarpState, blend

Step: TypeAlias = Callable[[WarpState], int | Blocked | None]  # returns None to go on, or the step to jump to
Decoder: TypeAlias = Callable[["DecodedProgram", ir.Operation], None]

_DECODERS: dict[str, Decoder] = {}


def op(*names: str) -> Callable[[Decoder], Decoder]:
    def register(decoder: Decoder) -> Decoder:
        _DECODERS.update(dict.fromkeys(names, decoder))
        return decoder

    return register


class LaneSpec(NamedTuple):
    """The dtype and shape of a value in one lane."""

    dtype: np.dtype[Any]
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        return self.dtype.itemsize * math.prod(self.shape)

    def from_bits(self, rows: Array) -> Array:
        return as_bytes(rows).view(self.dtype).reshape(len(rows), *self.shape)


def as_bytes(rows: Array) -> Array:
    return np.ascontiguousarray(rows).reshape(len(rows), -1).view(np.uint8)


@cache
def garbage(spec: LaneSpec, lanes: int) -> Array:
    """All ones: NaN, -1 or true."""
    return spec.from_bits(np.full((lanes, spec.bytes), 1 if spec.dtype == np.bool_ else 0xFF, np.uint8))


@cache
def spec_of(type: ir.Type) -> LaneSpec:
    """For a memref, the spec of one element. A pointer is an i64."""
    if isinstance(type, ir.MemRefType):
        return spec_of(type.element_type)
    info = type_info(type)
    element = "i64" if info.element.startswith("!llvm.ptr") else info.element
    require(element in DTYPES, f"the type {type}", Kind.UNMODELLED)
    return LaneSpec(DTYPES[element], info.shape)


class Origin(NamedTuple):
    """Where a step came from: an op, and the instruction if the op is inline assembly."""

    operation: ir.Operation
    instruction: str = ""

    def __str__(self) -> str:
        text = self.instruction or self.operation.get_asm(skip_regions=True, assume_verified=True)
        return f"{place(self.operation.location)}`{text if len(text) < 240 else text[:150] + ' ... ' + text[-80:]}`"


class DecodedProgram:
    """`width` is the number of lanes in a `WarpState`, and `chip` a name such as sm_90a, gfx942 or intel-xe."""

    def __init__(self, function: ir.Operation, width: int, subgroup: int, chip: str) -> None:
        blocks = function.attributes.get("nvvm.minctasm")
        self.blocks_per_sm = 1 if blocks is None else blocks.value
        self.width, self.subgroup, self.chip = width, subgroup, chip
        self.steps: list[Step] = []
        self.origins: list[Origin] = []
        self.registers: list[Any] = []  # what each warp starts with: constants, and None elsewhere
        self.slots: dict[ir.Value, int] = {}
        self.structs: dict[ir.Value, list[int]] = {}
        self.allocations: list[tuple[int, int]] = []  # of shared memory: start and end
        self.read_only: set[int] = set()  # bindings
        self.origin = Origin(function)
        try:
            self.decode(function.regions[0].blocks[0])
        except Fault as fault:
            raise SimulationError(fault.kind, f"{fault.message}\n  in {self.origin}") from None

    def decode(self, block: ir.ThreadBlock) -> list[int]:
        """Returns the slots of the terminator's operands."""
        *body, terminator = ops_of(block)
        for operation in body:
            self.origin = Origin(operation)
            if decoder := _DECODERS.get(name := operation.name):
                decoder(self, operation)
            else:
                require(scalar_ops.is_known(name), f"the op {name}", Kind.UNMODELLED)
                self.compute(operation, scalar_ops.function_of(operation))
        self.origin = Origin(terminator)
        require(
            terminator.name in ("scf.yield", "scf.condition", "func.return"),
            f"the op {terminator.name}",
            Kind.UNMODELLED,
        )
        return self.slots_of(terminator.operands)

    def new_slot(self, initial: Any = None) -> int:
        self.registers.append(initial)
        return len(self.registers) - 1

    def define(self, value: ir.Value, initial: Any = None) -> int:
        slot = self.slots[value] = self.new_slot(initial)
        return slot

    def slots_of(self, values: Iterable[ir.Value]) -> list[int]:
        return [self.slots[value] for value in values]

    def emit(self, step: Step) -> int:
        self.steps.append(step)
        self.origins.append(self.origin)
        return len(self.steps) - 1

    def compute(self, operation: ir.Operation, function: Callable[..., Array]) -> None:
        """For an op with one result, which is `function(*operands)`."""
        sources, result = self.slots_of(operation.operands), self.define(operation.result)

        def step(state: WarpState) -> None:
            registers = state.registers
            registers[result] = function(*[registers[source] for source in sources])

        self.emit(step)

    def perform(self, operation: ir.Operation, function: Callable[..., Any]) -> None:
        """For an op that needs the `WarpState`. `function(state, *operands)` returns its result, or a tuple."""
        sources, results = self.slots_of(operation.operands), [self.define(value) for value in operation.results]

        def step(state: WarpState) -> None:
            registers = state.registers
            values = function(state, *[registers[source] for source in sources])
            for result, value in zip(results, values if len(results) > 1 else [values], strict=False):
                registers[result] = value

        self.emit(step)


def assign(state: WarpState, targets: Sequence[int], sources: Sequence[int], diverged: bool = False) -> None:
    registers = state.registers
    for target, value in zip(targets, [registers[source] for source in sources], strict=True):
        registers[target] = blend(state.lanes, value, registers[target]) if diverged else value


def _leave(state: WarpState) -> int | None:
    state.lanes = state.frames.pop().outer
    return None if state.lanes.count else state.frames[-1].skip


@op("scf.if")
def _if(program: DecodedProgram, operation: ir.Operation) -> None:
    (condition,), results = program.slots_of(operation.operands), [program.define(x) for x in operation.results]

    def enter(state: WarpState) -> int | None:
        state.frames.append(Frame(state.lanes, otherwise))
        state.lanes = state.lanes.where(state.registers[condition])
        return None if state.lanes.count else otherwise

    def switch(state: WarpState) -> int | None:
        outer = state.frames[-1].outer
        state.frames[-1] = Frame(outer, end)
        state.lanes = outer.where(~state.registers[condition])
        return None if state.lanes.count else end

    program.emit(enter)
    yes = program.decode(operation.regions[0].blocks[0])
    program.emit(lambda state: assign(state, results, yes))
    otherwise = len(program.steps)
    if len(operation.regions[1].blocks):
        program.emit(switch)
        no = program.decode(operation.regions[1].blocks[0])
        program.emit(lambda state: assign(state, results, no, state.lanes is not state.frames[-1].outer))
    end = program.emit(_leave)


@op("scf.for")
def _for(program: DecodedProgram, operation: ir.Operation) -> None:
    (start, stop, stride, *initial), body = program.slots_of(operation.operands), operation.regions[0].blocks[0]
    counter, *carried = (program.define(argument) for argument in body.arguments)
    program.slots.update(zip(operation.results, carried, strict=True))
    read = scalar_ops.unsigned if "unsignedCmp" in operation.attributes else scalar_ops.signed

    def enter(state: WarpState) -> None:
        require((state.registers[stride][state.lanes.index] > 0).all(), "the loop's step is not positive")
        state.frames.append(Frame(state.lanes, end))
        assign(state, [counter, *carried], [start, *initial])

    def test(state: WarpState) -> int | None:
        state.lanes = state.lanes.where(read(state.registers[counter]) < read(state.registers[stop]))
        return None if state.lanes.count else end

    def advance(state: WarpState) -> int:
        assign(state, carried, yielded, state.lanes is not state.frames[-1].outer)
        before = state.registers[counter]
        after = state.registers[counter] = before + state.registers[stride]
        require((read(after) > read(before))[state.lanes.index].all(), "the loop's counter overflows")
        return top

    program.emit(enter)
    top = program.emit(test)
    yielded = program.decode(body)
    program.origin = Origin(operation)
    program.emit(advance)
    end = program.emit(_leave)


@op("scf.while")
def _while(program: DecodedProgram, operation: ir.Operation) -> None:
    initial, (before, after) = program.slots_of(operation.operands), (region.blocks[0] for region in operation.regions)
    carried, passed = ([program.define(argument) for argument in block.arguments] for block in (before, after))
    program.slots.update(zip(operation.results, passed, strict=True))

    def enter(state: WarpState) -> None:
        state.frames.append(Frame(state.lanes, end))
        assign(state, carried, initial)

    def test(state: WarpState) -> int | None:
        assign(state, passed, forwarded, state.lanes is not state.frames[-1].outer)
        state.lanes = state.lanes.where(state.registers[holds])
        return None if state.lanes.count else end

    def advance(state: WarpState) -> int:
        assign(state, carried, yielded, state.lanes is not state.frames[-1].outer)
        return top

    top = program.emit(enter) + 1
    holds, *forwarded = program.decode(before)
    program.emit(test)
    yielded = program.decode(after)
    program.emit(advance)
    end = program.emit(_leave)
