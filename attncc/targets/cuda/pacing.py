"""Keeps the special-function unit busy while a warp works through a tile.

ptxas issues all of a tile's multiply-adds first, and only then its exponentials, each 8 cycles after the last. So each
group of multiply-adds is made to depend on the exponentials of the group before the last, and has to fill those gaps.
"""

from __future__ import annotations

from collections.abc import Callable

from iree.compiler import ir

from attncc.dialects.control import operands
from attncc.dialects.values import Val, apply, constant, fma
from attncc.passes.gpu.fragments import Fragment

from . import ptx

GROUP, LAG = 8, 8  # in entries
_ALL_OF = "lop3.b32 $0, $1, $2, $3, 0x80;"
_ARITHMETIC = ("arith.addf", "arith.subf", "arith.mulf", "math.fma")
_ROUNDER = 1.5 * 2**23 + 127  # an f32 sum with this has a whole number's biased exponent in its low bits
_EXP2_SERIES = (
    0.0095828733,
    0.055906481,
    0.24024099,
    0.69312419,
    1.0,
)  # the least greatest relative error on [-1/2, 1/2]


def paced(inputs: Fragment, special: Callable[[int, Val], Val], zero: Val) -> Fragment:
    """`special` takes an entry's number and value. ptxas must be unable to tell that `zero` is 0."""
    done: dict[Val, Val] = {}
    tied: dict[tuple[Val, int], Val] = {}
    awaited = 0
    for x in inputs.flat():
        if x in done:
            continue
        if GROUP and len(done) >= GROUP + LAG and (chain := _chain(x)):
            while len(done) % GROUP == 0 and awaited < len(done) - LAG:
                pair = list(done.values())[awaited : awaited + 2]
                (zero,), awaited = ptx.asm(_ALL_OF, zero, *pair, gives=["i32"], pure=True), awaited + 2
            position, shared = _shared_operands(chain[0])[0]
            if (shared, awaited) not in tied:
                tied[shared, awaited] = (shared.bitcast("i32") | zero).bitcast("f32")
            for operation in chain:
                operation.detach_from_parent()
                ir.InsertionPoint.current.insert(operation)
            chain[0].operands[position] = tied[shared, awaited].value
        done[x] = special(len(done), x)
    return Fragment([[done[x] for x in row] for row in inputs.rows])


def _shared_operands(operation: ir.Operation) -> list[tuple[int, Val]]:
    """Those that other entries use too, by position. Constants come last: they need no register as they are."""
    found = [(n, x) for n, x in enumerate(operands(operation)) if len(x.users) > 2 or x.constant is not None]
    return sorted(found, key=lambda pair: pair[1].constant is not None)


def _chain(x: Val) -> list[ir.Operation]:
    """The arithmetic of this block that leads to `x` and nowhere else, from the first op with a shared operand."""
    chain, users = list[ir.Operation](), 0
    while (op := x.owner) and op.name in _ARITHMETIC and len(x.users) == users and _shared_operands(op):
        if op.block != ir.InsertionPoint.current.block:
            break
        chain.append(op)
        x, users = operands(op)[0], 1
    return chain[::-1]


def polynomial_exp2(x: Val) -> Val:
    """Good to 3e-6, and exact at whole numbers. It keeps NaN, and gives 0 from -127 down."""
    x = apply("arith.maximumf", x, -127.0)
    biased = x + _ROUNDER
    fraction, series = x - (biased - _ROUNDER), constant(_EXP2_SERIES[0], "f32")
    for coefficient in _EXP2_SERIES[1:]:
        series = fma(series, fraction, coefficient)
    return series * (biased.bitcast("i32") << 23).bitcast("f32")
