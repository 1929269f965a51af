"""share-scores: of two column parts, only the first computes QK and the softmax. It sends P to the second.

Before:  for j:  p, alpha = softmax(QK(j));  o = PV(p, slice(v, part), alpha * o)
After:   if part == 0:  for j:  p, alpha = softmax(QK(j));  send(p, alpha);  o = PV(...)      send(m, row_sum)
         else:          for j:  p, alpha = receive;                          o = PV(...)      m, row_sum = receive

FlashAttention-3 does this for heads of V above 256. The pass matches structure, not softmax: whatever follows from a
matmul or from the loop's state, and does not depend on the part, is computed once. Both parts still acquire and release
every tile, so the pipelines stay as they are.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Loop, branch, loop, operands, results, yielded
from attncc.dialects.core.op import ops_of, walk
from attncc.dialects.core.values import Val
from attncc.dialects.gpu.scheduled import PipelineUser, ReceiveOp, SendOp, StartMatmulOp, WarpPartitionsOp
from attncc.passes.support.rewriting import Copier, backward_slice, dependents, replace, uses_of
from attncc.passes.target import Target


def share_scores(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        tiling = kernel.tiling
        if not tiling.get("share_scores") or tiling.get("column_parts") != 2 or SendOp.all_in(kernel.body):
            continue
        by_part = {part.result for part in tile.PartOp.all_in(kernel.body)}
        for operation in walk(kernel.body):
            if not by_part.isdisjoint(operands(operation)):
                by_part.update(results(operation))
        for partitions in WarpPartitionsOp.all_in(kernel.body):
            parents = dict.fromkeys(start.operation.parent for start in StartMatmulOp.all_in(partitions.consumer))
            for operation in (parent for parent in parents if parent.name == "scf.for"):
                if (shared := _SharedLoop(operation, by_part)).is_worth_it:
                    with ir.InsertionPoint(operation), operation.location:
                        given = branch(tile.PartOp.build().eq(0), shared.sender, shared.receiver)
                    replace(operation, given)


def _gives(operation: ir.Operation, values: set[Val]) -> bool:
    return not values.isdisjoint(results(operation))


class _SharedLoop:
    """A loop's values are `own` if they differ between the parts, and `once` if only the first part computes them."""

    def __init__(self, operation: ir.Operation, by_part: set[Val]) -> None:
        self.operation, self.source = operation, Loop.of(operation)
        source, body = self.source, ops_of(self.source.body)[:-1]
        state = list(zip(source.carried, source.initial, yielded(source.body), strict=True))
        own = dependents(source.body, by_part)
        while more := [x for x, first, then in state if x not in own and (first in own or then in own)]:
            own = dependents(source.body, [*own, *more])
        products = {op.result for op in StartMatmulOp.all_in(source.body)} - own
        # Broadcasts are repeated by the receiver, so that only their small sources are sent.
        once = dependents(source.body, [*products, *source.carried]) - own
        once -= {op.result for op in map(tile.BroadcastOp.match, body) if op}
        self.kept = [n for n, x in enumerate(source.carried) if x in own]
        needed = {yielded(source.body)[n] for n in self.kept}
        self.received: list[ir.Operation] = []  # the receiver's step
        for op in reversed(body):
            if PipelineUser.match(op) or (_gives(op, needed) and not _gives(op, once)):
                self.received.insert(0, op)
                needed.update(uses_of(op))
        self.message = list(dict.fromkeys(x for op in self.received for x in uses_of(op) if x in once))
        self.last_message = [n for n, x in enumerate(results(operation)) if n not in self.kept and x.users]
        self.is_worth_it = bool(products and self.message) and by_part.isdisjoint(operands(operation)[:3])

    def _loop(self, kept: Sequence[int], body: Callable[[Copier], None]) -> list[Val]:
        """A copy of the loop that carries only the `kept` part of the state. The rest keeps its initial value."""
        source = self.source

        def step(index: Val, state: list[Val]) -> list[Val]:
            copier = Copier({source.index: index} | {source.carried[n]: x for n, x in zip(kept, state, strict=True)})
            body(copier)
            return [copier[yielded(source.body)[n]] for n in kept]

        final = loop(source.start, source.stop, source.step, [source.initial[n] for n in kept], step, unroll=False)
        return _updated(source.initial, kept, final)

    def sender(self) -> list[Val]:
        def step(copier: Copier) -> None:
            body, before = ops_of(self.source.body)[:-1], backward_slice(self.source.body, self.message)
            ready = body.index(before[-1]) + 1 if before else 0
            copier.copy(body[:ready])
            SendOp.create(copier.each(self.message))
            copier.copy(body[ready:])

        final = self._loop(range(len(self.source.carried)), step)
        if self.last_message:
            SendOp.create([final[n] for n in self.last_message])
        return final

    def receiver(self) -> list[Val]:
        def step(copier: Copier) -> None:
            first = next(n for n, op in enumerate(self.received) if not set(self.message).isdisjoint(uses_of(op)))
            copier.copy(self.received[:first])
            copier.bind(self.message, _receive(self.message))
            copier.copy(self.received[first:])

        final = self._loop(self.kept, step)
        return _updated(final, self.last_message, _receive([final[n] for n in self.last_message]))


def _receive(like: Sequence[Val]) -> list[Val]:
    return ReceiveOp.create([], [x.type for x in like]).results if like else []


def _updated(values: Sequence[Val], positions: Iterable[int], new: Sequence[Val]) -> list[Val]:
    changes = dict(zip(positions, new, strict=True))
    return [changes.get(n, x) for n, x in enumerate(values)]
