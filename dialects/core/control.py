"""Structured control flow (`scf`), built from Python callables and read through named fields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from iree.compiler import ir

from .values import Like, Val, as_val, emit


def arguments(block: ir.Block) -> list[Val]:
    return [Val(argument) for argument in block.arguments]


def operands(operation: ir.Operation) -> list[Val]:
    return [Val(operand) for operand in operation.operands]


def results(operation: ir.Operation) -> list[Val]:
    return [Val(result) for result in operation.results]


def terminator(block: ir.Block) -> ir.Operation:
    return block.operations[len(block.operations) - 1].operation


def yielded(block: ir.Block) -> list[Val]:
    return operands(terminator(block))


def loop(
    start: Like,
    stop: Like,
    step: Like,
    state: Sequence[Val],
    body: Callable[[Val, list[Val]], Sequence[Val]],
    *,
    unroll: bool = True,
) -> list[Val]:
    """`scf.for`: `body(index, state)` returns the next state. `unroll=False` forbids LLVM to unroll it."""
    element = next((x.element for x in (start, stop, step) if isinstance(x, Val)), "i32")
    inputs = [*(as_val(x, element) for x in (start, stop, step)), *state]
    types = [x.type for x in state]
    operation = ir.Operation.create("scf.for", types, [x.value for x in inputs], regions=1)
    if not unroll:
        operation.attributes["loop_annotation"] = ir.Attribute.parse("#llvm.loop_annotation<unroll = <disable = true>>")
    block = operation.regions[0].blocks.append(inputs[0].type, *types)
    with ir.InsertionPoint(block):
        index, *carried = arguments(block)
        emit("scf.yield", body(index, carried))
    return results(operation)


def loop_while(
    state: Sequence[Val], holds: Callable[[list[Val]], Val], body: Callable[[list[Val]], Sequence[Val]]
) -> list[Val]:
    """`scf.while`, which tests the state before each step."""
    types = [x.type for x in state]
    operation = ir.Operation.create("scf.while", types, [x.value for x in state], regions=2)
    before, after = (region.blocks.append(*types) for region in operation.regions)
    with ir.InsertionPoint(before):
        emit("scf.condition", [holds(arguments(before)), *arguments(before)])
    with ir.InsertionPoint(after):
        emit("scf.yield", body(arguments(after)))
    return results(operation)


def repeat(start: Like, stop: Like, step: Like, body: Callable[[Val], object], *, unroll: bool = True) -> None:
    """A loop that carries nothing."""

    def stateless(index: Val, state: list[Val]) -> list[Val]:
        body(index)
        return state

    loop(start, stop, step, [], stateless, unroll=unroll)


def branch(condition: Val, then: Callable[[], Sequence[Val]], otherwise: Callable[[], Sequence[Val]]) -> list[Val]:
    """`scf.if` with results. A constant condition emits only the side that it takes."""
    if (known := condition.constant) is not None:
        return list(then() if known else otherwise())
    # The result types are known only once a side is built, so the sides start out in a placeholder.
    draft = ir.Operation.create("scf.if", [], [condition.value], regions=2)
    for region, side in zip(draft.regions, (then, otherwise), strict=True):
        with ir.InsertionPoint(region.blocks.append()):
            emit("scf.yield", values := side())
    operation = ir.Operation.create("scf.if", [x.type for x in values], [condition.value], regions=2)
    for source, destination in zip(draft.regions, operation.regions, strict=True):
        source.blocks[0].append_to(destination)
    draft.erase()
    return results(operation)


@contextmanager
def when(condition: Val) -> Iterator[None]:
    """`scf.if` with no results and no else."""
    operation = ir.Operation.create("scf.if", [], [condition.value], regions=2)
    with ir.InsertionPoint(operation.regions[0].blocks.append()):
        yield
        emit("scf.yield")


@dataclass(frozen=True)
class Loop:
    """The parts of an existing `scf.for`."""

    start: Val
    stop: Val
    step: Val
    initial: list[Val]
    body: ir.Block
    index: Val
    carried: list[Val]

    @staticmethod
    def of(operation: ir.Operation) -> Loop:
        start, stop, step, *initial = operands(operation)
        body = operation.regions[0].blocks[0]
        index, *carried = arguments(body)
        return Loop(start, stop, step, initial, body, index, carried)


@dataclass(frozen=True)
class Branch:
    """The parts of an existing `scf.if`."""

    condition: Val
    then: ir.Block
    otherwise: ir.Block | None

    @staticmethod
    def of(operation: ir.Operation) -> Branch:
        then, otherwise = operation.regions
        return Branch(operands(operation)[0], then.blocks[0], otherwise.blocks[0] if len(otherwise.blocks) else None)
