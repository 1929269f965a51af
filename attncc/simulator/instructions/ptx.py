"""Inline PTX. Each instruction becomes steps of its own, from the model whose pattern matches its whole opcode:

@instruction(r"add\\.([su]32)")
def _add(ins: Instruction, type: str) -> Step:
    return ins.compute(np.add, type, type, type)
"""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple, TypeAlias, TypeVar

import ml_dtypes
import numpy as np
from iree.compiler import ir

from attncc.simulator.faults import Fault, Kind, require
from attncc.simulator.ordering import GENERIC, Via
from attncc.simulator.program import DecodedProgram, LaneSpec, Origin, Step, assign, garbage, op, spec_of
from attncc.simulator.warp import Blocked, Pending, WarpState, blend
from attncc.testing.scalar_ops import Array

TYPES: dict[str, np.dtype[Any]] = {
    **{f"{ptx}{8 * size}": np.dtype(f"{kind}{size}") for ptx, kind in ("bu", "uu", "si") for size in (1, 2, 4, 8)},
    "f16": np.dtype(np.float16), "bf16": np.dtype(ml_dtypes.bfloat16), "f32": np.dtype(np.float32),
    "tf32": np.dtype(np.float32), "f64": np.dtype(np.float64), "pred": np.dtype(np.bool_),
    "e4m3": np.dtype(ml_dtypes.float8_e4m3fn), "e5m2": np.dtype(ml_dtypes.float8_e5m2),
}  # fmt: skip
SHARED = r"shared(?:::cta)?"
_CONSTRAINT_BYTES = {"b": 1, "h": 2, "r": 4, "f": 4, "l": 8, "d": 8}

Getter: TypeAlias = Callable[[WarpState], Array]
Setter: TypeAlias = Callable[[WarpState, Array], None]
Model: TypeAlias = Callable[..., Step | list[Step]]  # takes the instruction and the pattern's groups
M = TypeVar("M", bound=Model)

_MODELS: list[tuple[re.Pattern[str], Model, int]] = []


def instruction(pattern: str, since: int = 80) -> Callable[[M], M]:
    """`since` is the first architecture that has it."""

    def register(model: M) -> M:
        _MODELS.append((re.compile(pattern), model, since))
        return model

    return register


@cache
def _model_of(opcode: str) -> tuple[Model, tuple[str, ...], int]:
    for pattern, model, since in _MODELS:
        if match := pattern.fullmatch(opcode):
            return model, match.groups(""), since
    raise Fault(Kind.UNMODELLED, f"the instruction {opcode}")


class Register(NamedTuple):
    slot: int
    spec: LaneSpec


def split(text: str) -> list[str]:
    """At the commas that no bracket encloses."""
    return [part.strip() for part in re.findall(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+", text)]


def elements(operand: str) -> list[str]:
    """Of a vector in braces; anything else is its own only element."""
    return split(operand[1:-1]) if operand.startswith("{") else [operand]


def _literal(text: str, dtype: np.dtype[Any]) -> Array:
    if re.fullmatch(r"0[fF][0-9a-fA-F]{8}", text):
        return np.uint32(int(text[2:], 16)).view(dtype)
    if re.fullmatch(r"-?\d+\.\d*(e[-+]?\d+)?", text) and dtype.kind == "f":
        return dtype.type(text)
    require(re.fullmatch(r"-?(0[xX][0-9a-fA-F]+|0|[1-9]\d*)U?", text), f"the operand {text}", Kind.UNMODELLED)
    return np.uint64(int(text.rstrip("U"), 0) % 2**64).astype(dtype)


@dataclass
class Instruction:
    """Turns operands, as they are written, into getters and setters on a `WarpState`."""

    program: DecodedProgram
    names: dict[str, Register]
    operands: list[str]
    owned: range  # slots of the registers that the assembly holds until it ends: its results and its own
    written: list[int] = field(default_factory=list)  # slots

    def takes(self, *counts: int) -> list[str]:
        require(len(self.operands) in counts, f"{len(self.operands)} operands", Kind.UNMODELLED)
        return self.operands

    def register(self, name: str, type: str) -> Register:
        require(name in self.names, f"{name} is not a register")
        register = self.names[name]
        require(register.spec.bytes == TYPES[type].itemsize, f"{name} has {register.spec.bytes} bytes: no .{type}")
        return register

    def number(self, text: str) -> int:
        require(text not in self.names, f"{text} must be a constant")
        return int(_literal(text, TYPES["s64"]))

    def read(self, text: str, type: str) -> Getter:
        dtype = TYPES[type]
        if text.startswith("!"):
            plain = self.read(text[1:], type)
            return lambda state: ~plain(state)
        if text not in self.names:
            constant = np.full(self.program.width, _literal(text, dtype))
            return lambda state: constant
        (slot, spec), wanted = self.register(text, type), LaneSpec(dtype, ())
        if spec.shape:
            return lambda state: wanted.from_bits(state.registers[slot])
        return lambda state: state.registers[slot].view(dtype)

    def write(self, text: str, type: str) -> Setter:
        if text == "_":
            return lambda state, value: None
        slot, spec = self.register(text, type)
        self.written.append(slot)

        def put(state: WarpState, value: Array) -> None:
            state.registers[slot] = spec.from_bits(value) if spec.shape else value.view(spec.dtype)

        return put

    def read_vector(self, text: str, type: str, count: int) -> Getter:
        """Gives [lane, element]."""
        getters = [self.read(element, type) for element in self.vector(text, count)]
        return lambda state: np.array([get(state) for get in getters]).T.copy()

    def write_vector(self, text: str, type: str, count: int) -> Setter:
        setters = [self.write(element, type) for element in self.vector(text, count)]

        def put(state: WarpState, values: Array) -> None:
            for setter, column in zip(setters, values.T.copy(), strict=True):
                setter(state, column)

        return put

    def vector(self, text: str, count: int) -> list[str]:
        found = elements(text)
        require(len(found) == count, f"{text} has {len(found)} elements; it must have {count}")
        return found

    def address(self, text: str) -> Getter:
        """`[register+constant]`, as an i64 for each active lane."""
        match = re.fullmatch(r"\[\s*([$%\w]+)\s*(?:\+\s*(-?\w+)\s*)?\]", text)
        if not match or match[1] not in self.names:
            raise Fault(Kind.UNMODELLED, f"the address {text}")
        base = self.read(match[1], "u32" if self.names[match[1]].spec.bytes == 4 else "u64")
        offset = self.number(match[2] or "0")
        return lambda state: base(state)[state.lanes.index].astype(np.int64) + offset

    def compute(self, function: Callable[..., Array], result: str, *types: str) -> Step:
        """For `opcode d, a, b, ...`, given the type of each."""
        target, *sources = self.takes(1 + len(types))
        put, getters = self.write(target, result), [self.read(*pair) for pair in zip(sources, types, strict=True)]
        return lambda state: put(state, function(*[get(state) for get in getters]))


class Statement(NamedTuple):
    text: str
    guard: str
    opcode: str
    operands: list[str]


# A wait that spins becomes one instruction that blocks. It is the only use of a branch that is modelled.
_SPIN = re.compile(r"([$\w]+):\s*(mbarrier\.(?:try|test)_wait[^;]*?) ([%$\w]+),([^;]*);\s*@!\3 bra(?:\.uni)? \1\s*;")


@cache
def _statements(text: str) -> list[Statement]:
    text = " ".join(re.sub(r"//.*|\$\{:uid\}", "", text).split())
    statements = []
    for piece in _SPIN.sub(r"spin.\2 \3,\4;", text).split(";"):
        if piece := piece.lstrip("{} ").rstrip():
            match = re.fullmatch(r"(?:@(\S+) )?(\S+) ?(.*)", piece)
            assert match
            statements.append(Statement(piece.removeprefix("spin."), match[1], match[2], split(match[3])))
    return statements


def _guarded(step: Step, guard: Getter, written: Sequence[int]) -> Step:
    def run(state: WarpState) -> int | Blocked | None:
        outer, registers = state.lanes, state.registers
        if not (lanes := outer.where(guard(state))).count:
            return None
        before, state.lanes = [registers[slot] for slot in written], lanes
        outcome = step(state)
        state.lanes = outer
        for slot, old in zip(written, before, strict=True):
            registers[slot] = blend(lanes, registers[slot], old)
        return outcome

    return run


def _declare(program: DecodedProgram, spec: LaneSpec) -> Register:
    """A register starts as garbage: a guarded instruction may leave it so."""
    return Register(program.new_slot(garbage(spec, program.width)), spec)


def _declared_names(operands: Sequence[str]) -> list[str]:
    """`r<2>` declares r0 and r1."""
    names = []
    for stem, _, count in (operand.rstrip(">").partition("<") for operand in operands):
        names += [f"{stem}{number}" for number in range(int(count))] if count else [stem]
    return names


def _bind_operands(program: DecodedProgram, operation: ir.Operation) -> tuple[dict[str, Register], dict[int, int]]:
    """The registers `$n`, and the slot from which each tied result starts."""
    constraints = [item for item in operation.attributes["constraints"].value.split(",") if item and item[0] != "~"]
    types = [result.type for result in operation.results]
    if is_struct := bool(types) and str(types[0]).startswith("!llvm.struct"):
        types = _members(types[0])
    counts = sum(item[0] == "=" for item in constraints), len(constraints) - len(types)
    require(counts == (len(types), len(operation.operands)), "the constraints do not match the results and operands")
    registers = [_declare(program, spec_of(type)) for type in types]
    if is_struct:
        program.structs[operation.result] = [register.slot for register in registers]
    elif registers:
        program.slots[operation.result] = registers[0].slot
    registers += [Register(program.slots[value], spec_of(value.type)) for value in operation.operands]
    tied = {}
    for number, (constraint, register) in enumerate(zip(constraints, registers, strict=True)):
        if constraint.isdigit():
            registers[number] = registers[int(constraint)]
            tied[registers[number].slot] = register.slot
        else:
            fits = _CONSTRAINT_BYTES.get(constraint.lstrip("=&"), register.spec.bytes) == register.spec.bytes
            require(fits, f"${number} has {register.spec.bytes} bytes, which does not suit its constraint {constraint}")
    return {f"${number}": register for number, register in enumerate(registers)}, tied


@cache
def _members(struct: ir.Type) -> list[ir.Type]:
    spelling = str(struct)
    return [ir.Type.parse(member) for member in spelling[spelling.index("(") + 1 : spelling.rindex(")")].split(", ")]


def settle(state: WarpState, slots: Sequence[int]) -> None:
    """Only a value that has passed through assembly after the wait is safe: LLVM may move other uses above it."""
    registers, clocks, warps = state.registers, state.block.clocks, state.lanes.warps
    finished, settled = clocks.known[warps, GENERIC, clocks.agent(Via.WGMMA, warps)], {}
    for slot in slots:
        if type(value := registers[slot]) is Pending:
            if (key := id(value.groups)) not in settled:
                settled[key] = value.groups, (value.groups[warps] <= finished).all()
            if settled[key][1]:
                registers[slot] = value.value


@op("llvm.inline_asm")
def _inline_assembly(program: DecodedProgram, operation: ir.Operation) -> None:
    require(program.chip.startswith("sm_"), f"inline assembly for {program.chip}", Kind.UNMODELLED)
    architecture, first_slot = int(program.chip[3:].rstrip("a")), len(program.registers)
    names, tied = _bind_operands(program, operation)
    targets, sources = list(tied), list(tied.values())
    if tied:
        program.emit(lambda state: assign(state, targets, sources))
    for text, guard, opcode, operands in _statements(operation.attributes["asm_string"].value):
        program.origin = Origin(operation, text)
        if opcode == ".reg":
            type, _, name = operands[0].lstrip(".").partition(" ")
            require(type in TYPES, f"a register of type {type}", Kind.UNMODELLED)
            names |= {
                each: _declare(program, LaneSpec(TYPES[type], ())) for each in _declared_names([name, *operands[1:]])
            }
            continue
        model, groups, since = _model_of(opcode)
        require(architecture >= since, f"{opcode} needs sm_{since}, and the target is {program.chip}")
        if ".sync" in opcode or opcode.startswith("bar"):
            require("convergent" in operation.attributes, "the assembly must be convergent, or LLVM may duplicate it")
        ins = Instruction(program, names, operands, range(first_slot, len(program.registers)))
        steps = model(ins, *groups)
        for step in steps if isinstance(steps, list) else [steps]:
            program.emit(_guarded(step, ins.read(guard, "pred"), ins.written) if guard else step)
    if tied and "has_side_effects" in operation.attributes:
        program.emit(lambda state: settle(state, targets))
