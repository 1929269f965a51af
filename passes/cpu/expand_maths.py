"""expand-maths: rewrites what a processor has no instruction for as plain arithmetic.

Before:  math.exp2(x)        After:  a clamp, a polynomial and a shift

IREE's binaries link no maths library, and its own approximations are for f32 alone and lose infinities and NaN.
"""

from __future__ import annotations

import math

from iree.compiler import ir

from attncc.dialects.core.control import operands, results
from attncc.dialects.core.op import walk
from attncc.dialects.core.values import Val, apply, fma, where
from attncc.passes.support import exact_maths
from attncc.passes.support.maths import EXPANSIONS
from attncc.passes.support.narrow_floats import FRACTION_BITS, narrow, round_to_odd, widen
from attncc.passes.support.rewriting import is_elementwise, is_exact, reapply, replace
from attncc.passes.target import Target

from .codegen import avx512
from .codegen.isa import CpuTarget, Isa


def expand_maths(module: ir.Module, target: Target) -> None:
    if not isinstance(target, CpuTarget):
        return
    isa = target.isa
    # Each step may emit what a later one expands.
    for step in (_compute_wide, _forbid_contraction, _expand_function, _unfuse):
        for operation in [op for op in walk(module.operation) if is_elementwise(op)]:
            with ir.InsertionPoint(operation), operation.location:
                if (expanded := step(operation, isa)) is not None:
                    replace(operation, [expanded])


def _compute_wide(operation: ir.Operation, isa: Isa) -> Val | None:
    """An op on narrow floats works in f32, and rounds its result."""
    inputs, element = operands(operation), results(operation)[0].element
    if operation.name == "arith.bitcast" or FRACTION_BITS.keys().isdisjoint([element, *(x.element for x in inputs)]):
        return None
    native = ("f16",) if isa.converts_f16 else ()
    inputs = [_widen(x, isa) if x.element in FRACTION_BITS else x for x in inputs]
    is_conversion = operation.name in ("arith.extf", "arith.truncf")
    wide = inputs[0] if is_conversion else reapply(operation, inputs, "f32" if element in FRACTION_BITS else None)
    if element not in FRACTION_BITS:
        return wide.to(element)
    wide = round_to_odd(wide) if wide.element == "f64" else wide
    return wide.to(element) if element in native else narrow(wide, element)


def _widen(x: Val, isa: Isa) -> Val:
    """fp8 goes through f16 where the processor converts that, which it does even when subnormals are flushed."""
    if x.element == "bf16" or not isa.converts_f16:
        return widen(x)
    if x.element == "f16":
        return x.to("f32")
    bits = apply("arith.extsi", x.bitcast("i8"), element="i16")
    if x.element == "f8E5M2":  # the upper half of an f16
        return (bits << 8).bitcast("f16").to("f32")
    # The exponent is a bit shorter than an f16's, so its bias is less by 8.
    wide = (bits << 7 & 0xBF80).bitcast("f16").to("f32") * 256.0
    return where((bits & 0x7F).eq(0x7F), math.nan, wide)


def _expand_function(operation: ir.Operation, isa: Isa) -> Val | None:
    if is_exact(operation) and operation.name in exact_maths.EXPANSIONS:
        return exact_maths.EXPANSIONS[operation.name](*operands(operation))
    if operation.name == "math.exp2" and isa.has_vscalef and avx512.fills_registers(*operands(operation)):
        return avx512.exp2(*operands(operation))
    expansion = EXPANSIONS.get(operation.name)
    return expansion(*operands(operation)) if expansion else None


def _unfuse(operation: ir.Operation, isa: Isa) -> Val | None:
    if operation.name != "math.fma" or isa.has_fma:
        return None
    factor, other, addend = operands(operation)
    return factor * other + addend


def _forbid_contraction(operation: ir.Operation, isa: Isa) -> Val | None:
    """Keeps a product out of a later FMA. IREE allows that contraction, and a score minus its row max would not be 0.

    LLVM folds `fma(a, b, -0.0)` back into a multiplication, but one without the `contract` flag.
    """
    if operation.name != "arith.mulf" or not isa.has_fma:
        return None
    factor, other = operands(operation)
    return fma(factor, other, -0.0)
