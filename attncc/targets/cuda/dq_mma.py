"""The dQ MMA of Hopper's single-kernel backward: dQ += dS K, where the dKdV kernel holds dS transposed.

The warpgroups store their rows of dS^T to shared memory, and each then computes one part of dQ. A warpgroup waits for
the other's rows only when it needs them, and dS has two buffers. So they can run apart, one's softmax under the other's
matmuls.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from attncc.dialects import tile
from attncc.dialects.core.values import Val, constant
from attncc.dialects.gpu.layouts import DqLayout, SharedLayout
from attncc.passes.gpu.codegen.fragment_order import FragmentBox
from attncc.passes.gpu.codegen.fragments import Fragment
from attncc.passes.gpu.codegen.memory import GlobalTensor, SharedTile
from attncc.passes.gpu.codegen.thread import Thread
from attncc.passes.target import Tiling

from . import ptx, wgmma
from .ampere import a_operand, address_of, base_of

DS_LAYOUT = SharedLayout(128, swizzled=True)
BUFFERS = 2  # a warpgroup that has seen the other's dS of one step knows that its dQ MMA of the step before has ended
BARRIERS = 8  # the first of a named barrier for each buffer and warpgroup; ping-pong uses those from 1 to 4


def dq_layout(tiling: Tiling, shape: Sequence[int]) -> DqLayout | None:
    """Each of two warpgroups has a part of 64 rows, and of whole boxes of K in shared memory."""
    rows, columns = shape
    if tiling.warps != 8 or rows not in (64, 128):
        return None
    return DqLayout(rows // 64, 128 // rows) if columns % 32 == 0 else None


def ds_bytes(tiling: Tiling) -> int:
    return BUFFERS * tiling.block_m * tiling.block_n * 2 if tiling.atomic_dq else 0


def part_of(tiling: Tiling, group: Val, shape: Sequence[int]) -> tuple[Val, Val, int]:
    """The first row and column of a warpgroup's part, and its number of columns."""
    layout = dq_layout(tiling, shape)
    assert layout is not None
    columns = shape[1] // layout.across
    return group // layout.across * 64, group % layout.across * columns, columns


class SharedRows(NamedTuple):
    """A step's dS^T, and the barrier at which this warpgroup waits for it."""

    address: Val
    barrier: Val


def _buffer(tiling: Tiling, buffers: Val, count: Val) -> Val:
    return buffers + count % BUFFERS * (ds_bytes(tiling) // BUFFERS)


def free_rows(thread: Thread, buffers: Val, count: Val) -> Val:
    """2 KiB that only this warp uses until step `count`: its rows of that step's dS."""
    return _buffer(thread.tiling, buffers, count) + thread.warp * 16 * DS_LAYOUT.pitch


def share(thread: Thread, d_s: Fragment, buffers: Val, count: Val) -> SharedRows:
    tiling, lane, group = thread.tiling, thread.lane, thread.warp // 4
    address = _buffer(tiling, buffers, count)
    first = DS_LAYOUT.offset(tiling.block_m, thread.warp * 16 + lane % 16, lane // 16 * 16)
    for n in range(0, tiling.block_n, 16):
        ptx.store_matrices(address + DS_LAYOUT.step(tiling.block_m, first, 0, 2 * n), a_operand(d_s.rows, n // 8))
    barriers = count % BUFFERS * 2 + BARRIERS
    ptx.asm(f"fence.proxy.async.shared::cta; bar.arrive $0, {32 * tiling.warps};", barriers + (group ^ 1))
    return SharedRows(address, barriers + group)


def start(thread: Thread, op: tile.MatmulBase, lhs: SharedRows, rhs: SharedTile) -> Fragment:
    (rows, width), zero = op.lhs.shape, constant(0)
    op.require((rows, width) == (thread.tiling.block_m, thread.tiling.block_n), "lhs must be a whole tile of scores")
    ptx.asm(f"bar.sync $0, {32 * thread.tiling.warps};", lhs.barrier)
    row, column, columns = part_of(thread.tiling, thread.warp // 4, op.result.shape)
    left = lhs.address + DS_LAYOUT.offset(rows, zero, row * 2)
    right = address_of(rhs) + rhs.pipeline.layout.offset(rows, zero, column * 2)
    return wgmma.start_dq((left, DS_LAYOUT), (right, rhs.pipeline.layout), rows, columns, op.lhs.element)


def add(thread: Thread, tensor: GlobalTensor, origin: Sequence[Val], part: Fragment, shape: Sequence[int]) -> None:
    """Straight from registers. That is slower than `DqWriter`, but needs no shared memory."""
    row, column, columns = part_of(thread.tiling, thread.warp // 4, shape)
    row += thread.layout.start(0, thread.lane, thread.warp % 4)
    box = FragmentBox.at(tensor, origin, row, column + thread.start(1), (0, 8), thread.layout.offsets(1, columns))
    for at, four in box.groups(part):
        ptx.asm(f"red.global.add.v4.f32 [$0], {ptx.vector(1, 4)};", base_of(tensor.memory) + at, *four)
