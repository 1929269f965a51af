"""For cooperative matrices, whose layout is opaque: chooses the tiles that stay in them, and inserts conversions.

Before:  for o = 0:  p = f(matmul(q, k));  o = matmul(p, v, o * alpha)
After:   for o = convert(0):  p = f(convert(matmul(convert(q), k)));  o = matmul(convert(p), v, o * convert(alpha))

A conversion goes through shared memory, so an accumulator is not converted while it is only scaled and loop-carried.
"""

from __future__ import annotations

from iree.compiler import ir

from attncc.dialects import tile
from attncc.dialects.core.control import Loop, operands, results, terminator, yielded
from attncc.dialects.core.types import make_type
from attncc.dialects.core.values import Val
from attncc.dialects.gpu import scheduled
from attncc.dialects.gpu.layouts import MatrixLayout, RegisterLayout

Use = tuple[ir.Operation, int]  # an op, and the number of its operand


def move_into_matrices(kernel: tile.KernelOp) -> None:
    """Runs after every tile has a layout. The register and matrix layouts are named after their memory spaces."""
    tiles = _MatrixTiles()
    for matmul in tile.MatmulOp.all_in(kernel.body):
        tiles.inside.append(matmul.result)
        if matmul.lhs.info.layout == RegisterLayout.SPACE:
            tiles.uses.append((matmul.operation, 0))
        if matmul.accumulator is not None:
            tiles.accumulate((matmul.operation, 2), matmul.result)
    tiles.apply()


def _type_at(x: Val, space: str) -> ir.Type:
    return make_type(x.info._replace(layout=space))


def _convert(x: Val, space: str, uses: list[Use]) -> None:
    """Converts right after the definition, so that a loop does not repeat the conversion."""
    after = ir.InsertionPoint.after(x.owner) if x.owner else ir.InsertionPoint.at_block_begin(x.value.owner)
    with after, x.value.location:
        converted = scheduled.ConvertOp.create([x], [_type_at(x, space)]).result
    for operation, number in uses:
        operation.operands[number] = converted.value


class _MatrixTiles:
    def __init__(self) -> None:
        self.inside: list[Val] = []  # the tiles that are made in matrices
        self.uses: list[Use] = []  # the operands that are wanted in matrices

    def accumulate(self, use: Use, total: Val) -> None:
        """Follows an accumulator back through multiplications, and through loops that carry `total` to it."""
        self.uses.append(use)
        x = operands(use[0])[use[1]]
        if x.owner is not None:
            if x.owner.name == "arith.mulf" and len(x.users) == 1:
                self.inside.append(x)
                for number in (0, 1):
                    self.accumulate((x.owner, number), total)
        elif (operation := x.value.owner.owner.operation).name == "scf.for":
            loop = Loop.of(operation)
            number = loop.carried.index(x)
            if yielded(loop.body)[number] == total:
                self.inside += [x, results(operation)[number]]
                self.uses.append((terminator(loop.body), number))
                self.accumulate((operation, 3 + number), results(operation)[number])

    def apply(self) -> None:
        entering: dict[Val, list[Use]] = {}
        for operation, number in self.uses:
            if (x := operands(operation)[number]) not in self.inside:
                entering.setdefault(x, []).append((operation, number))
        for x, uses in entering.items():
            _convert(x, MatrixLayout.SPACE, uses)
        for x in self.inside:
            x.value.set_type(_type_at(x, MatrixLayout.SPACE))
            uses = [(use.owner.operation, use.operand_number) for use in x.value.uses]
            if leaving := [use for use in uses if use not in self.uses]:
                _convert(x, RegisterLayout.SPACE, leaving)
