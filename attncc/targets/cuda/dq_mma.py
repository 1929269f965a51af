"""The dQ MMA of Hopper's single-kernel backward: dQ += dS K, where the dKdV kernel holds dS transposed.

The warpgroups store their rows of dS^T to shared memory. Each then computes one part of dQ, and adds it atomically.
"""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects import tile
from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, constant
from attncc.dialects.gpu.layouts import DqLayout, SharedLayout
from attncc.passes.gpu.codegen.fragment_order import FragmentBox
from attncc.passes.gpu.codegen.fragments import Fragment
from attncc.passes.gpu.codegen.memory import GlobalTensor, RawMemory, SharedTile
from attncc.passes.gpu.codegen.thread import Thread
from attncc.passes.target import Tiling

from . import ptx, wgmma
from .ampere import a_operand, address_of, base_of

DS_LAYOUT = SharedLayout(128, swizzled=True)
BARRIER = 8  # a named barrier; ping-pong uses those from 1 to 4


def dq_layout(tiling: Tiling, shape: Sequence[int]) -> DqLayout | None:
    """Each warpgroup's part has 64 rows, and a power-of-two width so that it cannot straddle a swizzle box."""
    (rows, columns), groups = shape, tiling.warps // 4
    if rows % 64 or groups % (rows // 64):
        return None
    across = groups // (rows // 64)
    return DqLayout(rows // 64, across) if across == 1 or across.bit_count() == columns.bit_count() == 1 else None


def ds_bytes(tiling: Tiling) -> int:
    return tiling.block_m * tiling.block_n * 2 if tiling.atomic_dq else 0


def _part(thread: Thread, shape: Sequence[int]) -> tuple[Val, Val, int]:
    """The first row and column of this warpgroup's part, and its number of columns."""
    layout, group = dq_layout(thread.tiling, shape), thread.warp // 4
    assert layout is not None
    columns = shape[1] // layout.across
    return group // layout.across * 64, group % layout.across * columns, columns


def start(thread: Thread, op: tile.MatmulBase, lhs: Fragment, rhs: SharedTile, ds_buffer: Val) -> Fragment:
    """Each warpgroup has waited for its previous dQ MMA before the first barrier, so `ds_buffer` is free after it."""
    (rows, width), lane, zero = op.lhs.shape, thread.lane, constant(0)
    op.require((rows, width) == (thread.tiling.block_m, thread.tiling.block_n), "lhs must be a whole tile of scores")
    sync = f"bar.sync {BARRIER}, {32 * thread.tiling.warps};"
    first = DS_LAYOUT.offset(rows, thread.warp * 16 + lane % 16, lane // 16 * 16)
    ptx.asm(sync)
    for n in range(0, width, 16):
        ptx.store_matrices(ds_buffer + DS_LAYOUT.step(rows, first, 0, 2 * n), a_operand(lhs.rows, n // 8))
    ptx.asm(f"fence.proxy.async.shared::cta; {sync}")
    row, column, columns = _part(thread, op.result.shape)
    left = ds_buffer + DS_LAYOUT.offset(rows, zero, row * 2)
    right = address_of(rhs) + rhs.pipeline.layout.offset(rows, zero, column * 2)
    return wgmma.start_dq((left, DS_LAYOUT), (right, rhs.pipeline.layout), rows, columns, op.lhs.element)


def wait_for_buffer() -> None:
    """Waits until this warp's bulk reductions have finished reading its epilogue buffer."""
    ptx.asm("cp.async.bulk.wait_group.read 0; bar.warp.sync -1;")


def add(
    thread: Thread, tensor: GlobalTensor, origin: Sequence[Val], part: Fragment, shape: Sequence[int], buffer: Val
) -> None:
    """Adds to dQ by a bulk reduction, which is faster than `red`, if the warp's `buffer` can hold its 16 rows."""
    row, column, columns = _part(thread, shape)
    row += thread.layout.start(0, thread.lane, thread.warp % 4)
    box = FragmentBox.at(tensor, origin, row, column + thread.start(1), (0, 8), thread.layout.offsets(1, columns))
    groups = box.groups(part)
    if 512 * len(groups) <= thread.tiling.epilogue_bytes:
        wait_for_buffer()
        for n, (_, four) in enumerate(groups):
            RawMemory(buffer).store(thread.lane * 16 + n * 512, four)
        ptx.asm("fence.proxy.async.shared::cta; bar.warp.sync -1;")
        with when(thread.lane.eq(0)):
            text = f"cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [$0], [$1], {512 * len(groups)};"
            ptx.asm(text + " cp.async.bulk.commit_group;", base_of(tensor.memory) + box.start, buffer)
        return
    for at, four in groups:
        ptx.asm(f"red.global.add.v4.f32 [$0], {ptx.vector(1, 4)};", base_of(tensor.memory) + at, *four)
