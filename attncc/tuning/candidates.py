"""The tilings that lie one step from another. Whether they compile, fit and are right is found out by trying."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

from attncc.passes.target import Schedule, Tiling

_NOT_THE_TARGETS = ("by_keys", "packs_heads", "splits_keys", "lists_tiles")  # the policy sets these for all targets
_STEPS = ((1, 2), (2, 3), (3, 2), (2, 1))
_GRANULE = 16  # of rows and keys: what matrix units and vector registers hold
_COUNTS: dict[str, Any] = {"slots": range(1, 7), "polynomial_exps": range(5)}  # fields that step by one


def _near(size: int) -> list[int]:
    return [size * up // down for up, down in _STEPS if size * up % (down * _GRANULE) == 0]


def neighbours(tiling: Tiling, schedule: Schedule) -> Iterator[Tiling]:
    yield from (replace(tiling, keys=keys) for keys in _near(tiling.keys))
    if schedule is Schedule.SERIAL:
        yield from (replace(tiling, rows=rows) for rows in _near(tiling.rows))
        return
    for rows in _near(tiling.rows):
        if tiling.warps * rows % tiling.rows == 0:  # each warp keeps its share
            yield replace(tiling, rows=rows, warps=tiling.warps * rows // tiling.rows)
    if schedule is Schedule.RING:  # a warpgroup's share is fixed by its instruction
        yield from (replace(tiling, warps=warps) for warps in (tiling.warps // 2, tiling.warps * 2) if warps)
    for name, allowed in _COUNTS.items():
        yield from (replace(tiling, **{name: n}) for n in allowed if abs(n - getattr(tiling, name)) == 1)
    for name, flag in asdict(tiling).items():
        if isinstance(flag, bool) and name not in (*_NOT_THE_TARGETS, "row_major"):
            yield replace(tiling, **{name: not flag})
