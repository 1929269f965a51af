"""precompute-scalars: has the host compute the integers that depend on a kernel's arguments alone.

Before:  for program:  program / ((S + 127) / 128)
After:   for program:  program / precomputed((S + 127) / 128)

A parameter is read from constant memory where it is used, but a computed value holds a register throughout. Hopper's
dKdV kernel is within a few of the 63 uniform registers, and past them ptxas gives those up and spills in the main loop.
"""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from attncc.dialects.core.control import operands
from attncc.dialects.core.op import walk
from attncc.dialects.core.types import BITS
from attncc.dialects.core.values import Val
from attncc.dialects.launch import PrecomputedOp, ShapeOp
from attncc.dialects.tile import ArgumentOp, KernelOp
from attncc.passes.clean_up import erase_unused
from attncc.passes.target import Target, Tiling

from .plan.steps import HOST_OPS, Steps

_WIDENINGS = ("arith.extsi", "arith.extui")
_MAY_TRAP = ("arith.divsi", "arith.remsi")  # on the host, which computes a value whether or not a program needs it


def precompute_scalars(module: ir.Module, target: Target) -> None:
    for kernel in KernelOp.all_in(module.operation):
        if target.precomputes_scalars and Tiling(**kernel.tiling).dkdv:
            erase_unused(kernel.body)
            for x in _HostValues(kernel).within(target.max_constants):
                assert x.owner is not None
                with ir.InsertionPoint.after(x.owner), x.owner.location:
                    supplied = PrecomputedOp.create([x], [x.type])
                x.value.replace_all_uses_except(supplied.result.value, supplied.operation)


class _HostValues:
    def __init__(self, kernel: KernelOp) -> None:
        steps, known = Steps(), dict[Val, int]()
        self.numbers: dict[Val, int] = {}  # value numbers of all that the host can compute
        self.needed: list[Val] = []  # the ones that device code uses
        self.needed_in_loops: list[Val] = []
        for operation in walk(kernel.body):
            inputs = operands(operation)
            on_host = (operation.name in HOST_OPS and operation.name not in _MAY_TRAP) or ArgumentOp.match(operation)
            if (
                on_host
                and all(x in self.numbers for x in inputs)
                and str(operation.result.type) in ("i1", "i32", "i64")
            ):
                self.numbers[Val(operation.result)] = steps.record(Val(operation.result), known)
            elif not ShapeOp.match(operation):
                self.needed += (used := [x for x in inputs if x in self.numbers])
                self.needed_in_loops += used * _is_in_loop(operation)
        others = {op.name: op.result for op in ArgumentOp.all_in(kernel.body) if op.result not in self.numbers}
        self.other_words = sum(map(_words, others.values()))

    def _supplied(self, needed: list[Val], is_chosen: Callable[[Val], bool]) -> dict[int, Val]:
        """What the launch must pass for those values, by number, if the host computes the chosen ones."""
        supplied, seen, pending = dict[int, Val](), set[Val](), needed[::-1]
        while pending:
            if (x := pending.pop()) not in seen and x.constant is None and x.owner is not None:
                seen.add(x)
                if ArgumentOp.match(x.owner) or is_chosen(x):
                    supplied[self.numbers[x]] = x
                else:
                    pending += operands(x.owner)
        return supplied

    def _is_worth_it(self, x: Val) -> bool:
        """Precompute an i32, or an i64 stride. An i64 offset is added to a pointer, which holds registers anyway."""
        is_stride = any(user.name == "arith.muli" and Val(user.result) not in self.numbers for user in x.users)
        return not ArgumentOp.match(x.owner) and (x.element == "i32" or is_stride)

    def within(self, most_words: int) -> list[Val]:
        """The values to precompute. Past `most_words` of parameters, 64-bit ones are dropped first."""
        held = self._supplied(self.needed_in_loops, _holds_a_register)
        chosen = sorted((n for n, x in held.items() if self._is_worth_it(x)), key=lambda n: _words(held[n]))

        def words() -> int:
            supplied = self._supplied(self.needed, lambda x: self.numbers[x] in chosen)
            return self.other_words + sum(map(_words, supplied.values()))

        while chosen and words() > most_words:
            chosen.pop()
        return [x for x, number in self.numbers.items() if number in chosen]


def _is_in_loop(operation: ir.Operation) -> bool:
    return operation.name == "scf.for" or (not KernelOp.match(operation) and _is_in_loop(operation.parent))


def _words(x: Val) -> int:
    return -(-BITS[x.element] // 32)


def _holds_a_register(x: Val) -> bool:
    """False for an i1 or a widened value, which ptxas rematerialises for free."""
    return x.element == "i32" or (x.element == "i64" and getattr(x.owner, "name", "") not in _WIDENINGS)
