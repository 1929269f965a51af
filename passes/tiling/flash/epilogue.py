"""The forward's epilogue: adds the attention sink, normalises O and writes the outputs. It runs once for each row."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from attncc.dialects import tile
from attncc.dialects.core.control import when
from attncc.dialects.core.values import Val, apply, constant, maximum, where

from .node import Program
from .reductions import Reduction, largest_in_rows
from .softmax import exp, finite_or_zero

SATURATION = {"f8E4M3FN": 448.0, "f8E5M2": 57344.0}


@dataclass(frozen=True)
class Accumulators:
    """Over some keys: the scaled row max m, the row sum of P = exp(S - m), and O = P V from `column` on."""

    m: Val
    row_sum: Val
    o: Val | None
    column: Val
    p_scale: float = 1.0  # `row_sum` and `o` are this many times too large


def in_first_columns(acc: Accumulators) -> AbstractContextManager[None]:
    """When v's columns are split over programs, only the first writes the row statistics."""
    return nullcontext() if acc.column.constant == 0 else when(acc.column.eq(0))


def saturated(values: Val, element: str) -> Val:
    limit = SATURATION.get(element)
    return apply("arith.maximumf", apply("arith.minimumf", values, limit), -limit) if limit else values


def store(program: Program, tensor: Val, values: Val, column: Val | None = None) -> None:
    tensor, origin, axes = program.node.blocks.box(tensor, program.block, column)
    tile.StoreOp.create([saturated(values, tensor.element).to(tensor.element), tensor, *origin], axes=axes)


def write_outputs(program: Program, acc: Accumulators, amax: dict[str, Reduction], number: Val) -> None:
    node, flash, real = program.node, program.flash, program.flash.accumulator
    hooks, queries = program.positions()
    m, row_sum, alpha = acc.m, acc.row_sum / acc.p_scale, constant(1.0, real)
    if flash.sink is not None:
        (sink,) = hooks.of_head(flash.sink)
        m = maximum(m, sink)
        alpha = exp(acc.m - finite_or_zero(m))
        row_sum = row_sum * alpha + exp(sink - finite_or_zero(m))
    max_p = alpha * where(row_sum.eq(0.0), 0.0, 1.0 / row_sum)

    def unless_padding(x: Val, otherwise: float, always: bool = False) -> Val:
        """Queries past the length may hold NaN. Rows past the storage are never written."""
        return where(queries < program.block.span.length, x, otherwise) if always or node.blocks.seqlen.variable else x

    if "amax_s" in amax:
        amax["amax_s"].record(node.kernel, number, unless_padding(max_p, 0.0, always=True))
    if acc.o is not None:
        scales = flash.out_scales
        pre_scale, scale = [constant(1.0, real)] * 2 if scales is None else hooks.of_head(scales)
        o = unless_padding(acc.o * (max_p * (pre_scale / acc.p_scale)), 0.0, always="amax_o" in amax)
        if "amax_o" in amax:
            amax["amax_o"].record(node.kernel, number, largest_in_rows(apply("math.absf", o)))
        if (tensor := node.result("o")) is not None:
            store(program, tensor, o * scale, acc.column)
    m, row_sum = unless_padding(m, -math.inf), unless_padding(row_sum, 0.0)
    statistics: dict[str, Callable[[], Val]] = {
        "lse": lambda: m + apply("math.log", row_sum),
        "max": lambda: where(row_sum.ne(row_sum), row_sum, m),  # the running maximum passes over NaN
        "sum_exp": lambda: row_sum,
    }
    for output, compute in statistics.items():
        if (tensor := node.result(output)) is not None:
            with in_first_columns(acc):
                store(program, tensor, compute())
