"""Spreads the work of a tile whose rows repeat each other over a warp's lanes: t[bucket(i - j)], or a row such as t[j].

Of a 16 x 64 part, a thread holds 18 different diagonals, and the whole warp only 79. So lane n computes diagonals n,
n + 24 and n + 48, and a shuffle fetches each of a thread's 18 where it is used. Until then they take three registers.
"""

from __future__ import annotations

from collections.abc import Sequence

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import operands, results
from attncc.dialects.core.values import Val, constant, minimum, where
from attncc.passes.analysis.diagonals import is_costly
from attncc.passes.support.rewriting import is_elementwise

from .conversions import convert
from .elementwise import on_scalars, require_conversion
from .fragments import into_entries, is_sub_word
from .gathers import load_element
from .memory import GlobalTensor
from .spread import Spread, Windows
from .walker import Walker


def spread(walker: Walker, operation: ir.Operation) -> Spread | None:
    """The op's result, if it is worth spreading: it is read, or is a special function, or is made from such a tile."""
    if not (walker.thread.shuffles_by_lane and walker.multiplies):
        return None
    if load := tile.LoadOp.match(operation):
        return _load_row(walker, load)
    if not (tile.GatherOp.match(operation) or is_elementwise(operation)):
        return None
    (result,), thread = results(operation), walker.thread
    sources = [x for x in map(walker.lowered.get, operands(operation)) if isinstance(x, Spread)]
    if result in walker.diagonal and min(result.shape, default=1) > 1:
        if not (sources or tile.GatherOp.match(operation) or is_costly(operation)):
            return None
        windows, first = Windows.of(thread, result.shape), thread.lane - thread.row_warp * walker.layout.rows
        return Spread(windows, result.element, on_diagonals(walker, result, [first + n for n in windows.starts], True))
    inputs = gather.indices if (gather := tile.GatherOp.match(operation)) else operands(operation)
    if not sources or sources[0].windows.down or any(_in_windows(walker, x, sources[0]) is None for x in inputs):
        return None
    by_window = zip(*(_in_windows(walker, x, sources[0]) or () for x in inputs), strict=True)
    return Spread(sources[0].windows, result.element, [_compute(walker, operation, each) for each in by_window])


def _in_windows(walker: Walker, x: Val, like: Spread) -> Sequence[Val] | None:
    """The values of a scalar, or of a tile that is spread in the same way."""
    if isinstance(lowered := walker.lowered[x], Spread):
        return lowered.values if lowered.windows == like.windows else None
    while repeated := tile.BroadcastOp.match(x.owner):
        x = repeated.source
    return None if x.is_tile else [walker.scalar(x)] * len(like.values)


def _load_row(walker: Walker, load: tile.LoadOp) -> Spread | None:
    """Only from a tensor that may be unaligned, as a capture is, so that no lane could load two elements at once."""
    tensor, (rows, columns), thread = walker.lowered[load.tensor], load.result.shape, walker.thread
    if rows > 1 or columns < thread.target.subgroup or not isinstance(tensor, GlobalTensor) or tensor.aligned:
        return None
    windows, origin, axis = Windows.of(thread, load.result.shape), walker.scalars(load.origin), load.axes[1]

    def element(column: Val) -> Val:
        index = origin[axis] + column
        found = load_element(tensor, tensor.at([*origin[:axis], minimum(index, last), *origin[axis + 1 :]]))
        return into_entries([where(index <= last, found, 0)], tensor.element)[0]

    last = tensor.sizes[axis] - 1
    return Spread(windows, tensor.element, [element(thread.lane + start) for start in windows.starts])


def on_diagonals(walker: Walker, x: Val, numbers: Sequence[Val], in_windows: bool = False) -> list[Val]:
    """The values of a Toeplitz tile where the column minus the row is each of `numbers`.

    That may be a little outside the tile. Hooks allow for it, as they do for a tile's padding. With `in_windows`, the
    numbers are those of the tile's own windows.
    """
    known, pending = dict[Val, Sequence[Val]](), [x]
    while pending:
        if (y := pending[-1]) in known:
            pending.pop()
            continue
        if not y.is_tile:
            known[y] = [walker.scalar(y)] * len(numbers)
        elif isinstance(lowered := walker.lowered.get(y), Spread) and not (in_windows and y == x):
            down = walker.thread.row_warp * walker.layout.rows
            known[y] = lowered.values if in_windows else [lowered.at(walker.thread, n + down) for n in numbers]
        elif iota := tile.IotaOp.match(y.owner):
            known[y] = numbers if iota.axis else [constant(0)] * len(numbers)
        else:
            inputs = gather.indices if (gather := tile.GatherOp.match(y.owner)) else operands(y.owner)
            if missing := [z for z in inputs if z not in known]:
                pending += missing
                continue
            known[y] = [_compute(walker, y.owner, each) for each in zip(*(known[z] for z in inputs), strict=True)]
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
        require_conversion(operation)
        return convert(walker.thread, inputs, source, result, 1)[0]
    return on_scalars(walker.thread, operation, inputs)
