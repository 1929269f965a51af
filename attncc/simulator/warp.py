"""Warps that run in lockstep. A value is an array with a row for each lane: [lanes] or [lanes, elements]."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, NoReturn

import numpy as np

from attncc.testing.scalar_ops import Array

from .block import ThreadBlock
from .faults import Fault, Kind, require


class Lanes:
    """The active lanes of a `WarpState` whose lane 0 is thread `first`."""

    def __init__(self, mask: Array, first: int, subgroup: int) -> None:
        self.mask, self.first, self.subgroup = mask, first, subgroup
        self.index = np.flatnonzero(mask)
        self.count = len(self.index)
        self.threads = self.index + first

    def where(self, keep: Array) -> Lanes:
        """The same object when no lane drops out, so that `is` tells whether control flow has diverged."""
        mask = self.mask & keep
        return self if np.count_nonzero(mask) == self.count else Lanes(mask, self.first, self.subgroup)

    @cached_property
    def warps(self) -> Array:
        return np.unique(self.threads // self.subgroup)

    def of_warps(self, warps: Array) -> Array:
        """A mask of all the lanes of these warps."""
        return np.isin((np.arange(len(self.mask)) + self.first) // self.subgroup, warps)

    def require_whole_warps(self) -> None:
        require(self.count == len(self.warps) * self.subgroup, "only some lanes of the warp take part; all must")

    def spread(self, values: Array) -> Array:
        """From a row for each active lane to a row for each lane."""
        if self.count == len(self.mask):
            return values
        whole = np.zeros((len(self.mask), *values.shape[1:]), values.dtype)
        whole[self.index] = values
        return whole

    def by_warp(self, values: Array) -> Array:
        """The active rows as [warp, lane, ...]."""
        self.require_whole_warps()
        return values[self.index].reshape(-1, self.subgroup, *values.shape[1:])

    def from_warps(self, values: Array) -> Array:
        return self.spread(values.reshape(self.count, *values.shape[2:]))

    def uniform(self, values: Array, what: str) -> Array:
        """One value for each warp, on which its lanes must agree."""
        rows = self.by_warp(values)
        require((rows == rows[:, :1]).all(), f"{what} differs between the lanes of a warp")
        return rows[:, 0]


class Blocked(NamedTuple):
    """What a step returns when `warps` cannot go on yet. It must have changed nothing: it will be run again."""

    warps: Array
    reason: str


class Frame(NamedTuple):
    """An `scf.if` or `scf.for` that is under way."""

    outer: Lanes
    skip: int  # the step at which to go on when no lane is left in the region


class Pending(np.lib.mixins.NDArrayOperatorsMixin):
    """A register that a wgmma is still writing, in commit group `groups[warp]`. Any use as an array is a fault."""

    __slots__ = ("groups", "value")

    def __init__(self, value: Array, groups: Array) -> None:
        self.value, self.groups = value, groups

    def _used(self, *arguments: object, **keywords: object) -> NoReturn:
        raise Fault(Kind.MISSING_WAIT, "uses a wgmma accumulator that has not passed through a wait for its group")

    __array__ = __array_ufunc__ = __getitem__ = __getattr__ = _used


def blend(lanes: Lanes, new: Any, old: Any) -> Any:
    """`new` in the active lanes and `old` in the rest."""
    if old is None or new is old:
        return new
    if pending := [x.groups for x in (new, old) if type(x) is Pending]:
        values = (x.value if type(x) is Pending else x for x in (new, old))
        return Pending(blend(lanes, *values), np.max(pending, axis=0))
    require(isinstance(new, np.ndarray), "a memref that differs between lanes", Kind.UNMODELLED)
    return np.where(lanes.mask.reshape(-1, *[1] * (new.ndim - 1)), new, old)


@dataclass
class WarpState:
    """Warps that share a program counter. They are split only when that is the only way to make progress."""

    block: ThreadBlock
    registers: list[Any]
    lanes: Lanes
    frames: list[Frame] = field(default_factory=list)
    step: int = 0

    @property
    def threads(self) -> Array:
        return np.arange(len(self.lanes.mask)) + self.lanes.first

    @property
    def members(self) -> Lanes:
        """Its lanes, active or not."""
        return self.frames[0].outer if self.frames else self.lanes

    def restricted(self, keep: Array) -> WarpState:
        frames = [frame._replace(outer=frame.outer.where(keep)) for frame in self.frames]
        part = replace(self, registers=list(self.registers), lanes=self.lanes.where(keep), frames=frames)
        if not part.lanes.count:
            part.step = frames[-1].skip
        return part
