"""The launch plan: which kernels run, on which buffers, and the arithmetic that sizes them.

The `build-launch` pass writes it. IREE's host function, the direct CUDA launch and the simulator all follow it.
Its arithmetic is a list of steps `(op, bits, *operands)`, whose operands are indices of earlier steps:

    ("argument", 32, 0)   ("constant", 32, 127)   ("addi", 32, 0, 1)      # step 2 is the first argument plus 127
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from .arrays import Array
from .replay import apply

Step: TypeAlias = tuple[Any, ...]
Range: TypeAlias = tuple[int, int]
# A buffer of one call: its array's index among the call's addresses, `Array.offset` and `Array.buffer_bytes`.
BufferSpan: TypeAlias = tuple[int, int, int]

# A division by zero divides by one, as in the host function: sizes may be 0 when there is no work.
_UNSIGNED: dict[str, Callable[..., int]] = {
    "addi": operator.add, "subi": operator.sub, "muli": operator.mul, "andi": operator.and_, "ori": operator.or_,
    "xori": operator.xor, "shli": lambda a, b: a << min(b, 64), "shrui": operator.rshift, "minui": min, "maxui": max,
    "divui": lambda a, b: a // max(b, 1), "remui": lambda a, b: a % max(b, 1), "extui": int, "trunci": int,
    "select": lambda condition, yes, no: yes if condition else no, "eq": operator.eq, "ne": operator.ne,
    "ult": operator.lt, "ule": operator.le, "ugt": operator.gt, "uge": operator.ge,
}  # fmt: skip
_SIGNED: dict[str, Callable[..., int]] = {
    "minsi": min, "maxsi": max, "extsi": int, "shrsi": lambda a, b: a >> (b & 63),
    "divsi": lambda a, b: abs(a) // max(abs(b), 1) * (-1 if (a < 0) != (b < 0) else 1),
    "remsi": lambda a, b: abs(a) % max(abs(b), 1) * (-1 if a < 0 else 1),
    "slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge,
}  # fmt: skip
# These take their extremes at the ends of their operands' ranges, as long as no value reaches the sign bit.
_MONOTONE = ("addi", "subi", "muli", "divui", "shli", "shrui", "minui", "maxui", "minsi", "maxsi", "extui", "extsi",
             "trunci", "ult", "ule", "ugt", "uge", "slt", "sle", "sgt", "sge")  # fmt: skip


def signed(number: int, bits: int) -> int:
    half = 1 << bits - 1
    return (number + half) % (2 * half) - half


@dataclass(frozen=True)
class Argument:
    """A number that the call supplies: see `tile.argument`. A float is passed as its bits."""

    kind: str
    bits: int
    name: str = ""
    axis: int | None = None


@dataclass(frozen=True)
class Binding:
    """The memory of tensor `name`, or the workspace when there is no name."""

    written: bool
    name: str | None = None


@dataclass(frozen=True)
class Launch:
    """One kernel launch. `blocks` is the step of its grid size. A push constant is (step, word); word 1 is high."""

    symbol: str
    bindings: tuple[Binding, ...]
    constants: tuple[tuple[int, int], ...]
    blocks: int
    threads: int
    shared_bytes: int
    subgroup: int | None = None
    unbound: tuple[Binding, ...] = ()  # past the binding limit: set-up kernels put their addresses in the workspace


def spans_of(arrays: Sequence[Array]) -> tuple[BufferSpan, ...]:
    return tuple([(n, array.offset, array.buffer_bytes) for n, array in enumerate(arrays)])


@dataclass(slots=True)
class SizedLaunch:
    """A launch of one call. `words` are its push constants, unsigned."""

    launch: Launch
    blocks: int
    words: tuple[int, ...]

    @property
    def constants(self) -> tuple[int, ...]:
        """As signed 32-bit numbers."""
        return tuple(signed(word, 32) for word in self.words)


@dataclass(slots=True)
class SizedPlan:
    """The plan of one call. Launches with an empty grid are left out. `work` counts multiply-adds, roughly."""

    arguments: tuple[int, ...]
    launches: tuple[SizedLaunch, ...]
    workspace_bytes: int
    work: float = math.inf


@dataclass(frozen=True)
class Plan:
    """The host function takes `buffers` and then `arguments`. `workspace_bytes` is a step's index.

    `faults` are messages for out-of-range indices. If there are any, the workspace starts with two i32 that the caller
    clears. A kernel reports a fault by writing its number there, from 1, and the size of the indexed axis.
    """

    buffers: tuple[Binding, ...]
    arguments: tuple[Argument, ...]
    steps: tuple[Step, ...]
    launches: tuple[Launch, ...]
    workspace_bytes: int
    faults: tuple[str, ...] = ()

    def sized(
        self, arrays: Mapping[str, Array], dims: Mapping[str, int], values: Mapping[str, int], processors: int
    ) -> SizedPlan:
        """`values` holds the bits of by-value tensors. Each array's buffer starts at `address - offset`."""
        steps = {name: array.steps for name, array in arrays.items()}

        def supply(argument: Argument) -> int:
            match argument.kind:
                case "dim":
                    return dims[argument.name]
                case "stride":
                    return steps[argument.name][argument.axis or 0]
                case "offset":
                    return arrays[argument.name].offset
                case "value":
                    return values[argument.name]
            return processors

        arguments = tuple(signed(supply(argument), argument.bits) for argument in self.arguments)
        found = self.evaluate(arguments)

        def word(step: int, high: int) -> int:
            return found[step] >> 32 if high else found[step] % 2**32 if self.steps[step][1] > 32 else found[step]

        launches = tuple(
            SizedLaunch(x, found[x.blocks], tuple([word(*constant) for constant in x.constants]))
            for x in self.launches
            if found[x.blocks]
        )
        return SizedPlan(arguments, launches, found[self.workspace_bytes])

    def evaluate(self, arguments: Sequence[int]) -> list[int]:
        """The value of each step, unsigned."""
        found: list[int] = []
        for op, bits, *operands in self.steps:
            if op in ("argument", "constant"):
                value = arguments[operands[0]] if op == "argument" else operands[0]
            else:
                value = self._apply(op, operands, [found[n] for n in operands])
            found.append(value % (1 << bits))
        return found

    def _apply(self, op: str, operands: Sequence[int], values: Sequence[int]) -> int:
        if op in _UNSIGNED:
            return apply(_UNSIGNED[op], *values)
        return apply(_SIGNED[op], *(signed(x, self.steps[n][1]) for n, x in zip(operands, values, strict=True)))

    def workspace_bound(self, dims: Mapping[str, Range], processors: Range) -> int:
        """The most workspace that a call within these ranges needs, by interval arithmetic on unsigned values."""
        found: list[Range] = []
        for op, bits, *operands in self.steps:
            anything = (0, (1 << bits) - 1)
            if op == "constant":
                found.append((operands[0] % (1 << bits),) * 2)
            elif op == "argument":
                argument = self.arguments[operands[0]]
                known = {"dim": dims.get(argument.name, anything), "processors": processors}
                found.append(known.get(argument.kind, anything))
            else:
                low, high = self._range(op, bits, operands, [found[n] for n in operands]) or anything
                found.append((low, high) if low >= 0 and high <= anything[1] else anything)
        return found[self.workspace_bytes][1]

    def _range(self, op: str, bits: int, operands: Sequence[int], ranges: Sequence[Range]) -> Range | None:
        if all(low == high for low, high in ranges):
            return (self._apply(op, operands, [low for low, _ in ranges]) % (1 << bits),) * 2
        if op == "select":
            (may_fail, may_hold), sides = (ranges[0][0] == 0, ranges[0][1] == 1), ranges[1:]
            sides = [side for side, possible in zip(sides, (may_hold, may_fail), strict=True) if possible]
            return min(low for low, _ in sides), max(high for _, high in sides)
        if op in ("remui", "andi"):
            return 0, min(high for _, high in ranges)
        halves = [1 << self.steps[n][1] - 1 for n in operands]
        ranges = list(ranges)
        if op == "addi" and ranges[1][0] == ranges[1][1] >= halves[1]:  # a negative constant
            ranges[1] = (signed(ranges[1][0], bits),) * 2
        crosses_sign = any(high >= half for (_, high), half in zip(ranges, halves, strict=True))
        if op not in _MONOTONE or (op in _SIGNED and crosses_sign):
            return None
        corners = [(a, *rest) for a in ranges[0] for rest in ([(b,) for b in ranges[1]] if len(ranges) > 1 else [()])]
        ends = [int((_UNSIGNED | _SIGNED)[op](*corner)) for corner in corners]
        if op in ("addi", "muli") and not crosses_sign and min(ends) < halves[0]:
            # Clamp the bound: the ranges' extremes may overflow together, but the sizes of an accepted call never do.
            return min(ends), min(max(ends), halves[0] - 1)
        return min(ends), max(ends)
