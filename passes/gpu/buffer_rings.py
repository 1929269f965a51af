"""buffer-rings: gives each staged tile a ring of shared memory, and marks where its life ends.

Before:  k = stage(K, origin);  s = matmul(q, k)
After:   fill(ring, origin);  k = acquire(ring);  s = matmul(q, k);  release(ring)

A right operand that a loop loads gets the tiling's number of slots. Any other tile gets one. While memory lasts, a
mod's box that a loop loads gets more, and then a left operand gets a second, for a resident block's next program.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.op import ops_of
from attncc.dialects.gpu.layouts import SharedLayout, read_layout
from attncc.dialects.gpu.scheduled import AcquireOp, FillOp, ReleaseOp, RingOp, StageOp
from attncc.passes.support.rewriting import replace, uses_of
from attncc.passes.target import Schedule, Target, Tiling

from .assign_layouts import in_loop, side_of


def buffer_rings(module: ir.Module, target: Target) -> None:
    for kernel in tile.KernelOp.all_in(module.operation):
        stages, offset = StageOp.all_in(kernel.body), 0
        for stage, slots in zip(stages, _slots(kernel, stages), strict=True):
            with ir.InsertionPoint(tile.GridOp.all_in(kernel.body)[0].operation), stage.operation.location:
                ring = RingOp.build(stage, slots, offset)
            offset = RingOp.defining(ring).end
            last_user = [op for op in ops_of(stage.operation.block) if stage.result in uses_of(op)][-1]
            with ir.InsertionPoint.after(last_user), stage.operation.location:
                ReleaseOp.create([ring])
            with ir.InsertionPoint(stage.operation), stage.operation.location:
                FillOp.create([ring, *stage.origin])
                acquired = AcquireOp.create([ring], [stage.result.type])
            replace(stage.operation, acquired.results)


def _slots(kernel: tile.KernelOp, stages: list[StageOp]) -> list[int]:
    def size(stage: StageOp) -> int:
        layout = read_layout(kernel.layouts[stage.result.info.layout or ""])
        assert isinstance(layout, SharedLayout)
        return RingOp.slot_size(layout, stage.result.shape, stage.result.element)

    depth = Tiling(**kernel.tiling).slots if stages else 0
    slots = [depth if in_loop(stage.operation) and side_of(stage.result) == "rhs" else 1 for stage in stages]
    free = kernel.shared_limit - sum(count * size(stage) for count, stage in zip(slots, stages, strict=True))
    resident = kernel.schedule == Schedule.SPECIALISED.value
    ahead = max(depth, 2) if resident else depth
    for n, stage in enumerate(stages):
        while in_loop(stage.operation) and side_of(stage.result) is None and slots[n] < ahead and size(stage) <= free:
            slots[n], free = slots[n] + 1, free - size(stage)
    for n, stage in enumerate(stages):
        if resident and side_of(stage.result) == "lhs" and size(stage) <= free:
            slots[n], free = 2, free - size(stage)
    return slots
