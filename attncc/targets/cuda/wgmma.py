"""wgmma, Hopper's asynchronous MMA: a warpgroup computes 64 rows. A is in registers (RS) or shared memory (SS)."""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects import tile
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Val
from attncc.dialects.gpu.layouts import SharedLayout, TransposedVLayout
from attncc.passes.gpu.codegen.fragments import Fragment, is_fp8, plus
from attncc.passes.gpu.codegen.memory import SharedTile

from . import ptx
from .ampere import a_operand, address_of
from .v_transpose import is_transposed

DEPTH_BYTES = 32  # wgmma's K extent in bytes: k16 for 16-bit types, k32 for fp8
MOST_COLUMNS = 256  # of one instruction
PART = 64  # output columns per wgmma in two-level fp8 accumulation
_SWIZZLES = {128: 1, 64: 2, 32: 3}


def _in_register_order(rows: Sequence[Sequence[Val]]) -> list[Val]:
    upper, lower = rows
    return [x for n in range(0, len(upper), 2) for x in (*upper[n : n + 2], *lower[n : n + 2])]


def _in_rows(registers: Sequence[Val]) -> Fragment:
    return Fragment([[x for n, x in enumerate(registers) if n // 2 % 2 == row] for row in range(2)])


def _descriptor(
    name: str, start: str, layout: SharedLayout, rows: int, first: int, mn_major: bool, byte: int = 0
) -> str:
    """PTX that sets `name` to the matrix descriptor of a k-slice, which starts at row (MN-major) or byte `first`.

    MN-major, its columns start at `byte`.

    Fields count 16 bytes. The low word has the address and the leading byte offset (between boxes; used only when
    MN-major). The high word has the stride byte offset (between groups of eight rows) and the swizzle mode.
    """
    offset = layout.offset(rows, first, byte) if mn_major else layout.offset(rows, 0, first)
    in_boxes = mn_major and not isinstance(layout, TransposedVLayout)
    low = (rows * layout.row_bytes // 16 if in_boxes else 1) << 16 | offset // 16
    high = 8 * layout.row_bytes // 16 | _SWIZZLES[layout.row_bytes] << 30
    return f"add.u32 low, {start}, {low}; mov.b64 {name}, {{low, {high}}}; "


def _field(address: Val) -> Val:
    return (address & 0x3FFFF) >> 4


def _address_field(source: SharedTile, first_row: Val | int = 0) -> Val:
    return _field(address_of(source) + first_row * source.pipeline.layout.row_bytes)


def start(
    op: tile.MatmulBase,
    lhs: Fragment | SharedTile,
    rhs: SharedTile,
    addend: Fragment | None,
    group: Val,
    part: range | None = None,
    widest: int = MOST_COLUMNS,
) -> Fragment:
    """Issues a matmul as one commit group, in one asm block so that LLVM cannot keep every descriptor in a register.

    `part` selects a range of the result's columns; `rhs` must then be K-major. A 16-bit V is cut into
    instructions of the `widest` size.
    """
    part = part or range(op.result.shape[1])
    columns, element, depth = len(part), ptx.type_name(rhs.pipeline.element), DEPTH_BYTES // itemsize(op.lhs.element)
    steps, fp8 = op.lhs.shape[1] // depth, is_fp8(op.lhs.element)
    if fp8:  # a lane's four k indices are not contiguous, and only a transposed V is permuted to match
        permuted = is_transposed(rhs.pipeline)
        op.require(isinstance(lhs, Fragment) == permuted, "takes fp8 from registers only with a transposed V")
    may_cut = not (op.transposed or fp8)
    op.require(columns <= MOST_COLUMNS or may_cut, f"gives at most {MOST_COLUMNS} columns, but for a 16-bit V")
    count, widest = columns // 2, widest if may_cut else MOST_COLUMNS  # `count` registers hold the result
    if isinstance(lhs, SharedTile):
        inputs = [_address_field(rhs, part.start), _address_field(lhs, group * 64)]
    else:
        inputs = [_address_field(rhs, part.start), *(x for step in range(steps) for x in a_operand(lhs.rows, 2 * step))]
    text = "{ .reg .b32 low; .reg .b64 a; .reg .b64 b; wgmma.fence.sync.aligned; "
    for step in range(steps):
        first = step * (DEPTH_BYTES if op.transposed else depth)
        if isinstance(lhs, SharedTile):
            source = lhs.pipeline
            text += _descriptor("a", f"${count + 1}", source.layout, source.shape[0], step * DEPTH_BYTES, False)
        a, transpose_a = ("a", "0, ") if isinstance(lhs, SharedTile) else (ptx.vector(count + 1 + 4 * step, 4), "")
        scale_d = int(addend is not None or step > 0)
        for column in range(0, columns, widest):
            n, layout, rows = min(columns - column, widest), rhs.pipeline.layout, rhs.pipeline.shape[0]
            text += _descriptor("b", f"${count}", layout, rows, first, not op.transposed, column * 2)
            sums = ptx.vector(column // 2, n // 2)
            text += f"wgmma.mma_async.sync.aligned.m64n{n}k{depth}.f32.{element}.{element} {sums}, "
            text += f"{a}, b, {scale_d}, 1, 1" + ("; " if fp8 else f", {transpose_a}{int(not op.transposed)}; ")
    text += "wgmma.commit_group.sync.aligned; }"
    if addend is None:
        return _in_rows(ptx.asm(text, *inputs, gives=["f32"] * count))
    return _in_rows(ptx.asm(text, *inputs, updates=_in_register_order(addend.rows)))


def start_dq(
    lhs: tuple[Val, SharedLayout], rhs: tuple[Val, SharedLayout], rows: int, columns: int, element: str
) -> Fragment:
    """Issues `lhs.T @ rhs` for 64 columns of lhs and `columns` of rhs. Each is a shared address and a layout."""
    count, text = columns // 2, "{ .reg .b32 low; .reg .b64 a; .reg .b64 b; wgmma.fence.sync.aligned; "
    for row in range(0, rows, 16):
        text += _descriptor("a", f"${count}", lhs[1], rows, row, True)
        text += _descriptor("b", f"${count + 1}", rhs[1], rows, row, True)
        text += f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{element}.{element} {ptx.vector(0, count)}, "
        text += f"a, b, {int(row > 0)}, 1, 1, 1, 1; "
    text += "wgmma.commit_group.sync.aligned; }"
    return _in_rows(ptx.asm(text, _field(lhs[0]), _field(rhs[0]), gives=["f32"] * count))


def add_in_parts(
    op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment, group: Val
) -> Fragment:
    """Two-level accumulation: fp8 wgmma keeps only 14 bits of a sum, so the addend is added in f32 after the wait."""
    columns, upper, lower = range(op.result.shape[1]), list[Val](), list[Val]()
    parts = [columns[first : first + PART] for first in columns[::PART]]
    running: list[Fragment] = []
    for n, part in enumerate(parts):
        running += [start(op, lhs, rhs, None, group, later) for later in parts[n + len(running) : n + 2]]
        before = Fragment([row[part.start // 4 : part.stop // 4] for row in addend.rows])
        sums = plus(before, wait(running.pop(0), pending=len(running)))
        sums = _in_rows(ptx.asm("", updates=_in_register_order(sums.rows)))  # or LLVM sinks adds past all waits
        upper, lower = [*upper, *sums.rows[0]], [*lower, *sums.rows[1]]
    return Fragment([upper, lower])


def wait(started: Fragment, pending: int) -> Fragment:
    """The results pass through the wait, which keeps LLVM from moving their uses above it."""
    return _in_rows(ptx.asm(f"wgmma.wait_group.sync.aligned {pending};", updates=_in_register_order(started.rows)))
