"""The scheduled level on a CPU: tiles are expressions over buffers in the workgroup's scratch memory.

Only `scratch.write` and `tile.store` do work. Each evaluates its operands' expressions in one fused loop, element
by element, so an expression with two users is computed twice. Loops and branches pass tiles through buffers.
"""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects.core.op import Attr, Op, Operand, Operands
from attncc.dialects.core.types import BITS, TypeInfo, itemsize, make_type, tensor_type
from attncc.dialects.core.values import Val
from attncc.dialects.tile import MatmulOp, ReduceOp, is_tile


def size_in_bytes(tile: Val) -> int:
    return tile.shape[0] * tile.shape[1] * itemsize(tile.element)


class ScratchOp(Op):
    """A buffer for one tile. Consecutive rows are contiguous, one for each vector lane, unless it is `row_major`."""

    NAME = "scratch.buffer"
    row_major = Attr[bool](bool, False)

    @classmethod
    def build(cls, like: Val, *, row_major: bool = False) -> Val:
        type = make_type(TypeInfo("memref", like.element, like.shape))
        return cls.create([], [type], row_major=row_major or None).result

    def verify(self) -> None:
        kind, element, shape, _ = self.result.info
        fits = kind == "memref" and element in BITS and len(shape) == 2 and min(shape) > 0
        self.require(fits, "gives a 2-D memref of numbers, of static shape")


def _holds(buffer: Val, tile: Val) -> bool:
    same = (buffer.shape, buffer.element) == (tile.shape, tile.element)
    return same and is_tile(tile) and ScratchOp.match(buffer.owner) is not None


class ScratchReadOp(Op):
    """The tile in a buffer. Nothing overwrites an element of it before the last write that depends on that element."""

    NAME = "scratch.read"
    buffer = Operand()

    @classmethod
    def build(cls, buffer: Val) -> Val:
        return cls.create([buffer], [tensor_type(buffer.shape, buffer.element)]).result

    def verify(self) -> None:
        self.require(_holds(self.buffer, self.result), f"needs a scratch.buffer that holds {self.result.type}")


class ScratchWriteOp(Op):
    """Computes tiles into buffers, in one loop. It reads a position before it writes there, so it may work in place.

    The operands are the tiles and then their buffers. A matmul is written alone. Otherwise the tiles have one shape,
    or are reductions of tiles of that shape.
    """

    NAME, RESULTS = "scratch.write", 0
    tiles_and_buffers = Operands()

    @classmethod
    def build(cls, tiles: Sequence[Val], buffers: Sequence[Val]) -> None:
        cls.create([*tiles, *buffers])

    @property
    def tiles(self) -> list[Val]:
        return self.tiles_and_buffers[: len(self.tiles_and_buffers) // 2]

    @property
    def buffers(self) -> list[Val]:
        return self.tiles_and_buffers[len(self.tiles_and_buffers) // 2 :]

    @property
    def loop_tiles(self) -> list[Val]:
        """What the loop runs over: the tiles, with each reduction replaced by its source."""
        return [reduce.source if (reduce := ReduceOp.match(tile.owner)) else tile for tile in self.tiles]

    def verify(self) -> None:
        tiles, buffers = self.tiles, self.buffers
        fits = len(tiles) == len(buffers) > 0 and all(map(_holds, buffers, tiles))
        self.require(fits, "takes tiles, and then for each a scratch.buffer that holds it")
        self.require(len({tile.shape for tile in self.loop_tiles}) == 1, "loops over tiles of one shape")
        self.require(len(tiles) == 1 or not any(MatmulOp.match(x.owner) for x in tiles), "writes a matmul alone")
