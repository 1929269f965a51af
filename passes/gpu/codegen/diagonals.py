"""Lowers Toeplitz tiles, such as t[bucket(i - j)], once for each diagonal of a warp's rows.

Of a 16 x 64 part, a thread holds 18 different diagonals, and the whole warp only 79. So lane n computes diagonals n,
n + 24 and n + 48, and a shuffle fetches each of a thread's 18 where it is used.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import operands, results
from attncc.dialects.core.values import Val, constant
from attncc.passes.support.rewriting import is_elementwise

from .conversions import convert
from .elementwise import on_scalars
from .fragments import into_entries, is_sub_word
from .gathers import load_element
from .toeplitz import Toeplitz, Windows
from .walker import Walker

_CHEAP = ("math.absf", "math.fma")  # of the `math` ops; these cost less than a shuffle


def by_diagonals(walker: Walker, operation: ir.Operation) -> Toeplitz | None:
    """The op's result, if it is Toeplitz and worth sharing: a gather, a special function, or made from one of those."""
    if not walker.thread.shuffles_by_lane or not (tile.GatherOp.match(operation) or is_elementwise(operation)):
        return None
    (result,), name = results(operation), operation.name
    if result not in walker.diagonal or min(result.shape, default=1) == 1:
        return None
    costly = name in (tile.GatherOp.NAME, "arith.divf") or (name.startswith("math.") and name not in _CHEAP)
    if not (costly or any(isinstance(walker.lowered[x], Toeplitz) for x in operands(operation))):
        return None
    windows, thread = Windows.of(walker.layout, result.shape, walker.thread.target.subgroup), walker.thread
    first = thread.lane - thread.row_warp * walker.layout.rows
    return Toeplitz(windows, result.element, on_diagonals(walker, result, [first + n for n in windows.starts], True))


def on_diagonals(walker: Walker, x: Val, numbers: Sequence[Val], in_windows: bool = False) -> list[Val]:
    """The values of a Toeplitz tile where the column minus the row is each of `numbers`.

    That may be a little outside the tile. Hooks allow for it, as they do for a tile's padding.
    """
    known, pending = dict[Val, Sequence[Val]](), [x]
    while pending:
        y = pending[-1]
        if not y.is_tile:
            known[y] = [walker.scalar(y)] * len(numbers)
        elif in_windows and isinstance(lowered := walker.lowered.get(y), Toeplitz) and y != x:
            known[y] = lowered.values
        elif iota := tile.IotaOp.match(y.owner):
            known[y] = numbers if iota.axis else [constant(0)] * len(numbers)
        elif y not in known:
            inputs = gather.indices if (gather := tile.GatherOp.match(y.owner)) else operands(y.owner)
            if missing := [z for z in inputs if z not in known]:
                pending += missing
                continue
            known[y] = [_compute(walker, y.owner, each) for each in zip(*(known[z] for z in inputs), strict=True)]
        pending.pop()
    return list(known[x])


def _compute(walker: Walker, operation: ir.Operation, inputs: Sequence[Val]) -> Val:
    """One element. A narrow float fills a word, as in a fragment of one column."""
    source, result = operands(operation)[0].element, results(operation)[0].element
    if gather := tile.GatherOp.match(operation):
        tensor = walker.lowered[gather.tensor]
        return into_entries([load_element(tensor, tensor.at(inputs))], result)[0]
    if tile.BroadcastOp.match(operation):
        return inputs[0]
    if is_sub_word(source) or is_sub_word(result):
        return convert(walker.thread, inputs, source, result, 1)[0]
    return on_scalars(walker.thread, operation, inputs)
