"""The epilogue through shared memory: rearranges 16-bit results so that stores fill 128-byte lines, not sectors."""

from __future__ import annotations

from attncc.dialects.core.values import Val
from attncc.dialects.gpu.layouts import RegisterLayout, SharedLayout
from attncc.passes.gpu.codegen.fragments import Fragment, per_entry
from attncc.passes.gpu.codegen.memory import RawMemory

from . import ptx
from .ampere import a_operand

LINE = 64  # columns in 128 bytes
_BUFFER = SharedLayout(128, swizzled=True)


def suits(tile: Val) -> bool:
    return per_entry(tile.element) == 2 and tile.shape[1] % LINE == 0


def through_shared(values: Fragment, buffer: Val, lane: Val, warps: int) -> tuple[RegisterLayout, Fragment]:
    """Returns the new layout and the values in it. `buffer` is 2 KiB of shared memory private to this warp."""
    layout = RegisterLayout(16, LINE, lane=((0, 8), (0, 16), (0, 32), (1, 0), (2, 0)), warps=warps)
    into, out_of = _BUFFER.offset(16, lane % 16, lane // 16 * 16), _BUFFER.offset(16, lane // 8, lane % 8 * 16)
    rows: dict[int, list[Val]] = {row: [] for row in layout.offsets(0, 16)}
    for first in range(0, len(values.rows[0]), LINE // 8):
        for n in range(0, LINE // 8, 2):
            ptx.store_matrices(buffer + _BUFFER.step(16, into, 0, 16 * n), a_operand(values.rows, first + n))
        ptx.asm("bar.warp.sync -1;")
        for row, words in rows.items():
            words += RawMemory(buffer).load(_BUFFER.step(16, out_of, row, 0), "i32", 4)
        ptx.asm("bar.warp.sync -1;")
    return layout, Fragment(list(rows.values()))
