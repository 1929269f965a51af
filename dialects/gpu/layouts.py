"""Layouts: how a tile's elements are distributed over lanes' registers, or arranged in shared memory.

A tile's type names its layout, and the kernel's `layouts` attribute defines the names. `SPACE` is the memory space.
"""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any, ClassVar, TypeVar

from attncc.dialects.core.values import Val, constant

CHUNK = 16  # bytes: the widest access, and the unit that a swizzle moves
Index = TypeVar("Index", int, Val)


@dataclass(frozen=True)
class RegisterLayout:
    """A warp covers an MMA atom of `rows` x `columns`; each bit of the lane index is a (row, column) step in it.

    The remaining index bits select a lane's registers. With NVIDIA's steps (0,2) (0,4) (1,0) (2,0) (4,0) in a 16x8
    atom, lane 5 starts at (1, 2), and holds that plus rows {0, 8} by columns {0, 1}. Warps are stacked along the rows,
    and the pattern repeats over the tile. A dimension of size 1 is replicated in every lane.
    """

    SPACE: ClassVar[str] = "registers"
    rows: int
    columns: int
    lane: tuple[tuple[int, int], ...]
    warps: int

    def __post_init__(self) -> None:
        assert all((row == 0) != (column == 0) for row, column in self.lane), "a step is along one axis"
        for axis, size in enumerate((self.rows, self.columns)):
            steps = [step[axis] for step in self.lane if step[axis]]
            assert len(set(steps)) == len(steps) and all(s.bit_count() == 1 and s < size for s in steps)

    @staticmethod
    def down_lanes(lanes: int) -> RegisterLayout:
        """For one warp whose tiles have one column: each lane has rows of its own."""
        return RegisterLayout(lanes, 1, tuple((1 << bit, 0) for bit in range(lanes.bit_length() - 1)), warps=1)

    def lane_bits(self, axis: int) -> dict[int, int]:
        """Maps the value of each lane bit that steps along `axis` to its step."""
        return {1 << bit: step[axis] for bit, step in enumerate(self.lane) if step[axis]}

    def start(self, axis: int, lane: Val, warp: Val) -> Val:
        """A thread's first row (axis 0) or column (axis 1)."""
        by_ratio: dict[float, int] = {}
        for bit, step in self.lane_bits(axis).items():
            by_ratio[step / bit] = by_ratio.get(step / bit, 0) | bit
        start = warp * self.rows if axis == 0 else constant(0)
        for ratio, bits in by_ratio.items():
            start += (lane & bits) * int(ratio) if ratio >= 1 else (lane & bits) // int(1 / ratio)
        return start

    def offsets(self, axis: int, size: int) -> list[int]:
        """The rows or columns that a thread holds of a tile's `size`, counted from its start."""
        atom, period = (self.rows, self.rows * self.warps) if axis == 0 else (self.columns, self.columns)
        reached = sum(self.lane_bits(axis).values())
        return [n for n in range(size) if n % period < atom and not n % period & reached]

    @property
    def vec(self) -> int:
        """How many contiguous columns a lane holds."""
        return min(self.lane_bits(1).values(), default=self.columns)

    def fits(self, shape: tuple[int, ...]) -> bool:
        periods = self.rows * self.warps, self.columns
        return all(size == 1 or size % period == 0 for size, period in zip(shape, periods, strict=True))


@dataclass(frozen=True)
class SharedLayout:
    """A tile split by columns into consecutive boxes, each `row_bytes` wide, with `padding` bytes after each row.

    A swizzle XORs the index of each 16-byte chunk with the index of its 128-byte line, so that a column of eight rows
    has no bank conflicts. With 32, 64 or 128 bytes a row, these are the swizzle modes of TMA and wgmma.
    """

    SPACE: ClassVar[str] = "shared"
    row_bytes: int
    swizzled: bool = False
    padding: int = 0

    def __post_init__(self) -> None:
        assert not self.swizzled or (self.row_bytes in (32, 64, 128) and not self.padding)

    @property
    def pitch(self) -> int:
        return self.row_bytes + self.padding

    def size(self, rows: int, width: int) -> int:
        """The bytes of a tile whose rows are `width` bytes."""
        return width // self.row_bytes * rows * self.pitch

    def offset(self, rows: int, row: Index, byte: Index) -> Index:
        """The offset of `byte` of `row`, in a tile of `rows` rows."""
        within = byte % self.row_bytes
        if self.swizzled:
            within ^= row // (128 // self.row_bytes) % (self.row_bytes // CHUNK) * CHUNK
        return byte // self.row_bytes * (rows * self.pitch) + row * self.pitch + within

    def step(self, rows: int, start: Val, row: int, byte: int) -> Val:
        """Advances the offset `start` by `row` rows and `byte` bytes, so that the constant part is an immediate.

        When swizzled, the step may share no set bit with the start's row modulo 8, or with its byte in the box.
        """
        fixed = self.offset(rows, row, byte)
        flipped = fixed % self.row_bytes if self.swizzled else 0
        return (start ^ flipped) + (fixed - flipped)

    @staticmethod
    def widest_swizzle(width: int) -> SharedLayout:
        return SharedLayout(next(size for size in (128, 64, 32) if width % size == 0), swizzled=True)


@dataclass(frozen=True)
class StripLayout(SharedLayout):
    """AMD's LDS layout: strip s holds the s-th 16-byte chunk of every row, under a general XOR swizzle.

    Bit n of a row's index flips the bits `row_flips[n]` of its position in the strip, and `strip_flips` does the same
    for the strip's index. With row_flips (0, 0, 0, 4) and strip_flips (3,), row 8 of strip 1 is at 8 ^ 4 ^ 3.
    """

    PERIOD: ClassVar[int] = 16  # rows: no flip reaches further
    row_bytes: int = CHUNK
    row_flips: tuple[int, ...] = ()
    strip_flips: tuple[int, ...] = ()
    transposes: tuple[int, ...] = ()  # the tile's columns and itemsize, if what is stored is its transpose

    def __post_init__(self) -> None:
        assert all(flip < 1 << bit for bit, flip in enumerate(self.row_flips)), "no two rows may share a place"
        assert all(flip < self.PERIOD for flip in self.row_flips + self.strip_flips)

    def offset(self, rows: int, row: Index, byte: Index) -> Index:
        if self.transposes:
            rows, size = self.transposes
            row, byte = byte // size, row * size
        assert rows % self.PERIOD == 0
        strip, place = byte // CHUNK, row
        for number, flips in ((row, self.row_flips), (strip, self.strip_flips)):
            for bit, flip in enumerate(flips):
                place ^= (number >> bit & 1) * flip
        return (strip * rows + place) * CHUNK + byte % CHUNK

    def step(self, rows: int, start: Val, row: int, byte: int) -> Val:
        """The step may share no set bit with the start's row or byte, among those that flip and those below them."""
        fixed = self.offset(rows, row, byte)
        flipped = fixed % (self.PERIOD * CHUNK)
        return (start ^ flipped) + (fixed - flipped)


@dataclass(frozen=True)
class TransposedVLayout(SharedLayout):
    """For the fp8 V transpose: the transposed tile, followed by as many bytes again, where the copy first puts V.

    Each 16 keys are permuted to 0 1 8 9, 2 3 10 11, ...: four neighbours are the columns that one NVIDIA lane holds of
    an accumulator, so P can be the next matmul's left operand without a shuffle.
    """

    columns: int = 0  # of the tile

    def size(self, rows: int, width: int) -> int:
        return 2 * rows * width

    def offset(self, rows: int, row: Index, byte: Index) -> Index:
        return super().offset(self.columns, byte, row & ~14 | (row & 6) << 1 | (row & 8) >> 2)


@dataclass(frozen=True)
class WidenedLayout(SharedLayout):
    """For a narrow KV cache: the tile in 16 bits, followed by half as many bytes, where the copy first puts it."""

    widened: bool = True

    def size(self, rows: int, width: int) -> int:
        return rows * width * 3 // 2


@dataclass(frozen=True)
class MatrixLayout:
    """A warp's part of a tile as cooperative matrices (Vulkan), whose distribution over the lanes is opaque.

    An f32 matrix is an accumulator, `rows` x `columns`. A narrower one is a left operand, `rows` x `depth`. Warps are
    stacked along the rows, as in the register layout.
    """

    SPACE: ClassVar[str] = "matrices"
    rows: int
    columns: int
    depth: int
    warps: int

    def width(self, element: str) -> int:
        return self.columns if element == "f32" else self.depth

    def extent(self, shape: tuple[int, ...], element: str) -> tuple[int, int]:
        """How many fragments a warp holds, down and across."""
        return shape[0] // (self.rows * self.warps), shape[1] // self.width(element)


@dataclass(frozen=True)
class DqLayout:
    """The result of the dQ MMA, split into `down` x `across` parts, each in the registers of one warpgroup."""

    SPACE: ClassVar[str] = "dq"
    down: int
    across: int


Layout = RegisterLayout | SharedLayout | MatrixLayout | DqLayout


def describe_layout(layout: Layout) -> dict[str, Any]:
    return {"space": layout.SPACE, **asdict(layout)}


def read_layout(description: dict[str, Any]) -> Layout:
    fields = {key: value for key, value in description.items() if key != "space"}
    for kind in (RegisterLayout, MatrixLayout, DqLayout):
        if description["space"] == kind.SPACE:
            return kind(**fields)
    shared = {"row_flips": StripLayout, "columns": TransposedVLayout, "widened": WidenedLayout}
    return next((kind for field, kind in shared.items() if field in fields), SharedLayout)(**fields)
