"""Tools that passes share for copying and rewriting IR."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results, yielded
from attncc.dialects.core.op import OP_CLASSES, attributes_of, ops_of, walk
from attncc.dialects.core.values import Val, apply, binary, compare, predicate_of, where
from attncc.dialects.graph.mods import EXACT


def is_elementwise(operation: ir.Operation) -> bool:
    return operation.name.startswith(("arith.", "math.")) and operation.name != "arith.constant"


def is_exact(operation: ir.Operation) -> bool:
    return EXACT in operation.attributes


def is_pure(operation: ir.Operation) -> bool:
    """Whether the op and the ops inside it have no side effects."""
    name = operation.name
    if name in OP_CLASSES:
        return OP_CLASSES[name].PURE
    if name in ("scf.for", "scf.if"):
        return all(inner.name == "scf.yield" or is_pure(inner) for inner in walk(operation))
    return name.startswith(("arith.", "math."))


def reapply(operation: ir.Operation, inputs: Sequence[Val], element: str | None = None) -> Val:
    """The elementwise `operation` on other operands, of any shape, folded where they are constant."""
    name = operation.name
    if name == "arith.select":
        return where(*inputs)
    if is_exact(operation) and name not in ("arith.cmpf", "arith.fptosi"):
        return apply(name, *inputs, element=element or Val(operation.result).element, **{EXACT: True})
    if name in ("arith.cmpi", "arith.cmpf"):
        return compare(predicate_of(operation), *inputs)
    if name.startswith("arith.") and len(inputs) == 2:
        return binary(name.removeprefix("arith."), *inputs)
    return apply(name, *inputs, element=element or Val(operation.result).element)


def uses_of(operation: ir.Operation) -> list[Val]:
    """The operands of an op and of the ops inside it."""
    return [x for user in (operation, *walk(operation)) for x in operands(user)]


def backward_slice(block: ir.Block, roots: Iterable[Val]) -> list[ir.Operation]:
    """The ops of `block` that `roots` depend on, in order."""
    needed, found = set(roots), []
    for operation in reversed(ops_of(block)):
        if not needed.isdisjoint(results(operation)):
            found.append(operation)
            needed.update(uses_of(operation))
    return found[::-1]


def dependents(block: ir.Block, roots: Iterable[Val]) -> set[Val]:
    """`roots`, and every value of `block` that depends on one."""
    found = set(roots)
    for operation in ops_of(block):
        if not found.isdisjoint(uses_of(operation)):
            found.update(results(operation))
    return found


def replace(operation: ir.Operation, replacements: Sequence[Val] = ()) -> None:
    """Erases an op, handing its uses to `replacements`. Erasing one that still has uses would kill the process."""
    for old, new in zip(operation.results, replacements, strict=True):
        old.replace_all_uses_with(new.value)
    operation.erase()


class Copier:
    """Copies ops to the insertion point. A value that has no copy stands for itself.

    A pass overrides `rewrite` to emit something else in place of some ops.
    """

    def __init__(self, copies: dict[Val, Val] | None = None) -> None:
        self.copies = dict(copies or {})

    def __getitem__(self, value: Val) -> Val:
        return self.copies.get(value, value)

    def each(self, values: Iterable[Val]) -> list[Val]:
        return [self[x] for x in values]

    def bind(self, old: Sequence[Val], new: Sequence[Val]) -> None:
        self.copies.update(zip(old, new, strict=True))

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        """Emits the op's replacement and returns the new results."""
        inputs = [x.value for x in self.each(operands(operation))]
        types = [result.type for result in operation.results]
        copy = ir.Operation.create(
            operation.name, types, inputs, attributes_of(operation), None, len(operation.regions)
        )
        for old_region, new_region in zip(operation.regions, copy.regions, strict=True):
            for old in old_region.blocks:
                new = new_region.blocks.append(*(x.type for x in old.arguments))
                self.bind(arguments(old), arguments(new))
                with ir.InsertionPoint(new):
                    self.copy(ops_of(old))
        return results(copy)

    def copy(self, operations: Iterable[ir.Operation]) -> None:
        for operation in operations:
            with operation.location:
                self.bind(results(operation), self.rewrite(operation))

    def inline(self, block: ir.Block, inputs: Sequence[Val]) -> list[Val]:
        """Copies a block with `inputs` as its arguments, and returns what it yields."""
        self.bind(arguments(block), inputs)
        self.copy(ops_of(block)[:-1])
        return self.each(yielded(block))
