"""expand-maths: rewrites what a processor has no instruction for as plain arithmetic.

Before:  math.exp2(x)        After:  a clamp, a polynomial and a shift

IREE's binaries link no maths library, and its own approximations are for f32 alone and lose infinities and NaN.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects.core.control import operands, results
from attncc.dialects.core.op import walk
from attncc.dialects.core.values import Val, fma
from attncc.passes.support import exact_maths
from attncc.passes.support.maths import EXPANSIONS
from attncc.passes.support.narrow_floats import FRACTION_BITS, narrow, round_to_odd, widen
from attncc.passes.support.rewriting import is_elementwise, is_exact, reapply, replace
from attncc.passes.target import Target

from .codegen import avx512
from .codegen.fp8 import widen_through_f16
from .codegen.isa import CpuTarget, Isa


def expand_maths(module: ir.Module, target: Target) -> None:
    if not isinstance(target, CpuTarget):
        return
    isa = target.isa
    # Each step may emit what a later one expands.
    for step in (_compute_wide, _keep_rounded, _expand_function, _unfuse):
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
    if x.element == "bf16" or not isa.converts_f16:
        return widen(x)
    return x.to("f32") if x.element == "f16" else widen_through_f16(x)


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


def _keep_rounded(operation: ir.Operation, isa: Isa) -> Val | None:
    """IREE lets LLVM fuse any product into a sum, so a score less its own maximum would not be 0.

    LLVM folds this form back into a product, and without that permission.
    """
    if operation.name != "arith.mulf" or not isa.has_fma:
        return None
    factor, other = operands(operation)
    return fma(factor, other, -0.0)
