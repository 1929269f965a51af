"""pipeline-copies: without warp specialisation, prefetches the next step's tiles during this step's compute.

Before:  for j:  fill(j); work(j)
After:   fill(first);  for j:  barrier; start_fill(j + 1); work(j); finish_fill

One barrier makes tile j visible and frees the stage of tile j - 1. The last step copies its own tile again and discards
it, which keeps the loop free of branches. A single-stage pipeline, or one outside a loop, is filled in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Loop, terminator, when
from attncc.dialects.core.op import walk
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val, where
from attncc.dialects.gpu.layouts import CHUNK
from attncc.dialects.gpu.scheduled import AcquireOp, BarrierOp, FillOp, FinishFillOp, PipelineOp, ReleaseOp, StartFillOp
from attncc.passes.support.rewriting import Copier, backward_slice, dependents
from attncc.passes.target import Schedule, Target

from .assign_layouts import dense_source
from .codegen.target import GpuTarget


def pipeline_copies(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        if kernel.schedule != Schedule.MULTISTAGE.value:
            continue
        for operation in [op for op in walk(kernel.body) if op.name == "scf.for"]:  # before any fill is erased
            _prefetch(operation)
            if isinstance(target, GpuTarget) and target.prefetches_bias:
                _load_early(Loop.of(operation))
        for fill in FillOp.all_in(kernel.body):
            with ir.InsertionPoint(fill.operation), fill.operation.location:
                BarrierOp.create()
                StartFillOp.create([fill.pipeline, *fill.origin])
                FinishFillOp.create([fill.pipeline])
                BarrierOp.create()
            fill.operation.erase()


def _prefetch(operation: ir.Operation) -> None:
    loop = Loop.of(operation)
    on_state = dependents(loop.body, loop.carried)
    fills = [
        fill
        for fill in FillOp.all_in(loop.body)
        if fill.operation.parent == operation
        and PipelineOp.defining(fill.pipeline).stages > 1
        and on_state.isdisjoint(fill.origin)
    ]
    if not fills:
        return
    addressing = backward_slice(loop.body, [x for fill in fills for x in fill.origin])

    def start(index: Val) -> None:
        BarrierOp.create()
        copier = Copier({loop.index: index})
        copier.copy(addressing)
        for fill in fills:
            StartFillOp.create([fill.pipeline, *copier.each(fill.origin)])

    with operation.location:
        with ir.InsertionPoint(operation), when(runs := loop.start < loop.stop):
            start(loop.start)
            _finish(fills)
        with ir.InsertionPoint.at_block_begin(loop.body):
            following = loop.index + loop.step
            start(where(following < loop.stop, following, loop.index))
        with ir.InsertionPoint(terminator(loop.body)):
            _finish(fills)
        with ir.InsertionPoint.after(operation), when(runs):
            for fill in fills:
                AcquireOp.create([fill.pipeline], [PipelineOp.defining(fill.pipeline).tile_type])
                ReleaseOp.create([fill.pipeline])
    for fill in fills:
        fill.operation.erase()


def _load_early(loop: Loop) -> None:
    """Hoists wide loads above the prefetch, since loads return in order. Narrow ones would take too many registers."""
    fills, on_state = StartFillOp.all_in(loop.body), dependents(loop.body, loop.carried)
    boxes = [load.result for load in tile.LoadOp.all_in(loop.body) if _is_wide(load) and load.result not in on_state]
    for operation in backward_slice(loop.body, boxes) if fills else ():
        operation.move_before(fills[0].operation)


def _is_wide(load: tile.LoadOp) -> bool:
    tensor = dense_source(load)
    return tensor is not None and (tensor.sizes[-1].constant or 1) * itemsize(load.result.element) % CHUNK == 0


def _finish(fills: Sequence[FillOp]) -> None:
    for fill in fills:
        FinishFillOp.create([fill.pipeline])
