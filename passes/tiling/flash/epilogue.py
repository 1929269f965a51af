"""From a row's maximum, sum and weighted values to the outputs. It runs once a row, however the keys were split."""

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
class Sums:
    """Over some keys: the true maximum m, the sum of exp(s - m), and that of exp(s - m) * v from `column` on."""

    m: Val
    total: Val
    o: Val | None
    column: Val
    excess: float = 1.0  # `total` and `o` are this many times too large


def in_first_columns(sums: Sums) -> AbstractContextManager[None]:
    """Of the programs that share rows, one writes what is the same for all columns."""
    return nullcontext() if sums.column.constant == 0 else when(sums.column.eq(0))


def store(program: Program, tensor: Val, values: Val, column: Val | None = None, layer: Val | None = None) -> None:
    tensor, origin, axes = program.node.blocks.box(tensor, program.block, column, layer)
    if limit := SATURATION.get(tensor.element):
        values = apply("arith.maximumf", apply("arith.minimumf", values, limit), -limit)
    tile.StoreOp.create([values.to(tensor.element), tensor, *origin], axes=axes)


def write_outputs(program: Program, sums: Sums, maxima: dict[str, Reduction], number: Val) -> None:
    node, flash, real = program.node, program.flash, program.flash.accumulator
    hooks, queries = program.positions()
    m, total, kept = sums.m, sums.total / sums.excess, constant(1.0, real)
    if flash.sink is not None:
        (sink,) = hooks.of_head(flash.sink)
        m = maximum(m, sink)
        kept = exp(sums.m - finite_or_zero(m))
        total = total * kept + exp(sink - finite_or_zero(m))
    largest_weight = kept * where(total.eq(0.0), 0.0, 1.0 / total)

    def unless_padding(x: Val, otherwise: float, always: bool = False) -> Val:
        """Queries past the length may hold NaN. Rows past the storage are never written."""
        return where(queries < program.block.span.length, x, otherwise) if always or node.blocks.side.variable else x

    if "amax_s" in maxima:
        maxima["amax_s"].record(node.kernel, number, unless_padding(largest_weight, 0.0, always=True))
    if sums.o is not None:
        gain, scale = hooks.of_head(flash.out_scales) if flash.out_scales is not None else [constant(1.0, real)] * 2
        o = unless_padding(sums.o * (largest_weight * (gain / sums.excess)), 0.0, always="amax_o" in maxima)
        if "amax_o" in maxima:
            maxima["amax_o"].record(node.kernel, number, largest_in_rows(apply("math.absf", o)))
        if (tensor := node.result("o")) is not None:
            store(program, tensor, o * scale, sums.column)
    m, total = unless_padding(m, -math.inf), unless_padding(total, 0.0)
    statistics: dict[str, Callable[[], Val]] = {
        "lse": lambda: m + apply("math.log", total),
        "max": lambda: where(total.ne(total), total, m),  # the running maximum passes over NaN
        "sum_exp": lambda: total,
    }
    for output, compute in statistics.items():
        if (tensor := node.result(output)) is not None:
            with in_first_columns(sums):
                store(program, tensor, compute())
