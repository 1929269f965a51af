"""Accesses to a tensor in fragment order (the dQ accumulator), where a warp's atomic add covers 512 contiguous bytes.

Each 16 rows are a sequence of 16x8 MMA atoms, each stored in the order of NVIDIA's accumulator: for each of its first 8
rows r and each pair of columns c, the elements (r, c), (r, c + 1), (r + 8, c) and (r + 8, c + 1).
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from attncc.dialects.core.values import Val

from .fragments import Fragment
from .memory import GlobalTensor
from .thread import Thread

ROWS = 16


def _place(row: Val | int, column: Val | int, width: int) -> Val | int:
    """The byte offset of the four elements that start at an even column of one of an atom's first 8 rows."""
    return (row // ROWS * ROWS * width + column // 8 * 128 + row % 8 * 16 + column % 8 * 2) * 4


@dataclass(frozen=True)
class FragmentBox:
    """One thread's groups of four elements in a box. `rows` and `columns` are relative to its first, at `start`."""

    tensor: GlobalTensor
    start: Val
    rows: Sequence[int]
    columns: Sequence[int]

    @staticmethod
    def at(
        tensor: GlobalTensor, origin: Sequence[Val], row: Val, column: Val, rows: Sequence[int], columns: Sequence[int]
    ) -> FragmentBox:
        """`origin` must be at column 0 of a row that is a multiple of 16."""
        start = _place(row, column, int(tensor.sizes[-1].constant or 0))
        assert isinstance(start, Val) and origin[-1].constant == 0
        return FragmentBox(tensor, tensor.at(origin) + start.to("i64"), rows, columns)

    def _offsets(self) -> list[list[Val]]:
        width = int(self.tensor.sizes[-1].constant or 0)
        return [[self.start + _place(r, c, width) for c in self.columns[::2]] for r in self.rows[::2]]

    def groups(self, tile: Fragment) -> list[tuple[Val, list[Val]]]:
        """Each group of four values, with its offset in the tensor's memory."""
        return [
            (at, [tile.at(2 * r + down, 2 * c + across) for down in (0, 1) for across in (0, 1)])
            for r, offsets in enumerate(self._offsets())
            for c, at in enumerate(offsets)
        ]

    def load(self) -> Fragment:
        pairs = [[self.tensor.memory.load(at, "f32", 4) for at in offsets] for offsets in self._offsets()]
        return Fragment([[x for four in fours for x in four[half : half + 2]] for fours in pairs for half in (0, 2)])


def load_fragments(thread: Thread, tensor: GlobalTensor, origin: Sequence[Val], shape: Sequence[int]) -> Fragment:
    rows, columns = (thread.layout.offsets(axis, size) for axis, size in enumerate(shape))
    return FragmentBox.at(tensor, origin, thread.start(0), thread.start(1), rows, columns).load()


def fill_rows(thread: Thread, tensor: GlobalTensor, origin: Sequence[Val], shape: Sequence[int], value: Val) -> None:
    """Fills whole rows with one value, for which the order does not matter."""
    start = tensor.at(origin) + (thread.id * 16).to("i64")
    for onward in range(0, shape[0] * shape[1] * 4, thread.threads * 16):
        tensor.memory.store(start + onward, [value] * 4)
