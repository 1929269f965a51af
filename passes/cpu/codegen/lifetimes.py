"""Liveness analysis for `assign-scratch`: which tiles are materialised in scratch, and where each is last read."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import TypeAlias

from iree.compiler import ir

from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import blocks_of, ops_of
from attncc.dialects.core.values import Val
from attncc.dialects.cpu.scratch import size_in_bytes
from attncc.dialects.tile import (
    AnyOp,
    BroadcastOp,
    GatherOp,
    IotaOp,
    LoadOp,
    MatmulOp,
    ReduceAllOp,
    ReduceOp,
    StoreOp,
    TensorOp,
    ViewOp,
)
from attncc.passes.support.rewriting import reapply

from .isa import SCRATCH_BYTES

# An op's position: its number in the outermost block, then a region's number and an op's number for each level down.
Position: TypeAlias = tuple[int, ...]

CONVERSIONS = frozenset(f"arith.{name}" for name in ("extf", "truncf", "extsi", "extui", "trunci", "sitofp", "uitofp"))
BOX_BYTES = SCRATCH_BYTES // 8  # for boxes that only feed elementwise ops; any more are read element by element


def before_conversions(tile: Val) -> tuple[Val, list[ir.Operation]]:
    """What `tile` was converted from, and the conversions in order. A copy can apply those on its way."""
    conversions: list[ir.Operation] = []
    while (owner := tile.owner) is not None and owner.name in CONVERSIONS:
        conversions.insert(0, owner)
        (tile,) = operands(owner)
    return tile, conversions


def convert(x: Val, conversions: Sequence[ir.Operation]) -> Val:
    for conversion in conversions:
        x = reapply(conversion, [x])
    return x


def adds_in_place(store: StoreOp) -> bool:
    """Whether it ends a consecutive load, matmul and store of one box (dQ += ...) with full, contiguous columns."""
    matmul, tensor = MatmulOp.match(store.tile.owner), TensorOp.match(store.tensor.owner)
    load = LoadOp.match(matmul.accumulator.owner) if matmul and matmul.accumulator is not None else None
    if not (matmul and tensor and load) or len(store.tile.users) + len(load.result.users) > 2:
        return False
    block, axis = ops_of(store.operation.block), store.axes[0]
    consecutive = block[: block.index(store.operation)][-2:] == [load.operation, matmul.operation]
    same_box = (load.tensor, load.origin, load.axes) == (store.tensor, store.origin, store.axes)
    whole = store.origin[axis].constant == 0 and tensor.sizes[axis].constant == store.tile.shape[0]
    return consecutive and same_box and whole and bool(tensor.alignment) and axis == len(tensor.sizes) - 1


def lane_operands(operation: ir.Operation) -> list[Val]:
    """The tiles that an op reads in the program's layout: all but a matmul's rhs, which is read in place."""
    if matmul := MatmulOp.match(operation):
        return [matmul.lhs, *matmul.addends]
    return [] if AnyOp.match(operation) else [x for x in operands(operation) if x.is_tile]


class Lifetimes:
    """A `materialised` tile is written where it is defined. Any other is recomputed by each of its `readers`."""

    def __init__(self, body: ir.Block, row_major: bool) -> None:
        self.row_major = row_major
        self.position: dict[ir.Operation, Position] = {}
        self.materialised: set[Val] = set()
        self.readers: defaultdict[Val, set[Position]] = defaultdict(set)
        self._defined: dict[Val, Position] = {}
        self._loops: set[Position] = set()
        self._in_place: set[Val] = set()
        self._box_bytes = 0
        self._number(body, ())
        for operation in reversed(self.position):
            self._decide(operation)

    def _number(self, block: ir.Block, prefix: Position) -> None:
        self._defined |= dict.fromkeys(arguments(block), (*prefix, -1))
        for number, operation in enumerate(ops_of(block)):
            here = self.position[operation] = (*prefix, number)
            self._defined |= dict.fromkeys(results(operation), here)
            if operation.name == "scf.for":
                self._loops.add(here)
            for region, inner in enumerate(blocks_of(operation)):
                self._number(inner, (*here, region))

    def _loops_around(self, position: Position) -> set[Position]:
        return {position[:length] for length in range(len(position))} & self._loops

    def _decide(self, operation: ir.Operation) -> None:
        """Decides whether to materialise the op's result. Ops come in reverse order, so its users are decided."""
        sites = {self.position[operation]}
        if operation.name == "scf.yield":
            self.materialised.update(lane_operands(operation))
        elif total := ReduceAllOp.match(operation):
            self.materialised.add(total.source)
        elif store := StoreOp.match(operation):
            if not self.row_major and adds_in_place(store):
                self._in_place |= {store.tile, *MatmulOp.defining(store.tile).addends}
            else:
                self.materialised.add(before_conversions(store.tile)[0])
        elif not blocks_of(operation) and len(operation.results) == 1 and (tile := Val(operation.result)).is_tile:
            if not self.readers[tile]:
                return
            if matmul := MatmulOp.match(operation):
                self.materialised.add(matmul.lhs)
            if tile in self.materialised or (
                tile not in self._in_place and self._is_worth_materialising(tile, operation)
            ):
                self.materialised.add(tile)
            else:
                sites = self.readers[tile]
        for operand in lane_operands(operation):
            self.readers[operand] |= sites

    def _is_worth_materialising(self, tile: Val, operation: ir.Operation) -> bool:
        if MatmulOp.match(operation) or ReduceOp.match(operation):
            return True
        if BroadcastOp.match(operation) or IotaOp.match(operation):
            return False
        load = LoadOp.match(before_conversions(tile)[0].owner)
        in_view = load is not None and ViewOp.match(load.tensor.owner) is not None  # only a copy can follow a view
        if tile.shape[0] == 1 and not in_view and not (self.row_major and (load or GatherOp.match(operation))):
            return False
        if load:
            if len(tile.users) == 1 and tile.users[0].name in CONVERSIONS:
                return False
            self._box_bytes += size_in_bytes(tile)
            return self._box_bytes <= BOX_BYTES or in_view
        if tile.shape[0] == 1:
            return True
        reader, *others = self.readers[tile]
        return bool(others or self._loops_around(reader) - self._loops_around(self._defined[tile]))

    def is_read_after(self, tile: Val, site: Position) -> bool:
        """Whether some path leads from `site` to another reader of this value of `tile`."""
        repeating = self._loops_around(site) - self._loops_around(self._defined[tile])
        return any(repeating & self._loops_around(reader) or _follows(reader, site) for reader in self.readers[tile])


def _follows(position: Position, other: Position) -> bool:
    """Whether `position` is inside `other` or after it. The two sides of a branch do not follow each other."""
    for level, (step, other_step) in enumerate(zip(position, other, strict=False)):
        if step != other_step:
            return step > other_step and level % 2 == 0
    return len(position) > len(other)
