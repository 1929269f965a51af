"""pipeline-matmuls: overlaps the softmax with asynchronous matmuls (intra-warpgroup overlap, FlashAttention-3, 3.2).

Before:  for j:  s = QK(j);  p = softmax(s);  o = PV(j, p, rescale(o))
After:   p = softmax(QK(first))
         for j after first:  start QK(j);  start PV(j - 1, p, rescale(o));  wait QK;  p = softmax(s);  wait PV
         o = PV(last, p, rescale(o))

The pass matches structure, not softmax: a loop with two matmuls, of which the second only adds to a loop-carried
accumulator. That matmul, its pipeline's ops and the accumulator's rescaling run one step late. Any other matmul is
waited for just before its first use.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from itertools import dropwhile

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Loop, branch, loop, operands, results, yielded
from attncc.dialects.core.op import attributes_of, blocks_of, ops_of, walk
from attncc.dialects.core.values import Val
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.scheduled import AcquireOp, PipelineUser, ReleaseOp, StartMatmulOp, WaitMatmulOp
from attncc.passes.support.rewriting import Copier, dependents, replace, uses_of
from attncc.passes.target import Schedule, Target, Tiling

from .assign_layouts import unsliced


def pipeline_matmuls(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        if kernel.schedule != Schedule.SPECIALISED.value:
            continue
        tiling = Tiling(**kernel.tiling)
        for operation in [op for op in walk(kernel.body, inner_first=True) if op.name == "scf.for"]:
            if tiling.intra_warpgroup_overlap and (split := _LoopSplit.of(Loop.of(operation))):
                with ir.InsertionPoint(operation), operation.location:
                    rotated = split.rotate(tiling.late_pv_wait)
                replace(operation, rotated)
        for block in dict.fromkeys(matmul.operation.block for matmul in tile.MatmulOp.all_in(kernel.body)):
            _share_rows(block)
            _wait_late(block)


def _wait_late(block: ir.Block) -> None:
    """Starts each matmul in place, and waits just before its first use. Its operands are released after the wait."""
    running: list[tuple[tile.MatmulOp, Val]] = []
    releases: list[ReleaseOp] = []

    def reads(pipeline: Val, matmul: tile.MatmulOp) -> bool:
        tiles = (matmul.lhs, unsliced(matmul.rhs))
        return any((op := AcquireOp.match(x.owner)) and op.pipeline == pipeline for x in tiles)

    def needs(operation: ir.Operation, matmul: tile.MatmulOp) -> bool:
        user = PipelineUser.match(operation)
        ends = operation.name in ("scf.for", "scf.yield") or (user is not None and reads(user.pipeline, matmul))
        return ends or matmul.result in uses_of(operation)

    def finish(count: int, at: ir.InsertionPoint) -> None:
        for _ in range(count):
            matmul, started = running.pop(0)
            with at, matmul.operation.location:
                product = _wait(started, pending=len(running))
            replace(matmul.operation, [product])
            for release in [x for x in releases if not any(reads(x.pipeline, later) for later, _ in running)]:
                releases.remove(release)
                release.operation.move_after(product.owner)

    for operation in ops_of(block):
        if (release := ReleaseOp.match(operation)) and any(reads(release.pipeline, matmul) for matmul, _ in running):
            releases.append(release)
            continue
        needed = [n + 1 for n, (matmul, _) in enumerate(running) if needs(operation, matmul)]
        finish(max(needed, default=0), ir.InsertionPoint(operation))
        if matmul := tile.MatmulOp.match(operation):
            with ir.InsertionPoint(operation):
                running.append((matmul, _start(operation, Copier())))
    finish(len(running), ir.InsertionPoint(block))


def _share_rows(block: ir.Block) -> None:
    """Shares the dQ MMA's left operand as soon as it exists. Releases move after that, to use its fence."""
    for dq_mma in (matmul for op in ops_of(block) if (matmul := tile.MatmulOp.match(op)) and matmul.transposed_lhs):
        with ir.InsertionPoint.after(dq_mma.lhs.owner), dq_mma.operation.location:
            shared = scheduled.ShareRowsOp.create([dq_mma.lhs], [dq_mma.lhs.type])
        dq_mma.operation.operands[0] = shared.result.value
        before = _around(ops_of(block), shared.operation)[0]
        read = {AcquireOp.defining(load.source).pipeline for op in before if (load := scheduled.LoadSharedOp.match(op))}
        for operation in before:
            if (release := ReleaseOp.match(operation)) and release.pipeline in read:
                release.fenced = True
                operation.move_after(shared.operation)


def _start(matmul: ir.Operation, copier: Copier) -> Val:
    with matmul.location:
        return StartMatmulOp.create(copier.each(operands(matmul)), [matmul.result.type], **attributes_of(matmul)).result


def _wait(started: Val, pending: int) -> Val:
    return WaitMatmulOp.create([started], [started.type], pending=pending).result


def _around(operations: list[ir.Operation], middle: ir.Operation) -> tuple[list[ir.Operation], list[ir.Operation]]:
    at = operations.index(middle)
    return operations[:at], operations[at + 1 :]


def _definers(x: Val) -> list[ir.Operation]:
    """The op that defines `x` and, if that is an `scf.if`, the ops that define what its branches yield."""
    if (owner := x.owner) is None:
        return []
    sides = blocks_of(owner) if owner.name == "scf.if" else []
    return [owner, *(op for side in sides for op in _definers(yielded(side)[results(owner).index(x)]))]


@dataclass(frozen=True)
class _LoopSplit:
    """A loop body, split into an `early` part (QK and the softmax) and a `late` one (rescaling and PV)."""

    source: Loop
    first: tile.MatmulOp
    second: tile.MatmulOp
    early: list[ir.Operation]
    late: list[ir.Operation]
    position: int  # of the second matmul's accumulator in the loop's state
    carried_over: list[Val]  # values that a step's early part passes to its late part

    @staticmethod
    def of(source: Loop) -> _LoopSplit | None:
        body = ops_of(source.body)[:-1]
        matmuls = [matmul for operation in body if (matmul := tile.MatmulOp.match(operation))]
        if len(matmuls) != 2 or matmuls[1].result not in yielded(source.body):
            return None
        first, second = matmuls
        position = yielded(source.body).index(second.result)
        accumulating = dependents(source.body, [source.carried[position]])
        acquire = AcquireOp.match(second.rhs.owner)
        others = [x for n, x in enumerate(yielded(source.body)) if n != position]
        if not acquire or second.rhs == first.rhs or second.accumulator not in accumulating:
            return None
        if not accumulating.isdisjoint([*others, first.result, second.lhs]):
            return None

        def is_late(operation: ir.Operation) -> bool:
            if user := PipelineUser.match(operation):
                return user.pipeline == acquire.pipeline
            return not accumulating.isdisjoint(uses_of(operation))

        early, needed = [op for op in body if not is_late(op)], {x for op in filter(is_late, body) for x in uses_of(op)}
        # Broadcasts are recomputed in the late part, so that only their small sources are loop-carried.
        late = [op for op in body if is_late(op) or (tile.BroadcastOp.match(op) and results(op)[0] in needed)]
        made_early = {source.index, *source.carried, *(x for op in early if op not in late for x in results(op))}
        carried_over = [x for op in late for x in uses_of(op) if x in made_early and x not in accumulating]
        return _LoopSplit(source, first, second, early, late, position, list(dict.fromkeys(carried_over)))

    def rotate(self, late_pv_wait: bool) -> list[Val]:
        source = self.source

        def all_steps() -> list[Val]:
            prologue = self._early_copier(source.start, source.initial)
            prologue.copy(self.early)
            state = self._next_state(prologue, source.initial[self.position])
            step = partial(self._step, late_pv_wait)
            state = loop(source.start + source.step, source.stop, source.step, state, step, unroll=False)
            epilogue = self._late_copier(state)
            epilogue.copy(self.late)
            state[self.position] = epilogue[self.second.result]
            return state[: len(source.initial)]

        return branch(source.start < source.stop, all_steps, lambda: source.initial)

    def _step(self, late_pv_wait: bool, index: Val, state: list[Val]) -> list[Val]:
        early, late = self._early_copier(index, state), self._late_copier(state)
        before_first, after_first = _around(self.early, self.first.operation)
        before_second, after_second = _around(self.late, self.second.operation)
        # PV reads P from registers while it runs (RS), so the next P is converted only after the wait.
        definers = _definers(self.second.lhs)
        deferred = list(dropwhile(lambda op: op not in definers, after_first))

        early.copy(before_first)
        first = _start(self.first.operation, early)
        late.copy(before_second)
        second = _start(self.second.operation, late)
        early.bind([self.first.result], [_wait(first, pending=1)])
        early.copy(op for op in after_first if op not in deferred)
        if late_pv_wait:
            scheduled.SchedulingBarrierOp.create([AcquireOp.defining(self.second.rhs).pipeline])
        late.bind([self.second.result], [_wait(second, pending=0)])
        late.copy(after_second)
        early.copy(deferred)
        return self._next_state(early, late[self.second.result])

    def _early_copier(self, index: Val, state: Sequence[Val]) -> Copier:
        return Copier({self.source.index: index} | dict(zip(self.source.carried, state, strict=False)))

    def _late_copier(self, state: Sequence[Val]) -> Copier:
        carried_over = dict(zip(self.carried_over, state[len(self.source.carried) :], strict=True))
        return Copier(carried_over | {self.source.carried[self.position]: state[self.position]})

    def _next_state(self, early: Copier, accumulator: Val) -> list[Val]:
        state = early.each([*yielded(self.source.body), *self.carried_over])
        state[self.position] = accumulator
        return state
