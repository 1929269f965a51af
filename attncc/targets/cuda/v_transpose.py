"""The fp8 V transpose in shared memory, needed because fp8 wgmma takes only K-major operands (FlashAttention-3, 3.3).

`ldmatrix.trans` transposes pairs of bytes. Of 8 rows by 16 columns, lane 4g + t gets columns 2g and 2g + 1 of rows 2t
and 2t + 1. From two such words `prmt` makes one for each column, with rows 2t, 2t + 1, 2t + 8 and 2t + 9, which is the
order of `TransposedVLayout`.
"""

from __future__ import annotations

from attncc.dialects.core.values import Val, where
from attncc.dialects.gpu.layouts import CHUNK, TransposedVLayout
from attncc.passes.gpu.codegen.memory import Pipeline, SharedTile

from . import ptx
from .ampere import base_of

WARPS = 2  # that share a tile, 32 rows each at a time
ROWS = 32 * WARPS
_EVEN_BYTES, _ODD_BYTES = 0x6420, 0x7531
_IN_FLIGHT = 2  # loads; the producer has few registers


def is_transposed(pipeline: Pipeline) -> bool:
    return isinstance(pipeline.layout, TransposedVLayout)


def transpose(copied_tile: SharedTile, stage: SharedTile, warp: Val, lane: Val) -> None:
    """One warp's part. Columns 8 to 15 swap even and odd, so that `stmatrix` has no bank conflicts."""
    pipeline, copied = stage.pipeline, copied_tile.pipeline
    (lane,) = ptx.asm("mov.b32 $0, $1;", lane, gives=["i32"])  # or every address is hoisted, and then spilled
    source = copied_tile.indexer(warp * 32 + lane, lane * 0)
    first = stage.indexer(warp * 32 + (lane & 16), lane % 8 * 2 + ((lane >> 2 ^ lane >> 3) & 1))
    selectors = where(lane < 16, _EVEN_BYTES, _ODD_BYTES), where(lane < 16, _ODD_BYTES, _EVEN_BYTES)
    corners = [(row, n) for n in range(0, pipeline.shape[1], CHUNK) for row in range(0, pipeline.shape[0], ROWS)]
    for start in range(0, len(corners), _IN_FLIGHT):
        batch = corners[start : start + _IN_FLIGHT]
        loaded = [ptx.load_matrices(base_of(copied.memory) + source(*corner), transposed=True) for corner in batch]
        for corner, four in zip(batch, loaded, strict=True):
            words = [ptx.permute(four[n], four[n + 1], selector) for n in (0, 2) for selector in selectors]
            ptx.store_matrices(base_of(pipeline.memory) + first(*corner), words)
