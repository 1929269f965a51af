"""The arithmetic that sizes a launch, as the numbered steps of a launch plan (see `attncc.runtime.plan`)."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, TypeAlias, TypeVar

from attncc.dialects.core.control import operands
from attncc.dialects.core.op import error_at
from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import INTEGER_PREDICATES, Val, apply, binary, compare, constant, predicate_of, where
from attncc.dialects.launch import PrecomputedOp
from attncc.dialects.tile import ArgumentOp
from attncc.runtime.plan import Argument

T = TypeVar("T")
Word: TypeAlias = tuple[int, int]  # a step, and 0 for its low 32 bits or 1 for its high ones
INTERRUPT_STEP = ("constant", 64, 0, "interrupt")  # the Ctrl-C flag's address: 0, except in the host function

_BINARY = ("addi", "subi", "muli", "divui", "remui", "minsi", "maxsi", "minui", "maxui", "andi", "ori", "xori", "shli",
           "shrui", "shrsi", "divsi", "remsi")  # fmt: skip
_CASTS = ("extsi", "extui", "trunci")
HOST_OPS = frozenset(f"arith.{name}" for name in ("constant", "cmpi", "select", *_BINARY, *_CASTS))


class Steps:
    """Steps are `(op, bits, *operands)`. Equal steps, and equal arguments, are recorded once."""

    def __init__(self) -> None:
        self.arguments: list[Argument] = []
        self.steps: list[tuple[Any, ...]] = []
        self._numbers: dict[object, int] = {}

    def _number(self, item: T, items: list[T]) -> int:
        if item not in self._numbers:
            self._numbers[item] = len(items)
            items.append(item)
        return self._numbers[item]

    def add(self, *step: Any) -> int:
        return self._number(step, self.steps)

    def supplied(self, argument: Argument) -> int:
        return self.add("argument", argument.bits, self._number(argument, self.arguments))

    def argument(self, op: ArgumentOp) -> int:
        return self.supplied(Argument(op.kind, max(BITS[op.result.element], 32), op.name, op.axis))

    def importer(self, other: Steps, supply: Callable[[Argument], int]) -> Callable[[int], int]:
        """Returns a function that copies a step of `other` into these steps. `supply` maps its arguments."""

        @cache
        def imported(step: int) -> int:
            op, bits, *inputs = other.steps[step]
            if op == "argument":
                return supply(other.arguments[inputs[0]])
            return self.add(op, bits, *(inputs if op == "constant" else map(imported, inputs)))

        return imported

    def words(self, step: int) -> list[Word]:
        return [(step, word) for word in range(self.steps[step][1] // 32)]

    def record(self, value: Val, known: dict[Val, int]) -> int:
        """The step that computes `value`, from a kernel's arguments."""
        if value in known:
            return known[value]
        operation = value.owner
        assert operation is not None, "a kernel's block has no arguments"
        if precomputed := PrecomputedOp.match(operation):
            return self.record(precomputed.source, known)
        name = operation.name.removeprefix("arith.")
        allowed = ArgumentOp.match(operation) or operation.name in HOST_OPS
        if not allowed or str(value.type) not in ("i1", "i32", "i64"):
            raise error_at(
                operation, "the host cannot compute this; launch.shape takes integer arithmetic on arguments"
            )
        bits = BITS[value.element]
        if argument := ArgumentOp.match(operation):
            step = self.argument(argument)
            known[value] = step if bits > 1 else self.add("trunci", bits, step)
        elif (number := value.constant) is not None:
            known[value] = self.add("constant", bits, int(number))
        else:
            inputs = [self.record(x, known) for x in operands(operation)]
            known[value] = self.add(predicate_of(operation) if name == "cmpi" else name, bits, *inputs)
        return known[value]

    def emit(self, arguments: Sequence[Val], interrupt: Callable[[], Val]) -> list[Val]:
        """Every step, as ops at the insertion point."""
        found: list[Val] = []
        for op, bits, *numbers in self.steps:
            if (op, bits, *numbers) == INTERRUPT_STEP:
                found.append(interrupt())
            elif op in ("argument", "constant"):
                found.append(arguments[numbers[0]] if op == "argument" else constant(numbers[0], f"i{bits}"))
            else:
                found.append(_emit_step(op, f"i{bits}", [found[n] for n in numbers]))
        return found


def _emit_step(op: str, element: str, inputs: list[Val]) -> Val:
    if op in INTEGER_PREDICATES:
        return compare(op, *inputs)
    if op in _CASTS:
        return apply(f"arith.{op}", *inputs, element=element)
    if op == "select":
        return where(*inputs)
    lhs, rhs = inputs
    if op in ("divui", "remui") and not rhs.constant:  # a size may be 0 when there is no work, and the VM would trap
        rhs = binary("maxui", rhs, 1)
    return binary(op, lhs, rhs)
