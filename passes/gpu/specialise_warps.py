"""specialise-warps: warp specialisation. A producer warpgroup fills the pipelines, and the consumers do the rest.

Before:  grid { fill(k); acquire(k); ... }
After:   warp_partitions { producer: grid { fill(k) }   consumer: grid { acquire(k); ... } }

Both partitions run the same programs and loops, and the producer fills in the order in which the consumers acquire, so
they cannot deadlock. Several consumer warpgroups issue the main loop's matmuls in ping-pong order. After a
`tile.live_rows`, a warpgroup with none of those rows skips the loop's arithmetic, so a large tile also serves decoding.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from itertools import takewhile

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Branch, Loop, branch, loop, operands, results, yielded
from attncc.dialects.core.op import Op, blocks_of, error_at, ops_of, walk
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, broadcast, constant
from attncc.dialects.gpu import scheduled
from attncc.passes.support.rewriting import Copier, replace
from attncc.passes.target import Schedule, Target, Tiling

WARPGROUP = 4  # warps
PRODUCERS = (scheduled.FillOp, scheduled.WriteDqOp, tile.TurnOp)  # the ops that move to the producer


def specialise_warps(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        if kernel.schedule != Schedule.SPECIALISED.value or scheduled.WarpPartitionsOp.all_in(kernel.body):
            continue
        (grid,) = tile.GridOp.all_in(kernel.body)
        tiling = Tiling(**kernel.tiling)
        for add in tile.AtomicAddOp.all_in(grid.body) if tiling.epilogue_bytes else ():
            with ir.InsertionPoint(add.operation), add.operation.location:
                scheduled.WriteDqOp.create([add.tensor, add.is_first, *add.origin], shape=add.tile.shape)
        moved = [op for op in walk(grid.body) if isinstance(Op.match(op), PRODUCERS)]
        producer = _Slice(grid.operation, moved)
        with ir.InsertionPoint(grid.operation), grid.operation.location:
            partitions = scheduled.WarpPartitionsOp.create()
            with ir.InsertionPoint(partitions.add_block("producer")):
                producer.copy([grid.operation])
            partitions.add_block("consumer").append(grid.operation)
        for operation in moved:
            operation.erase()
        if tiling.warps > WARPGROUP and tiling.intra_warpgroup_overlap and tiling.ping_pong:
            for operation in list(walk(partitions.consumer)):
                if operation.name == "scf.for":
                    _add_ping_pong(Loop.of(operation).body)
        for live in tile.LiveRowsOp.all_in(partitions.consumer):
            _skip_idle_groups(live)


def _skip_idle_groups(live: tile.LiveRowsOp) -> None:
    """A warpgroup without live rows only keeps in step through the main loop: it frees stages and passes its turns."""
    siblings = ops_of(live.operation.block)
    main = next(op for op in siblings[siblings.index(live.operation) :] if scheduled.StartMatmulOp.all_in(op))
    kinds = (scheduled.AcquireOp, scheduled.ReleaseOp, scheduled.PingPongWaitOp, scheduled.PingPongArriveOp)

    def idle() -> list[Val]:
        _Slice(main, [op for op in walk(main) if isinstance(Op.match(op), kinds)]).copy([main])
        return [broadcast(constant(0, x.element), x.info) for x in results(main)]

    with ir.InsertionPoint(main), main.location:
        has_rows = scheduled.HasRowsOp.create([live.count], [parse_type("i1")]).result
        replace(main, branch(has_rows, lambda: Copier().rewrite(main), idle))
    live.operation.erase()


def _add_ping_pong(body: ir.Block) -> None:
    """Puts ping-pong barriers around the matmuls that a step issues before its first wait."""
    opening = takewhile(lambda operation: not scheduled.WaitMatmulOp.match(operation), ops_of(body))
    starts = [operation for operation in opening if scheduled.StartMatmulOp.match(operation)]
    if len(starts) > 1:
        with ir.InsertionPoint(starts[0]):
            scheduled.PingPongWaitOp.create()
        with ir.InsertionPoint.after(starts[-1]):
            scheduled.PingPongArriveOp.create()


class _Slice(Copier):
    """Clones some of the ops in `outer` and their backward slice, with only the loop-carried values that they need."""

    def __init__(self, outer: ir.Operation, wanted: Iterable[ir.Operation]) -> None:
        super().__init__()
        self.values: set[Val] = set()
        self.operations = {outer}
        self.inside = set(walk(outer))
        for operation in wanted:
            self._keep(operation)

    def _keep(self, operation: ir.Operation) -> None:
        if operation in self.inside and operation not in self.operations:
            self.operations.add(operation)
            self._keep(operation.parent)
            for x in operands(operation)[: 3 if operation.name == "scf.for" else None]:
                self._need(x)

    def _need(self, value: Val) -> None:
        if value in self.values:
            return
        self.values.add(value)
        operation = value.owner if value.owner is not None else value.value.owner.owner.operation
        if operation not in self.inside and operation not in self.operations:
            return
        if value.is_tile:
            raise error_at(operation, "a fill depends on this tile, which the producer cannot compute")
        self._keep(operation)
        if operation.name == "scf.for":
            source = Loop.of(operation)
            for state in zip(results(operation), source.carried, source.initial, yielded(source.body), strict=True):
                if value in state[:2]:
                    for x in state[1:]:
                        self._need(x)
        elif operation.name == "scf.if":
            for block in blocks_of(operation):
                self._need(yielded(block)[results(operation).index(value)])

    def _body(self, block: ir.Block | None, kept: Sequence[int]) -> list[Val]:
        if block is None:
            return []
        self.copy(ops_of(block)[:-1])
        return [self[yielded(block)[n]] for n in kept]

    def copy(self, operations: Iterable[ir.Operation]) -> None:
        super().copy(operation for operation in operations if operation in self.operations)

    def rewrite(self, operation: ir.Operation) -> Sequence[Val]:
        copies = results(operation)
        if operation.name == "scf.for":
            source = Loop.of(operation)
            kept = [n for n, x in enumerate(source.carried) if x in self.values]

            def step(index: Val, state: list[Val]) -> list[Val]:
                self.bind([source.index, *(source.carried[n] for n in kept)], [index, *state])
                return self._body(source.body, kept)

            initial = [self[source.initial[n]] for n in kept]
            given = loop(self[source.start], self[source.stop], self[source.step], initial, step, unroll=False)
        elif operation.name == "scf.if":
            sides, kept = Branch.of(operation), [n for n, x in enumerate(copies) if x in self.values]
            given = branch(
                self[sides.condition], lambda: self._body(sides.then, kept), lambda: self._body(sides.otherwise, kept)
            )
        else:
            return super().rewrite(operation)
        for n, x in zip(kept, given, strict=True):
            copies[n] = x
        return copies
