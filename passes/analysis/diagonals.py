"""Finds the values that depend on i and j only through i - j, as a relative position and all that is read by it do.

On a tile they are Toeplitz: constant along each diagonal.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import operands, results
from attncc.dialects.core.op import Op
from attncc.dialects.core.values import Val
from attncc.dialects.graph import FloorOp, ReadOp
from attncc.dialects.graph.mods import GradientRuleOp
from attncc.passes.support.rewriting import is_elementwise

Slopes = tuple[int, int]  # of an integer that is affine in the position: its increments for a row and for a column
LEVEL: Slopes = (0, 0)
_POINTWISE = (tile.BroadcastOp, FloorOp, GradientRuleOp)


def diagonal_values(operations: Iterable[ir.Operation], given: Mapping[Val, Slopes | None]) -> set[Val]:
    """Those results that vary, but only from one diagonal to the next. It takes a hook's ops, or a kernel's.

    `given` has the arguments of a hook that vary: i and j with their slopes, and the others with None.
    """
    slopes, diagonal = dict(given), set[Val]()

    def slopes_of(x: Val) -> Slopes | None:
        return slopes.get(x, None if x.is_tile else LEVEL)

    for operation in operations:
        read = ReadOp.match(operation) or tile.GatherOp.match(operation)
        if iota := tile.IotaOp.match(operation):
            slopes[iota.result] = 1 - iota.axis, iota.axis
        elif read or is_elementwise(operation) or isinstance(Op.match(operation), _POINTWISE):
            inputs, (result,) = read.indices if read else operands(operation), results(operation)
            found = slopes[result] = _slopes(operation.name, [slopes_of(x) for x in inputs])
            follows = all(x in diagonal or slopes_of(x) == LEVEL for x in inputs) if found is None else sum(found) == 0
            if follows and found != LEVEL:
                diagonal.add(result)
    return diagonal


def is_costly(operation: ir.Operation) -> bool:
    """Whether the op takes more than an instruction or two, so that it is worth sharing along a diagonal."""
    name = operation.name
    return name == "arith.divf" or (name.startswith("math.") and name not in ("math.absf", "math.fma"))


def _slopes(name: str, inputs: list[Slopes | None]) -> Slopes | None:
    if all(x == LEVEL for x in inputs):
        return LEVEL
    if name in (tile.BroadcastOp.NAME, "arith.extsi"):
        return inputs[0]
    if name not in ("arith.addi", "arith.subi"):
        return None
    (a, b), sign = inputs, 1 if name == "arith.addi" else -1
    return a and b and (a[0] + sign * b[0], a[1] + sign * b[1])
