"""Tabulates the costly indices of a score mod that depend on i - j alone, such as T5's logarithmic buckets.

An index must be exact, so its logarithm takes about a hundred instructions. A small kernel computes it once for each
diagonal, and the attention kernels then read t[table[i - j + offset], h].
"""

from __future__ import annotations

from collections.abc import Callable, Hashable

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import arguments, operands, results
from attncc.dialects.core.op import attributes_of, ops_of
from attncc.dialects.core.values import Val, ceil_div, constant, maximum, minimum, where
from attncc.dialects.flash import AccumulateOp, CheckReadsOp, FlashOp
from attncc.dialects.graph import ReadOp
from attncc.passes.analysis.diagonals import diagonal_values, is_costly
from attncc.passes.support.hooks import MAX_TILE, greatest_sizes
from attncc.passes.support.rewriting import backward_slice, dependents
from attncc.passes.target import FEW_QUERIES, Tiling

from .inlining import Hooks, main_diagonal
from .tensors import Buffer, KernelBuilder, Kernels

Wanted = Callable[[KernelBuilder], Val]


def tabulate_diagonals(kernels: Kernels, flash: FlashOp, wanted: Wanted = lambda _: constant(True, "i1")) -> None:
    """With few queries, a diagonal has too few scores to repay a launch."""
    if greatest_sizes(flash)[2] <= FEW_QUERIES:
        return
    numbers, tables = dict[Hashable, int](), dict[Hashable, Buffer]()
    for hook in (flash.score, getattr(flash, "gradient", None)):
        if hook is not None and (indices := _costly_indices(flash, hook)):
            names = _value_numbers(hook, numbers)
            for index in indices:
                if names[index] not in tables:
                    tables[names[index]] = _tabulate(kernels, flash, hook, index, wanted)
                kernels.diagonal_tables[index] = tables[names[index]]


def _costly_indices(flash: FlashOp, hook: ir.Block) -> list[Val]:
    """A check of reads makes none, so it tabulates whether the indices are in range."""
    *others, i, j = arguments(hook)
    diagonal = diagonal_values(ops_of(hook), {i: (1, 0), j: (0, 1)}) - dependents(hook, others)
    costly = dependents(hook, [x for x in diagonal if x.owner is not None and is_costly(x.owner)])
    if isinstance(flash, CheckReadsOp):
        flags = [x for operation in ops_of(hook) for x in results(operation) if x.element == "i1"]
        flags = [x for x in flags if x in diagonal and x in costly]
        earlier = {x for operation in backward_slice(hook, flags) for x in operands(operation)}
        return [x for x in flags if x not in earlier]
    accesses = (ReadOp.match(operation) or AccumulateOp.match(operation) for operation in ops_of(hook))
    return [x for access in accesses if access for x in access.indices if x in diagonal and x in costly]


def _value_numbers(hook: ir.Block, numbers: dict[Hashable, int]) -> dict[Val, Hashable]:
    """Equal names for values that are computed alike, as a score's are again in its gradient."""
    names: dict[Val, Hashable] = dict(zip(arguments(hook)[-2:], "ij", strict=True))
    for operation in ops_of(hook):
        inputs = (names.get(x, x) for x in operands(operation))
        for x in results(operation):
            names[x] = numbers.setdefault(
                (operation.name, x.type, *attributes_of(operation).items(), *inputs), len(numbers)
            )
    return names


def _tabulate(kernels: Kernels, flash: FlashOp, hook: ir.Block, index: Val, wanted: Wanted) -> Buffer:
    def shape(kernel: KernelBuilder) -> list[Val]:
        return [main_diagonal(flash, kernel) + kernel.size(flash.score_shape[2]) + MAX_TILE]

    table, rows = kernels.allocate("i32", shape), 2 * kernels.target.plain_tiling.block_m
    with kernels.kernel("diagonals", Tiling(rows, 1)) as kernel:
        (size,), (queries, keys) = shape(kernel), map(kernel.size, flash.score_shape[2:])
        with kernel.grid(where(wanted(kernel) & (minimum(queries, keys) > 0), ceil_div(size, rows), 0)) as number:
            gap = minimum(number * rows + tile.IotaOp.build(0, rows), size - 1) - main_diagonal(flash, kernel)
            hooks = Hooks(flash, kernel, constant(0), constant(0), (queries, keys))
            values = hooks.part_of(hook, index, maximum(gap, 0), maximum(-gap, 0)).to("i32")
            tile.StoreOp.create([values, kernel.buffer(table, written=True), number * rows], axes=(0, tile.NO_AXIS))
    return table
