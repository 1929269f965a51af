"""Conversions to float types, on a row of a fragment. An i8 is an int8 KV cache's, and so is signed."""

from __future__ import annotations

from collections.abc import Sequence

from attncc.dialects.core.values import Val, apply
from attncc.passes.support.narrow_floats import round_to_odd

from .fragments import in_groups, is_fp8, is_sub_word, per_entry
from .thread import Thread


def convert(
    thread: Thread, row: Sequence[Val], source: str, result: str, count: int, operand: bool = False
) -> list[Val]:
    """`row` holds `count` elements of `source`, narrow floats packed. An `operand` is used only by matmuls."""
    if source == result:
        return list(row)
    if is_fp8(source):
        if result == "f16":
            return [pair for word in row for pair in thread.fp8_to_f16(word, source)][: -(-count // 2)]
        row = [x for word in row for x in thread.widen_fp8(word, source)][:count]
    elif source == "i8" and row[0].element == "i32":
        if per_entry(result) == 2:
            return [pair for word in row for pair in thread.i8_to_pairs(word, result)][: -(-count // 2)]
        row = [x for word in row for x in thread.widen_i8(word)][:count]
    elif source == "i8":
        row = [apply("arith.sitofp", x, element="f32") for x in row]
    elif is_sub_word(source):
        row = [x for word in row for x in thread.widen(word, source)][:count]
    if not is_sub_word(result):
        return [x.to(result) for x in row]
    size, singles = per_entry(result), [round_to_odd(x) if x.element == "f64" else x for x in row]
    groups = in_groups(singles + singles[-1:] * (-len(row) % size), size)
    if is_fp8(result):
        return [(thread.round_operand if operand else thread.narrow_fp8)(values, result) for values in groups]
    return [thread.narrow(low, high, result) for low, high in groups]
