"""Code generation for sm_80 and later: `mma.sync`, `ldmatrix` and `cp.async`. Hopper inherits the scalar parts."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.types import itemsize
from attncc.dialects.core.values import Like, Val, apply, constant, where
from attncc.passes.gpu.codegen.fragments import Fragment, is_sub_word, per_entry
from attncc.passes.gpu.codegen.memory import GlobalMemory, Memory, Pipeline, RawMemory, SharedTile
from attncc.passes.gpu.codegen.thread import Thread
from attncc.passes.support.maths import EXPANSIONS, ROUNDINGS
from attncc.passes.support.quick_maths import QuickMaths

from . import ptx, warp_sums

LARGEST_TF32, TF32_BITS = (2 - 2**-10) * 2.0**127, 0xFFFFE000
QUICK = QuickMaths(*(partial(ptx.unary, f"{name}.approx.ftz.f32") for name in ("ex2", "lg2", "rcp")))


def base_of(memory: Memory) -> Val:
    assert isinstance(memory, RawMemory)
    return memory.base


def address_of(source: SharedTile) -> Val:
    return base_of(source.pipeline.memory) + source.stage


def a_operand(rows: Sequence[Sequence[Val]], first: int) -> list[Val]:
    """The four registers of an MMA's A fragment, from entries `first` and `first + 1` of a thread's two rows."""
    return [rows[0][first], rows[1][first], rows[0][first + 1], rows[1][first + 1]]


class AmpereThread(Thread):
    copies_asynchronously = tests_bits = shuffles_by_lane = True

    def await_earlier_kernels(self) -> None:
        if self.target.overlaps_launches:
            ptx.asm("griddepcontrol.wait;")

    def test_bit(self, word: Val, bit: int) -> Val:
        """ptxas compiles this to one instruction, and LLVM's own PTX for it to three."""
        text = f"{{ .reg .b32 bit; and.b32 bit, $1, {1 << bit}; setp.ne.u32 $0, bit, 0; }}"
        return ptx.asm(text, word, gives=["i1"], pure=True)[0]

    def opaque(self, x: Val) -> Val:
        return ptx.asm("mov.b32 $0, $1;", x, gives=["i32"])[0]

    def copy_chunk(self, pipeline: Pipeline, to: Val, source: Val, onward: Val, valid: Val) -> None:
        # The move hides the sum from LLVM, which would regroup it into one hoisted address for every chunk.
        first = ptx.unary("mov.b64", base_of(pipeline.boxes.tensor.memory) + source, "i64")
        ptx.asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", base_of(pipeline.memory) + to, first + onward, valid)

    def wait_for_chunks(self) -> None:
        ptx.asm("cp.async.commit_group; cp.async.wait_group 0;")

    def barrier(self) -> None:
        ptx.asm("bar.sync 0;")

    def shuffle_xor(self, x: Val, bits: int) -> Val:
        return ptx.asm(f"shfl.sync.bfly.b32 $0, $1, {bits}, 31, -1;", x, gives=[x.element])[0]

    def shuffle(self, x: Val, lane: Val) -> Val:
        return ptx.shuffle(x, lane)

    def merge_diagonals(self, sums: dict[int, Val]) -> list[tuple[Val, Val]]:
        return [(n - self.row_warp * 16, x) for n, x in warp_sums.merge_diagonals(self.lane, sums)]

    def merge_runs(self, addends: list[list[Val]]) -> list[list[Val]]:
        return warp_sums.merge_runs(self.lane, addends)

    def any_lane(self, flag: Val) -> Val:
        return ptx.asm("vote.sync.any.pred $0, $1, -1;", flag, gives=["i1"])[0]

    def elementwise(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        name, x = operation.name, inputs[-1]
        if x.element == "f32":
            if name == "math.exp2":  # good to 2 ulp
                return QUICK.exp2(x)
            if is_sub_word(self.operand):  # their error is below that of rounding P to 16 bits
                if name == "math.tanh":
                    return ptx.unary("tanh.approx.f32", x)
                if (quick := QUICK.of(operation, inputs)) is not None:
                    return quick
            if name in EXPANSIONS and name not in ROUNDINGS:  # IREE's expansions mishandle large angles, inf and NaN
                return EXPANSIONS[name](*inputs)
        return super().elementwise(operation, inputs)

    def correctly_rounded(self, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
        """libdevice's sqrtf is the approximate instruction."""
        if operation.name == "math.sqrt" and inputs[0].element == "f32":
            return ptx.unary("sqrt.rn.f32", inputs[0])
        return super().correctly_rounded(operation, inputs)

    def narrow(self, low: Val, high: Val, element: str) -> Val:
        return ptx.asm(f"cvt.rn.{element}x2.f32 $0, $2, $1;", low, high, gives=["i32"], pure=True)[0]

    def narrow_fp8(self, values: Sequence[Val], element: str) -> Val:
        if element not in self.target.fp8_operands:
            return super().narrow_fp8(values, element)
        pair = f"cvt.rn.satfinite.{ptx.type_name(element)}x2.f32"
        text = f"{{ .reg .b16 low, high; {pair} low, $2, $1; {pair} high, $4, $3; mov.b32 $0, {{low, high}}; }}"
        return ptx.asm(text, *values, gives=["i32"], pure=True)[0]

    def fp8_to_f16(self, word: Val, element: str) -> list[Val]:
        if element not in self.target.fp8_operands:
            return super().fp8_to_f16(word, element)
        pair = f"cvt.rn.f16x2.{ptx.type_name(element)}x2"
        text = f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $2; {pair} $0, low; {pair} $1, high; }}"
        return ptx.asm(text, word, gives=["i32"] * 2, pure=True)

    def i8_to_pairs(self, word: Val, element: str) -> list[Val]:
        """Each byte becomes the low bits of a float, from which the rest is subtracted, two at a time.

        In f16 that is the byte plus 128 under 1024. bf16 has room for 7 bits, under 128, so it subtracts 128 or 256.
        """
        fma, pairs = f"fma.rn.{element}x2 $0, $1, $2, $3;", []
        terms: tuple[Like, ...]
        for selector in (0x4140, 0x4342):
            if element == "f16":
                terms = ptx.permute(word ^ 0x80808080, constant(0x64), constant(selector)), 0x3C003C00, 0xE480E480
            else:
                pair = ptx.permute(word, constant(0x43), constant(selector))
                terms = pair & 0xFF80FF80, 0xBF80BF80, pair & 0xFF7FFF7F
            pairs += ptx.asm(fma, *terms, gives=["i32"], pure=True)
        return pairs

    def widen_fp8(self, word: Val, element: str) -> list[Val]:
        if element not in self.target.fp8_operands:
            return super().widen_fp8(word, element)
        return [x for pair in self.fp8_to_f16(word, element) for x in self.widen(pair, "f16")]

    def read(self, source: SharedTile) -> Fragment:
        if source.pipeline.shape[0] == 1:  # as in `copy_chunk`, the move keeps one address for all columns
            size = itemsize(source.pipeline.element)
            first = ptx.unary("mov.b32", address_of(source) + self.start(1) * size, "i32")
            row = replace(source.pipeline, memory=RawMemory(first))
            return self.read_at(row, lambda _, column: constant(column * size))
        if per_entry(source.pipeline.element) != 2:
            return super().read(source)
        slices = [self._slice(source, column) for column in range(0, source.pipeline.shape[1], 16)]
        return Fragment([[word for rows in slices for word in rows[r]] for r in range(len(slices[0]))])

    def read_transposed(self, source: SharedTile) -> Fragment:
        if per_entry(source.pipeline.element) != 2:
            return super().read_transposed(source)
        (columns, height), lane = source.pipeline.shape, self.lane
        at = source.indexer(lane // 16 * 8 + lane % 8, self.row_warp * 16 + (lane & 8))
        rows = []
        for row in self.layout.offsets(0, height)[::2]:
            addresses = (base_of(source.pipeline.memory) + at(column, row) for column in range(0, columns, 16))
            words = [word for address in addresses for word in ptx.load_matrices(address, transposed=True)]
            rows += [words[::2], words[1::2]]
        return Fragment(rows)

    def atomic(self, kind: str, memory: GlobalMemory, at: Val, term: Val) -> None:
        """LLVM expands an f32 atomic add to a compare-and-swap loop, because `red` flushes subnormals. Its integer add
        has the whole system's scope, and waits for a reply."""
        if kind == "sum":
            ptx.asm(f"red.global.add.{'f32' if term.is_float else 'u64'} [$0], $1;", base_of(memory) + at, term)
        else:
            super().atomic(kind, memory, at, term)

    def _slice(self, source: SharedTile, column: int) -> list[list[Val]]:
        """For each of this thread's rows, its two entries of one MMA's k-slice: 16 columns, or 8 of f32."""
        pipeline, rows = source.pipeline, self.layout.offsets(0, source.pipeline.shape[0])
        if not is_sub_word(pipeline.element):
            at = source.indexer(self.start(0), self.start(1))
            return [pipeline.memory.load(at(row, column), "f32", 2) for row in rows]
        at = source.indexer(self.row_warp * 16 + self.lane % 16, self.lane // 16 * 8)
        blocks = [ptx.load_matrices(base_of(pipeline.memory) + at(row, column)) for row in rows[::2]]
        return [block[half::2] for block in blocks for half in (0, 1)]

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        """Each piece of the right operand is loaded once, and serves all of this warp's 16-row blocks."""
        rows, columns = (len(self.layout.offsets(axis, size)) for axis, size in enumerate(op.result.shape))
        sums = [list(row) for row in (addend or Fragment.of(constant(0.0, "f32"))).expanded(rows, columns).rows]
        packed = is_sub_word(rhs.pipeline.element)
        depth = 16 if packed else 8
        for step in range(op.lhs.shape[1] // depth):
            if isinstance(lhs, SharedTile):
                left = self._slice(lhs, step * depth)
            else:
                left = [list(row[2 * step : 2 * step + 2]) for row in lhs.rows]
            operands = [a_operand(left[r : r + 2], 0) for r in range(0, rows, 2)]
            if not packed:
                parts = [_split(a, op.precision) for a in operands]
            for n, b in enumerate(self._right_operands(rhs, op.transposed, step * depth)):
                right = [] if packed else _split(b, op.precision)
                for block, a in enumerate(operands):
                    upper, lower = sums[2 * block : 2 * block + 2]
                    c = upper[2 * n : 2 * n + 2] + lower[2 * n : 2 * n + 2]
                    if packed:
                        c = ptx.multiply_add("m16n8k16", rhs.pipeline.element, a, b, c)
                    else:
                        c = _multiply_add_f32(parts[block], right, c, self.tiling.dkdv)
                    upper[2 * n : 2 * n + 2], lower[2 * n : 2 * n + 2] = c[:2], c[2:]
        return Fragment(sums)

    def _right_operands(self, rhs: SharedTile, transposed: bool, first: int) -> Iterator[list[Val]]:
        """The two registers of the B fragment for each 8 columns of the result, at k = `first`."""
        pipeline, lane = rhs.pipeline, self.lane
        columns = pipeline.shape[0 if transposed else 1]
        if is_sub_word(pipeline.element):
            at = rhs.indexer(*((lane // 16 * 8 + lane % 8, lane & 8) if transposed else (lane % 16, lane // 16 * 8)))
            for column in range(0, columns, 16):
                offset = at(column, first) if transposed else at(first, column)
                four = ptx.load_matrices(base_of(pipeline.memory) + offset, transposed=not transposed)
                yield from (four[:2], four[2:])
        # For tf32 a lane's k indices are t and t + 4. Both operands use 2t and 2t + 1, the accumulator's order.
        elif transposed:
            at = rhs.indexer(lane // 4, lane % 4 * 2)
            yield from (pipeline.memory.load(at(column, first), "f32", 2) for column in range(0, columns, 8))
        else:
            at = rhs.indexer(lane % 4 * 2, lane // 4)
            for column in range(0, columns, 8):
                yield [pipeline.memory.load(at(first + n, column), "f32")[0] for n in range(2)]


def _high_part(x: Val) -> Val:
    """The nearest finite tf32. An infinity or a NaN gives 1 with its sign.

    The low part then carries it, and is multiplied only by the other operand's high part. An infinite high part would
    also be multiplied by the other's low part, which may be 0 or have the wrong sign.
    """
    size, bits = apply("math.absf", x), x.bitcast("i32")
    rounded = where(size < LARGEST_TF32, bits + 0x1000, bits)
    return rounded & where(size < math.inf, constant(TF32_BITS), 0xBF800000)


def _split(values: Sequence[Val], precision: str | None) -> list[list[Val]]:
    """The values rounded to tf32 and, unless `precision` is "tf32", their residuals."""
    if precision == "tf32":
        return [[ptx.unary("cvt.rna.tf32.f32", x, "i32") for x in values]]
    high = [_high_part(x) for x in values]
    rests = (x - rounded.bitcast("f32") for x, rounded in zip(values, high, strict=True))
    return [high, [rest.bitcast("i32") & TF32_BITS for rest in rests]]  # rounding up could overflow the sum


def _multiply_add_f32(a: list[list[Val]], b: list[list[Val]], c: list[Val], swapped: bool) -> list[Val]:
    """3xTF32: three products give f32 accuracy. `c` is added outside the tensor core, which rounds toward 0.

    With the operands `swapped` (K Q^T), the first two products swap too: a score must have the same bits both ways.
    """
    if len(a) == 1:
        return ptx.multiply_add("m16n8k8", "tf32", a[0], b[0], c)
    product = [constant(0.0, "f32")] * 4
    mixed = [(a[1], b[0]), (a[0], b[1])]
    for left, right in (*(mixed[::-1] if swapped else mixed), (a[0], b[0])):
        product = ptx.multiply_add("m16n8k8", "tf32", left, right, product)
    return [x + y for x, y in zip(c, product, strict=True)]
