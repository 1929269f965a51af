"""exp2 by AVX-512's `vreduceps` and `vscalefps`. They need no clamp: 8 instructions in place of 12."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from iree.compiler import ir

from attncc.dialects.core.values import Val, constant, emit
from attncc.passes.support.maths import exp2_of_fraction

from .memory import shuffle

LANES = 16
_TO_NEAREST_INTEGER = 0b1000  # vreduceps: keep no fraction bits, round to nearest, raise no flag
_CURRENT_ROUNDING = 4


def fills_registers(x: Val) -> bool:
    return x.element == "f32" and x.shape in [(LANES * registers,) for registers in (1, 2, 4)]


def exp2(x: Val) -> Val:
    """The fraction of an infinity is 0, and scaling by one gives 0 or infinity."""
    fraction = _by_register(lambda part: _unmasked("reduce", part, constant(_TO_NEAREST_INTEGER)), x)
    return _by_register(lambda *parts: _unmasked("scalef", *parts), exp2_of_fraction(fraction), x - fraction)


def intrinsic(name: str, inputs: Sequence[Val], types: Sequence[ir.Type] = ()) -> list[Val]:
    segments, no_bundles = ir.DenseI32ArrayAttr.get([len(inputs), 0]), ir.DenseI32ArrayAttr.get([])
    attributes = {"operandSegmentSizes": segments, "op_bundle_sizes": no_bundles}
    return emit("llvm.call_intrinsic", inputs, types, intrin=name, **attributes)


def _unmasked(name: str, first: Val, second: Val) -> Val:
    inputs = [first, second, first, constant(-1, "i16"), constant(_CURRENT_ROUNDING)]
    return intrinsic(f"llvm.x86.avx512.mask.{name}.ps.512", inputs, [first.type])[0]


def _by_register(function: Callable[..., Val], *vectors: Val) -> Val:
    """LLVM splits long vectors for its own ops, but not for a processor's intrinsics."""
    length = vectors[0].shape[0]
    if length == LANES:
        return function(*vectors)
    halves = range(length // 2), range(length // 2, length)
    low, high = (_by_register(function, *(shuffle(x, x, half) for x in vectors)) for half in halves)
    return shuffle(low, high, range(length))
