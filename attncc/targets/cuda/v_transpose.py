"""Turning a tile of fp8 over in shared memory, which wgmma cannot do for itself (FlashAttention-3, section 3.3).

`ldmatrix.trans` turns pairs of bytes. Of 8 rows by 16 columns, lane 4g + t gets columns 2g and 2g + 1 of rows 2t and
2t + 1. From two of those it sorts out one word for each column, with rows 2t, 2t + 1, 2t + 8 and 2t + 9: the very
order of a `TurnedLayout`.
"""

from __future__ import annotations

from dataclasses import replace

from attncc.dialects.core.values import Val, where
from attncc.dialects.gpu.layouts import CHUNK, SharedLayout, TurnedLayout
from attncc.passes.gpu.codegen.memory import RawMemory, Ring, SharedTile

from . import ptx
from .ampere import base_of

WARPS = 2  # that share a tile, 32 rows each at a time
ROWS = 32 * WARPS
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531
_IN_FLIGHT = 2  # loads; the producer has few registers


def is_turned(ring: Ring) -> bool:
    return isinstance(ring.layout, TurnedLayout)


def landing_of(ring: Ring) -> Ring:
    """Where the ring's boxes are copied to."""
    if not is_turned(ring):
        return ring
    memory = RawMemory(base_of(ring.memory) + ring.slot_bytes // 2)
    return replace(ring, memory=memory, layout=SharedLayout.widest_swizzle(ring.shape[1]))


def turn(slot: SharedTile, warp: Val, lane: Val) -> None:
    """One warp's share. Columns 8 to 15 swap even for odd, so that the eight of each store lie in different banks."""
    ring, landing = slot.ring, landing_of(slot.ring)
    (lane,) = ptx.asm("mov.b32 $0, $1;", lane, gives=["i32"])  # or every address is hoisted, and then spilled
    source = SharedTile(landing, slot.slot).walker(warp * 32 + lane, lane * 0)
    first = slot.walker(warp * 32 + (lane & 16), lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1))
    selectors = where(lane < 16, _EVEN_BYTES, _ODD_BYTES), where(lane < 16, _ODD_BYTES, _EVEN_BYTES)
    corners = [(row, n) for n in range(0, ring.shape[1], CHUNK) for row in range(0, ring.shape[0], ROWS)]
    for start in range(0, len(corners), _IN_FLIGHT):
        batch = corners[start : start + _IN_FLIGHT]
        loaded = [ptx.load_matrices(base_of(landing.memory) + source(*corner), transposed=True) for corner in batch]
        for corner, four in zip(batch, loaded, strict=True):
            words = [ptx.permute(four[n], four[n + 1], selector) for n in (0, 2) for selector in selectors]
            ptx.store_matrices(base_of(ring.memory) + first(*corner), words)
