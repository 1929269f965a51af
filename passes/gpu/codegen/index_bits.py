"""Finds which of a thread's indices become equal after a mask or a shift, for CSE.

A lane's keys are first + 2 * (lane % 4) + {0, 1, 8, 9, ...}. Under `& ~9` each four of those are equal, so a value
derived from them, such as dropout's random bits, is computed once and not four times. So are j // 64 and j % 64.
"""

from __future__ import annotations

from collections.abc import Hashable

from attncc.dialects.core.control import operands
from attncc.dialects.core.values import Val

ANY = -1
MAX_DEPTH = 8  # of the ops that are looked through; a thread's own indices take fewer


def _terms(x: Val, depth: int = MAX_DEPTH) -> tuple[tuple[Val, ...], int]:
    """`x` as a sum of values and a number."""
    if (number := x.constant) is not None:
        return (), int(number)
    if not depth or x.owner is None or x.owner.name != "arith.addi":
        return (x,), 0
    (left, a), (right, b) = (_terms(side, depth - 1) for side in operands(x.owner))
    return left + right, a + b


def _possible_bits(x: Val, depth: int = MAX_DEPTH) -> int:
    """The bits that may be set in a term."""
    name = "" if x.owner is None else x.owner.name
    if not depth or x.owner is None or name not in ("arith.andi", "arith.muli", "arith.divui"):
        return ANY
    source, other = operands(x.owner)
    if (number := other.constant) is None or number <= 0:
        return ANY
    bits, number = _possible_bits(source, depth - 1), int(number)
    if name == "arith.andi":
        return bits & number
    if number.bit_count() == 1:
        return bits * number if name == "arith.muli" else bits // number
    return -(number & -number) if name == "arith.muli" else ANY


def masked_identity(x: Val, mask: int) -> Hashable:
    """A key that two values share only if they are equal under `& mask`."""
    terms, number = _terms(x)
    cleared = ~mask
    if cleared <= 0:
        return terms, number % (1 << mask.bit_length()) if mask >= 0 else number
    low, taken = (1 << cleared.bit_length()) - 1, cleared | number
    for bits in map(_possible_bits, terms):
        if bits & low & taken:  # the terms could carry into a cleared bit, or set one
            return x
        taken |= bits
    return terms, number & mask


def shifted_identity(x: Val, shift: int) -> Hashable:
    """A key that two values share only if they are equal after `>> shift`."""
    (terms, number), low = _terms(x), (1 << shift) - 1
    taken = number
    for bits in map(_possible_bits, terms):
        if bits & low & taken:  # the low bits could carry
            return x
        taken |= bits
    return terms, number >> shift
