"""Recognises causal and sliding-window masks, which are bands round the diagonal, by tracing the mask function.

(j > i - 128) & (j <= i)     is   i - j - 127 <= 0  and  j - i <= 0     so   SlidingWindow(left=127, right=0)
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from attncc.core.variant import MAX_DIM
from attncc.frontend.tape import CONSTANT, INT, Expr
from attncc.frontend.tracer import trace

# For each comparison of a and b: whether it is a - b or b - a that must not exceed 0, once 1 is added if it is strict.
_COMPARISONS = {"sle": (1, 0), "slt": (1, 1), "sge": (-1, 0), "sgt": (-1, 1)}


class SlidingWindow(NamedTuple):
    """Keeps the keys from `left` before a query's position to `right` after it. `MAX_DIM` is no bound."""

    left: int = MAX_DIM
    right: int = MAX_DIM


class _Affine(NamedTuple):
    """The integer `i * query + j * key + constant`."""

    i: int
    j: int
    constant: int

    def plus(self, other: _Affine, sign: int) -> _Affine:
        return _Affine(*(mine + sign * theirs for mine, theirs in zip(self, other, strict=True)))


class _NotABand(Exception):
    pass


def _affine(node: Expr) -> _Affine:
    if node.argument in ("i", "j"):
        return _Affine(node.argument == "i", node.argument == "j", 0)
    if node.op == CONSTANT and node.element == INT and isinstance(node.detail, int) and abs(node.detail) <= MAX_DIM:
        return _Affine(0, 0, node.detail)
    if node.op in ("arith.addi", "arith.subi") and node.element == INT:
        return _affine(node.operands[0]).plus(_affine(node.operands[1]), 1 if node.op == "arith.addi" else -1)
    raise _NotABand


def _conditions(node: Expr) -> list[_Affine]:
    """Affine forms that are all at most 0 exactly where `node` is true."""
    if node.op == CONSTANT and node.detail:
        return []
    if node.op == "arith.andi":
        return [form for part in node.operands for form in _conditions(part)]
    if node.op != "arith.cmpi" or node.detail not in _COMPARISONS:
        raise _NotABand
    sign, strict = _COMPARISONS[str(node.detail)]
    lesser, greater = node.operands[::sign]
    parts = lesser.operands if lesser.op == "arith.maxsi" else (lesser,)  # abs(x) is traced as max(x, -x)
    return [_affine(part).plus(_affine(greater), -1).plus(_Affine(0, 0, strict), 1) for part in parts]


def find_band(mask_function: Callable[..., Any], like: Any) -> SlidingWindow | None:
    """None unless the function is such a band, and keeps the diagonal. `like` is a tensor on the mask's device."""
    try:
        conditions = _conditions(trace("mask_mod", mask_function, "f32", like=like).result)
    except _NotABand:
        return None
    band = SlidingWindow()
    for form in conditions:
        if form.constant > 0:
            return None
        if (form.i, form.j) == (1, -1):
            band = band._replace(left=min(band.left, -form.constant))
        elif (form.i, form.j) == (-1, 1):
            band = band._replace(right=min(band.right, -form.constant))
        elif form.i > 0 or form.j > 0:  # any other always holds, as no position is negative
            return None
    return band
