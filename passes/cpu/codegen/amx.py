"""The matmul on Intel's AMX, for matmuls whose operands may be rounded to bf16.

`tdpbf16ps` adds A @ B to a 16 x 16 accumulator register. A tile's rows lie along the vector lanes, so a register holds
part of the result's transpose: A is 16 columns of rhs, and B is 16 rows of lhs in VNNI order (two bf16 in each i32).
Both are 32 terms deep, where a term is one position along the contraction axis.
"""

from __future__ import annotations

import math
from functools import partial
from itertools import product

from attncc.dialects.core.control import loop, repeat, when
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, apply, constant, emit, minimum, pack, where
from attncc.dialects.cpu.scratch import ScratchReadOp
from attncc.dialects.tile import GridOp, LoadOp, MatmulOp

from .avx512 import LANES, intrinsic
from .copies import transpose
from .isa import Isa
from .matmul import add_to, addends_of
from .memory import COLUMNS, ROWS, CpuBox, Scratch, shuffle, splat, to_stored
from .strips import LoweredProgram, Strip, each_panel
from .subnormals import Subnormals

BLOCK = 32  # rows, columns and terms of a step: 2 x 2 accumulator registers, and two of each operand
_MAX_DEPTH, _MAX_RHS_SIZE, _MAX_PANEL_ROWS = 256, 256 * 128, 64
_WORDS = (
    _MAX_PANEL_ROWS * _MAX_DEPTH // 2,
    _MAX_RHS_SIZE // 2,
    BLOCK * _MAX_PANEL_ROWS,
)  # of packed lhs, packed rhs and sums
# Intel's manual, LDTILECFG: palette 1; from byte 16, each register's bytes in a row; from byte 48, its rows.
_CONFIGURATION = (1, 0, 0, 0, *[0x00400040] * 4, 0, 0, 0, 0, 0x10101010, 0x10101010, 0, 0)
_TINY_BF16 = 127 - 90 << 7  # the bits of 2^-90
_A, _B = 4, 6  # the first registers of the operands; those before are accumulators


def fits(matmul: MatmulOp) -> bool:
    sizes = (*matmul.lhs.shape, matmul.result.shape[COLUMNS])
    small = matmul.lhs.shape[COLUMNS] <= _MAX_DEPTH and math.prod(matmul.rhs.shape) <= _MAX_RHS_SIZE
    return matmul.precision == "bf16" and small and all(size % BLOCK == 0 for size in sizes)


def is_used(grid: GridOp, isa: Isa, row_major: bool) -> bool:
    return isa.has_amx and not row_major and any(map(fits, MatmulOp.all_in(grid.body)))


def _is_invariant_lhs(read: ScratchReadOp) -> bool:
    """Whether it is a matmul's loop-invariant lhs, such as Q. It is then packed once, before the loop."""
    for matmul in filter(None, map(MatmulOp.match, read.result.users)):
        around = matmul.operation.parent
        while matmul.lhs == read.result and fits(matmul) and around != read.operation.parent:
            if around.name == "scf.for":
                return True
            around = around.parent
    return False


def scratch_sizes(grid: GridOp) -> list[int]:
    """The bytes of the buffers that AMX needs beyond the grid's own."""
    kept = [2 * math.prod(read.result.shape) for read in ScratchReadOp.all_in(grid.body) if _is_invariant_lhs(read)]
    return [4 * words for words in _WORDS] + kept


def _rounded(x: Val) -> Val:
    """An i32 whose upper half is the nearest bf16. Arithmetic gives quiet NaNs, whose upper half is NaN too."""
    bits = x.bitcast("i32")
    return where(x.eq(x), bits + 0x8000, bits)


def _pair(low: Val, high: Val) -> Val:
    if low.element == "bf16":
        low, high = (apply("arith.extui", x.bitcast("i16"), element="i32") for x in (low, high))
        return low | high << 16
    return apply("arith.shrui", _rounded(low), 16) | _rounded(high) & -0x10000


def _pack(lhs: Scratch, row: Val, packed: Scratch) -> None:
    """Packs the panel that starts at `row` into bf16 pairs."""

    def pack_terms(term: Val) -> None:
        packed.store(_pair(*(lhs.load(row, term + n, lhs.panel) for n in (0, 1))), 0, term // 2 * lhs.panel)

    repeat(0, constant(lhs.shape[COLUMNS], "index"), 2, pack_terms, unroll=False)


def _has_tiny_terms(rhs: tuple[Scratch, int], first: Val) -> Val:
    """Whether a block of columns has values so small that AMX may flush them or their products. It sets no flag."""
    packed, pitch = rhs
    length = 2 * LANES if packed.element == "bf16" else LANES

    def step(at: Val, least: list[Val]) -> list[Val]:
        for n in range(4):
            (terms,) = emit("llvm.bitcast", [to_stored(packed.load(0, at + n * length, length))], [least[0].type])
            least = [apply("arith.minui", least[0], terms + terms - 1)]  # without the sign, and with 0 as the largest
        return least

    start = splat(constant(-1, "i16"), 2 * LANES)
    (least,) = loop(first * pitch, (first + BLOCK) * pitch, 4 * length, [start], step, unroll=False)
    (tiny,) = emit("llvm.bitcast", [(least >= 0) & (least < 2 * _TINY_BF16)], [parse_type("i32")])
    return tiny.ne(0)


def _tile_instruction(name: str, *registers: int, memory: tuple[Val, int] | None = None) -> None:
    """`memory` is a pointer, and the bytes from one row to the next."""
    place = [memory[0], constant(memory[1], "i64")] if memory else []
    intrinsic(f"llvm.x86.{name}", [*(constant(number, "i8") for number in registers), *place])


class AmxUnit:
    """The constructor emits the configuration of AMX's registers. The workgroup must end with `release`."""

    def __init__(self, program: LoweredProgram, subnormals: Subnormals) -> None:
        self.program, self.subnormals, self.packed = program, subnormals, dict[Val, Scratch]()
        self.lhs, self.rhs, self.sums = (
            Scratch((1, words), element, 1, row_major=True)
            for words, element in zip(_WORDS, ("i32", "i32", "f32"), strict=True)
        )
        self.lhs.store(pack([constant(word) for word in _CONFIGURATION]), 0, 0)
        intrinsic("llvm.x86.ldtilecfg", [self.lhs.pointer(0, 0)])

    def release(self) -> None:
        intrinsic("llvm.x86.tilerelease", [])

    def prepare(self, read: ScratchReadOp) -> None:
        if _is_invariant_lhs(read):
            (rows, depth), lhs = read.result.shape, self.program.scratch_of(read.result)
            packed = self.packed[read.result] = Scratch((1, rows * depth // 2), "i32", 1, row_major=True)

            def pack_panel(row: Val) -> None:
                _pack(lhs, row, packed.shifted(0, row * (depth // 2)))

            repeat(0, constant(rows, "index"), lhs.panel, pack_panel, unroll=False)

    def multiply(self, matmul: MatmulOp, result: Scratch | CpuBox) -> bool:
        """Returns False if AMX cannot take the matmul. A `result` that is a box already holds the accumulator."""
        if not fits(matmul) or (rhs := self._packed_rhs(matmul)) is None:
            return False
        addends = [] if isinstance(result, CpuBox) else addends_of(matmul)
        each_panel(self.program, result.shape[ROWS], addends, partial(self._panel, matmul, rhs, result, addends))
        return True

    def _packed_rhs(self, matmul: MatmulOp) -> tuple[Scratch, int] | None:
        """Scratch in which each column's terms are contiguous, and the stride between columns in elements."""
        depth, columns = matmul.lhs.shape[COLUMNS], constant(matmul.result.shape[COLUMNS], "index")

        def transpose_block(scratch: Scratch, term: Val, column: Val) -> None:
            rows = [scratch.load(term + n, column, LANES) for n in range(BLOCK)]
            for n, pairs in enumerate(transpose(list(map(_pair, rows[::2], rows[1::2])))):
                self.rhs.store(pairs, 0, (column + n) * (depth // 2) + term // 2)

        def narrow(box: CpuBox, column: Val) -> None:
            for term in range(0, depth, BLOCK):
                terms = box.load(term, column, BLOCK)
                pairs = _pair(*(shuffle(terms, terms, range(first, BLOCK, 2)) for first in (0, 1)))
                self.rhs.store(pairs, 0, column * (depth // 2) + term // 2)

        if ScratchReadOp.match(matmul.rhs.owner) and matmul.rhs.element == "bf16":
            scratch = self.program.scratch_of(matmul.rhs)
            if matmul.transposed:
                return scratch, depth

            def transpose_terms(term: Val) -> None:
                repeat(0, columns, LANES, partial(transpose_block, scratch, term), unroll=False)

            repeat(0, constant(depth, "index"), BLOCK, transpose_terms, unroll=False)
            return self.rhs, depth // 2
        if (load := LoadOp.match(matmul.rhs.owner)) and matmul.rhs.element == "f32" and not matmul.transposed:
            box = self.program.box(load, load.tensor, load.origin, load.result)
            if (box.vector_side, box.is_dense.constant, *(x.constant for x in box.extents)) == (ROWS, 1, *box.shape):
                repeat(0, columns, 1, partial(narrow, box), unroll=False)
                return self.rhs, depth // 2
        return None

    def _panel(
        self, matmul: MatmulOp, rhs: tuple[Scratch, int], result: Scratch | CpuBox, addends: list[Val], panel: Strip
    ) -> None:
        height, depth = panel.height, matmul.lhs.shape[COLUMNS]
        direct = isinstance(result, Scratch) and not addends
        if matmul.lhs in self.packed:
            lhs = self.packed[matmul.lhs].shifted(0, panel.row * (depth // 2))
        else:
            _pack(self.program.scratch_of(matmul.lhs), panel.row, lhs := self.lhs)

        def finish(first: Val, column: Val) -> None:
            others = [result.load(panel.row, column, height)] if not addends else panel.compute(addends, column)
            result.store(add_to(others, self.sums.load(0, (column - first) * height, height)), panel.row, column)

        def block(first: Val) -> None:
            for row in range(0, height, BLOCK):
                self._multiply_block(lhs.shifted(0, row), rhs, first, height, depth)
                if row == 0:  # the vector units are idle until the sums arrive
                    with when(panel.row.eq(0)):
                        self.subnormals.rerun_if(_has_tiny_terms(rhs, first))
                for number, (column, lane) in enumerate(product((0, LANES), (row, row + LANES))):
                    place = self.sums.pointer(0, column * height + lane)
                    if direct and isinstance(result, Scratch):
                        place = result.shifted(panel.row, first).pointer(lane, column)
                    _tile_instruction("tilestored64", number, memory=(place, 4 * height))
            if not direct:
                repeat(first, minimum(first + BLOCK, result.extents[COLUMNS]), 1, partial(finish, first), unroll=False)

        repeat(0, result.extents[COLUMNS], BLOCK, block, unroll=False)

    def _multiply_block(self, lhs: Scratch, rhs: tuple[Scratch, int], first: Val, height: int, depth: int) -> None:
        """Accumulates into the first four registers. Each operand is loaded just before its first use."""
        packed, pitch = rhs

        def step(term: Val) -> None:
            for a, b in product((0, 1), (0, 1)):
                if not b:
                    place = packed.pointer(0, (first + a * LANES) * pitch + term // (depth // pitch))
                    _tile_instruction("tileloadd64", _A + a, memory=(place, 2 * depth))
                if not a:
                    place = lhs.pointer(0, term // 2 * height + b * LANES)
                    _tile_instruction("tileloadd64", _B + b, memory=(place, 4 * height))
                _tile_instruction("tdpbf16ps", 2 * a + b, _A + a, _B + b)

        for number in range(_A):
            _tile_instruction("tilezero", number)
        repeat(0, constant(depth, "index"), BLOCK, step, unroll=False)
