"""AMD's matrix instructions, as data (the CDNA ISA manuals, "Matrix Arithmetic Instructions"; RDNA's, "WMMA").

We compute the transposed product: A is our right operand, and B our left. So a lane holds one query, both in B and in
the result, and S can be the next matmul's operand without a shuffle.

A comes from LDS, where a lane may read any row. We permute its rows so that a lane's results are contiguous, in groups
that make 16 bytes of operands. In mfma 16x16x16, lanes 16 to 31 get rows 4 to 7 of the result; with columns 8 to 11
there in one instruction and 12 to 15 in the next, they hold columns 8 to 15.
"""

from __future__ import annotations

from dataclasses import dataclass

from attncc.dialects.core.types import itemsize
from attncc.dialects.gpu.layouts import CHUNK, Index, RegisterLayout, StripLayout


@dataclass(frozen=True)
class MatrixCore:
    """A `size` x `size` x `depth` MFMA or WMMA. A wave is split into groups of `size` lanes, one query per lane."""

    op: str
    size: int
    depth: int
    wave: int
    interleave: int  # rows of the result go round-robin to the groups, this many at a time
    itemsize: int = 2
    whole_depth: bool = False  # every group needs all of both operands, not just its share of the depth

    @property
    def groups(self) -> int:
        return self.wave // self.size

    @property
    def vec(self) -> int:
        return CHUNK // self.itemsize

    @property
    def results(self) -> int:
        """Accumulator registers per lane."""
        return self.size // self.groups

    @property
    def operand_words(self) -> int:
        """Registers of A, and of B, in each lane."""
        return self.depth // (1 if self.whole_depth else self.groups) * self.itemsize // 4

    def layout(self, warps: int) -> RegisterLayout:
        rows = [(1 << bit, 0) for bit in range(self.size.bit_length() - 1)]
        columns = [(0, self.vec << bit) for bit in range(self.groups.bit_length() - 1)]
        return RegisterLayout(self.size, self.vec * self.groups, lane=(*rows, *columns), warps=warps)

    def column_of(self, row: Index) -> Index:
        """The column of our product that a row of A stands for, counted from the instruction's first."""
        group, per_lane = row // self.interleave % self.groups, row // (self.interleave * self.groups) * self.interleave
        per_lane += row % self.interleave
        return (per_lane // self.vec * self.groups + group) * self.vec + per_lane % self.vec


MFMA_F32 = MatrixCore("amdgpu.mfma", 16, 4, wave=64, interleave=4, itemsize=4)
CDNA2 = (
    MatrixCore("amdgpu.mfma", 32, 8, wave=64, interleave=4),
    MatrixCore("amdgpu.mfma", 16, 16, wave=64, interleave=4),
    MFMA_F32,
)
MFMA_FP8 = MatrixCore("rocdl.mfma.f32.32x32x16", 32, 16, wave=64, interleave=4, itemsize=1)
CDNA3 = (*CDNA2, MFMA_FP8)
CDNA4 = (
    MatrixCore("amdgpu.mfma", 32, 16, wave=64, interleave=4),
    MatrixCore("amdgpu.mfma", 16, 32, wave=64, interleave=4),
    MFMA_F32,
    MFMA_FP8,
)
RDNA3 = (MatrixCore("amdgpu.wmma", 16, 16, wave=32, interleave=1, whole_depth=True),)
RDNA4 = (MatrixCore("amdgpu.wmma", 16, 16, wave=32, interleave=8),)


def fma_layout(warps: int) -> RegisterLayout:
    """Without a matrix unit. Four lanes share a query, and each holds 16 bytes of f32."""
    return RegisterLayout(8, 16, lane=((0, 4), (0, 8), (1, 0), (2, 0), (4, 0)), warps=warps)


def lds_layout(columns: int, element: str, transposed: bool) -> StripLayout:
    """One swizzle that avoids bank conflicts for every instruction above, on 32 banks and on gfx950's 64.

    A 16-byte read serves lanes 0 to 3 together with lanes 20 to 23, whose rows `column_of` puts 8 or 24 apart: hence
    the flips by bits 3 and 4. A store covers eight strips of one row or, when it transposes, two strips of four rows
    that are a chunk's elements apart: in both cases the three flips involved are independent.
    """
    size = itemsize(element)
    return StripLayout(
        row_flips={1: (0, 0, 0, 0, 12, 1), 2: (0, 0, 0, 4, 10), 4: (0, 0, 0, 2)}[size],
        strip_flips=(3, 4, 2),
        transposes=(columns, size) if transposed else (),
    )
