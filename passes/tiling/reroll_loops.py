"""reroll-loops: turns the unrolled terms of a mod's sum over a row, and of their gradients, back into loops.

Before:  y = x + f(gather(t, i, 0)) + f(gather(t, i, 1)) + ...     After:  for n: y = y + f(gather(t, i, n))
         scatter_add(g(0), dt, i, 0); scatter_add(g(1), dt, i, 1)          for n: scatter_add(g(n), dt, i, n)

Steps match if they differ only in integer constants that advance evenly. Each loop computes again all that varies from
step to step, so no value of one step outlives it: neither the code nor the live tiles grow with the row's length.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import loop, operands, results
from attncc.dialects.core.op import attributes_of, blocks_of, ops_of
from attncc.dialects.core.values import Val, constant
from attncc.passes.clean_up import clean_up, erase_unused
from attncc.passes.support.rewriting import is_elementwise
from attncc.passes.target import Target

LEAST_STEPS = 12  # fewer are faster unrolled
LARGEST_STEP = 2000  # ops; it bounds the search
OPEN_RUNS = 4  # of scattered additions to one tensor, which may be interleaved
_READS = (tile.LoadOp.NAME, tile.GatherOp.NAME)
Pair = tuple[Val, Val]  # a value of one step, and its counterpart in the next


def reroll_loops(module: ir.Module, target: Target) -> None:
    if [run for grid in tile.GridOp.all_in(module.operation) for run in _Roller().roll(grid.body)]:
        clean_up(module, target)


@dataclass(frozen=True)
class _Step:
    """How one op, with all that it is made of, differs from the next. Equal steps continue each other."""

    form: tuple[Hashable, ...]
    varying: list[Pair] = field(compare=False)  # each after its operands


@dataclass
class _Run:
    operations: list[ir.Operation]
    carried: int | None = None  # in a chain, the operand that takes the result of the op before
    step: _Step | None = None


def _kind(operation: ir.Operation) -> Hashable:
    return operation.name, *attributes_of(operation).items(), *(x.type for x in results(operation))


def _describe(x: Val) -> int | tuple[Hashable, list[Val]] | None:
    """An integer constant's value, or the kind and operands of an op that may be done again, or neither."""
    if (owner := x.owner) is None:
        return None
    if owner.name == "arith.constant":
        return None if x.is_float or x.element == "i1" or x.constant is None else int(x.constant)
    if owner.name in _READS:
        storage = tile.storage_behind(operands(owner)[0])
        if storage is None or storage.written:
            return None
    elif not (is_elementwise(owner) or owner.name in (tile.BroadcastOp.NAME, tile.ReduceOp.NAME)):
        return None
    return _kind(owner), operands(owner)


def _inputs(first: ir.Operation, second: ir.Operation, carried: int | None) -> list[Pair]:
    return [pair for n, pair in enumerate(zip(operands(first), operands(second), strict=True)) if n != carried]


class _Roller:
    def __init__(self) -> None:
        self.describe = cache(_describe)

    def roll(self, block: ir.Block) -> Iterator[_Run]:
        """Outer sums go first, since a loop hides its terms from any later search."""
        runs = [run for run in (*self._scatters(block), *self._chains(block)) if len(run.operations) >= LEAST_STEPS]
        ends = [self._emit(run) for run in runs]
        for run, end in zip(runs, ends, strict=True):
            for old, new in zip(results(run.operations[-1]), end, strict=True):
                old.value.replace_all_uses_with(new.value)
            for operation in run.operations if run.carried is None else ():
                operation.erase()
        yield from runs
        if runs:
            erase_unused(block)
        for operation in ops_of(block):
            for inner in blocks_of(operation):
                yield from _Roller().roll(inner)

    def _scatters(self, block: ir.Block) -> list[_Run]:
        by_tensor: defaultdict[Val, list[_Run]] = defaultdict(list)
        for operation in ops_of(block):
            if scatter := tile.ScatterOp.match(operation):
                runs = by_tensor[scatter.tensor]
                if not any(self._extend(run, operation) for run in reversed(runs[-OPEN_RUNS:])):
                    runs.append(_Run([operation]))
        return [run for runs in by_tensor.values() for run in runs]

    def _chains(self, block: ir.Block) -> list[_Run]:
        """Runs of like ops, in which each is the only user of the one before."""
        chains: dict[Val, _Run] = {}  # by their last results
        for operation in ops_of(block):
            if is_elementwise(operation) and (result := results(operation)[0]).is_tile:
                links = [
                    (n, x)
                    for n, x in enumerate(operands(operation))
                    if x in chains and chains[x].operations[0].name == operation.name and chains[x].carried in (None, n)
                ]
                links = [(n, x) for n, x in links if x.type == result.type and len(list(x.value.uses)) == 1]
                chains[result] = _Run([operation])
                if links:
                    n, x = max(links, key=lambda link: len(chains[link[1]].operations))
                    chain = chains[result] = chains.pop(x)
                    chain.operations.append(operation)
                    chain.carried = n
        runs: list[_Run] = []
        for chain in (chain for chain in chains.values() if len(chain.operations) >= LEAST_STEPS):
            runs.append(_Run(chain.operations[:1], chain.carried))
            for operation in chain.operations[1:]:
                if not self._extend(runs[-1], operation):
                    runs.append(_Run([operation], chain.carried))
        return runs

    def _extend(self, run: _Run, operation: ir.Operation) -> bool:
        step = self._compare(run.operations[-1], operation, run.carried)
        if step is None or run.step not in (None, step):
            return False
        run.operations.append(operation)
        run.step = run.step or step
        return True

    def _compare(self, first: ir.Operation, second: ir.Operation, carried: int | None) -> _Step | None:
        """None unless the two differ only in integers, and read different elements because of them."""
        if _kind(first) != _kind(second):
            return None
        roots, names = _inputs(first, second, carried), dict[Pair, Hashable]()
        form: list[Hashable] = []
        varying: list[Pair] = []
        sides, pending = (set[Val](), set[Val]()), list(roots)
        while pending:
            a, b = pair = pending[-1]
            if pair in names or a == b:
                names.setdefault(pending.pop(), a)
                continue
            x, y = self.describe(a), self.describe(b)
            if isinstance(x, int) and isinstance(y, int) and a.type == b.type:
                names[pending.pop()] = ("advances", y - x)
                continue
            if not (isinstance(x, tuple) and isinstance(y, tuple)) or x[0] != y[0]:
                return None
            if a in sides[1] or b in sides[0] or len(sides[0]) > LARGEST_STEP:  # one step builds on the other
                return None
            sides[0].add(a)
            sides[1].add(b)
            inputs = list(zip(x[1], y[1], strict=True))
            if missing := [each for each in inputs if each not in names]:
                pending += missing
            else:
                names[pending.pop()] = len(varying)
                varying.append(pair)
                form.append((x[0], *(names[each] for each in inputs)))
        reads = carried is None or any(a.owner and a.owner.name in _READS for a, _ in varying)
        return _Step((*form, *(names[pair] for pair in roots)), varying) if reads else None

    def _emit(self, run: _Run) -> list[Val]:
        """The loop, after the last of the ops, all of which stay for now."""
        (first, second), step, carried = run.operations[:2], run.step, run.carried
        assert step is not None

        def body(number: Val, state: list[Val]) -> Sequence[Val]:
            made: dict[Pair, Val] = {}

            def value(pair: Pair) -> Val:
                a, b = pair
                if a == b or pair in made:
                    return made.get(pair, a)
                start, following = int(a.constant or 0), int(b.constant or 0)
                return number.to(a.element) * constant(following - start, a.element) + a

            def copy(operation: ir.Operation, inputs: list[Val]) -> list[Val]:
                types, values = [x.type for x in results(operation)], [x.value for x in inputs]
                location = operation.location
                return results(
                    ir.Operation.create(operation.name, types, values, attributes_of(operation), loc=location)
                )

            for a, b in step.varying:
                assert a.owner is not None and b.owner is not None
                (made[a, b],) = copy(a.owner, list(map(value, _inputs(a.owner, b.owner, None))))
            inputs = list(map(value, _inputs(first, second, carried)))
            return copy(first, inputs if carried is None else [*inputs[:carried], *state, *inputs[carried:]])

        with ir.InsertionPoint.after(run.operations[-1]), first.location:
            initial = [] if carried is None else [operands(first)[carried]]
            return loop(0, len(run.operations), 1, initial, body, unroll=False)
