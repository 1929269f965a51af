"""allocate-pipelines: gives each `copy_to_shared` a multi-stage buffer, and releases the tile after its last use.

Before:  k = copy_to_shared(K, origin);  s = matmul(q, k)
After:   fill(pipeline, origin);  k = acquire(pipeline);  s = matmul(q, k);  release(pipeline)

A right operand loaded in a loop (K, V) gets the tiling's number of stages, and any other tile one. Spare shared memory
adds stages for a mod's tiles, then a second stage for Q, so that a persistent block can prefetch its next program's.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.op import ops_of
from attncc.dialects.gpu.layouts import SharedLayout, read_layout
from attncc.dialects.gpu.scheduled import AcquireOp, CopyToSharedOp, FillOp, PipelineOp, ReleaseOp
from attncc.passes.support.rewriting import replace, uses_of
from attncc.passes.target import Schedule, Target, Tiling

from .assign_layouts import in_loop, side_of, with_slices


def allocate_pipelines(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        copies, offset = CopyToSharedOp.all_in(kernel.body), 0
        for copy, stages in zip(copies, _stage_counts(kernel, copies), strict=True):
            with ir.InsertionPoint(tile.GridOp.all_in(kernel.body)[0].operation), copy.operation.location:
                pipeline = PipelineOp.build(copy, stages, offset)
            offset = PipelineOp.defining(pipeline).end
            tiles = set(with_slices(copy.result))
            last_user = [op for op in ops_of(copy.operation.block) if not tiles.isdisjoint(uses_of(op))][-1]
            with ir.InsertionPoint.after(last_user), copy.operation.location:
                ReleaseOp.create([pipeline])
            with ir.InsertionPoint(copy.operation), copy.operation.location:
                FillOp.create([pipeline, *copy.origin])
                acquired = AcquireOp.create([pipeline], [copy.result.type])
            replace(copy.operation, acquired.results)


def _stage_counts(kernel: tile.KernelOp, copies: list[CopyToSharedOp]) -> list[int]:
    def size(copy: CopyToSharedOp) -> int:
        layout = read_layout(kernel.layouts[copy.result.info.layout or ""])
        assert isinstance(layout, SharedLayout)
        return PipelineOp.stage_size(layout, copy.result.shape, copy.result.element)

    depth = Tiling(**kernel.tiling).stages if copies else 0
    stages = [depth if in_loop(copy.operation) and side_of(copy.result) == "rhs" else 1 for copy in copies]
    free = kernel.shared_limit - sum(count * size(copy) for count, copy in zip(stages, copies, strict=True))
    persistent = kernel.schedule == Schedule.SPECIALISED.value
    ahead = max(depth, 2) if persistent else depth
    for n, copy in enumerate(copies):
        while in_loop(copy.operation) and side_of(copy.result) is None and stages[n] < ahead and size(copy) <= free:
            stages[n], free = stages[n] + 1, free - size(copy)
    for n, copy in enumerate(copies):
        if persistent and side_of(copy.result) == "lhs" and size(copy) <= free:
            stages[n], free = 2, free - size(copy)
    return stages
