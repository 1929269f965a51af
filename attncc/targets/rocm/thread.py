"""Code generation for AMD: MFMA on CDNA, WMMA on RDNA, and the native transcendental instructions."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.types import parse_type, vector_type
from attncc.dialects.core.values import Val, apply, constant, emit, fma, pack, unpack, where
from attncc.passes.gpu.codegen.fma_matmul import fma_matmul
from attncc.passes.gpu.codegen.fragments import Fragment, in_groups, is_sub_word
from attncc.passes.gpu.codegen.memory import SharedTile
from attncc.passes.gpu.codegen.target import GpuTarget
from attncc.passes.gpu.codegen.thread import Thread
from attncc.passes.support.maths import EXPANSIONS, ROUNDINGS
from attncc.passes.support.quick_maths import QuickMaths

from .units import MatrixCore

LOG2_E = math.log2(math.e)
QUICK = QuickMaths(*(partial(apply, f"rocdl.{name}") for name in ("exp2", "log", "rcp")))


def _cheap_tanh(x: Val) -> Val:
    """Relative error 2^-15. Near zero the formula cancels, so it returns x, which is that accurate there."""
    quotient = apply("rocdl.rcp", apply("rocdl.exp2", x * (2 * LOG2_E)) + 1.0)
    return where(apply("math.absf", x) < 2**-7, x, fma(quotient, -2.0, 1.0))


def _scheduling_barrier(*movable: str) -> None:
    """LLVM's scheduler moves only vector and scalar arithmetic past this, and the kinds that are named."""
    kinds = "|".join(("valu", "salu", "transcendental", *movable))
    emit("rocdl.sched.barrier", mask=ir.Attribute.parse(f"#rocdl.sched_group_mask<{kinds}>"))


def _prefetched(reads: Iterator[list[Val]], distance: int) -> Iterator[list[Val]]:
    """Issues each LDS read `distance` reads before its use. Otherwise LLVM waits for each right after issuing it.

    The first barrier also keeps the next tile's global loads at the start of the step.
    """
    waiting = deque(islice(reads, distance))
    _scheduling_barrier()
    while waiting:
        yield waiting.popleft()
        waiting.extend(islice(reads, 1))
        _scheduling_barrier("all_vmem")


class RocmThread(Thread):
    def __init__(self, target: GpuTarget, kernel: tile.KernelOp, unit: MatrixCore | None) -> None:
        super().__init__(target, kernel)
        self.unit = unit

    def shuffle_xor(self, x: Val, bits: int) -> Val:
        if (self.target.subgroup, bits) != (32, 16):
            return super().shuffle_xor(x, bits)
        # RDNA swaps half waves without a trip through LDS. The nibbles name each lane's partner in the other half.
        operands, no = [x, x, constant(0x76543210), constant(0xFEDCBA98)], ir.BoolAttr.get(False)
        return emit("rocdl.permlanex16", operands, [x.type], fi=no, boundControl=no)[0]

    def elementwise(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        name, x = operation.name, inputs[-1]
        if x.element == "f32":
            if name == "math.exp2":  # good to 1 ulp; LLVM's own wraps it in a rescaling for subnormal results
                return apply("rocdl.exp2", x)
            if is_sub_word(self.operand):  # their error is below that of rounding P to 16 bits
                if name == "math.tanh":
                    return _cheap_tanh(x)
                if (quick := QUICK.of(operation, inputs)) is not None:
                    return quick
        if name in EXPANSIONS and name not in ROUNDINGS:  # IREE's expansions mishandle inf and NaN
            return EXPANSIONS[name](*inputs)
        return super().elementwise(operation, inputs)

    def narrow(self, low: Val, high: Val, element: str) -> Val:
        """Avoids `arith.truncf`, which IREE expands to integer ops even where the chip has an instruction."""
        (pair,) = emit("llvm.fptrunc", [pack([low, high])], [vector_type(2, element)])
        return emit("llvm.bitcast", [pair], [parse_type("i32")])[0]

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        """Each piece of the right operand is loaded once, and serves all of this lane's queries."""
        if (unit := self.unit) is None:
            return fma_matmul(self, op, lhs, rhs, addend)
        rows, columns = (self.layout.offsets(axis, size) for axis, size in enumerate(op.result.shape))
        start = (addend or Fragment.of(constant(0.0, "f32"))).expanded(len(rows), len(columns))
        sums = [[pack(part) for part in in_groups(row, unit.results)] for row in start.rows]
        column = unit.column_of(self.lane % unit.size)
        depths, firsts = range(0, op.lhs.shape[1], self.layout.columns), columns[:: unit.results]
        reads = (self._load(rhs, column, first, depth, bool(op.transposed)) for depth in depths for first in firsts)
        rights = _prefetched(reads, 2 if unit.whole_depth else 3)  # RDNA 3's reads take twice the registers
        for step, depth in enumerate(depths):
            if isinstance(lhs, SharedTile):
                left = [self._load(lhs, self.start(0), row, depth) for row in rows]
            else:
                left = [self._from_registers(in_groups(row, 4)[step]) for row in lhs.rows]
            for n, right in enumerate(islice(rights, len(firsts))):
                for row, operands in zip(sums, left, strict=True):
                    for a, b in zip(right, operands, strict=True):
                        row[n] = self._multiply_add(a, b, row[n])
        return Fragment([[x for part in row for x in unpack(part)] for row in sums])

    def _multiply_add(self, a: Val, b: Val, sums: Val) -> Val:
        assert self.unit is not None
        sizes = {"m": self.unit.size, "n": self.unit.size, "k": self.unit.depth}
        shape = {name: ir.IntegerAttr.get(parse_type("i32"), size) for name, size in sizes.items()}
        return emit(self.unit.op, [a, b, sums], [sums.type], **shape)[0]

    def _load(self, source: SharedTile, start: Val, line: int, depth: int, by_rows: bool = True) -> list[Val]:
        """The operands for one atom's k-slice, from row (or column) `start + line` of a tile in LDS."""
        assert self.unit is not None
        vec = self.unit.vec
        first, chunks = (constant(0), self.unit.groups) if self.unit.whole_depth else (self.start(1), 1)
        at = source.indexer(start, first) if by_rows else source.indexer(first, start)
        offsets = [at(line, k) if by_rows else at(k, line) for k in range(depth, depth + chunks * vec, vec)]
        element = "i32" if is_sub_word(self.operand) else "f32"
        return self._operands([word for offset in offsets for word in source.pipeline.memory.load(offset, element, 4)])

    def _from_registers(self, words: Sequence[Val]) -> list[Val]:
        """Like `_load`, from the 16 bytes that a lane holds in registers."""
        assert self.unit is not None
        if not self.unit.whole_depth:
            return self._operands(words)
        pairs, lower = [(word, self.shuffle_xor(word, 16)) for word in words], self.lane < 16
        return self._operands([where(lower, *pair) for pair in pairs] + [where(lower, *pair[::-1]) for pair in pairs])

    def _operands(self, words: Sequence[Val]) -> list[Val]:
        assert self.unit is not None
        if not is_sub_word(self.operand):
            return list(words)
        type = vector_type(2 * self.unit.operand_words, self.operand)
        return [emit("llvm.bitcast", [pack(part)], [type])[0] for part in in_groups(words, self.unit.operand_words)]
