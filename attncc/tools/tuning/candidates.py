"""A tiling's neighbours in the search. Whether they compile, fit and are right is found out by trying."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace

from attncc.passes.target import Schedule, Tiling

# Not tuned: they say which kernel a tiling is for, or `flash/policy.py` sets them.
_FIXED: tuple[str, ...] = ("dkdv", "atomic_dq", "row_major", "late_pv_wait", "pack_gqa", "split_kv", "block_sparse")
_FIXED += ("ordered_dq", "work_list", "skips_idle_rows", "widens_in_shared", "streams_kv", "slices_head")
_STEPS = ((1, 2), (2, 3), (3, 2), (2, 1))
_GRANULE = 16  # of block_m and block_n: what matrix units and vector registers hold


def _near(size: int) -> list[int]:
    return [size * up // down for up, down in _STEPS if size * up % (down * _GRANULE) == 0]


def neighbours(tiling: Tiling, schedule: Schedule) -> Iterator[Tiling]:
    yield from (replace(tiling, block_n=keys) for keys in _near(tiling.block_n))
    if schedule is Schedule.SERIAL:
        yield from (replace(tiling, block_m=rows) for rows in _near(tiling.block_m))
        return
    for rows in _near(tiling.block_m):
        if tiling.warps * rows % tiling.block_m == 0:  # each warp keeps its share
            yield replace(tiling, block_m=rows, warps=tiling.warps * rows // tiling.block_m)
    if schedule is Schedule.MULTISTAGE:  # a warpgroup's share is fixed by its instruction
        yield from (replace(tiling, warps=warps) for warps in (tiling.warps // 2, tiling.warps * 2) if warps)
    yield from (replace(tiling, stages=n) for n in (tiling.stages - 1, tiling.stages + 1) if n)
    for name, flag in asdict(tiling).items():
        if isinstance(flag, bool) and name not in _FIXED and (name != "share_scores" or tiling.column_parts > 1):
            yield replace(tiling, **{name: not flag})
