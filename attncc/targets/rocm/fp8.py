"""fp8 MFMA: the OCP formats on gfx950, and e4m3 converted to FNUZ on gfx942.

FNUZ's exponent bias is greater by one, so an OCP bit pattern has half its value there. Only two patterns need fixing:
0x80 is -0 in OCP and NaN in FNUZ, and 0x7F is NaN in OCP and 240 in FNUZ. e5m2 cannot be converted, because it has
infinities and FNUZ has none.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.types import parse_type
from attncc.dialects.core.values import Val, constant, emit, pack
from attncc.passes.gpu.codegen.fragments import Fragment, each, in_groups, times
from attncc.passes.gpu.codegen.memory import SharedTile

from .thread import RocmThread

_NAMES = {"f8E4M3FN": "fp8", "f8E5M2": "bf8"}
_SIGNS, _SIZES, _ONES = 0x80808080, 0x7F7F7F7F, 0x01010101


class Fp8Thread(RocmThread):
    def round_operand(self, values: Sequence[Val], element: str) -> Val:
        word = constant(0)
        for upper, pair in zip((False, True), in_groups(values, 2), strict=True):
            (word,) = emit(f"rocdl.cvt.pk.{_NAMES[element]}.f32", [*pair, word], [word.type], wordSel=upper)
        return word

    def _operands(self, words: Sequence[Val]) -> list[Val]:
        return [emit("llvm.bitcast", [pack(pair)], [parse_type("i64")])[0] for pair in in_groups(words, 2)]

    def _multiply_add(self, a: Val, b: Val, sums: Val) -> Val:
        """Emits the ROCDL op directly: the `amdgpu` op takes vectors of fp8, which LLVM does not have."""
        assert self.unit is not None
        zero, plain = ir.IntegerAttr.get(parse_type("i32"), 0), ir.Attribute.parse("#rocdl.mfma_perm_b<none>")
        name = f"{self.unit.op}.{_NAMES[self.operand]}.{_NAMES[self.operand]}"
        return emit(name, [a, b, sums], [sums.type], cbsz=zero, abid=zero, blgp=plain)[0]


class FnuzThread(Fp8Thread):
    """Both operands are read as half their true values, so the product is scaled by 4."""

    def as_operand(self, word: Val) -> Val:
        sizes = word & _SIZES
        nans, signs = sizes + _ONES & _SIGNS, sizes + _SIZES & word & _SIGNS  # each by a carry into the top bit
        return sizes + (nans >> 7) | signs

    def round_operand(self, values: Sequence[Val], element: str) -> Val:
        return super().round_operand([x * 0.5 for x in values], element)

    def matmul(
        self, op: tile.MatmulBase, lhs: Fragment | SharedTile, rhs: SharedTile, addend: Fragment | None
    ) -> Fragment:
        return each(lambda x: x * 4.0, super().matmul(op, lhs, rhs, addend and times(addend, 0.25)))
